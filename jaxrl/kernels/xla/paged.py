"""Paged attention in plain XLA: the reference kernel, and one that loops over the pages."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxrl.kernels.attention import MASKED, SoftmaxState
from jaxrl.kernels.paged import Attended, Pages, Queries, Runs, masked_scores

_REFERENCE_BLOCK_PAGES = 8


def _finish(state: SoftmaxState, dtype: jax.typing.DTypeLike) -> Attended:
    """The result of an online softmax that has taken all its keys."""
    return Attended(
        output=(state.output / state.total).astype(dtype),
        logsumexp=(state.peak + jnp.log(state.total))[..., 0],
    )


def _read(array: Array, index: Any) -> Array:
    """Index without the arithmetic for negative indices, which each layer would compile again."""
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _add_pages(
    state: SoftmaxState,
    q: Queries,
    cache: Pages,
    runs: Runs,
    first_page: Int[Array, " runs"],
    block_pages: int,
    cap: float | None,
) -> SoftmaxState:
    """The state after `block_pages` more pages of each run, from its `first_page` on."""
    _, heads, page_tokens, _ = cache.shape
    dim = q.shape[-1]
    wanted = first_page[:, None] + jnp.arange(block_pages)
    listed = runs.offset[:, None] + jnp.minimum(wanted, runs.page_count[:, None] - 1)
    page = _read(runs.pages, listed)[:, None, :]
    head = jnp.arange(heads)[:, None]
    block_tokens = block_pages * page_tokens
    block_shape = (len(q), heads, block_tokens, dim)
    keys = _read(cache, np.s_[page, head, :, :dim]).reshape(block_shape)
    values = _read(cache, np.s_[page, head, :, dim:]).reshape(block_shape)

    key_index = first_page[:, None, None] * page_tokens + jnp.arange(block_tokens)
    visible = key_index < runs.end[..., None]
    if runs.first is not None:
        visible &= key_index >= runs.first[..., None]
    # What has never been written may be NaN, which a weight of 0 would not remove.
    is_written = key_index < runs.end.max(axis=1)[:, None, None]
    values = jnp.where(is_written[..., None], values, 0)
    return state.add(masked_scores(q, keys, visible[:, None], cap), values)


def _select(runs: Runs, take: Callable[[Array], Array]) -> Runs:
    """Some of the runs: `take` picks them from each field that has an entry per run."""
    return Runs(
        pages=runs.pages,
        offset=take(runs.offset),
        page_count=take(runs.page_count),
        end=take(runs.end),
        first=None if runs.first is None else take(runs.first),
    )


def reference_attention(q: Queries, cache: Pages, runs: Runs, cap: float | None) -> Attended:
    """The reference kernel.

    It has no loop that can end early, because on a GPU the host would have to drive that loop.
    All runs are cut into blocks of equal size. The work follows the length of `runs.pages`, in
    which no two runs may overlap. A list that is longer than the pool is copied in parts.
    """
    run_blocks = -(-runs.page_count // _REFERENCE_BLOCK_PAGES)
    run_ends = jnp.cumsum(run_blocks)
    parts = math.ceil(len(runs.pages) / len(cache))
    block_count = len(runs.pages) // _REFERENCE_BLOCK_PAGES + len(q)
    block = jnp.arange(parts * math.ceil(block_count / parts))
    # `belongs` has a row for each run and a column for each block.
    belongs = (block >= (run_ends - run_blocks)[:, None]) & (block < run_ends[:, None])
    owner = belongs.argmax(axis=0)
    first_page = (block - (run_ends - run_blocks)[owner]) * _REFERENCE_BLOCK_PAGES

    def attend_blocks(owner: Array, first_page: Array) -> Attended:
        block_q = q[owner]
        block_runs = _select(runs, lambda field: field[owner])
        state = SoftmaxState.empty(block_q.shape)
        state = _add_pages(
            state, block_q, cache, block_runs, first_page, _REFERENCE_BLOCK_PAGES, cap
        )
        return _finish(state, jnp.float32)

    if parts == 1:
        blocks = attend_blocks(owner, first_page)
    else:
        by_part = (owner.reshape(parts, -1), first_page.reshape(parts, -1))
        blocks = jax.lax.map(lambda part: attend_blocks(*part), by_part)
        blocks = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), blocks)

    # A product with the matrix `belongs` adds in a fixed order, which a GPU's scatter does not.
    peak = jnp.where(belongs[..., None, None], blocks.logsumexp, MASKED).max(axis=1)
    weights = jnp.exp(jnp.minimum(blocks.logsumexp - peak[owner], 0))[..., None]

    def sum_by_run(values: Array) -> Array:
        return jnp.tensordot(
            belongs.astype(values.dtype), values, 1, preferred_element_type=jnp.float32
        )

    state = SoftmaxState(
        output=sum_by_run((weights * blocks.output).astype(q.dtype)),
        peak=peak[..., None],
        total=sum_by_run(weights),
    )
    return _finish(state, q.dtype)


def looped_attention(
    q: Queries,
    cache: Pages,
    runs: Runs,
    cap: float | None,
    *,
    batch_runs: int | None = None,
    block_tokens: int = 256,
) -> Attended:
    """A kernel that takes `batch_runs` runs at a time through their pages, a block at a time.

    A batch goes on until its longest run ends, so runs of like length should be neighbours.
    """
    batch_runs = min(batch_runs or len(q), len(q))
    block_pages = max(1, block_tokens // cache.shape[2])

    def attend_batch(number: Array, results: Attended) -> Attended:
        start = jnp.minimum(number * batch_runs, len(q) - batch_runs)

        def take(array: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(
                array, start, batch_runs, allow_negative_indices=False
            )

        batch = _select(runs, take)
        batch_q = take(q)

        def add_block(block: Array, state: SoftmaxState) -> SoftmaxState:
            first_page = jnp.full(batch_runs, block * block_pages)
            return _add_pages(state, batch_q, cache, batch, first_page, block_pages, cap)

        blocks = jax.lax.div(batch.page_count.max() + block_pages - 1, block_pages)
        state = jax.lax.fori_loop(0, blocks, add_block, SoftmaxState.empty(batch_q.shape))
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            _finish(state, q.dtype),
        )

    results = Attended(output=jnp.zeros_like(q), logsumexp=jnp.zeros(q.shape[:-1], jnp.float32))
    if batch_runs == len(q):
        return attend_batch(jnp.int32(0), results)
    used_runs = jnp.where(runs.page_count > 0, jnp.arange(len(q)) + 1, 0).max()
    return jax.lax.fori_loop(0, -(-used_runs // batch_runs), attend_batch, results)
