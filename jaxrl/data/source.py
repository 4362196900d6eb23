"""The rows of several files and Python sequences, numbered in the order given."""

import bisect
import itertools
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxrl.config.rows import GivenRows, is_placeholder
from jaxrl.data.files import RowFile
from jaxrl.data.keys import PROMPT_KEYS
from jaxrl.data.values import plain
from jaxrl.errors import InputError
from jaxrl.storage.paths import Location, is_in_bucket, locate, matching_files


class RowSequence:
    """Rows from Python, each read when it is needed."""

    def __init__(self, given: GivenRows) -> None:
        self._name = str(given)
        self._rows = given.rows
        self.from_arrow = hasattr(given.rows, "features")

    def __len__(self) -> int:
        return len(self._rows)

    def where(self, index: int) -> str:
        return f"{self._name}[{index}]"

    def rows(self, indices: Iterable[int]) -> Iterator[dict[str, Any]]:
        everything = indices == range(len(self))  # a dataset iterates faster than it indexes
        for row in self._rows if everything else map(self._rows.__getitem__, indices):
            if not isinstance(row, Mapping):
                raise InputError(f"a row must be a mapping, not a {type(row).__name__}")
            yield plain(row)

    def as_spelled(self, index: int) -> dict[str, Any]:
        return next(self.rows([index]))


Part = RowFile | RowSequence


class Source:
    """The rows of all the files and sequences that a setting names, under one numbering."""

    def __init__(self, patterns: Sequence[str], prompt_key: str | None) -> None:
        # A file without a name, which not even a killed run leaves behind.
        scratch = tempfile.TemporaryFile(prefix="jaxrl-")  # noqa: SIM115
        weakref.finalize(self, scratch.close)
        keys = [prompt_key] if prompt_key else PROMPT_KEYS
        self._parts: list[Part] = []
        for pattern in patterns:
            if isinstance(pattern, GivenRows):
                self._parts.append(RowSequence(pattern))
            else:
                self._parts += [RowFile(path, scratch, keys) for path in _expand(pattern)]
        self._starts = [0, *itertools.accumulate(map(len, self._parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def where(self, index: int) -> str:
        """The row's place, for an error message."""
        part, part_indices = next(self.split([index]))
        return part.where(part_indices[0])

    def split(self, indices: Sequence[int] | None) -> Iterator[tuple[Part, Sequence[int]]]:
        """Each part with its share of some rising indices (or of all), counted from its start."""
        if indices is None:
            yield from ((part, range(len(part))) for part in self._parts)
            return
        for number, part_indices in itertools.groupby(indices, self._part_number):
            start = self._starts[number]
            yield self._parts[number], [index - start for index in part_indices]

    def _part_number(self, index: int) -> int:
        return bisect.bisect(self._starts, index) - 1


def read_source(patterns: Sequence[str], prompt_key: str | None = None) -> Source:
    """Index the rows of some paths and globs. `prompt_key` helps to find a table's header."""
    source = Source(patterns, prompt_key)
    if not len(source):
        raise InputError(f"There are no rows in {', '.join(patterns)}.")
    return source


def _expand(pattern: str) -> Sequence[Location]:
    if is_placeholder(pattern):
        raise InputError(
            f"This run was given {pattern}, which it does not store. Pass them again from Python, "
            "or name a file with --config.data.train or --config.data.eval."
        )
    path = locate(pattern)
    try:
        if not is_in_bucket(path) and path.is_dir():
            raise InputError(f"{pattern} is a folder; name its files, as in {path / '*.parquet'}.")
        matches = matching_files(path)
    except OSError as error:
        raise InputError(f"Cannot read {pattern}: {error.strerror}.") from error
    if not matches:
        raise InputError(f"No data file matches {pattern}.")
    return matches
