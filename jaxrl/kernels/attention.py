"""The interface of the kernels for packed attention, which the trainer uses.

A packed row holds a forest of token prefixes. Each prefix is stored once, and a `TreeMask` lets all
that follows it see it. The reference kernel is in `xla/attention.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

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


class TreeMask(NamedTuple):
    """The attention mask of rows that hold forests, depth first.

    A token sees itself and its ancestors. So the query at index i sees the key at index j if
    `j <= i < subtree_end[j]`. Padding comes last in a row. No token sees it, and its own output
    means nothing. Both arrays are int32, and their axes are rows and tokens.
    """

    positions: Any
    """Each token's position in its own sequence, which is its depth in the tree."""
    subtree_end: Any
    """The index after a token's last descendant; 0 for padding."""


PackedAttention = Callable[[Array, Array, Array, TreeMask, AttentionOptions], Array]
"""A kernel. Its queries, keys, values and output have the shape [rows, tokens, heads, dim]."""
