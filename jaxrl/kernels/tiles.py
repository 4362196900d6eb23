"""A forest's mask in the form in which kernels on accelerators take it, and its visible tiles.

A *tile* is a block of queries by a block of keys. A kernel skips the tiles in which no query sees a
key, and applies no mask in those in which every query sees every key.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrl.kernels.attention import TreeMask

_FAR = 2**30


class Comparisons(NamedTuple):
    """A mask in which a query sees a key if each of its numbers is less than the key's.

    So a kernel needs to know nothing of trees or windows. Padding sees no key.
    """

    queries: Int[Array, "rows numbers queries"]
    keys: Int[Array, "rows numbers keys"]

    @staticmethod
    def of(mask: TreeMask, window: int | None) -> "Comparisons":
        """The mask may have padding anywhere, which its `subtree_end` does not count."""
        is_token = mask.subtree_end > 0
        index = is_token.cumsum(axis=1) - 1
        queries = [-index, index]
        keys = [1 - index, mask.subtree_end]
        if window:
            queries.append(mask.positions)
            keys.append(mask.positions + window)
        return Comparisons(
            queries=jnp.where(is_token[:, None], jnp.stack(queries, 1), _FAR),
            keys=jnp.where(is_token[:, None], jnp.stack(keys, 1), -_FAR),
        )

    def tiles(self, query_block: int, key_block: int) -> "Tiles":
        """Which tiles have work. With a window, a few that are called visible have none."""
        queries = self.queries.reshape(*self.queries.shape[:2], -1, 1, query_block)
        keys = self.keys.reshape(*self.keys.shape[:2], 1, -1, key_block)
        return Tiles(
            visible=(queries.min(-1) < keys.max(-1)).all(1),
            needs_mask=(queries.max(-1) >= keys.min(-1)).any(1),
        )


class Tiles(NamedTuple):
    """For each tile, whether some query sees some key, and whether some query does not."""

    visible: Bool[Array, "rows query_blocks key_blocks"]
    needs_mask: Bool[Array, "rows query_blocks key_blocks"]

    def transposed(self) -> "Tiles":
        return Tiles(visible=self.visible.mT, needs_mask=self.needs_mask.mT)


def to_front(values: Array, is_wanted: Array) -> Array:
    """The wanted values first, in their order, along the last axis. It is cheaper than a sort."""
    size = values.shape[-1]
    wanted_so_far = jnp.cumsum(is_wanted, -1, jnp.int32)
    place = jnp.where(is_wanted, wanted_so_far - 1, size - 1 - jnp.arange(size) + wanted_so_far)
    *leading, _ = jnp.indices(values.shape, sparse=True)
    return jnp.zeros_like(values).at[*leading, place].set(values, unique_indices=True)


def pad_tokens(x: Array, multiple: int) -> Array:
    """An array of the shape [rows, tokens, ...], with zeros up to a multiple of the tokens."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2))
