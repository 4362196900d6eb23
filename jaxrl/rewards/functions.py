"""Turn an entry of `reward.functions` into a function that takes a sample."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl.config.callables import GivenFunction
from jaxrl.config.functions import find_function
from jaxrl.config.schema import RewardConfig
from jaxrl.errors import InputError, suggest
from jaxrl.rewards.adapters import TrainerState, from_trl, from_verl, trainer_of
from jaxrl.rewards.built_in import BUILT_IN, READ_ANSWERS, Reward
from jaxrl.types import Sample


def needs_answers(specs: Sequence[str]) -> bool:
    """Whether a built-in reward among `specs` reads the row's answer."""
    return not READ_ANSWERS.isdisjoint(specs)


def metric_names(specs: Sequence[str]) -> list[str]:
    """Each function's name in the metrics. Those that share one get their positions added."""
    names = [spec.rpartition(":")[2] for spec in specs]
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]


def load(spec: str, config: RewardConfig, state: TrainerState) -> Reward:
    """The function of one entry. TRL's functions read the run's progress from `state`."""
    if spec in BUILT_IN:
        return BUILT_IN[spec](config)
    if isinstance(spec, GivenFunction):
        trainer = trainer_of(spec.function)
        if trainer is None:
            return _checked(spec, spec.function)
        return _adapted(spec, spec.function, trainer, state)
    source, _, name = spec.rpartition(":")
    if not source:
        raise InputError(
            f"reward.functions: {spec!r} is not built in ({', '.join(BUILT_IN)}), "
            f"nor file.py:function or module:function.{suggest(spec, BUILT_IN)}"
        )
    trainer, _, rest = source.partition(":")
    if trainer not in ("trl", "verl") or not rest:
        return _checked(spec, find_function("reward.functions", spec))
    return _adapted(spec, find_function("reward.functions", f"{rest}:{name}"), trainer, state)


def _adapted(spec: str, function: Callable[..., Any], trainer: str, state: TrainerState) -> Reward:
    """A function that was written for TRL or verl, as one that takes a sample."""
    try:
        return from_trl(function, state) if trainer == "trl" else from_verl(function)
    except (TypeError, ValueError) as error:
        raise InputError(f"reward.functions: {trainer} could not call {spec}: {error}.") from error


def _checked(spec: str, function: Callable[..., Any]) -> Reward:
    """`function`, if it takes one sample."""
    trainer = trainer_of(function)
    try:
        if trainer:
            raise TypeError(f"name a function written for {trainer} as {trainer}:{spec}")
        inspect.signature(function).bind(Sample())
    except (TypeError, ValueError) as error:
        raise InputError(f"reward.functions: {spec} must take one sample: {error}.") from error
    return function
