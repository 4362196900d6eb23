"""The choice of kernels for a kind of device. Plain XLA is the reference for all."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxtyping import Array

from jaxrl.kernels.attention import AttentionOptions, PackedAttention, TreeMask
from jaxrl.kernels.cpu.experts import cpu_experts
from jaxrl.kernels.cpu.paged import cpu_attention
from jaxrl.kernels.experts import ExpertKernel
from jaxrl.kernels.gpu.by_sequence import cudnn_attention
from jaxrl.kernels.paged import PagedAttention
from jaxrl.kernels.shapes import Heads, KernelShapes
from jaxrl.kernels.xla import attention as xla
from jaxrl.kernels.xla.experts import xla_experts
from jaxrl.kernels.xla.paged import looped_attention, reference_attention
from jaxrl.kernels.xla.tiled import cpu_tiled_attention, tiled_attention

_AMPERE = 8
_HOPPER = 9
_CHECKED_TOKENS = 1024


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
class PackedKernel:
    """One of the trainer's kernels, and the sizes of head that it takes."""

    name: str
    attend: PackedAttention
    dims: frozenset[int]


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
    checked_row_tokens: tuple[int, ...] = (512,)
    """Rows that between them take every path of the trainer's kernel, for the start-up check."""
    wide_row_tokens: int = 2**30
    """The trainer widens a row up to this at most, so that its kernel surely takes it."""

    def __str__(self) -> str:
        attention = f"{self.packed_name} for training, {self.paged.name} for sampling"
        return f"{attention}; experts by {self.experts_name}" if self.experts_name else attention

    def with_training(self, ranked: Sequence[PackedKernel], shapes: KernelShapes) -> "Kernels":
        """These kernels, but each head size trains with the first of `ranked` that takes it."""
        choice = _ByHeadSize(tuple(kernel for kernel in ranked if kernel.dims))
        if not choice.ranked:
            return replace(self, packed_name="XLA", packed_attention=xla.packed_attention)
        return replace(self, packed_name=choice.name(shapes.head_dims), packed_attention=choice)

    def with_next_training(self, dims: Collection[int], shapes: KernelShapes) -> "Kernels":
        """These kernels, but heads of these sizes train with their next best kernel."""
        if not dims:
            return self
        choice = self._by_head_size(shapes)
        ranked = [
            replace(kernel, dims=kernel.dims - {dim for dim in dims if choice.of(dim) is kernel})
            for kernel in choice.ranked
        ]
        return self.with_training(ranked, shapes)

    def training_name(self, dim: int, shapes: KernelShapes) -> str:
        """The name of the kernel that trains heads of this size."""
        return self._by_head_size(shapes).of(dim).name

    def _by_head_size(self, shapes: KernelShapes) -> "_ByHeadSize":
        if isinstance(self.packed_attention, _ByHeadSize):
            return self.packed_attention
        dims = frozenset(shapes.head_dims)
        return _ByHeadSize((PackedKernel(self.packed_name, self.packed_attention, dims),))


@dataclass(frozen=True)
class _ByHeadSize:
    """Packed attention by the first kernel that takes a layer's heads, or else by the reference."""

    ranked: tuple[PackedKernel, ...]

    def __call__(
        self, q: Array, k: Array, v: Array, mask: TreeMask, options: AttentionOptions
    ) -> Array:
        return self.of(q.shape[-1]).attend(q, k, v, mask, options)

    def of(self, dim: int) -> PackedKernel:
        reference = PackedKernel("XLA", xla.packed_attention, frozenset({dim}))
        return next((kernel for kernel in self.ranked if dim in kernel.dims), reference)

    def name(self, dims: Collection[int]) -> str:
        best = self.ranked[0]
        others = [f"{self.of(x).name} for heads of {x}" for x in sorted(dims) if x not in best.dims]
        return f"{best.name} ({', '.join(others)})" if others else best.name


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
        from jaxrl.kernels.tpu.attention import SHORT_ROW, tpu_packed_attention, wide_row_tokens

        return replace(
            kernels,
            packed_name="Pallas",
            packed_attention=tpu_packed_attention,
            checked_row_tokens=(_CHECKED_TOKENS, SHORT_ROW + _CHECKED_TOKENS),
            wide_row_tokens=wide_row_tokens(max(shapes.head_dims, default=0)),
        )
    if device.platform == "gpu":
        return _with_gpu_training(kernels, device, shapes)
    if device.platform == "cpu":
        return replace(kernels, packed_name="tiles", packed_attention=cpu_tiled_attention)
    return kernels


def _with_gpu_training(kernels: Kernels, device: Any, shapes: KernelShapes) -> Kernels:
    dims = frozenset(shapes.head_dims)
    unfit = {x.dim for x in shapes.heads if not _cudnn_runs(device, shapes.dtype, x)}
    ranked = [
        PackedKernel("cuDNN", cudnn_attention, dims - unfit),
        PackedKernel("tiles", tiled_attention, dims),
    ]
    checked = [_CHECKED_TOKENS]
    if _mosaic_runs(device, shapes.dtype):
        from jaxrl.kernels.gpu.attention import HEAD_DIMS, SHORT_ROW, hopper_packed_attention

        ranked.insert(0, PackedKernel("Mosaic GPU", hopper_packed_attention, dims & set(HEAD_DIMS)))
        checked.append(SHORT_ROW + _CHECKED_TOKENS)
    return replace(kernels, checked_row_tokens=tuple(checked)).with_training(ranked, shapes)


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
