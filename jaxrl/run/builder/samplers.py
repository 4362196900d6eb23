"""The samplers of training and of evaluation, sized for their work."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxrl.config.resolve import ResolvedConfig
from jaxrl.config.schema import Config
from jaxrl.distributed.mesh import bytes_per_device
from jaxrl.distributed.randomness import Purpose
from jaxrl.models.model import Model
from jaxrl.run.limits import (
    turn_limit,
    with_eval_limit,
)
from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sampling import Truncation
from jaxrl.sampler.sequence import SamplingParams, sampling_key
from jaxrl.sampler.sizes import Demand


def training_sampler(
    config: ResolvedConfig,
    model: Model,
    lengths: np.ndarray,
    eval_lengths: Sequence[np.ndarray],
    held_bytes: int,
    *,
    must_fit: bool = True,
) -> Sampler | None:
    """The sampler of a run. Evaluation shares it, and widens it only if the slots are set."""
    if config.algorithm.supervised:
        return None
    size = config.rollout.samples_per_prompt
    groups = config.rollout.prompts_in_flight
    longest_prompt = None if config.rollout.agent else int(lengths.max())
    demand = sampler_demand(config, model, groups, size, longest_prompt)
    for of_set in _eval_demands(config, model, eval_lengths):
        demand = _at_least_as_long(demand, of_set)
        if config.rollout.slots_per_replica:
            groups = max(groups, math.ceil(of_set.groups * of_set.group_size / size))
    demand = dataclasses.replace(demand, groups=groups, held_bytes=held_bytes, must_fit=must_fit)
    return build_sampler(config, model, demand)


def eval_sampler(
    config: Config, model: Model, lengths: Sequence[np.ndarray], held_bytes: int | None = None
) -> Sampler | None:
    """A sampler for evaluations alone. By default only the model is held beside it."""
    if config.algorithm.supervised:
        return None
    demands = _eval_demands(config, model, lengths)
    widest = max(demands, key=lambda demand: demand.groups * demand.group_size)
    demand = dataclasses.replace(
        functools.reduce(_at_least_as_long, demands, widest),
        truncation=_eval_truncation(config, Truncation()),
        held_bytes=held_bytes or widest.held_bytes,
    )
    return build_sampler(config, model, demand)


def needs_eval_sampler(config: Config) -> bool:
    """Whether evaluation has a top-p or top-k that would slow training's own programs down."""
    of_training = Truncation().covering([rollout_params(config)])
    return _eval_truncation(config, of_training) != of_training


def sampler_demand(
    config: Config, model: Model, groups: int, group_size: int, longest_prompt: int | None
) -> Demand:
    """The work of a sampler beside the model alone. With no longest prompt, it samples turns."""
    if longest_prompt is None:
        longest_tokens = turn_limit(config, model.spec)
        longest_name = "a turn of rollout.max_context_tokens"
    else:
        longest_tokens = longest_prompt + config.rollout.max_new_tokens
        longest_name = "the longest prompt with rollout.max_new_tokens"
    return Demand(
        groups=groups,
        group_size=group_size,
        longest_tokens=longest_tokens,
        longest_name=longest_name,
        held_bytes=bytes_per_device(model.abstract_params),
        has_turns=longest_prompt is None,
        truncation=Truncation().covering([rollout_params(config)]),
    )


def build_sampler(config: Config, model: Model, demand: Demand) -> Sampler:
    return Sampler(
        model,
        demand=demand,
        slots_per_replica=config.rollout.slots_per_replica,
        cache_tokens_per_replica=config.rollout.cache_tokens_per_replica,
        stop_strings=config.rollout.stop_strings,
    )


def _eval_demands(config: Config, model: Model, lengths: Sequence[np.ndarray]) -> list[Demand]:
    """The work of each evaluation set, whose rows have these lengths."""
    demands = []
    for name, of_set in zip(config.data.eval_sets, lengths, strict=True):
        settings = config.eval.of_set(name)
        size = settings.samples_per_prompt
        groups = len(of_set)
        longest_prompt: int | None = int(of_set.max())
        if config.rollout.agent:
            groups = min(groups, config.rollout.groups_at_once(size))
            longest_prompt = None
        demand = sampler_demand(with_eval_limit(config, name), model, groups, size, longest_prompt)
        if settings.max_new_tokens and not config.rollout.agent:
            longest_name = "the longest prompt with eval.max_new_tokens"
            demand = dataclasses.replace(demand, longest_name=longest_name)
        demands.append(demand)
    return demands


def _at_least_as_long(demand: Demand, other: Demand) -> Demand:
    longer = max(demand, other, key=lambda each: each.longest_tokens)
    return dataclasses.replace(
        demand, longest_tokens=longer.longest_tokens, longest_name=longer.longest_name
    )


def _eval_truncation(config: Config, least: Truncation) -> Truncation:
    return least.covering(eval_params(config, name) for name in config.data.eval_sets)


def eval_params(config: Config, name: str) -> SamplingParams:
    settings = config.eval.of_set(name)
    is_greedy = not settings.temperature
    return SamplingParams(
        key=sampling_key(config.run.seed, Purpose.EVAL),
        max_new_tokens=settings.max_new_tokens or config.rollout.max_new_tokens,
        temperature=settings.temperature,
        top_p=1.0 if is_greedy else settings.top_p or 1.0,
        top_k=0 if is_greedy else settings.top_k or 0,
    )
