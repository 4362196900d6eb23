"""Choose the attention kernels for a kind of device. Plain XLA is the reference for all."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array

from jaxrl.kernels.attention import AttentionOptions, PrefixMask, tree_attention
from jaxrl.kernels.cpu.tiled import tiled_attention
from jaxrl.kernels.gpu.by_sequence import attention_by_sequence
from jaxrl.kernels.paged import (
    PagedAttention,
    cpu_attention,
    looped_attention,
    reference_attention,
)


@dataclass(frozen=True)
class PagedKernel:
    """The sampler's attention, and how it wants its work laid out. The default is the reference."""

    name: str = "XLA"
    decode: PagedAttention = reference_attention
    extend: PagedAttention = looped_attention
    page_tokens: int = 16
    max_pages: int = 2**30
    """A pool that would have more gets larger pages."""
    max_rows: int = 128
    """The most rows of queries in a run."""
    skips_padding: bool = False
    """Whether the unused end of the list of pages costs nothing, so that one length will do."""
    takes_unwritten_pool: bool = False
    """Whether the pool may start as unwritten host memory. Other kernels need finite numbers."""
    parallel_blocks: int = 0
    """The heads of runs that it takes to fill the device. Long runs are cut up for that."""


@dataclass(frozen=True)
class Kernels:
    """Each function runs on one device's share of the rows and heads."""

    rows_name: str = "XLA"
    rows: Callable[[Array, Array, Array, PrefixMask, AttentionOptions], Array] = tree_attention
    """For training."""
    paged: PagedKernel = PagedKernel()

    def __str__(self) -> str:
        return f"{self.rows_name} for training, {self.paged.name} for sampling"


def choose_kernels(
    device: Any, dtype: str, head_dim: int, has_soft_cap: bool, query_group: int = 1
) -> Kernels:
    """`device` is the mesh's, in a plan not this machine's.

    `query_group` is the number of query heads for each key-value head.
    """
    paged = _choose_paged(device, dtype, head_dim, query_group)
    if device.platform == "tpu":
        from jaxrl.kernels.tpu import splash

        return Kernels("splash", splash.splash_attention, paged)
    if device.platform == "gpu" and not has_soft_cap and _cudnn_runs(device, dtype, head_dim):
        return Kernels("cuDNN", functools.partial(flash_attention, implementation="cudnn"), paged)
    if device.platform == "cpu":
        return Kernels("tiles", tiled_attention, paged)
    return Kernels(paged=paged)


def _choose_paged(device: Any, dtype: str, head_dim: int, query_group: int) -> PagedKernel:
    if device.platform == "cpu":
        return PagedKernel(
            "blocks", cpu_attention, cpu_attention, skips_padding=True, takes_unwritten_pool=True
        )
    if device.platform == "tpu":
        from jaxrl.kernels.tpu.paged import LANES, tpu_attention

        if 2 * head_dim % LANES == 0:
            return PagedKernel(
                "Pallas",
                tpu_attention,
                tpu_attention,
                page_tokens=64,
                max_pages=2**16,  # The list of pages must fit into 1 MiB of scalar memory.
                skips_padding=True,
            )
    if device.platform == "gpu" and _generation(device) == 9 and dtype == "bfloat16":
        from jaxrl.kernels.gpu.paged import HEAD_DIMS, MAX_ROWS, hopper_attention

        if head_dim in HEAD_DIMS and query_group <= MAX_ROWS:
            return PagedKernel(
                "Mosaic GPU",
                hopper_attention,
                hopper_attention,
                max_rows=MAX_ROWS,
                skips_padding=True,
                parallel_blocks=512,
            )
    return PagedKernel()


def flash_attention(
    q: Array, k: Array, v: Array, tree: PrefixMask, sight: AttentionOptions, implementation: Any
) -> Array:
    causal = functools.partial(
        jax.nn.dot_product_attention,
        is_causal=True,
        local_window_size=(sight.window - 1, 0) if sight.window else None,
        implementation=implementation,
    )
    return attention_by_sequence(causal, q, k, v, tree)


def _generation(device: Any) -> int:
    """An NVIDIA GPU's major compute capability, 8 for Ampere and 9 for Hopper; otherwise 0."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdecimal() else 0


def _cudnn_runs(device: Any, dtype: str, head_dim: int) -> bool:
    generation = _generation(device)
    largest = 256 if generation == 9 else 128
    return generation >= 8 and dtype == "bfloat16" and head_dim % 8 == 0 and head_dim <= largest
