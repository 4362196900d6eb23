"""Packed attention in plain XLA that skips what no query sees.

Rows are cut into tiles of tokens. A tile of queries visits only the tiles of keys in which one of
its queries sees some key. CPUs use it, and so do GPUs for heads that no other kernel takes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.attention import MASKED, AttentionOptions, SoftmaxState, TreeMask, soft_cap
from jaxrl.kernels.costly import costly
from jaxrl.kernels.tiles import Comparisons, pad_tokens, to_front
from jaxrl.kernels.xla.attention import packed_attention

_CPU_TILE = 64
"""Such a tile fits into a core's cache."""
_FEWEST_TOKENS = 384
"""In a shorter row a CPU has too little to skip."""
_GPU_TILE = 512
"""The host drives the loop over the tiles, so each must keep a GPU busy for a while."""

T = TypeVar("T")
Tiles = Float[Array, "tiles kv_heads tokens dim"]


class _TileMask(NamedTuple):
    """The mask, tile by tile. The tiles of one row follow those of the row before."""

    tokens: Int[Array, "tiles 3 tokens"]
    """For each token: its index in its row, its position, and the end of its subtree."""
    key_tiles: Int[Array, "tiles tiles_of_a_row"]
    """The tiles of keys that a tile of queries sees are the first `key_tile_count` of these."""
    key_tile_count: Int[Array, " tiles"]


def cpu_tiled_attention(
    q: Array, k: Array, v: Array, mask: TreeMask, options: AttentionOptions
) -> Float[Array, "rows tokens heads dim"]:
    """The packed kernel for CPUs. Short rows go to the reference."""
    if q.shape[1] < _FEWEST_TOKENS:
        return packed_attention(q, k, v, mask, options)
    return tiled_attention(q, k, v, mask, options, _CPU_TILE)


def tiled_attention(
    q: Array, k: Array, v: Array, mask: TreeMask, options: AttentionOptions, tile: int = _GPU_TILE
) -> Float[Array, "rows tokens heads dim"]:
    """The packed kernel with tiles of up to `tile` tokens."""
    _, tokens, _, dim = q.shape
    tile = min(tile, tokens)
    q, k, v, mask = jax.tree.map(lambda x: pad_tokens(x, tile), (q, k, v, mask))
    tile_count = mask.positions.size // tile
    kv_heads = k.shape[2]

    def to_tiles(x: Array) -> Tiles:
        """Tiles in which the heads that share keys follow each other, as if they were tokens."""
        by_head = x.reshape(tile_count, tile, -1, dim).swapaxes(1, 2)
        return by_head.reshape(tile_count, kv_heads, -1, dim)

    tile_mask = _tile_mask(mask, options.window, tile)
    output = _attend(options, tile_mask, to_tiles(q), to_tiles(k), to_tiles(v))
    return output.reshape(tile_count, -1, tile, dim).swapaxes(1, 2).reshape(q.shape)[:, :tokens]


def _tile_mask(mask: TreeMask, window: int | None, tile: int) -> _TileMask:
    rows, tokens = mask.positions.shape
    row_tiles = tokens // tile
    index = jnp.tile(jnp.arange(tokens), (rows, 1))
    tile_sees = Comparisons.of(mask, window).tiles(tile, tile).visible.reshape(-1, row_tiles)
    tiles_of_row = jnp.arange(rows * row_tiles).reshape(rows, row_tiles).repeat(row_tiles, axis=0)
    by_tile = [x.reshape(-1, tile) for x in (index, mask.positions, mask.subtree_end)]
    return _TileMask(
        tokens=jnp.stack(by_tile, 1),
        key_tiles=to_front(tiles_of_row, tile_sees),
        key_tile_count=tile_sees.sum(1),
    )


def _get(array: Array, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(
        array, index, axis=0, keepdims=False, allow_negative_indices=False
    )


def _add(array: Array, index: Array, value: Array) -> Array:
    value += _get(array, index)
    return jax.lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def _fold_key_tiles(
    options: AttentionOptions,
    mask: _TileMask,
    query_mask: _TileMask,
    step: Callable[[Array, Array, T], T],
    start: T,
) -> T:
    """Fold `step(key_tile, visible, carry)` over the tiles of keys that one tile of queries sees.

    `query_mask` is that tile's entry of `mask`, and `visible` says which query sees which key.
    """
    index, position, _ = query_mask.tokens[..., None]

    def look_up(number: Any) -> tuple[Array, Array]:
        key_tile = _get(query_mask.key_tiles, number)
        key_index, key_position, subtree_end = _get(mask.tokens, key_tile)
        visible = (key_index <= index) & (index < subtree_end)
        if options.window:
            visible &= position - key_position < options.window
        return key_tile, visible

    # `visible` is made one turn early. In its own turn it would be fused with the exponential, and
    # that would not be vectorised.
    def turn(number: Array, state: tuple[tuple[Array, Array], T]) -> tuple[tuple[Array, Array], T]:
        (key_tile, visible), carry = state
        return look_up(number + 1), step(key_tile, visible, carry)

    _, result = jax.lax.fori_loop(0, query_mask.key_tile_count, turn, (look_up(0), start))
    return result


def _product(pattern: str, x: Array, y: Array) -> Array:
    return jnp.einsum(pattern, x, y, preferred_element_type=jnp.float32)


def _scores(options: AttentionOptions, q: Array, k: Array, visible: Array) -> Array:
    scores = _product("hqd,hkd->hqk", q, k) * q.shape[-1] ** -0.5
    by_head = soft_cap(scores, options.soft_cap).reshape(-1, *visible.shape)
    return jnp.where(visible, by_head, MASKED).reshape(scores.shape)


# JAX cannot differentiate a loop whose length is data, so the backward loop is written out.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: AttentionOptions, mask: _TileMask, q: Tiles, k: Tiles, v: Tiles) -> Tiles:
    output, _ = _forward(options, mask, q, k, v)
    return output


def _forward(
    options: AttentionOptions, mask: _TileMask, q: Tiles, k: Tiles, v: Tiles
) -> tuple[Tiles, Any]:
    def one_tile(inputs: tuple[_TileMask, Array]) -> tuple[Array, Array]:
        query_mask, queries = inputs

        def step(key_tile: Array, visible: Array, state: SoftmaxState) -> SoftmaxState:
            scores = _scores(options, queries, _get(k, key_tile), visible)
            return state.add(scores, _get(v, key_tile))

        state = _fold_key_tiles(options, mask, query_mask, step, SoftmaxState.empty(queries.shape))
        return (state.output / state.total).astype(q.dtype), state.peak + jnp.log(state.total)

    output, logsumexp = costly(jax.lax.map(one_tile, (mask, q)))
    return output, (mask, q, k, v, output, logsumexp)


def _backward(options: AttentionOptions, saved: Any, d_output: Tiles) -> tuple[Any, ...]:
    """Flash attention's backward pass, which makes each tile's softmax weights again."""
    mask, q, k, v, output, logsumexps = saved
    cap = options.soft_cap
    # For each query, the weighted mean of its weights' gradients. A softmax's gradient needs it.
    means = (d_output.astype(jnp.float32) * output).sum(-1, keepdims=True)

    # The gradients of keys and values are summed transposed, so that no scores are transposed.
    def one_tile(dk_and_dv: tuple[Array, Array], inputs: Any) -> tuple[tuple[Array, Array], Array]:
        query_mask, queries, d_out, logsumexp, mean = inputs
        queries_transposed = queries.mT
        d_out_transposed = d_out.mT

        def step(key_tile: Array, visible: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            dq, dk, dv = sums
            scores = _scores(options, queries, _get(k, key_tile), visible)
            weights = jnp.exp(scores - logsumexp)
            d_scores = weights * (_product("hqd,hkd->hqk", d_out, _get(v, key_tile)) - mean)
            if cap:
                d_scores *= 1 - (jnp.maximum(scores, -cap) / cap) ** 2
            dq += _product("hqk,hkd->hqd", d_scores, _get(k, key_tile))
            dk = _add(dk, key_tile, _product("hdq,hqk->hdk", queries_transposed, d_scores))
            dv = _add(dv, key_tile, _product("hdq,hqk->hdk", d_out_transposed, weights))
            return dq, dk, dv

        start: tuple[Array, ...] = (jnp.zeros(queries.shape, jnp.float32), *dk_and_dv)
        dq, dk, dv = _fold_key_tiles(options, mask, query_mask, step, start)
        return (dk, dv), dq

    zeros = jnp.zeros(k.mT.shape, jnp.float32)
    (dk, dv), dq = jax.lax.scan(one_tile, (zeros, zeros), (mask, q, d_output, logsumexps, means))
    scale = q.shape[-1] ** -0.5
    dq = scale * dq
    dk = scale * dk.mT
    dv = dv.mT
    return None, dq.astype(q.dtype), dk.astype(q.dtype), dv.astype(q.dtype)


_attend.defvjp(_forward, _backward)
