"""JSON with one row on each line, or with rows laid out freely, as in an array."""

import codecs
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from jaxrl.data.formats.record import MAX_ROW_BYTES, Record, too_large
from jaxrl.data.formats.text import NOT_UTF8, read_lines, to_utf8
from jaxrl.errors import InputError
from jaxrl.tokenization.limits import TOO_DEEP, is_too_deep

_CHUNK = 2**20
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_AS_PYTHON = json.JSONDecoder()
_AS_SPELLED = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def parse(data: bytes, decode: Callable[[str], Any] = _AS_PYTHON.decode) -> dict[str, Any]:
    """A row from its JSON."""
    if is_too_deep(data):
        raise InputError(f"the row {TOO_DEEP}")
    try:
        row = decode(data.decode())
    except UnicodeDecodeError as error:
        raise InputError(NOT_UTF8) from error
    except json.JSONDecodeError as error:
        raise InputError(
            f"not a JSON object on one line: {_describe(error)} (column {error.pos + 1})"
        ) from error
    except ValueError as error:
        raise InputError(f"cannot be read as JSON: {error}") from error
    if not isinstance(row, dict):
        raise InputError(f"a row must be a JSON object, not a {type(row).__name__}")
    return row


def _describe(error: json.JSONDecodeError) -> str:
    near = error.doc[max(0, error.pos - 15) : error.pos + 25]
    return f"{error.msg.removesuffix(' at')} near {near!r}"


def parse_as_spelled(data: bytes) -> dict[str, Any]:
    """A row with each number as its text, so that 1.50 stays 1.50."""
    return parse(data, _AS_SPELLED.decode)


def locate_lines(file: IO[bytes], name: str) -> Iterator[tuple[int, int, bytes]]:
    """The line number, offset and bytes of each row of UTF-8 JSONL."""
    offset = 0
    for number in itertools.count(1):
        line = file.readline(MAX_ROW_BYTES + 1)
        if not line:
            return
        if len(line) > MAX_ROW_BYTES:
            raise too_large(f"{name}:{number}")
        content = line.removeprefix(codecs.BOM_UTF8).lstrip()
        offset += len(line)
        if content:
            yield number, offset - len(content), content.rstrip()


def read_jsonl(text: IO[str], name: str) -> Iterator[Record]:
    """The lines that are not blank."""
    for number, line in enumerate(read_lines(text, name), start=1):
        data = line.encode().strip()
        if data:
            yield number, data


def read_json(text: IO[str], name: str) -> Iterator[Record]:
    """The items of arrays, or objects that follow one another."""
    scanner = _Scanner(text, name)
    while scanner.peek():
        if not scanner.skip("["):
            yield scanner.value()
            continue
        while not scanner.skip("]"):
            yield scanner.value()
            if not scanner.skip(",") and scanner.peek() != "]":
                found = repr(scanner.peek()) if scanner.peek() else "the end of the file"
                raise InputError(f"{name}:{scanner.line}: expected , or ] but found {found}.")


class _Scanner:
    """Reads JSON values through a window on the text, which grows only to fit one value."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text = text
        self._name = name
        self._window = ""
        self._position = 0
        self.line = 1

    def _extend(self) -> bool:
        """Read more text, and drop what is consumed. False at the end of the file."""
        # A value is parsed again after each read, so the reads grow with it, up to the limit.
        held = len(self._window) - self._position
        more = self._text.read(max(_CHUNK, min(3 * held, MAX_ROW_BYTES - held)))
        if more:
            self._window = self._window[self._position :] + more
            self._position = 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self._window.count("\n", self._position, to)
        self._position = to

    def peek(self) -> str:
        """The next character that is not blank; at the end, nothing."""
        while not (found := _NOT_BLANK.search(self._window, self._position)):
            self._advance(len(self._window))
            if not self._extend():
                return ""
        self._advance(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        """Consume `character` if it comes next."""
        found = self.peek() == character
        if found:
            self._position += 1
        return found

    def value(self) -> Record:
        while (end := self._end_of_value()) is None:
            if len(self._window) - self._position > MAX_ROW_BYTES + _CHUNK:
                raise too_large(f"{self._name}:{self.line}")
        record = self.line, to_utf8(self._window[self._position : end], self._name, self.line)
        self._advance(end)
        return record

    def _end_of_value(self) -> int | None:
        """Where the next value ends, or None if the window had to grow first."""
        try:
            return _AS_SPELLED.raw_decode(self._window, self._position)[1]
        except json.JSONDecodeError as error:
            # The window may end within a string, or within a word such as -Infinity.
            is_cut = error.msg.startswith("Unterminated") or len(self._window) - error.pos < 16
            if is_cut and self._extend():
                return None
            self._advance(error.pos)
            raise InputError(
                f"{self._name}:{self.line}: not valid JSON: {_describe(error)}."
            ) from error
        except RecursionError as error:
            raise InputError(f"{self._name}:{self.line}: the row {TOO_DEEP}.") from error
