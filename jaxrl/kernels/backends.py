"""The choice of kernels for a kind of device. Plain XLA is the reference for all."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
from jaxtyping import Array

from jaxrl.kernels.attention import AttentionOptions, PackedAttention, TreeMask
from jaxrl.kernels.cpu.experts import cpu_experts
from jaxrl.kernels.cpu.paged import cpu_attention
from jaxrl.kernels.cpu.tiled import tiled_attention
from jaxrl.kernels.experts import ExpertKernel
from jaxrl.kernels.gpu.by_sequence import attention_by_sequence
from jaxrl.kernels.paged import PagedAttention
from jaxrl.kernels.shapes import Heads, KernelShapes
from jaxrl.kernels.xla import attention as xla
from jaxrl.kernels.xla.experts import xla_experts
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
    """The kernels of a run. Each works on one device's share of the rows, heads and experts."""

    packed_name: str = "XLA"
    packed_attention: PackedAttention = xla.packed_attention
    """The trainer's kernel."""
    paged: PagedKernel = PagedKernel()
    """The sampler's kernels."""
    experts_name: str | None = None
    """None for a model without experts."""
    experts: ExpertKernel = xla_experts
    """The kernel for the experts, in both the trainer and the sampler."""

    def __str__(self) -> str:
        attention = f"{self.packed_name} for training, {self.paged.name} for sampling"
        return f"{attention}; experts by {self.experts_name}" if self.experts_name else attention

    def with_plain_training(self, dims: Collection[int], shapes: KernelShapes) -> "Kernels":
        """These kernels, but the trainer's layers with heads of these sizes take plain XLA."""
        if not dims:
            return self
        others = self.packed_attention
        name = self.packed_name
        if isinstance(others, _PlainForSome):
            dims = {*dims, *others.dims}
            name = others.kernel_name
            others = others.kernel
        if shapes.head_dims <= set(dims):
            return replace(self, packed_name="XLA", packed_attention=xla.packed_attention)
        mixed = _PlainForSome(kernel_name=name, kernel=others, dims=tuple(sorted(dims)))
        return replace(self, packed_name=str(mixed), packed_attention=mixed)


@dataclass(frozen=True, kw_only=True)
class _PlainForSome:
    """A kernel for packed attention that leaves heads of some sizes to plain XLA."""

    kernel_name: str
    kernel: PackedAttention
    dims: tuple[int, ...]

    def __call__(
        self, q: Array, k: Array, v: Array, mask: TreeMask, options: AttentionOptions
    ) -> Array:
        attend = xla.packed_attention if q.shape[-1] in self.dims else self.kernel
        return attend(q, k, v, mask, options)

    def __str__(self) -> str:
        return f"{self.kernel_name} (XLA for heads of {' and '.join(map(str, self.dims))})"


def plain_kernels(shapes: KernelShapes) -> Kernels:
    """The kernels in plain XLA, which run any model on any device."""
    return Kernels(experts_name="XLA" if shapes.experts else None)


def choose_kernels(device: Any, shapes: KernelShapes) -> Kernels:
    """The fastest kernels that can run a model on `device`.

    `device` is one of the mesh's. In a plan, it is not a device of this machine.
    """
    experts_name, experts = _choose_experts(device, shapes)
    kernels = Kernels(
        paged=_choose_paged(device, shapes), experts_name=experts_name, experts=experts
    )
    if device.platform == "tpu":
        from jaxrl.kernels.tpu import splash

        return replace(kernels, packed_name="splash", packed_attention=splash.splash_attention)
    if device.platform == "gpu":
        cudnn_attention = functools.partial(flash_attention, implementation="cudnn")
        kernels = replace(kernels, packed_name="cuDNN", packed_attention=cudnn_attention)
        unfit = {x.dim for x in shapes.heads if not _cudnn_runs(device, shapes.dtype, x)}
        return kernels.with_plain_training(unfit, shapes)
    if device.platform == "cpu":
        return replace(kernels, packed_name="tiles", packed_attention=tiled_attention)
    return kernels


def _choose_experts(device: Any, shapes: KernelShapes) -> tuple[str | None, ExpertKernel]:
    if shapes.experts is None:
        return None, xla_experts
    if device.platform == "cpu":
        return "loops", cpu_experts
    if device.platform == "tpu":
        from jaxrl.kernels.tpu.experts import megablox_experts

        return "Megablox", megablox_experts
    if _mosaic_runs(device, shapes.dtype):
        from jaxrl.kernels.gpu.experts import SIZE_MULTIPLE, hopper_experts

        if all(side % SIZE_MULTIPLE == 0 for side in shapes.experts):
            return "Mosaic GPU", hopper_experts()
    return "XLA", xla_experts


def _choose_paged(device: Any, shapes: KernelShapes) -> PagedKernel:
    """All layers share one layout of the work, so one kernel must take all their heads."""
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

        if all(2 * heads.dim % LANES == 0 for heads in shapes.paged_heads):
            return PagedKernel(
                name="Pallas",
                decode=tpu_attention,
                extend=tpu_attention,
                page_tokens=64,
                max_pages=2**16,  # The list of pages must fit into 1 MiB of scalar memory.
                skips_padding=True,
            )
    if _mosaic_runs(device, shapes.dtype):
        from jaxrl.kernels.gpu.paged import HEAD_DIMS, MAX_ROWS, hopper_attention

        if all(x.dim in HEAD_DIMS and x.query_group <= MAX_ROWS for x in shapes.paged_heads):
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
    q: Array, k: Array, v: Array, mask: TreeMask, options: AttentionOptions, implementation: Any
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


def _mosaic_runs(device: Any, dtype: str) -> bool:
    return device.platform == "gpu" and _generation(device) == _HOPPER and dtype == "bfloat16"


def _cudnn_runs(device: Any, dtype: str, heads: Heads) -> bool:
    """Whether cuDNN has a flash attention for this GPU, type and kind of head."""
    generation = _generation(device)
    if generation < _AMPERE or dtype != "bfloat16" or heads.soft_cap:
        return False
    max_head_dim = 256 if generation == _HOPPER else 128
    return heads.dim % 8 == 0 and heads.dim <= max_head_dim
