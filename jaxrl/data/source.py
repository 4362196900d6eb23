"""The rows of several files and Python sequences, numbered in the order given."""

import bisect
import glob
import itertools
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.config.rows import GivenRows, is_placeholder
from jaxrl.data.files import RowFile
from jaxrl.data.rows import PROMPT_KEYS
from jaxrl.data.values import plain
from jaxrl.errors import InputError
from jaxrl.storage.bucket import BucketPath
from jaxrl.storage.paths import Location, locate


class RowSequence:
    """Rows from Python, each read when it is needed."""

    def __init__(self, given: GivenRows) -> None:
        self._name, self._rows = str(given), given.rows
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
        ((part, (within,)),) = self.split([index])
        return part.where(within)

    def split(self, indices: Sequence[int] | None) -> Iterator[tuple[Part, Sequence[int]]]:
        """Rising indices, or all of them, as indices within each part."""
        if indices is None:
            yield from ((part, range(len(part))) for part in self._parts)
            return
        for after, run in itertools.groupby(indices, lambda i: bisect.bisect(self._starts, i)):
            yield self._parts[after - 1], [index - self._starts[after - 1] for index in run]


def read_source(patterns: Sequence[str], prompt_key: str | None = None) -> Source:
    """`prompt_key` tells a table's header from a title above it."""
    if not len(source := Source(patterns, prompt_key)):
        raise InputError(f"There are no rows in {', '.join(patterns)}.")
    return source


def _expand(pattern: str) -> Sequence[Location]:
    if is_placeholder(pattern):
        raise InputError(
            f"This run was given {pattern}, which it does not store. Pass them again from Python, "
            "or name a file with --config.data.train or --config.data.eval."
        )
    path = locate(pattern)
    matches: Sequence[Location]
    try:
        if isinstance(path, BucketPath):
            matches = [path] if path.is_file() else path.matches()
        elif path.is_dir():
            raise InputError(f"{pattern} is a folder; name its files, as in {path / '*.parquet'}.")
        elif path.exists():
            matches = [path]
        else:
            found = map(Path, sorted(glob.glob(str(path), recursive=True)))
            matches = [match for match in found if not match.is_dir()]
    except OSError as error:
        raise InputError(f"Cannot read {pattern}: {error.strerror}.") from error
    if not matches:
        raise InputError(f"No data file matches {pattern}.")
    return matches
