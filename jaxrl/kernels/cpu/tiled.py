"""Tree attention for CPUs: tile by tile, in the cache, and only where some query sees some key."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.attention import (
    MASKED,
    AttentionOptions,
    PrefixMask,
    SoftmaxState,
    soft_cap,
    tree_attention,
)

_TILE = 64
_FEWEST_TOKENS = 384
"""In a shorter row there is too little to skip."""

T = TypeVar("T")
Tiles = Float[Array, "tiles kv_heads tokens dim"]


class _Map(NamedTuple):
    """The rows' tiles, one row after another."""

    tokens: Int[Array, "tiles 4 tokens"]
    """Each one's place in its row, position, segment and parent."""
    seen: Int[Array, "tiles tiles_of_a_row"]
    """The tiles of keys that a tile of queries sees: the first `seen_count` of these."""
    seen_count: Int[Array, " tiles"]


def tiled_attention(
    q: Array, k: Array, v: Array, tree: PrefixMask, sight: AttentionOptions
) -> Float[Array, "rows tokens heads dim"]:
    rows, tokens, _, dim = q.shape
    if tokens % _TILE or tokens < _FEWEST_TOKENS:
        return tree_attention(q, k, v, tree, sight)
    count, kv_heads = rows * tokens // _TILE, k.shape[2]

    def tiles(x: Array) -> Tiles:
        """The heads that share keys follow each other, as if they were more tokens."""
        return x.reshape(count, _TILE, -1, dim).swapaxes(1, 2).reshape(count, kv_heads, -1, dim)

    output = _attend(sight, _map(tree), tiles(q), tiles(k), tiles(v))
    return output.reshape(count, -1, _TILE, dim).swapaxes(1, 2).reshape(q.shape)


def _map(tree: PrefixMask) -> _Map:
    rows, tokens = tree.segment.shape
    spans, index = jax.vmap(PrefixMask.spans)(tree), jnp.tile(jnp.arange(tokens), (rows, 1))
    position = index - spans.start + spans.prefix_end - spans.prefix_start
    starts = jnp.arange(0, tokens, _TILE)

    def meets(first: Array, end: Array) -> Array:
        return jnp.maximum(first[..., None], starts) < jnp.minimum(end[..., None], starts + _TILE)

    sees = meets(spans.start, index + 1) | meets(spans.prefix_start, spans.prefix_end)
    sees = (sees & (tree.segment[..., None] > 0)).reshape(-1, _TILE, len(starts)).any(1)
    first_of_row = jnp.arange(len(sees)) // len(starts) * len(starts)
    seen = first_of_row[:, None] + jnp.argsort(~sees, axis=1)
    by_tile = [x.reshape(-1, _TILE) for x in (index, position, *tree)]
    return _Map(jnp.stack(by_tile, 1), seen, sees.sum(1))


def _get(array: Array, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)


def _add(array: Array, index: Array, value: Array) -> Array:
    value += _get(array, index)
    return jax.lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def _over_seen(
    sight: AttentionOptions, at: _Map, here: _Map, step: Callable[[Array, Array, T], T], start: T
) -> T:
    """Give `step` each tile of keys that the queries `here` see, and which query sees which key."""
    index, position, segment, parent = here.tokens[..., None]

    def nth(n: Any) -> tuple[Array, Array]:
        j = _get(here.seen, n)
        key_index, key_position, key_segment, _ = _get(at.tokens, j)
        visible = ((key_segment == segment) | (key_segment == parent)) & (key_index <= index)
        if sight.window:
            visible &= position - key_position < sight.window
        return j, visible

    # A mask is made one turn early. In its own turn it would be fused with the exponential, and
    # that would not be vectorised.
    def turn(n: Array, state: tuple[tuple[Array, Array], T]) -> tuple[tuple[Array, Array], T]:
        return nth(n + 1), step(*state[0], state[1])

    return jax.lax.fori_loop(0, here.seen_count, turn, (nth(0), start))[1]


def _product(pattern: str, x: Array, y: Array) -> Array:
    return jnp.einsum(pattern, x, y, preferred_element_type=jnp.float32)


def _scores(sight: AttentionOptions, q: Array, k: Array, visible: Array) -> Array:
    scores = _product("hqd,hkd->hqk", q, k) * q.shape[-1] ** -0.5
    by_head = soft_cap(scores, sight.soft_cap).reshape(-1, _TILE, _TILE)
    return jnp.where(visible, by_head, MASKED).reshape(scores.shape)


# JAX cannot differentiate a loop whose length is data, so the backward loop is written out.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(sight: AttentionOptions, at: _Map, q: Tiles, k: Tiles, v: Tiles) -> Tiles:
    return _forward(sight, at, q, k, v)[0]


def _forward(sight: AttentionOptions, at: _Map, q: Tiles, k: Tiles, v: Tiles) -> tuple[Tiles, Any]:
    def one_tile(inputs: tuple[_Map, Array]) -> tuple[Array, Array]:
        here, queries = inputs

        def step(j: Array, visible: Array, so_far: SoftmaxState) -> SoftmaxState:
            return so_far.add(_scores(sight, queries, _get(k, j), visible), _get(v, j))

        output, peak, total = _over_seen(sight, at, here, step, SoftmaxState.empty(queries.shape))
        return (output / total).astype(q.dtype), peak + jnp.log(total)

    output, log_total = jax.lax.map(one_tile, (at, q))
    return output, (at, q, k, v, output, log_total)


def _backward(sight: AttentionOptions, saved: Any, d_output: Tiles) -> tuple[Any, ...]:
    at, q, k, v, output, log_total = saved
    means = (d_output.astype(jnp.float32) * output).sum(-1, keepdims=True)

    def one_tile(sums: list[Array], inputs: Any) -> tuple[list[Array], Array]:
        here, queries, d_out, offset, mean = inputs
        # The gradients of keys and values are summed turned, so that no scores have to turn.
        queries_turned, d_out_turned = queries.mT, d_out.mT

        def step(j: Array, visible: Array, sums: list[Array]) -> list[Array]:
            scores = _scores(sight, queries, _get(k, j), visible)
            weights = jnp.exp(scores - offset)
            d_scores = weights * (_product("hqd,hkd->hqk", d_out, _get(v, j)) - mean)
            if cap := sight.soft_cap:
                d_scores *= 1 - (jnp.maximum(scores, -cap) / cap) ** 2
            return [
                sums[0] + _product("hqk,hkd->hqd", d_scores, _get(k, j)),
                _add(sums[1], j, _product("hdq,hqk->hdk", queries_turned, d_scores)),
                _add(sums[2], j, _product("hdq,hqk->hdk", d_out_turned, weights)),
            ]

        start = [jnp.zeros(queries.shape, jnp.float32), *sums]
        dq, *sums = _over_seen(sight, at, here, step, start)
        return sums, dq

    zeros, scale = [jnp.zeros(k.mT.shape, jnp.float32)] * 2, q.shape[-1] ** -0.5
    (dk, dv), dq = jax.lax.scan(one_tile, zeros, (at, q, d_output, log_total, means))
    return None, *(x.astype(q.dtype) for x in (scale * dq, scale * dk.mT, dv.mT))


_attend.defvjp(_forward, _backward)
