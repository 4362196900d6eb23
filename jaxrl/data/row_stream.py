"""One training source as an endless stream of its rows, epoch after epoch."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any, Protocol

import grain
import numpy as np

from jaxrl.distributed.randomness import Purpose, root_key
from jaxrl.types import Prompt

_COUNT_TYPE = "<u4"


class Prompts(Protocol):
    """Random access to tokenized rows."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Prompt: ...

    def row_index(self, index: int, /) -> int:
        """The row's position in the files, which differs if rows were dropped."""


class RowStream:
    """A Grain iterator over a source's rows, with a record of which of them are solved.

    A row is solved if its last group had at least `solved_count` correct samples.
    """

    def __init__(
        self, prompts: Prompts, *, seed: int, shuffle: bool, solved_count: int | None
    ) -> None:
        self.prompts = prompts
        self.rows = len(prompts)
        self.skipped = 0
        order = grain.MapDataset.range(self.rows)
        if shuffle:
            # Grain adds the epoch to the seed. Unhashed, seed 1 would be seed 0 an epoch later.
            order = order.shuffle(seed=int(root_key(seed, Purpose.SHUFFLE)[0]))
        self._order = order.repeat()
        without_threads = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        self._iterator = iter(self._order.to_iter_dataset(without_threads))
        self._solved_count = solved_count
        rows_in_files = prompts.row_index(self.rows - 1) + 1
        self._correct_counts = np.zeros(rows_in_files if solved_count else 0, _COUNT_TYPE)
        """For each row of the files, the correct samples of its last group."""
        self._solved_rows = 0

    @property
    def position(self) -> int:
        """How many rows the stream has given, the skipped ones included."""
        return self._iterator.get_state()["next_index"]

    @property
    def is_solved(self) -> bool:
        return self._solved_rows == self.rows

    def next_row(self) -> int | None:
        """Move on by one row, and return its index in `prompts`, or None if it is skipped."""
        index = int(next(self._iterator))
        if self._solved_rows and self._is_solved(self.prompts.row_index(index)):
            self.skipped += 1
            return None
        return index

    def row_at(self, position: int) -> int:
        return int(self._order[position])

    def observe(self, row_index: int, correct_count: int) -> None:
        """Note how many samples of a row's group were correct."""
        if self._solved_count:
            self._solved_rows -= self._is_solved(row_index)
            self._correct_counts[row_index] = correct_count
            self._solved_rows += self._is_solved(row_index)

    def get_state(self) -> dict[str, Any]:
        """The state as JSON. Checkpoints store it, so its keys must stay."""
        state = {"iterator": self._iterator.get_state(), "skipped": self.skipped}
        if self._solved_count:
            packed = zlib.compress(self._correct_counts.tobytes(), level=1)
            state["correct_counts"] = base64.b64encode(packed).decode()
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._iterator.set_state(dict(state["iterator"]))
        self.skipped = state.get("skipped", 0)
        if self._solved_count:
            self._correct_counts[:] = 0
            if "correct_counts" in state:
                counts = zlib.decompress(base64.b64decode(state["correct_counts"]))
                self._correct_counts[:] = np.frombuffer(counts, _COUNT_TYPE)
            self._solved_rows = int(np.sum(self._correct_counts >= self._solved_count))

    def _is_solved(self, row_index: int) -> bool:
        return bool(self._solved_count and self._correct_counts[row_index] >= self._solved_count)
