"""Packed attention for Hopper GPUs (H100, H200): flash attention over the visible tiles only.

The query heads that share keys are laid out as further queries, token by token. So the kernels see
one head of each, and a tile of queries spans few tokens, which wastes less at a sequence's ends.

The backward pass makes each tile's weights again from the saved log-sum-exp: once in a kernel that
owns queries, and once in one that owns keys. A single kernel would need atomic sums.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxrl.kernels.attention import MASKED, AttentionOptions, TreeMask
from jaxrl.kernels.gpu.alignment import Alignment
from jaxrl.kernels.gpu.sweep import ROWS, Pass, Side, Tile, Tiling, sweep
from jaxrl.kernels.tiles import Comparisons

HEAD_DIMS = (64, 128, 256)
SHORT_ROW = 8192
"""Longer rows take larger tiles."""

_WIDE_HEAD = 256
"""The gradients of such keys and values do not fit into the registers together."""
_LOG2_E = math.log2(math.e)

Heads = Float[Array, "rows kv_heads length dim"]


class Layout(NamedTuple):
    """How the kernels lay out a row: its width there, and the tiles of each pass."""

    width: int
    forward: Tiling
    queries: Tiling
    keys: Tiling
    """These two are the passes for the gradients."""

    @staticmethod
    def of(tokens: int, dim: int, is_long: bool | None = None) -> "Layout":
        """A long row takes the largest tiles that fit, which read the least for their work.

        A short row has short sequences. It takes the smallest tiles, and room to align them.
        """
        is_long = tokens > SHORT_ROW if is_long is None else is_long
        warpgroups = 2 if is_long else 1
        backward_warpgroups = warpgroups if dim < _WIDE_HEAD else 1
        block = warpgroups * ROWS
        gaps = 0 if is_long else tokens // 4
        return Layout(
            width=pl.cdiv(tokens + gaps, block) * block,
            forward=Tiling(
                owns_queries=True, warpgroups=warpgroups, columns=backward_warpgroups * ROWS
            ),
            queries=Tiling(owns_queries=True, warpgroups=backward_warpgroups, columns=ROWS),
            keys=Tiling(owns_queries=False, warpgroups=backward_warpgroups, columns=ROWS),
        )

    def arrange(
        self, mask: TreeMask, window: int | None, query_group: int
    ) -> tuple[Alignment, Comparisons]:
        """Where the tokens go, and the mask there, with a query for each head of the group."""
        alignment = Alignment.of(mask, ROWS, self.width)
        comparisons = Comparisons.of(jax.tree.map(alignment.spread, mask), window)
        return alignment, comparisons._replace(queries=comparisons.queries.repeat(query_group, -1))


class _Settings(NamedTuple):
    layout: Layout
    options: AttentionOptions
    interpret: Any


def hopper_packed_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: TreeMask,
    options: AttentionOptions,
    *,
    is_long: bool | None = None,
    interpret: Any = None,
) -> Float[Array, "rows tokens heads dim"]:
    """The packed kernel for Hopper GPUs.

    `is_long` overrules the choice of tiles. With `interpret`, it runs in Pallas's interpreter.
    """
    layout = Layout.of(q.shape[1], q.shape[-1], is_long)
    return _attend(_Settings(layout=layout, options=options, interpret=interpret), mask, q, k, v)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, mask: TreeMask, q: Array, k: Array, v: Array) -> Array:
    output, _ = _forward(settings, mask, q, k, v)
    return output


def _forward(settings: _Settings, tree: TreeMask, *inputs: Array) -> tuple[Array, Any]:
    layout, options, interpret = settings
    heads, kv_heads, _ = (x.shape[2] for x in inputs)
    alignment, mask = layout.arrange(tree, options.window, heads // kv_heads)
    q, k, v = (_by_head(x, alignment, kv_heads) for x in inputs)
    work = _softmax_pass(q.shape[-1], options.soft_cap)
    [output], [logsumexp] = sweep(work, layout.forward, Side([q]), Side([k, v]), mask, interpret)
    return _by_token(output, alignment), (alignment, mask, q, k, v, output, logsumexp)


def _backward(settings: _Settings, saved: Any, d_output: Array) -> tuple[Any, ...]:
    layout, options, interpret = settings
    alignment, mask, q, k, v, output, logsumexp = saved
    _, kv_heads, _, dim = k.shape
    d_output = _by_head(d_output, alignment, kv_heads)
    # For each query, the weighted mean of its weights' gradients. A softmax's gradient needs it.
    mean = (d_output.astype(jnp.float32) * output).sum(-1)
    queries = Side(matrices=[q, d_output], vectors=[logsumexp, mean])

    def gradients(tiling: Tiling, *names: str) -> list[Array]:
        work = _gradient_pass(dim, options.soft_cap, names)
        results = sweep(work, tiling, queries, Side([k, v]), mask, interpret)
        return [_by_token(x, alignment) for x in results.matrices]

    [dq] = gradients(layout.queries, "q")
    if dim < _WIDE_HEAD:
        dk, dv = gradients(layout.keys, "k", "v")
    else:
        [dk] = gradients(layout.keys, "k")
        [dv] = gradients(layout.keys, "v")
    return None, dq, dk, dv


_attend.defvjp(_forward, _backward)


def _by_head(
    x: Float[Array, "rows tokens heads dim"], alignment: Alignment, kv_heads: int
) -> Heads:
    rows, _, heads, dim = x.shape
    grouped = alignment.spread(x).reshape(rows, -1, kv_heads, heads // kv_heads, dim)
    return grouped.swapaxes(1, 2).reshape(rows, kv_heads, -1, dim)


def _by_token(x: Heads, alignment: Alignment) -> Float[Array, "rows tokens heads dim"]:
    rows, kv_heads, _, dim = x.shape
    width = alignment.source.shape[1]
    grouped = x.reshape(rows, kv_heads, width, -1, dim).swapaxes(1, 2)
    return alignment.collect(grouped.reshape(rows, width, -1, dim))


def _softmax_pass(dim: int, cap: float | None) -> Pass:
    """The online softmax. Its peaks, and the log-sum-exp that it returns, are in base 2."""

    def start() -> Any:
        return _filled((ROWS, dim), 0), _filled((ROWS,), MASKED), _filled((ROWS,), 0)

    def step(tile: Tile, state: Any) -> Any:
        output, old_peak, total = state
        [products] = _products(tile, 1)
        scores, scale = _scores(products, dim, cap)
        scores = tile.hide(scores)
        peak = jnp.maximum(old_peak, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - _across(peak, scores))
        decay = jnp.exp2(old_peak - peak)
        total = total * decay + weights.sum(axis=1)
        [output] = _add_products([output * _across(decay, output)], [weights], [tile.other[1]])
        return output, peak, total

    def finish(state: Any) -> Side:
        output, peak, total = state
        total = jnp.maximum(total, 0.5)  # It is 0 for padding, and at least about 1 otherwise.
        return Side(
            matrices=[output * _across(1 / total, output)],
            vectors=[peak + jnp.log(total) * _LOG2_E],
        )

    return Pass(
        name="packed_attention_forward",
        start=start,
        step=step,
        finish=finish,
        result_matrices=1,
        result_vectors=1,
    )


def _gradient_pass(dim: int, cap: float | None, names: Sequence[str]) -> Pass:
    """The gradients of the named inputs, which are all on the owned side.

    Queries and keys enter the scores alike, so one formula serves both. If keys are owned, every
    tile is the transpose.
    """
    needs_d_scores = set(names) != {"v"}

    def step(tile: Tile, sums: list[Array]) -> list[Array]:
        products, *d_weights = _products(tile, 1 + needs_d_scores)
        scores, scale = _scores(products, dim, cap)
        weights = jnp.exp2(tile.hide(scores) * scale - tile.vector(0))
        d_scores = weights
        if needs_d_scores:
            d_scores *= d_weights[0] - tile.vector(1)
            if cap:
                d_scores *= 1 - scores * scores
        lefts = [weights if name == "v" else d_scores for name in names]
        rights = [tile.other[1 if name == "v" else 0] for name in names]
        return _add_products(sums, lefts, rights)

    def finish(sums: list[Array]) -> Side:
        return Side(
            [x if name == "v" else x * dim**-0.5 for name, x in zip(names, sums, strict=True)]
        )

    return Pass(
        name=f"packed_attention_d{''.join(names)}",
        start=lambda: [_filled((ROWS, dim), 0) for _ in names],
        step=step,
        finish=finish,
        result_matrices=len(names),
    )


def _scores(products: Array, dim: int, cap: float | None) -> tuple[Array, float]:
    """The scores in base 2, as an array and a factor that can join a later addition for free."""
    if cap:
        return jnp.tanh(products * (dim**-0.5 / cap)), cap * _LOG2_E
    return products, dim**-0.5 * _LOG2_E


def _products(tile: Tile, count: int) -> list[Array]:
    """Each of the first `count` owned matrices, times the transpose of the other side's."""

    def multiply(*accumulators: Any) -> list[Array]:
        for accumulator, own, other in zip(accumulators, tile.own, tile.other, strict=False):
            plgpu.wgmma(accumulator, own, other.transpose((1, 0)))
        return [accumulator[...] for accumulator in accumulators]

    shape = (ROWS, tile.other[0].shape[0])
    return pl.run_scoped(multiply, *(plgpu.ACC(shape, jnp.float32) for _ in range(count)))


def _add_products(sums: list[Array], lefts: list[Array], rights: list[Any]) -> list[Array]:
    """Each sum plus `left @ right`, with `left` in registers and `right` in shared memory."""
    rounded = [left.astype(right.dtype) for left, right in zip(lefts, rights, strict=True)]

    def multiply(accumulators: list[Any]) -> None:
        for accumulator, left, right in zip(accumulators, rounded, rights, strict=True):
            plgpu.wgmma(accumulator, left, right)

    return pl.run_state(multiply)([plgpu.ACC.init(x) for x in sums])


def _filled(shape: tuple[int, ...], value: float) -> Array:
    layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _across(column: Array, like: Array) -> Array:
    """One value for each row, repeated across the columns of `like`."""
    return jax.lax.broadcast_in_dim(column, like.shape, [0])
