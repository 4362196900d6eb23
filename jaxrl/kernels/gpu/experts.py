"""The experts' grouped products for Hopper GPUs (H100, H200), as a Mosaic GPU kernel.

Groups are padded to whole tiles, so a tile has one expert and needs no mask. One thread block sums
one block of the result, in a fixed order. The copy engine brings the operands into shared memory,
a step ahead of the tensor cores.

JAX's own `ragged_dot_mgpu` is not used: it unrolls a search through all experts in every block, and
its transposed twin asks the attached device for its size, so that no plan could compile it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from jaxrl.kernels.grouped import GroupedExperts, Matrices, Rows, power_of_two
from jaxrl.kernels.groups import Groups, owners

SIZE_MULTIPLE = 64
"""The tensor cores' unit, which must divide both sides of a matrix. A step sums so many terms."""

_STAGES = 3
"""With no more, two thread blocks fit a core, and one multiplies while the other stores."""
_WIDE_BLOCK = 128


class _Views(NamedTuple):
    """One thread block's parts of the arrays in global memory."""

    left: Callable[[Array], Any]
    right: Callable[[Array], Any]
    """These two give a step's operands."""
    result: Any


class _Product(NamedTuple):
    """The work of one launch. A *unit* is a tile of rows, or an expert's gradient."""

    steps: Int[Array, " units"]
    """The steps of each of a unit's thread blocks."""
    sources: Int[Array, " units"]
    """Where a unit's operands are: a tile's expert, or an expert's first step among the rows."""
    blocks_per_unit: int
    block_rows: int
    block_columns: int
    views: Callable[..., _Views]
    """From the unit, its source, the block's number in it, both operands and the result."""
    transposes_left: bool
    transposes_right: bool
    writes_empty_units: bool
    result_shape: tuple[int, ...]

    @property
    def multiplied_rows(self) -> int:
        """The tensor cores take no fewer. Rows beyond the block's are computed and ignored."""
        return max(self.block_rows, SIZE_MULTIPLE)


def _tile_rows(mean_rows: float) -> int:
    """In decoding, one tile should hold a group. In training, padding should be a small part."""
    if mean_rows >= 4 * _WIDE_BLOCK:
        return _WIDE_BLOCK
    return power_of_two(2 * mean_rows, within=(16, SIZE_MULTIPLE))


def _multiply(
    x: Rows, matrices: Matrices, groups: Groups, transposed: bool, *, interpret: Any
) -> Rows:
    width = matrices.shape[1 if transposed else 2]
    block_columns = _block(width)

    def views(tile: Array, expert: Array, block: Array, *refs: Any) -> _Views:
        x_ref, matrices_ref, result_ref = refs
        rows = _part(tile, groups.tile_rows)
        columns = _part(block, block_columns)

        def matrix_part(step: Array) -> Any:
            if transposed:
                return matrices_ref.at[expert, columns, _part(step)]
            return matrices_ref.at[expert, _part(step), columns]

        return _Views(
            left=lambda step: x_ref.at[rows, _part(step)],
            right=matrix_part,
            result=result_ref.at[rows, columns],
        )

    is_used = jnp.arange(groups.tiles) < groups.tile_counts.sum()
    product = _Product(
        steps=is_used * jnp.int32(x.shape[1] // SIZE_MULTIPLE),
        sources=owners(groups.tile_counts, groups.tiles),
        blocks_per_unit=width // block_columns,
        block_rows=groups.tile_rows,
        block_columns=block_columns,
        views=views,
        transposes_left=False,
        transposes_right=transposed,
        writes_empty_units=False,
        result_shape=(len(x), width),
    )
    return _launch(product, x, matrices, interpret)


def _outer(left: Rows, right: Rows, groups: Groups, *, interpret: Any) -> Matrices:
    height = left.shape[1]
    width = right.shape[1]
    block_rows = _block(height)
    block_columns = _block(width)
    blocks_across = width // block_columns
    steps_per_tile = pl.cdiv(groups.tile_rows, SIZE_MULTIPLE)

    def in_whole_steps(x: Rows) -> Rows:
        tiles = x.reshape(groups.tiles, groups.tile_rows, -1)
        padded = jnp.pad(tiles, ((0, 0), (0, -groups.tile_rows % SIZE_MULTIPLE), (0, 0)))
        return padded.reshape(-1, x.shape[1])

    def views(expert: Array, first_step: Array, block: Array, *refs: Any) -> _Views:
        left_ref, right_ref, result_ref = refs
        rows = _part(jax.lax.div(block, blocks_across), block_rows)
        columns = _part(jax.lax.rem(block, blocks_across), block_columns)
        return _Views(
            left=lambda step: left_ref.at[_part(first_step + step), rows],
            right=lambda step: right_ref.at[_part(first_step + step), columns],
            result=result_ref.at[expert, rows, columns],
        )

    product = _Product(
        steps=groups.tile_counts * steps_per_tile,
        sources=groups.first_tiles * steps_per_tile,
        blocks_per_unit=height // block_rows * blocks_across,
        block_rows=block_rows,
        block_columns=block_columns,
        views=views,
        transposes_left=True,
        transposes_right=False,
        writes_empty_units=True,
        result_shape=(len(groups.tile_counts), height, width),
    )
    return _launch(product, in_whole_steps(left), in_whole_steps(right), interpret)


def _launch(product: _Product, left: Array, right: Array, interpret: Any) -> Array:
    def kernel(steps_ref: Any, sources_ref: Any, *refs: Any) -> None:
        left_ref, right_ref, result_ref, *scratch = refs
        # A unit's blocks are neighbours, so what they all read comes from the cache.
        unit = jax.lax.div(jax.lax.axis_index("block"), product.blocks_per_unit)
        block = jax.lax.rem(jax.lax.axis_index("block"), product.blocks_per_unit)
        steps = steps_ref[unit]
        views = product.views(unit, sources_ref[unit], block, left_ref, right_ref, result_ref)
        run = functools.partial(_sum_block, product, views, steps, scratch)
        pl.when(product.writes_empty_units or steps > 0)(run)

    def shared(*shape: int) -> Any:
        swizzled = (plgpu.TilingTransform((8, SIZE_MULTIPLE)), plgpu.SwizzleTransform(128))
        return plgpu.SMEM(shape, left.dtype, transforms=swizzled)

    def stages(rows: int, columns: int, transposed: bool) -> Any:
        return shared(_STAGES, columns, rows) if transposed else shared(_STAGES, rows, columns)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(product.result_shape, left.dtype),
        scratch_types=[
            stages(product.multiplied_rows, SIZE_MULTIPLE, product.transposes_left),
            stages(SIZE_MULTIPLE, product.block_columns, product.transposes_right),
            shared(product.multiplied_rows, SIZE_MULTIPLE),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        ],
        grid=(len(product.steps) * product.blocks_per_unit,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )(product.steps, product.sources, left, right)


def _sum_block(product: _Product, views: _Views, steps: Array, scratch: list[Any]) -> None:
    left_smem, right_smem, result_smem, barriers = scratch
    used_rows = pl.ds(0, product.block_rows)

    def fetch(step: Array) -> None:
        stage = jax.lax.rem(step, _STAGES)
        left = left_smem.at[stage] if product.transposes_left else left_smem.at[stage, used_rows]
        plgpu.copy_gmem_to_smem(views.left(step), left, barriers.at[stage])
        plgpu.copy_gmem_to_smem(views.right(step), right_smem.at[stage], barriers.at[stage])

    def operand(smem: Any, stage: Array, transposed: bool) -> Any:
        return smem.at[stage].transpose((1, 0)) if transposed else smem.at[stage]

    def multiply(accumulator: Any) -> Array:
        pl.loop(0, jnp.minimum(steps, _STAGES - 1))(fetch)

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            stage = jax.lax.rem(step, _STAGES)
            plgpu.barrier_wait(barriers.at[stage])
            left = operand(left_smem, stage, product.transposes_left)
            plgpu.wgmma(accumulator, left, operand(right_smem, stage, product.transposes_right))
            plgpu.wgmma_wait(1)
            plgpu.commit_smem()  # Every warp has now read the step before, so it may be replaced.
            ahead = step + _STAGES - 1
            pl.when(ahead < steps)(lambda: fetch(ahead))

        return accumulator[...]

    shape = (product.multiplied_rows, product.block_columns)
    sums = pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32)).astype(result_smem.dtype)
    for start in range(0, product.block_columns, SIZE_MULTIPLE):
        result_smem[...] = sums[:, start : start + SIZE_MULTIPLE]
        plgpu.commit_smem()
        target = views.result.at[:, pl.ds(start, SIZE_MULTIPLE)]
        plgpu.copy_smem_to_gmem(result_smem.at[used_rows], target)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _block(size: int) -> int:
    return SIZE_MULTIPLE if size % _WIDE_BLOCK else _WIDE_BLOCK


def _part(index: Array, size: int = SIZE_MULTIPLE) -> Any:
    return pl.ds(index * size, size)


@functools.cache
def hopper_experts(interpret: Any = None) -> GroupedExperts:
    """The kernel, for bfloat16. With `interpret`, it runs in Pallas's interpreter."""
    return GroupedExperts(
        tile_rows=_tile_rows,
        multiply=functools.partial(_multiply, interpret=interpret),
        outer=functools.partial(_outer, interpret=interpret),
    )
