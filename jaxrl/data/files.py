"""Random access to the rows of one file. Memory grows with the rows, not with their text."""

import contextlib
import gzip
import marshal
import os
import re
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator
from json import detect_encoding
from pathlib import Path
from typing import IO, Any

from jaxrl.data.formats import json, table, text
from jaxrl.data.formats.record import Record
from jaxrl.errors import InputError, RunError
from jaxrl.storage.paths import Location, is_in_bucket, on_disk

_HEAD_BYTES = 2**16
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer",
}
_FREE_JSON = re.compile(r"\[|\{\s*[\r\n]")
"""The start of JSON that is not one row to a line: an array, or an indented object."""
_GZIP_SIGNATURE = b"\x1f\x8b"
_PUT_BACK = "Put the file back as it was."


class RowFile:
    """One data file, with an index of where each of its rows lies.

    Local UTF-8 JSONL is read in place. Any other file's rows are copied to `scratch`.
    """

    def __init__(self, path: Location, scratch: IO[bytes], prompt_keys: Collection[str]) -> None:
        self._path = path
        self._absolute_path = os.path.abspath(str(path))  # An agent may change the directory.
        self._scratch = scratch
        self._format = "jsonl"
        self._in_place = False
        self._offsets = array("Q")
        self._sizes = array("I")
        self._lines = array("I")
        self._checksums = array("I")
        try:
            with _open(path) as file:
                for line, offset, data in self._locate(file, prompt_keys):
                    self._offsets.append(offset)
                    self._sizes.append(len(data))
                    self._lines.append(line)
                    self._checksums.append(zlib.crc32(data))
            scratch.flush()
        except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot read {path}: {reason}.") from error
        self.from_arrow = self._format == "parquet"
        self._is_json = self._format in ("json", "jsonl")

    def _locate(self, file: IO[bytes], keys: Collection[str]) -> Iterator[tuple[int, int, bytes]]:
        """Detect the format, and yield each row's line number, offset and bytes."""
        name = str(self._path)
        head = file.read(_HEAD_BYTES)
        file.seek(0)
        encoding = detect_encoding(head)
        self._format = _detect_format(name, head, encoding)
        if self._format == "parquet":
            from jaxrl.data.formats.parquet import read_parquet

            return self._copy(read_parquet(file, name))
        if self._format == "table":
            return self._copy(table.read_table(text.as_text(file, encoding), name, keys))
        if self._format == "json":
            return self._copy(json.read_json(text.as_text(file, encoding), name))
        is_as_saved = not is_in_bucket(self._path) and not isinstance(file, gzip.GzipFile)
        self._in_place = is_as_saved and encoding.startswith("utf-8") and b"\n" in head
        if self._in_place:
            return json.locate_lines(file, name)
        return self._copy(json.read_jsonl(text.as_text(file, encoding), name))

    def _copy(self, records: Iterable[Record]) -> Iterator[tuple[int, int, bytes]]:
        offset = self._scratch.seek(0, os.SEEK_END)
        for line, data in records:
            yield line, offset, data
            offset += self._scratch.write(data)

    def __len__(self) -> int:
        return len(self._offsets)

    def where(self, index: int) -> str:
        """The row's place, for an error message."""
        line = "" if self._format == "parquet" else f":{self._lines[index]}"
        row = f", row {index + 1}" if self._format in ("json", "parquet") else ""
        return f"{self._path}{line}{row}"

    def rows(self, indices: Iterable[int]) -> Iterator[dict[str, Any]]:
        return map(json.parse if self._is_json else marshal.loads, self._read(indices))

    def as_spelled(self, index: int) -> dict[str, Any]:
        """The row with each JSON number as its text, so that 1.50 stays 1.50."""
        (data,) = self._read([index])
        return json.parse_as_spelled(data) if self._is_json else marshal.loads(data)

    def _read(self, indices: Iterable[int]) -> Iterator[bytes]:
        try:
            with contextlib.ExitStack() as stack:
                file = self._scratch
                if self._in_place:
                    file = stack.enter_context(open(self._absolute_path, "rb"))
                for index in indices:
                    file.seek(self._offsets[index])
                    data = file.read(self._sizes[index])
                    if zlib.crc32(data) != self._checksums[index]:
                        raise RunError(
                            f"{self.where(index)} changed while the run was reading the file. "
                            f"{_PUT_BACK}"
                        )
                    yield data
        except OSError as error:
            raise RunError(
                f"Cannot read {self._path} any more: {error.strerror}. {_PUT_BACK}"
            ) from error


@contextlib.contextmanager
def _open(path: Location) -> Iterator[Any]:
    """The file's bytes, downloaded and unzipped if need be."""
    with on_disk(path) as local, local.open("rb") as file:
        if file.peek(2)[:2] == _GZIP_SIGNATURE:
            with gzip.open(file) as unzipped:
                yield unzipped
        else:
            yield file


def _detect_format(name: str, head: bytes, encoding: str) -> str:
    if head.startswith(b"PAR1"):
        return "parquet"
    for signature, kind in _UNREADABLE.items():
        if head.startswith(signature):
            raise InputError(f"{name} is {kind}; give JSONL, JSON, Parquet, CSV or TSV.")
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    start = head.decode(encoding, "replace").lstrip(f"{text.BOM} \t\r\n")
    if suffix in (".csv", ".tsv") and not start.startswith('{"'):
        return "table"
    if _FREE_JSON.match(start):
        return "json"
    is_jsonl = start.startswith("{") or suffix in (".jsonl", ".ndjson", ".json")
    return "jsonl" if is_jsonl else "table"
