"""Packed attention from a kernel that knows only plain causal rows, as cuDNN's does.

Each leaf is gathered, behind its ancestors, into a sequence of its own, which repeats a shared
prefix's attention. Sequences are sorted into widths and run at most a row's worth at a time, so
memory does not depend on how many there are.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.attention import AttentionOptions, TreeMask
from jaxrl.kernels.tiles import pad_tokens, to_front

Causal = Callable[[Int[Array, " sequences"], Array, Array, Array], Array]
"""Causal attention, given the lengths and arrays of the shape [sequences, width, heads, dim]."""

_NARROWEST = 256
"""The widths are the whole row, half of it, a quarter, and so on down to about this."""
_WIDTH_MULTIPLE = 128
_MOST_SEQUENCES = 32
"""Each sequence of a batch searches its whole row for its tokens."""


def cudnn_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: TreeMask,
    options: AttentionOptions,
    *,
    implementation: Any = "cudnn",
) -> Float[Array, "rows tokens heads dim"]:
    """Packed attention by `jax.nn.dot_product_attention`, which has no soft cap."""

    def causal(lengths: Array, *inputs: Array) -> Array:
        attend = functools.partial(
            jax.nn.dot_product_attention, *inputs, is_causal=True, implementation=implementation
        )
        if options.window:
            return attend(local_window_size=(options.window - 1, 0))
        return attend(query_seq_lengths=lengths, key_value_seq_lengths=lengths)

    flat = (x.reshape(-1, *x.shape[2:]) for x in (q, k, v))
    return _attend(causal, mask, *flat).reshape(q.shape)


def _fold_batches(mask: TreeMask, step: Callable[[Array, Array, Any], Any], carry: Any) -> Any:
    """Fold `step(source, target, carry)` over batches of sequences.

    `source` and `target` are [sequences, width] indices into the flattened rows: the tokens to
    read, and those whose output this batch gives. An index past the end stands for no token.
    """
    rows, tokens = mask.positions.shape
    token_count = rows * tokens
    no_token = token_count
    index = jnp.arange(tokens)
    # A sequence is known by its leaf. All other tokens have the length 0.
    is_leaf = mask.subtree_end == index + 1
    lengths = jnp.where(is_leaf, mask.positions + 1, 0).ravel()
    leaves_before = is_leaf.cumsum(axis=1) - is_leaf
    longest_first = jnp.argsort(-lengths)

    def fold_width(width: int, first_rank: Array, end_rank: Array, carry: Any) -> Any:
        """Fold over the sequences from `first_rank` to `end_rank` of `longest_first`."""
        size = min(max(1, token_count // width), _MOST_SEQUENCES)

        def batch(number: Array, carry: Any) -> Any:
            rank: Int[Array, "size 1"] = first_rank + number * size + jnp.arange(size)[:, None]
            leaf = longest_first[jnp.minimum(rank, token_count - 1)]
            row, column = jnp.divmod(leaf, tokens)
            is_ancestor = (index <= column) & (column < mask.subtree_end[row[:, 0]])
            is_ancestor &= rank < end_rank
            found = to_front(jnp.where(is_ancestor, index + 1, 0), is_ancestor)
            found = pad_tokens(found, _WIDTH_MULTIPLE)[:, :width] - 1
            source = jnp.where(found >= 0, row * tokens + found, no_token)
            is_own = leaves_before[row, found] == leaves_before[row, column]
            target = jnp.where(is_own, source, no_token)
            return step(source, target, carry)

        batch_count = -((first_rank - end_rank) // size)  # rounded up
        return jax.lax.fori_loop(0, batch_count, batch, carry)

    widths = {
        math.ceil(tokens / 2**halvings / _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
        for halvings in range(1 + ((tokens - 1) // _NARROWEST).bit_length())
    }
    for narrower, width in itertools.pairwise([0, *sorted(widths)]):
        carry = fold_width(width, (lengths > width).sum(), (lengths > narrower).sum(), carry)
    return carry


def _read(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="fill", fill_value=0)


def _lengths(source: Array, no_token: int) -> Array:
    """An unused place in a batch counts as one token, so that cuDNN gets no empty sequence."""
    return jnp.maximum((source != no_token).sum(axis=1, dtype=jnp.int32), 1)


# JAX cannot differentiate a loop whose length is data, so the backward loop is written out.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(causal: Causal, mask: TreeMask, q: Array, k: Array, v: Array) -> Array:
    def step(source: Array, target: Array, output: Array) -> Array:
        attended = causal(_lengths(source, len(q)), *(_read(x, source) for x in (q, k, v)))
        return output.at[target].set(attended, mode="drop")

    return _fold_batches(mask, step, jnp.zeros_like(q))


def _forward(causal: Causal, *inputs: Any) -> tuple[Array, tuple[Any, ...]]:
    return _attend(causal, *inputs), inputs


def _backward(causal: Causal, inputs: tuple[Any, ...], cotangent: Array) -> tuple[Any, ...]:
    mask, q, k, v = inputs

    def step(source: Array, target: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        dq, dk, dv = sums
        attend = functools.partial(causal, _lengths(source, len(q)))
        _, pull_back = jax.vjp(attend, *(_read(x, source) for x in (q, k, v)))
        batch_dq, batch_dk, batch_dv = pull_back(_read(cotangent, target))
        # A query has one sequence, but a prompt's keys and values are in those of all responses.
        dq = dq.at[target].set(batch_dq, mode="drop")
        dk = dk.at[source].add(batch_dk, mode="drop")
        dv = dv.at[source].add(batch_dv, mode="drop")
        return dq, dk, dv

    query_zeros = jnp.zeros_like(q)
    key_zeros = jnp.zeros(k.shape, jnp.float32)
    dq, dk, dv = _fold_batches(mask, step, (query_zeros, key_zeros, key_zeros))
    return None, dq, dk.astype(q.dtype), dv.astype(q.dtype)


_attend.defvjp(_forward, _backward)
