"""Reads parts of JSONL files, which may be gigabytes long, in a bucket, and still growing."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxrl.errors import InputError
from jaxrl.storage.paths import Location, read_range

_CHUNK_BYTES = 1 << 18
_MOST_DOUBLINGS = 4
LONGEST_LINE_BYTES = 128 << 20

Record = dict[str, Any]


def records(path: Location, lines: Iterable[bytes], key: str, start: int = 0) -> Iterator[Record]:
    """The JSON object on each line, which must have an integer at `key`.

    The lines begin at the byte `start`. A last line that is still being written is left out.
    """
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and isinstance(record.get(key), int):
            yield record
        elif line.strip() and line.endswith(b"\n"):
            where = f"Line {number} after byte {start} of {path}" if start else f"{path}:{number}"
            raise InputError(f"{where} is damaged: expected JSON with an integer {key}.")


class Lines:
    """The lines within `limit` bytes from `start`, fetched only as far as they are asked for."""

    def __init__(self, path: Location, *, start: int = 0, limit: int) -> None:
        self._path = path
        self._start = start
        self._stop = start + limit
        self.position = start
        """Where the line after the last one that was given begins."""
        self.hit_limit = False

    def __iter__(self) -> Iterator[bytes]:
        start = self._start
        rest = b""
        for reads in itertools.count():
            size = min(_CHUNK_BYTES << min(reads, _MOST_DOUBLINGS), self._stop - start)
            chunk = self._read(start, size)
            *whole, rest = (rest + chunk).split(b"\n")
            for line in whole:
                self.position += len(line) + 1
                yield line + b"\n"
            start += size
            self.hit_limit = len(chunk) == size and start == self._stop
            if self.hit_limit:
                return
            if len(chunk) < size:
                break
        self.position += len(rest)
        yield rest

    def _read(self, start: int, size: int) -> bytes:
        try:
            return read_range(self._path, start, start + size)
        except FileNotFoundError:  # a resume removes files
            return b""


def skip_while(path: Location, start: int, key: str, belongs: Callable[[Record], bool]) -> int:
    """Where the first record after the byte `start` begins that does not belong, or the file ends.

    `start` is just after a record that belongs, and those that belong are all in one stretch. The
    search takes ever longer strides and then bisects, so it reads few of them.
    """
    low = start  # All lines that begin before this byte belong.
    high = None  # The first line that begins at this byte or later does not.
    stride = _CHUNK_BYTES
    line_bytes = 0
    while high is None or low < high:
        if high is None:
            probe = low + stride
            stride *= 8
        elif high - low > 2 * line_bytes:
            probe = (low + high) // 2
        else:
            probe = low
        lines = Lines(path, start=probe - 1, limit=LONGEST_LINE_BYTES)
        remaining = iter(lines)
        next(remaining, None)  # the end of the line that the probe fell into
        line_start = lines.position
        record = next(records(path, remaining, key, line_start), None)
        line_bytes = max(line_bytes, lines.position - line_start)
        if record is not None and belongs(record):
            low = lines.position
        else:
            high = probe
    return low
