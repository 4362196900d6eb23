"""Read a file as lines of text, whatever its encoding and line ends."""

import io
import itertools
from collections.abc import Iterator
from typing import IO

from jaxrl.data.formats.record import MAX_ROW_BYTES, too_large
from jaxrl.errors import InputError

BOM = "\ufeff"
NOT_UTF8 = "the line is not UTF-8; save the file as UTF-8"


def as_text(file: IO[bytes], encoding: str) -> IO[str]:
    """The file as text. Invalid bytes come through, so that `to_utf8` can name their line."""
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(file, encoding, errors)


def to_utf8(text: str, name: str, line: int) -> bytes:
    """A row that starts on `line`, as UTF-8. Refuses invalid bytes and an oversized row."""
    try:
        data = text.encode()
    except UnicodeEncodeError as error:
        bad_line = line + text.count("\n", 0, error.start)
        raise InputError(f"{name}:{bad_line}: {NOT_UTF8}.") from error
    if len(data) > MAX_ROW_BYTES:
        raise too_large(f"{name}:{line}")
    return data


def read_lines(text: IO[str], name: str) -> Iterator[str]:
    """The checked lines. A generator would hold on to each, which may take 64 MiB as a string."""

    def checked(number: int, line: str) -> str:
        to_utf8(line, name, number)  # for its checks
        return line.removeprefix(BOM)  # files joined with `cat` have marks in the middle too

    return map(checked, itertools.count(1), iter(lambda: text.readline(MAX_ROW_BYTES + 1), ""))
