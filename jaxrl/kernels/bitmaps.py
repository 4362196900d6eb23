"""Sampling masks on a device, where each is a bitmap over the vocabulary.

`jaxrl/sampling_masks.py` describes their words, and the entries in which they go to and from hosts.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt16, UInt32

from jaxrl.sampling_masks import WORD_BITS

_GROUP_WORDS = 64
"""An entry is found by a search among groups of so many words, and then by counting in one."""


def to_bitmaps(is_kept: Bool[Array, "rows vocab"]) -> UInt16[Array, "rows words"]:
    padded = jnp.pad(is_kept, ((0, 0), (0, -is_kept.shape[-1] % WORD_BITS)))
    bits = padded.reshape(len(padded), -1, WORD_BITS).astype(jnp.int32) << jnp.arange(WORD_BITS)
    return bits.sum(axis=-1).astype(jnp.uint16)


def from_bitmaps(bitmaps: UInt16[Array, "*batch words"], vocab: int) -> Bool[Array, "*batch vocab"]:
    """The tokens that each mask keeps. An empty one keeps them all."""
    bits = bitmaps[..., None].astype(jnp.int32) >> jnp.arange(WORD_BITS) & 1
    is_set = bits.reshape(*bitmaps.shape[:-1], -1)[..., :vocab] == 1
    return is_set | ~bitmaps.any(axis=-1, keepdims=True)


def read_entries(
    bitmaps: UInt16[Array, "*masks words"], start: Int[Array, ""], count: int
) -> UInt32[Array, " count"]:
    """Of all the masks' entries in order, `count` from `start` on. Any past the last mean nothing.

    `jnp.nonzero` would scatter every word. This only sums them, and gathers the few that are set.
    """
    flat = bitmaps.ravel()
    groups = jnp.pad(flat, (0, -len(flat) % _GROUP_WORDS)).reshape(-1, _GROUP_WORDS)
    sizes = (groups != 0).sum(axis=-1)
    ends = sizes.cumsum()
    ranks = start + jnp.arange(count)
    group = jnp.searchsorted(ends[:-1], ranks, side="right", method="scan_unrolled")
    words = groups[group]
    rank_in_group = ranks - (ends - sizes)[group]
    place = ((words != 0).cumsum(axis=-1) <= rank_in_group[:, None]).sum(axis=-1)
    word = jnp.where(jnp.arange(_GROUP_WORDS) == place[:, None], words, 0).max(axis=-1)
    index = (group * _GROUP_WORDS + place) % bitmaps.shape[-1]
    return index.astype(jnp.uint32) << WORD_BITS | word


def write_entries(
    bitmaps: UInt16[Array, "rows words"],
    rows: Int[Array, " count"],
    entries: UInt32[Array, " count"],
    first_word: Int[Array, ""],
) -> UInt16[Array, "rows words"]:
    """Put each entry into its row, of bitmaps that hold the words from `first_word` on.

    An entry whose row is -1 is padding. No word is written twice, so the order does not matter.
    """
    row_count, word_count = bitmaps.shape
    index = (entries >> WORD_BITS).astype(jnp.int32) - first_word
    is_here = (rows >= 0) & (index >= 0) & (index < word_count)
    rows = jnp.where(is_here, rows, row_count + jnp.arange(len(rows)))
    return bitmaps.at[rows, index].set(entries.astype(jnp.uint16), mode="drop", unique_indices=True)
