"""Gaps in a row that let its sequences begin where tiles do.

A tile that holds the end of one sequence and the start of the next has the work of both. For
answers of a few hundred tokens, that would be a good part of all the work.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxrl.kernels.attention import TreeMask


class Alignment(NamedTuple):
    """The places of a row's tokens in a wider row, in the same order."""

    place: Int[Array, "rows tokens"]
    source: Int[Array, "rows width"]
    """The token at each place. In a gap, it is an index past the end."""

    @staticmethod
    def of(mask: TreeMask, block: int, width: int) -> "Alignment":
        """Start each branch that has `block` tokens or more at a multiple, while there is room.

        A *branch* runs from the token after one leaf to the next leaf.
        """
        rows, tokens = mask.subtree_end.shape
        index = jnp.arange(tokens)
        is_leaf = mask.subtree_end == index + 1
        next_leaf = jax.lax.cummin(jnp.where(is_leaf, index, tokens), axis=1, reverse=True)
        is_cut = jnp.roll(is_leaf, 1, axis=1) & (next_leaf - index >= block - 1)
        cut_before = jax.lax.cummax(jnp.where(is_cut, index, 0), axis=1)
        cut_before = jnp.pad(cut_before[:, :-1], ((0, 0), (1, 0)))
        gaps = jnp.where(is_cut, (cut_before - index) % block, 0)
        place = index + jnp.minimum(gaps.cumsum(axis=1), width - tokens)
        source = jnp.full((rows, width), tokens)
        source = source.at[jnp.arange(rows)[:, None], place].set(index, unique_indices=True)
        return Alignment(place=place, source=source)

    def spread(self, x: Array) -> Array:
        """From [rows, tokens, ...] to [rows, width, ...], with zeros in the gaps."""
        return jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))(x, self.source)

    def collect(self, x: Array) -> Array:
        """From [rows, width, ...] to [rows, tokens, ...]."""
        return jax.vmap(lambda row, at: row[at])(x, self.place)
