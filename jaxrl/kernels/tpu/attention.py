"""Packed attention for TPUs: flash attention over the visible tiles only, as Pallas kernels.

JAX's splash attention would need a mask that is quadratic in the row, because its mask function
gets a number for each query but none for each key, and a forest needs one.

The backward pass makes each tile's weights again from the saved log-sum-exp: once in a kernel that
owns queries, and once in one that owns keys.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.kernels.attention import MASKED, AttentionOptions, SoftmaxState, TreeMask, soft_cap
from jaxrl.kernels.tiles import Comparisons, pad_tokens
from jaxrl.kernels.tpu.sweep import Inputs, Pass, Tiling, sweep

SHORT_ROW = 8192
"""Longer rows take larger tiles."""

_LANES = 128
_WIDE_HEAD = 256
"""Wider heads take the small blocks in any row, so that their buffers are no larger than its."""

Heads = Float[Array, "heads tokens dim"]


def choose_tiling(row_tokens: int, query_group: int, dim: int) -> Tiling:
    """A short row has short sequences, which small blocks fit better.

    Each step of the grid has a fixed cost, so with small blocks it takes several heads.
    """
    if dim <= _WIDE_HEAD and row_tokens > SHORT_ROW:
        return Tiling(tokens=512, heads=1)
    most_heads = 4 if dim <= _WIDE_HEAD else 1
    heads = max(x for x in range(1, most_heads + 1) if query_group % x == 0)
    return Tiling(tokens=_LANES if row_tokens <= _LANES else 256, heads=heads)


def wide_row_tokens(dim: int) -> int:
    """A round width of row whose list of tiles still fits into scalar memory."""
    return 2**18 if dim <= _WIDE_HEAD else 2**17


def tpu_packed_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: TreeMask,
    options: AttentionOptions,
    *,
    tiling: Tiling | None = None,
) -> Float[Array, "rows tokens heads dim"]:
    """The packed kernel for TPUs."""
    rows, tokens, heads, dim = q.shape
    tiling = tiling or choose_tiling(tokens, heads // k.shape[2], dim)
    q, k, v, mask = jax.tree.map(lambda x: pad_tokens(x, tiling.tokens), (q, k, v, mask))
    by_head = (x.reshape(-1, *x.shape[2:]).swapaxes(0, 1) for x in (q, k, v))
    output = _attend(tiling, options.soft_cap, Comparisons.of(mask, options.window), *by_head)
    return output.swapaxes(0, 1).reshape(rows, -1, heads, dim)[:, :tokens]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    tiling: Tiling, cap: float | None, mask: Comparisons, q: Heads, k: Heads, v: Heads
) -> Heads:
    output, _ = _forward(tiling, cap, mask, q, k, v)
    return output


def _forward(
    tiling: Tiling, cap: float | None, mask: Comparisons, q: Heads, k: Heads, v: Heads
) -> tuple[Heads, Any]:
    output, logsumexp = sweep(_softmax_pass(q, cap), tiling, Inputs([q], [k, v]), mask)
    return output, (mask, q, k, v, output, logsumexp[..., 0])


def _backward(tiling: Tiling, cap: float | None, saved: Any, d_output: Heads) -> tuple[Any, ...]:
    mask, q, k, v, output, logsumexp = saved
    # For each query, the weighted mean of its weights' gradients. A softmax's gradient needs it.
    mean = (d_output.astype(jnp.float32) * output).sum(-1)
    inputs = Inputs(queries=[q, d_output], keys=[k, v], vectors=[logsumexp, mean])
    [dq] = sweep(_gradient_pass(q, cap, owns_queries=True), tiling, inputs, mask)
    dk, dv = sweep(_gradient_pass(q, cap, owns_queries=False), tiling, inputs, mask)
    return None, dq, dk, dv


_attend.defvjp(_forward, _backward)


def _softmax_pass(q: Heads, cap: float | None) -> Pass:
    dim = q.shape[-1]

    def add(blocks: Inputs, visible: Array | None, sums: Sequence[Any]) -> None:
        [queries] = blocks.queries
        keys, values = blocks.keys
        for head in range(queries.shape[0]):
            scores = soft_cap(_times_transposed(queries[head], keys[0]) * dim**-0.5, cap)
            if visible is not None:
                scores = jnp.where(visible, scores, MASKED)
            state = SoftmaxState(*(ref[head] for ref in sums)).add(scores, values[0])
            for ref, value in zip(sums, state, strict=True):
                ref[head] = value

    def finish(sums: Sequence[Array]) -> list[Array]:
        state = SoftmaxState(*sums)
        return [state.output / state.total, state.peak + jnp.log(state.total)]

    return Pass(
        name="packed_attention_forward",
        owns_queries=True,
        sums=[(dim, 0), (1, MASKED), (1, 0)],
        add=add,
        finish=finish,
        results=[(dim, q.dtype), (1, jnp.float32)],
    )


def _gradient_pass(q: Heads, cap: float | None, *, owns_queries: bool) -> Pass:
    """The gradient of the queries, or those of the keys and the values.

    Queries and keys enter the scores alike, so one formula serves both. If keys are owned, every
    tile is the transpose.
    """
    dim = q.shape[-1]
    count = 1 if owns_queries else 2

    def add(blocks: Inputs, visible: Array | None, sums: Sequence[Any]) -> None:
        keys = [ref[0] for ref in blocks.keys]
        for head in range(blocks.queries[0].shape[0]):
            queries = [ref[head] for ref in blocks.queries]
            logsumexp, mean = (ref[head] for ref in blocks.vectors)
            own, other = (queries, keys) if owns_queries else (keys, queries)
            scores = soft_cap(_times_transposed(own[0], other[0]) * dim**-0.5, cap)
            weights = jnp.exp(scores - logsumexp)
            if visible is not None:
                weights = jnp.where(visible, weights, 0)
            d_scores = weights * (_times_transposed(own[1], other[1]) - mean)
            if cap:
                d_scores *= 1 - jnp.square(scores / cap)
            for ref, left, right in zip(sums, (d_scores, weights), other, strict=False):
                added = jnp.dot(left.astype(q.dtype), right, preferred_element_type=jnp.float32)
                ref[head if owns_queries else 0] += added

    return Pass(
        name="packed_attention_dq" if owns_queries else "packed_attention_dkv",
        owns_queries=owns_queries,
        sums=[(dim, 0)] * count,
        add=add,
        finish=lambda sums: [sums[0] * dim**-0.5, *sums[1:]],
        results=[(dim, q.dtype)] * count,
    )


def _times_transposed(left: Array, right: Array) -> Array:
    return jnp.einsum("ad,bd->ab", left, right, preferred_element_type=jnp.float32)
