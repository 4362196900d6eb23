"""Sampling masks on the host: for each token, the ids that top-p and top-k left to choose from.

A device holds a mask as a bitmap over the vocabulary, in words of 16 bits, so its shape is fixed.
A host holds only the words that are not zero. Each is an *entry* of 32 bits, with the word's index
in the upper half. A mask of n ids so takes at most n entries, and no mask is ever cut.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

MASKS_FIELD = "sampling_masks"
"""The field of a trajectory that holds them."""
WORD_BITS = 16
MOST_TOKENS = WORD_BITS * (2**WORD_BITS - 1)
"""The largest vocabulary whose words 16 bits can count."""


def word_count(vocabulary: int) -> int:
    """The words of one mask's bitmap."""
    return -(-vocabulary // WORD_BITS)


@dataclass(frozen=True, eq=False)
class SamplingMasks:
    """A mask for each token. `masks[i]` gives its ids, and none stands for the whole vocabulary.

    Like any other field, it can be sliced, and joined by `np.concatenate`.
    """

    sizes: np.ndarray
    """The number of each mask's entries, as uint16."""
    entries: np.ndarray
    """Those of all masks, end to end, as uint32. In one mask their words' indices rise."""

    @classmethod
    def of(cls, ids_by_token: Iterable[np.ndarray]) -> "SamplingMasks":
        """The masks that hold these ids."""
        sizes = []
        parts = [np.zeros(0, np.uint32)]
        for ids in ids_by_token:
            words, bits = np.divmod(np.unique(ids).astype(np.uint32), WORD_BITS)
            indices, starts = np.unique(words, return_index=True)
            parts.append(indices << WORD_BITS | np.bitwise_or.reduceat(1 << bits, starts))
            sizes.append(len(indices))
        return cls(sizes=np.array(sizes, np.uint16), entries=np.concatenate(parts))

    @classmethod
    def whole_vocabulary(cls, tokens: int) -> "SamplingMasks":
        """The masks of so many tokens that were sampled with none kept."""
        return cls(sizes=np.zeros(tokens, np.uint16), entries=np.zeros(0, np.uint32))

    def __len__(self) -> int:
        return len(self.sizes)

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...

    @overload
    def __getitem__(self, index: slice) -> "SamplingMasks": ...

    def __getitem__(self, index: int | slice) -> "np.ndarray | SamplingMasks":
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            entries = self[chosen : chosen + 1].entries
            holders, bits = np.nonzero(entries[:, None] >> np.arange(WORD_BITS) & 1)
            return (entries[holders] >> WORD_BITS) * WORD_BITS + bits
        if chosen.step != 1:
            raise IndexError("A slice of sampling masks cannot have a step.")
        entries = self.entries[self._offsets[chosen.start] : self._offsets[chosen.stop]]
        return SamplingMasks(sizes=self.sizes[index], entries=entries)

    def __array_function__(
        self, function: Callable[..., Any], types: Sequence[type], arguments: Any, keywords: Any
    ) -> Any:
        if function is not np.concatenate or set(types) != {SamplingMasks}:
            return NotImplemented
        (parts,) = arguments
        return SamplingMasks(
            sizes=np.concatenate([part.sizes for part in parts]),
            entries=np.concatenate([part.entries for part in parts]),
        )

    def spread(self, places: np.ndarray) -> "SamplingMasks":
        """These masks where `places` is true, and the whole vocabulary between them."""
        sizes = np.zeros(len(places), np.uint16)
        sizes[places] = self.sizes
        return SamplingMasks(sizes=sizes, entries=self.entries)

    def selected(self, is_wanted: np.ndarray) -> "SamplingMasks":
        """The masks at which `is_wanted` is true."""
        entries = self.entries
        if self.sizes[~is_wanted].any():
            entries = entries[np.repeat(is_wanted, self.sizes)]
        return SamplingMasks(sizes=self.sizes[is_wanted], entries=entries)

    def allows(self, tokens: np.ndarray) -> np.ndarray:
        """Whether each token is in its mask."""
        words = np.repeat(tokens // WORD_BITS, self.sizes)
        candidates = np.flatnonzero(self.entries >> WORD_BITS == words.astype(np.uint32))
        owners = np.repeat(np.arange(len(self), dtype=np.int32), self.sizes)[candidates]
        is_allowed = self.sizes == 0
        is_allowed[owners] = self.entries[candidates] >> tokens[owners] % WORD_BITS & 1
        return is_allowed

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        """Where each mask's entries start, and where the last one's end."""
        return np.concatenate([[0], self.sizes.cumsum(dtype=np.int64)])
