"""The routes of a checkpoint's carried samples, joined into one array.

They are many times larger than the rest of a run's state, which is JSON that one host reads and
sends to all others. So they are an item of their own, which each host reads from storage.
"""

import numpy as np

_POSITIONS_MULTIPLE = 1024
"""Orbax cuts a large array into equal chunks. A prime length would give a chunk per position."""


class CarriedRoutes:
    """Routes that follow one another along the axis of positions. A span says where each lies."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self._positions = 0

    def add(self, routes: np.ndarray) -> list[int]:
        """Append routes, and return their start and their end."""
        start = self._positions
        self._parts.append(routes)
        self._positions += len(routes)
        return [start, self._positions]

    def joined(self) -> np.ndarray | None:
        """All routes, and then zeros that lie in no span."""
        if not self._positions:
            return None
        first = self._parts[0]
        padding = np.zeros((-self._positions % _POSITIONS_MULTIPLE, *first.shape[1:]), first.dtype)
        return np.concatenate([*self._parts, padding])
