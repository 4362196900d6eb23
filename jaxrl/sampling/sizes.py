"""The sampler's fixed shapes, chosen once from the work and the device."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl.kernels.decode_attention import BLOCK_TOKENS
from jaxrl.models.model import Model
from jaxrl.parallel.mesh import device_bytes, platform, round_up, slice_size

_PROMPTS_PER_FULL_GROUP = 3
"""A prompt stays until its longest sample ends, so slots need more prompts than they could fill."""
_MEMORY_SHARE = 0.25
"""Of a device, for the cache; and as much again for the sampler's weights."""
_WIDEST_ROW = 2048
"""Unless one prompt is longer."""
_WORTH_SHRINKING = 1e10
"""Parameters times new tokens. Below this, more programs take longer to compile than they save."""


@dataclass(frozen=True)
class SamplerSizes:
    """All are for one replica."""

    slots: int
    prompts: int
    """Entries of the prompt cache."""
    seats: int
    """Samples of one prompt."""
    prompt_capacity: int
    max_new_tokens: int
    """For episodes, all that may follow the shared prompt."""
    prefill_tokens: int
    narrower: tuple[int, ...] = ()
    """Smaller batches, to which decoding shrinks as slots run empty. Each is a compilation."""

    @property
    def own_capacity(self) -> int:
        return _capacity(self.max_new_tokens)

    @property
    def rebuild_tokens(self) -> int:
        return min(self.prefill_tokens, _WIDEST_ROW)


def choose_sizes(
    model: Model,
    mesh: Mesh,
    dtype: str,
    prompt_lengths: np.ndarray,
    *,
    groups: int,
    group_size: int,
    max_new_tokens: int,
    slots: int | None,
    in_rounds: bool,
) -> SamplerSizes:
    """Shapes for about `groups` prompts at a time.

    `in_rounds`, a sample without a slot of its own has its cache rebuilt every round.
    """
    a, tensor = model.architecture, mesh.shape["tensor"]
    groups = math.ceil(groups / mesh.shape["replica"])
    prompt_capacity = _capacity(int(prompt_lengths.max()))
    if slots is None:
        heads = a.split_kv_heads(tensor) // tensor
        token_bytes = 2 * a.num_hidden_layers * heads * a.head_dim * jnp.dtype(dtype).itemsize
        prompt_share = min(1, _PROMPTS_PER_FULL_GROUP / group_size)
        slot_bytes = token_bytes * (_capacity(max_new_tokens) + prompt_share * prompt_capacity)
        slots = max(1, int(_MEMORY_SHARE * device_bytes(mesh) / slot_bytes))
        slots = slots if in_rounds else min(256, slots)
        # Equal waves: 300 samples take two turns in 150 slots as they do in 256.
        slots = math.ceil(groups * group_size / math.ceil(groups * group_size / slots))
    slots = min(slots, groups * group_size)
    prompts = min(groups, slots, _PROMPTS_PER_FULL_GROUP * math.ceil(slots / group_size))
    on_cpu = platform(mesh) == "cpu"
    row = min(int(prompts * prompt_lengths.mean()), 256 if on_cpu else _WIDEST_ROW)
    prefill_tokens = round_up(max(row, int(prompt_lengths.max())), 64 if on_cpu else 128)
    # A TPU's kernel skips empty slots, and its products cost no less with fewer rows.
    shrinks = platform(mesh) != "tpu" and model.size * max_new_tokens >= _WORTH_SHRINKING
    narrower = {round_up(slots * quarters // 4, 16) for quarters in (1, 2, 3) if shrinks}
    shapes = prompt_capacity, max_new_tokens, prefill_tokens
    return SamplerSizes(
        slots, prompts, group_size, *shapes, tuple(sorted(n for n in narrower if 0 < n < slots))
    )


def choose_tensor_axis(model: Model, training: Mesh, dtype: str) -> int:
    """The fewest devices, no fewer than training's, on which a copy of the weights is small."""
    usable = math.gcd(slice_size(training), model.architecture.num_attention_heads)
    needed = model.size * jnp.dtype(dtype).itemsize / (_MEMORY_SHARE * device_bytes(training))
    sizes = range(training.shape["tensor"], usable)
    return next((size for size in sizes if usable % size == 0 and size >= needed), usable)


def _capacity(tokens: int) -> int:
    return tokens if tokens <= BLOCK_TOKENS else round_up(tokens, BLOCK_TOKENS)
