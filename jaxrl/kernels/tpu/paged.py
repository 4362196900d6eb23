"""Paged attention for TPUs, as a Pallas kernel.

JAX's own paged kernels return no partial softmax, so with them every sample would read its prompt
again. Here the grid goes through the runs. Pages are copied a block at a time into one of two
buffers, and the next block, which may be the next run's, is on its way while this one is used.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from jaxrl.kernels.attention import SoftmaxState
from jaxrl.kernels.paged import Attended, Pages, Queries, Runs, masked_scores

LANES = 128
"""A key and a value together must be a multiple of this, or the cache would be padded."""

_BLOCK_BYTES = 2**20
_MAX_BLOCK_TOKENS = 512


def tpu_attention(q: Queries, cache: Pages, runs: Runs, cap: float | None) -> Attended:
    """The paged kernel for TPUs."""
    run_count, heads, rows, dim = q.shape
    page_tokens = cache.shape[2]
    page_bytes = heads * page_tokens * 2 * dim * cache.dtype.itemsize
    block_pages = max(1, min(_BLOCK_BYTES // page_bytes, _MAX_BLOCK_TOKENS // page_tokens))
    block_tokens = block_pages * page_tokens

    # The blocks of all runs are numbered in order, and use the two buffers in turn.
    run_blocks = pl.cdiv(runs.page_count, block_pages)
    blocks_before = jnp.cumsum(run_blocks) - run_blocks
    used = jnp.where(runs.page_count > 0, jnp.arange(run_count), run_count)
    next_run = jnp.append(jax.lax.cummin(used, reverse=True)[1:], run_count)
    scalars = [runs.pages, runs.offset, runs.page_count, blocks_before, next_run]
    bounds = [runs.end] if runs.first is None else [runs.end, runs.first]

    def kernel(*refs: Any) -> None:
        pages_ref, offset_ref, count_ref, before_ref, next_ref = refs[: len(scalars)]
        q_ref, cache_ref, end_ref, *first_refs = refs[len(scalars) : -4]
        output_ref, logsumexp_ref, buffers, semaphores = refs[-4:]
        run = pl.program_id(0)
        block_count = pl.cdiv(count_ref[run], block_pages)

        def each_copy(run: Array, block: Any, act: Callable[[Any], None]) -> None:
            """Call `act` on the copy of each page of a block, to start it or to wait for it."""
            buffer = (before_ref[run] + block) % 2
            first_page = block * block_pages

            @pl.loop(0, jnp.minimum(block_pages, count_ref[run] - first_page))
            def _(index: Array) -> None:
                page = pages_ref[offset_ref[run] + first_page + index]
                tokens = pl.ds(pl.multiple_of(index * page_tokens, page_tokens), page_tokens)
                target = buffers.at[buffer, :, tokens]
                act(pltpu.make_async_copy(cache_ref.at[page], target, semaphores.at[buffer]))

        @pl.when((block_count > 0) & (before_ref[run] == 0))
        def _() -> None:
            # A short block leaves a part of its buffer as it was, which must not be NaN.
            buffers[...] = jnp.zeros(buffers.shape, buffers.dtype)
            each_copy(run, 0, lambda copy: copy.start())

        def add_block(block: Array, state: SoftmaxState) -> SoftmaxState:
            is_last = block == block_count - 1
            prefetch_run = jnp.where(is_last, next_ref[run], run)
            prefetch_block = jnp.where(is_last, 0, block + 1)

            @pl.when(prefetch_run < run_count)
            def _() -> None:
                each_copy(prefetch_run, prefetch_block, lambda copy: copy.start())

            each_copy(run, block, lambda copy: copy.wait())
            keys_and_values = buffers[(before_ref[run] + block) % 2]
            column = jax.lax.broadcasted_iota(jnp.int32, (heads, rows, block_tokens), 2)
            key_index = block * block_tokens + column
            visible = key_index < end_ref[...]
            if first_refs:
                visible &= key_index >= first_refs[0][...]
            scores = masked_scores(q_ref[...], keys_and_values[..., :dim], visible, cap)
            return state.add(scores, keys_and_values[..., dim:])

        state = jax.lax.fori_loop(0, block_count, add_block, SoftmaxState.empty(q_ref.shape))
        output_ref[...] = (state.output / state.total).astype(q.dtype)
        logsumexp_ref[...] = state.peak + jnp.log(state.total)

    def one_run_spec(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda run, *_: (run, 0, 0, 0))

    output, logsumexp = pl.pallas_call(
        kernel,
        [
            jax.ShapeDtypeStruct(q.shape, q.dtype),
            jax.ShapeDtypeStruct((run_count, heads, rows, 1), jnp.float32),
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=(run_count,),
            in_specs=[
                one_run_spec(heads, rows, dim),
                pl.BlockSpec(memory_space=pl.ANY),
                *[one_run_spec(1, rows, 1)] * len(bounds),
            ],
            out_specs=[one_run_spec(heads, rows, dim), one_run_spec(heads, rows, 1)],
            scratch_shapes=[
                pltpu.VMEM((2, heads, block_tokens, 2 * dim), cache.dtype),
                pltpu.SemaphoreType.DMA((2,)),
            ],
        ),
        # A run starts the copies of the next, so the grid must go in order on one core.
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        name="paged_attention",
    )(*scalars, q, cache, *(bound[:, None, :, None] for bound in bounds))
    return Attended(output=output, logsumexp=logsumexp[..., 0])
