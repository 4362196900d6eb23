"""Paged attention for Hopper GPUs (H100, H200), as a Mosaic GPU kernel.

One thread block takes one key-value head of one run. The copy engine brings the run's pages into
shared memory, a tile of 64 tokens at a time, while the tensor cores work on the tile before.

The sums of a head of 512 do not fit a block's registers. Two blocks share it: both score all keys,
and each sums half of the values' columns. Their tiles have 32 tokens, to fit into shared memory.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxrl.kernels.attention import MASKED, soft_cap
from jaxrl.kernels.gpu.mosaic import load
from jaxrl.kernels.paged import Attended, Pages, Queries, Runs

MAX_ROWS = 64
"""The rows of one tensor-core product. Those that a run does not use are computed and ignored."""
HEAD_DIMS = (64, 128, 256, 512)

_BLOCK_COLUMNS = 256
"""The most columns of values that one thread block sums."""
_STAGES = 2
_ROW_MULTIPLE = 8
_OUTPUT_COLUMNS = 128
"""A wider head is multiplied in parts, so that its sums fit in the registers."""


def hopper_attention(
    q: Queries, cache: Pages, runs: Runs, cap: float | None, *, interpret: Any = None
) -> Attended:
    """The paged kernel for Hopper GPUs. With `interpret`, it runs in Pallas's interpreter."""
    run_count, heads, rows, dim = q.shape
    page_tokens = cache.shape[2]
    value_columns = min(dim, _BLOCK_COLUMNS)
    blocks_per_head = dim // value_columns
    tile_tokens = 64 // blocks_per_head
    # A copy must fill whole rows of its buffer, so half of the values need one of their own.
    buffer_columns = [2 * dim] if blocks_per_head == 1 else [dim, value_columns]
    first_value = buffer_columns[-1] - value_columns
    tile_pages = tile_tokens // page_tokens
    copied_rows = pl.cdiv(rows, _ROW_MULTIPLE) * _ROW_MULTIPLE
    part_columns = min(dim, _OUTPUT_COLUMNS)
    matrix_layout = plgpu.Layout.WGMMA
    row_layout = matrix_layout.reduce(1)

    def across(column: Array, width: int) -> Array:
        """One value for each row, repeated across `width` columns."""
        return jax.lax.broadcast_in_dim(column, (MAX_ROWS, width), [0])

    def product(left: Any, right: Any, width: int) -> Array:
        """`left @ right` on the tensor cores, from operands in shared memory."""

        def multiply(accumulator: Any) -> Array:
            plgpu.wgmma(accumulator, left, right)
            return accumulator[...]

        return pl.run_scoped(multiply, plgpu.ACC((MAX_ROWS, width), jnp.float32))

    def attend_run(run: Array, page_count: Array, inputs: Any, outputs: Any, scratch: Any) -> None:
        q_ref, cache_ref, pages_ref, offset_ref, _, end_ref, *first_refs = inputs
        q_smem, weights_smem, *tiles_smem, logsumexp_smem, q_barrier, tile_barriers = scratch
        head = jax.lax.div(jax.lax.axis_index("block"), blocks_per_head)
        first_column = jax.lax.rem(jax.lax.axis_index("block"), blocks_per_head) * value_columns
        offset = offset_ref[run]
        tile_count = jax.lax.div(page_count + tile_pages - 1, tile_pages)
        used_rows = pl.ds(0, copied_rows)
        copied_columns = [pl.ds(0, buffer_columns[0])]
        if blocks_per_head > 1:
            copied_columns.append(pl.ds(dim + first_column, value_columns))

        def fetch(tile: Any, stage: Any) -> None:
            """Start to copy a tile's pages into the buffer `stage`, if the run has that tile."""

            @pl.when(tile < tile_count)
            def _() -> None:
                # A short last tile repeats its last page, so that it holds no stale NaN.
                pages = [
                    pages_ref[offset + jnp.minimum(tile * tile_pages + index, page_count - 1)]
                    for index in range(tile_pages)
                ]
                for index, page in enumerate(pages):
                    tokens = pl.ds(index * page_tokens, page_tokens)
                    for columns, buffer in zip(copied_columns, tiles_smem, strict=True):
                        plgpu.copy_gmem_to_smem(
                            cache_ref.at[page, head, :, columns],
                            buffer.at[stage, tokens],
                            tile_barriers.at[stage],
                        )

        plgpu.copy_gmem_to_smem(q_ref.at[run, head], q_smem.at[used_rows], q_barrier)
        for stage in range(_STAGES):
            fetch(stage, stage)
        end = load(end_ref.at[run], row_layout)
        first = load(first_refs[0].at[run], row_layout) if first_refs else None
        plgpu.barrier_wait(q_barrier)

        def add_tile(tile: Array, state: Any) -> Any:
            parts, old_peak, total = state
            stage = jax.lax.rem(tile, _STAGES)
            plgpu.barrier_wait(tile_barriers.at[stage])
            keys = tiles_smem[0].at[stage, :, pl.ds(0, dim)]
            scores = product(q_smem, keys.transpose((1, 0)), tile_tokens)
            scores = soft_cap(scores * dim**-0.5, cap) * math.log2(math.e)
            column = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1)
            key_index = plgpu.layout_cast(column, matrix_layout) + tile * tile_tokens
            scores = jnp.where(key_index < across(end, tile_tokens), scores, MASKED)
            if first is not None:
                scores = jnp.where(key_index >= across(first, tile_tokens), scores, MASKED)
            peak = jnp.maximum(old_peak, scores.max(axis=1))
            weights = jnp.exp2(scores - across(peak, tile_tokens))
            decay = jnp.exp2(old_peak - peak)
            weights_smem[...] = weights.astype(q.dtype)
            plgpu.commit_smem()
            new_parts = []
            for index, part in enumerate(parts):
                columns = pl.ds(first_value + index * part_columns, part_columns)
                values = tiles_smem[-1].at[stage, :, columns]
                added = product(weights_smem, values, part_columns)
                new_parts.append(part * across(decay, part_columns) + added)
            plgpu.commit_smem()  # Every warp has now read the tile, so it may be replaced.
            fetch(tile + _STAGES, stage)
            return new_parts, peak, total * decay + weights.sum(axis=1)

        zeros = plgpu.layout_cast(jnp.zeros((MAX_ROWS, part_columns), jnp.float32), matrix_layout)
        empty = (
            [zeros] * (value_columns // part_columns),
            plgpu.layout_cast(jnp.full(MAX_ROWS, MASKED, jnp.float32), row_layout),
            plgpu.layout_cast(jnp.zeros(MAX_ROWS, jnp.float32), row_layout),
        )
        parts, peak, total = jax.lax.fori_loop(0, tile_count, add_tile, empty)

        # The queries are no longer needed, so the output leaves through their buffer.
        for index, part in enumerate(parts):
            normalised = part * across(1 / total, part_columns)
            q_smem[:, pl.ds(index * part_columns, part_columns)] = normalised.astype(q.dtype)
        logsumexp_smem[...] = peak * math.log(2) + jnp.log(total)
        plgpu.commit_smem()
        output_ref, logsumexp_ref = outputs
        # A copy reads contiguous memory, which half of the columns are only within 8 rows.
        rows_per_copy = copied_rows if blocks_per_head == 1 else _ROW_MULTIPLE
        for first_row in range(0, copied_rows, rows_per_copy):
            own_rows = pl.ds(first_row, rows_per_copy)
            plgpu.copy_smem_to_gmem(
                q_smem.at[own_rows, pl.ds(0, value_columns)],
                output_ref.at[run, head, own_rows, pl.ds(first_column, value_columns)],
            )

        @pl.when(first_column == 0)
        def _write_logsumexp() -> None:
            plgpu.copy_smem_to_gmem(logsumexp_smem.at[used_rows], logsumexp_ref.at[run, head])

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    bounds = [runs.end] if runs.first is None else [runs.end, runs.first]
    arguments = [
        jnp.pad(q, ((0, 0), (0, 0), (0, copied_rows - rows), (0, 0))),
        cache,
        runs.pages,
        runs.offset,
        runs.page_count,
        *(jnp.pad(bound, ((0, 0), (0, MAX_ROWS - rows))) for bound in bounds),
    ]

    def kernel(*refs: Any) -> None:
        inputs = refs[: len(arguments)]
        outputs = refs[len(arguments) : len(arguments) + 2]
        scratch = refs[len(arguments) + 2 :]
        run = jax.lax.axis_index("run")
        _, _, _, _, page_count_ref, *_ = inputs
        page_count = page_count_ref[run]
        pl.when(page_count > 0)(lambda: attend_run(run, page_count, inputs, outputs, scratch))

    swizzled = (plgpu.TilingTransform((8, tile_tokens)), plgpu.SwizzleTransform(2 * tile_tokens))
    output, logsumexp = plgpu.kernel(
        kernel,
        out_type=[
            jax.ShapeDtypeStruct((run_count, heads, copied_rows, dim), q.dtype),
            jax.ShapeDtypeStruct((run_count, heads, copied_rows), jnp.float32),
        ],
        scratch_types=[
            plgpu.SMEM((MAX_ROWS, dim), q.dtype, transforms=swizzled),
            plgpu.SMEM((MAX_ROWS, tile_tokens), q.dtype, transforms=swizzled),
            *(
                plgpu.SMEM((_STAGES, tile_tokens, columns), q.dtype, transforms=swizzled)
                for columns in buffer_columns
            ),
            plgpu.SMEM((MAX_ROWS,), jnp.float32),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=tile_pages * len(buffer_columns), num_barriers=_STAGES),
        ],
        grid=(run_count, heads * blocks_per_head),
        grid_names=("run", "block"),
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        interpret=interpret,
    )(*arguments)
    return Attended(output=output[:, :, :rows], logsumexp=logsumexp[:, :, :rows])
