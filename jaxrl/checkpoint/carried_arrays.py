"""The routes and the sampling masks of a checkpoint's carried samples, each joined into one array.

They can be many times larger than the rest of a run's state, which is JSON that one host reads and
sends to all others. So each is an item of its own, which every host reads from storage.
"""

from collections import Counter, defaultdict

import numpy as np

_LENGTH_MULTIPLE = 1024
"""Orbax cuts a large array into equal chunks. A prime length would give a chunk per position."""


class CarriedArrays:
    """For each item, arrays that follow one another along their first axis."""

    def __init__(self) -> None:
        self._parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self._lengths: Counter[str] = Counter()

    def add(self, item: str, array: np.ndarray) -> list[int]:
        """Append an array to an item, and return its span: its start and its end."""
        start = self._lengths[item]
        self._parts[item].append(array)
        self._lengths[item] += len(array)
        return [start, self._lengths[item]]

    def joined(self) -> dict[str, np.ndarray]:
        """Each item that is not empty: all its arrays, and then zeros that lie in no span."""
        joined = {}
        for item, parts in self._parts.items():
            if length := self._lengths[item]:
                first = parts[0]
                padding = np.zeros((-length % _LENGTH_MULTIPLE, *first.shape[1:]), first.dtype)
                joined[item] = np.concatenate([*parts, padding])
        return joined
