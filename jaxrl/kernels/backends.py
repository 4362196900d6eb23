"""The choice of attention kernels for a kind of device. Plain XLA is the reference for all."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array

from jaxrl.kernels.attention import AttentionOptions, PackedAttention, PrefixMask
from jaxrl.kernels.cpu.paged import cpu_attention
from jaxrl.kernels.cpu.tiled import tiled_attention
from jaxrl.kernels.experts import ExpertKernel, dense_experts
from jaxrl.kernels.gpu.by_sequence import attention_by_sequence
from jaxrl.kernels.paged import PagedAttention
from jaxrl.kernels.xla import attention as xla
from jaxrl.kernels.xla.paged import looped_attention, reference_attention

_AMPERE = 8
_HOPPER = 9


@dataclass(frozen=True)
class PagedKernel:
    """The sampler's attention, and how it wants its work laid out. The default is the reference."""

    name: str = "XLA"
    decode: PagedAttention = reference_attention
    """The kernel for a decode step, in which each sequence has one new token."""
    extend: PagedAttention = looped_attention
    """The kernel for tokens that are already known, such as a prompt's."""
    page_tokens: int = 16
    max_pages: int = 2**30
    """The most pages in a pool. A pool that would have more gets larger pages."""
    max_rows: int = 128
    """The most rows of queries in a run."""
    skips_padding: bool = False
    """Whether the unused end of the list of pages costs nothing, so that one length will do."""
    takes_unwritten_pool: bool = False
    """Whether the pool may start as unwritten host memory. Other kernels need finite numbers."""
    parallel_blocks: int = 0
    """How many (run, head) pairs keep the device busy. Long runs are cut up to reach that."""


@dataclass(frozen=True)
class Kernels:
    """The attention kernels of a run. Each works on one device's share of the rows and heads."""

    packed_name: str = "XLA"
    packed_attention: PackedAttention = xla.packed_attention
    """The trainer's kernel."""
    paged: PagedKernel = PagedKernel()
    """The sampler's kernels."""
    experts: ExpertKernel = dense_experts

    def __str__(self) -> str:
        return f"{self.packed_name} for training, {self.paged.name} for sampling"


def choose_kernels(
    device: Any, dtype: str, head_dim: int, has_soft_cap: bool, query_group: int = 1
) -> Kernels:
    """The fastest kernels that can run a model's attention on `device`.

    `device` is one of the mesh's. In a plan, it is not a device of this machine.
    `query_group` is the number of query heads for each key-value head.
    """
    paged = _choose_paged(device, dtype, head_dim, query_group)
    if device.platform == "tpu":
        from jaxrl.kernels.tpu import splash

        return Kernels(packed_name="splash", packed_attention=splash.splash_attention, paged=paged)
    if device.platform == "gpu" and not has_soft_cap and _cudnn_runs(device, dtype, head_dim):
        cudnn_attention = functools.partial(flash_attention, implementation="cudnn")
        return Kernels(packed_name="cuDNN", packed_attention=cudnn_attention, paged=paged)
    if device.platform == "cpu":
        return Kernels(packed_name="tiles", packed_attention=tiled_attention, paged=paged)
    return Kernels(paged=paged)


def _choose_paged(device: Any, dtype: str, head_dim: int, query_group: int) -> PagedKernel:
    if device.platform == "cpu":
        return PagedKernel(
            name="blocks",
            decode=cpu_attention,
            extend=cpu_attention,
            skips_padding=True,
            takes_unwritten_pool=True,
        )
    if device.platform == "tpu":
        from jaxrl.kernels.tpu.paged import LANES, tpu_attention

        if 2 * head_dim % LANES == 0:
            return PagedKernel(
                name="Pallas",
                decode=tpu_attention,
                extend=tpu_attention,
                page_tokens=64,
                max_pages=2**16,  # The list of pages must fit into 1 MiB of scalar memory.
                skips_padding=True,
            )
    if device.platform == "gpu" and _generation(device) == _HOPPER and dtype == "bfloat16":
        from jaxrl.kernels.gpu.paged import HEAD_DIMS, MAX_ROWS, hopper_attention

        if head_dim in HEAD_DIMS and query_group <= MAX_ROWS:
            return PagedKernel(
                name="Mosaic GPU",
                decode=hopper_attention,
                extend=hopper_attention,
                max_rows=MAX_ROWS,
                skips_padding=True,
                parallel_blocks=512,
            )
    return PagedKernel()


def flash_attention(
    q: Array, k: Array, v: Array, mask: PrefixMask, options: AttentionOptions, implementation: Any
) -> Array:
    """Packed attention by `jax.nn.dot_product_attention`, which has no soft cap."""
    causal = functools.partial(
        jax.nn.dot_product_attention,
        is_causal=True,
        local_window_size=(options.window - 1, 0) if options.window else None,
        implementation=implementation,
    )
    return attention_by_sequence(causal, q, k, v, mask)


def _generation(device: Any) -> int:
    """An NVIDIA GPU's major compute capability, or 0 for any other device."""
    major, _, _ = str(getattr(device, "compute_capability", "")).partition(".")
    return int(major) if major.isdecimal() else 0


def _cudnn_runs(device: Any, dtype: str, head_dim: int) -> bool:
    """Whether cuDNN has a flash attention for this GPU, type and size of head."""
    generation = _generation(device)
    if generation < _AMPERE or dtype != "bfloat16":
        return False
    max_head_dim = 256 if generation == _HOPPER else 128
    return head_dim % 8 == 0 and head_dim <= max_head_dim
