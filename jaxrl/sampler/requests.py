"""Check the arguments of `Sampler.sample`, and turn them into requests."""

import numbers
from collections.abc import Sequence
from typing import Any

from jaxrl.config.keywords import parse_keywords
from jaxrl.config.schema import Config
from jaxrl.distributed.randomness import Purpose
from jaxrl.errors import InputError
from jaxrl.models.model import Model
from jaxrl.sampler.sequence import Request, SamplingParams, sampling_key

_OPTIONS = (
    "rollout.max_new_tokens",
    "rollout.temperature",
    "rollout.top_p",
    "rollout.top_k",
    "rollout.keep_sampling_mask",
    "run.seed",
)
_SAMPLE_INDICES = 2**31


def rollout_params(config: Config) -> SamplingParams:
    """How the `rollout` section samples for training."""
    rollout = config.rollout
    return SamplingParams(
        key=sampling_key(config.run.seed, Purpose.TRAIN),
        max_new_tokens=rollout.max_new_tokens,
        temperature=rollout.temperature,
        top_p=rollout.top_p or 1.0,
        top_k=rollout.top_k or 0,
        keeps_mask=rollout.keeps_masks,
    )


def group_requests(
    model: Model,
    prompts: Sequence[Sequence[int]],
    n: int,
    max_context_tokens: int,
    /,
    first_index: int = 0,
    **options: Any,
) -> list[Request]:
    """A group of `n` requests for each prompt, numbered in order from `first_index`."""
    params = rollout_params(parse_keywords("sample", options, _OPTIONS))
    if not isinstance(n, numbers.Integral) or n < 1:
        raise InputError(f"n must be a whole number of at least 1, not {n!r}.")
    highest_first = _SAMPLE_INDICES - len(prompts) * n
    if not isinstance(first_index, numbers.Integral) or not 0 <= first_index <= highest_first:
        raise InputError(f"first_index must be from 0 to {highest_first}, not {first_index!r}.")
    requests = []
    for group, prompt in enumerate(prompts):
        tokens = model.check_tokens(prompt, f"prompts[{group}]", is_prompt=True).tolist()
        if len(tokens) + params.max_new_tokens > max_context_tokens:
            raise InputError(
                f"prompts[{group}] has {len(tokens)} tokens, and with max_new_tokens="
                f"{params.max_new_tokens} it exceeds max_context_tokens={max_context_tokens}."
            )
        first = int(first_index) + group * n
        for index in range(first, first + n):
            requests.append(Request(sample_index=index, prompt=tokens, params=params, group=group))
    return requests
