"""The decode step that a run can expect: its batch, and the bytes that it needs to read."""

import math
from dataclasses import dataclass

import jax.numpy as jnp

from jaxrl.models.model import Model
from jaxrl.plan.workload import Workload
from jaxrl.sampler.sampler import Sampler


@dataclass(frozen=True, kw_only=True)
class DecodeStep:
    """A step of one replica, with every response halfway to its limit."""

    batch: int
    width: int
    """The bucket that holds the batch."""
    context_tokens: int
    """A sequence's mean length, with its prompt."""
    weight_bytes: int
    live_bytes: int
    """The bytes of the distinct tokens in the cache."""
    page_bytes: int
    """The bytes of the pages that hold them. All bytes are those of one device."""

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.live_bytes


def expected_step(workload: Workload, model: Model, sampler: Sampler) -> DecodeStep:
    sizes = sampler.sizes
    prompt = float(workload.lengths.mean())
    response = workload.limits.response_tokens / 2
    distinct = response + prompt / workload.config.rollout.samples_per_prompt
    # Each page table holds a sequence's distinct tokens, but none that are behind its window.
    live = sum(min(distinct, window or distinct) for window in sizes.windows) / len(sizes.windows)
    # On average half of the last page is empty, and half of the first is a copy of the prompt's.
    paged = live + sizes.page_tokens
    batch = max(1, min(sizes.slots, math.floor(sizes.cache_tokens / paged)))

    tensor = sampler.runner.mesh.shape["tensor"]
    token_bytes = sampler.runner.cache_spec.token_bytes / tensor
    weights_read = model.network.forward_flops(1, 1) / 2
    return DecodeStep(
        batch=batch,
        width=next(width for width in sizes.decode_widths if width >= batch),
        context_tokens=round(prompt + response),
        weight_bytes=round(weights_read * jnp.dtype(model.dtype).itemsize / tensor),
        live_bytes=round(batch * live * token_bytes),
        page_bytes=round(batch * paged * token_bytes),
    )
