"""Attention over packed rows, in which a prompt stands once and all its responses see it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

MASKED = -1e30
DENSE_TOKENS = 1024
"""Longer rows are done a block of queries at a time, so that memory stays linear."""
_BLOCK_TOKENS = 256


class AttentionOptions(NamedTuple):
    """How a layer's attention departs from the plain causal kind."""

    window: int | None = None
    """A token sees this many, itself among them."""
    soft_cap: float | None = None

    def within(self, longest: int) -> "AttentionOptions":
        """Without a window that no sequence is long enough to notice."""
        return self._replace(window=None) if (self.window or 0) >= longest else self


def soft_cap(scores: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(scores / cap) if cap else scores


class SoftmaxState(NamedTuple):
    """A softmax attention that takes its keys a block at a time, not yet divided by its total."""

    output: Float[Array, "*rows dim"]
    peak: Float[Array, "*rows 1"]
    total: Float[Array, "*rows 1"]

    @staticmethod
    def empty(shape: tuple[int, ...]) -> "SoftmaxState":
        column = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return SoftmaxState(
            output=jnp.zeros(shape, jnp.float32), peak=column + MASKED, total=column + 1
        )

    def add(
        self, scores: Float[Array, "*rows keys"], values: Float[Array, "*batch keys dim"]
    ) -> "SoftmaxState":
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - peak)
        decay = jnp.exp(self.peak - peak)
        output = jnp.einsum(
            "...qk,...kd->...qd",
            weights.astype(values.dtype),
            values,
            preferred_element_type=jnp.float32,
        )
        return SoftmaxState(
            output=decay * self.output + output,
            peak=peak,
            total=decay * self.total + weights.sum(-1, keepdims=True),
        )


class Spans(NamedTuple):
    """For each token of a row, where its segment lies, and the prompt that goes before it."""

    start: Array
    end: Array
    prefix_start: Array
    prefix_end: Array


class PrefixMask(NamedTuple):
    """A token sees the earlier tokens of its own segment and of its parent segment.

    A prompt is its own parent, and its responses follow it. Padding is segment 0: no token sees
    it, and its own output means nothing.
    """

    segment: Int[Array, "rows tokens"]
    parent: Int[Array, "rows tokens"]

    def spans(self) -> Spans:
        """Of a single row."""
        index = jnp.arange(len(self.segment))

        def starts(ids: Array) -> Array:
            return jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1), index, 0))

        is_prompt, group_start = self.segment == self.parent, starts(self.parent)
        prompt_end = jax.lax.cummax(jnp.where(is_prompt, index + 1, group_start))
        end = len(index) - starts(self.segment[::-1])[::-1]
        prefix_end = jnp.where(is_prompt, group_start, prompt_end)
        return Spans(starts(self.segment), end, group_start, prefix_end)


def tree_attention(
    q: Float[Array, "rows tokens heads dim"],
    k: Float[Array, "rows tokens kv_heads dim"],
    v: Float[Array, "rows tokens kv_heads dim"],
    tree: PrefixMask,
    sight: AttentionOptions,
) -> Float[Array, "rows tokens heads dim"]:
    rows, tokens, _, dim = q.shape
    keys, spans = tree.segment[:, None, :], jax.vmap(PrefixMask.spans)(tree)
    positions = jnp.arange(tokens) - spans.start + spans.prefix_end - spans.prefix_start

    def attend(start: int | Array, size: int) -> Array:
        queries, position, own, parent = (
            jax.lax.dynamic_slice_in_dim(x, start, size, axis=1) for x in (q, positions, *tree)
        )
        visible = (keys == own[..., None]) | (keys == parent[..., None])
        visible &= jnp.arange(tokens) <= (start + jnp.arange(size))[:, None]
        if sight.window:
            visible &= position[..., None] - positions[:, None, :] < sight.window
        queries = queries.reshape(rows, size, k.shape[2], -1, dim)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", queries, k, preferred_element_type=jnp.float32)
        scores = soft_cap(scores * dim**-0.5, sight.soft_cap)
        weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, MASKED))
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v)

    if tokens <= DENSE_TOKENS:
        return attend(0, tokens).reshape(q.shape)
    size = math.gcd(tokens, _BLOCK_TOKENS)
    block = jax.checkpoint(lambda start: attend(start, size))
    return jnp.moveaxis(jax.lax.map(block, jnp.arange(0, tokens, size)), 0, 1).reshape(q.shape)
