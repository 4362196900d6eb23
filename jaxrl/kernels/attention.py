"""The interface of the kernels for packed attention, which the trainer uses.

A packed row holds several prompts, each followed by all its responses. A prompt is stored once, and
a `PrefixMask` lets each of its responses see it. The reference kernel is in `xla/attention.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

MASKED = -1e30
"""The score of a hidden key. It is finite, so that a query that sees no key gives no NaN."""


class AttentionOptions(NamedTuple):
    """How a layer's attention departs from plain causal attention."""

    window: int | None = None
    """The sliding window: a token sees this many tokens, itself among them."""
    soft_cap: float | None = None

    def within(self, longest: int) -> "AttentionOptions":
        """These options for sequences of up to `longest` tokens: a window that wide is dropped."""
        if self.window is not None and self.window >= longest:
            return self._replace(window=None)
        return self


def soft_cap(scores: Array, cap: float | None) -> Array:
    """The scores, squeezed smoothly into the range from `-cap` to `cap` if there is a cap."""
    return cap * jnp.tanh(scores / cap) if cap else scores


class SoftmaxState(NamedTuple):
    """The running sums of an online softmax, which takes its keys a block at a time."""

    output: Float[Array, "*rows dim"]
    """The weighted sum of the values, not yet divided by `total`."""
    peak: Float[Array, "*rows 1"]
    """The largest score so far. Weights are relative to it, so that none overflows."""
    total: Float[Array, "*rows 1"]
    """The sum of the weights."""

    @staticmethod
    def empty(shape: tuple[int, ...]) -> "SoftmaxState":
        """The state before any key, for queries of this shape."""
        column = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return SoftmaxState(
            output=jnp.zeros(shape, jnp.float32), peak=column + MASKED, total=column + 1
        )

    def add(
        self, scores: Float[Array, "*rows keys"], values: Float[Array, "*batch keys dim"]
    ) -> "SoftmaxState":
        """The state after one more block of keys."""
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
    """For each token of a row, where its segment and its prompt lie in the row.

    Ends are exclusive. The prefix of a prompt's own tokens is empty.
    """

    start: Array
    end: Array
    prefix_start: Array
    prefix_end: Array

    def positions(self, index: Array) -> Array:
        """Each token's position in its own sequence, given its `index` in the row."""
        return index - self.start + self.prefix_end - self.prefix_start


class PrefixMask(NamedTuple):
    """The attention mask of packed rows.

    A segment is a prompt or a response. A token sees the earlier tokens of its own segment and of
    its parent segment. A prompt is its own parent, and its responses follow it. Padding is segment
    0: no token sees it, and its own output means nothing.
    """

    segment: Int[Array, "rows tokens"]
    parent: Int[Array, "rows tokens"]

    def spans(self) -> Spans:
        """The spans of a mask that has a single row. Use `jax.vmap` for several."""
        index = jnp.arange(len(self.segment))

        def starts(ids: Array) -> Array:
            """For each token, where its stretch of equal ids begins."""
            return jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1), index, 0))

        is_prompt = self.segment == self.parent
        group_start = starts(self.parent)
        prompt_end = jax.lax.cummax(jnp.where(is_prompt, index + 1, group_start))
        end = len(index) - starts(self.segment[::-1])[::-1]
        prefix_end = jnp.where(is_prompt, group_start, prompt_end)
        return Spans(
            start=starts(self.segment), end=end, prefix_start=group_start, prefix_end=prefix_end
        )


PackedAttention = Callable[[Array, Array, Array, PrefixMask, AttentionOptions], Array]
"""A kernel. Its queries, keys, values and output have the shape [rows, tokens, heads, dim]."""
