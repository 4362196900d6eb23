"""CSV and TSV. Every cell is text, and an empty one is None."""

import csv
import itertools
import marshal
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from jaxrl.data.formats.record import MAX_ROW_BYTES, Record, too_large
from jaxrl.data.formats.text import read_lines
from jaxrl.errors import InputError

_DELIMITERS = ",\t;|"
_TITLE_LINES = 20
_MAX_HEADER_CHARACTERS = 2**18


@dataclass(frozen=True)
class _Header:
    """A line of the file, read as the names of the columns."""

    lines_above: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        names = [cell.strip() for cell in self.cells]
        while names and not names[-1]:
            names.pop()
        return names

    @property
    def spaced(self) -> bool:
        """Whether a space follows each delimiter, as in a table typed by hand."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def read_table(text: IO[str], name: str, prompt_keys: Collection[str]) -> Iterator[Record]:
    """The rows below the header, which is the line that names one of `prompt_keys`."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))
    keys = {key.casefold() for key in prompt_keys}
    head = itertools.islice(read_lines(text, name), _TITLE_LINES + 1)
    header = _find_header(head, keys, "\t" if ".tsv" in name.lower() else ",")
    if header is None:
        return
    text.seek(0)
    rows = _split(itertools.islice(read_lines(text, name), header.lines_above, None), header, name)
    number, header_cells = next(rows, (0, []))
    names = _Header(lines_above=0, delimiter=header.delimiter, cells=header_cells).names
    repeated = [column for column in names if column and names.count(column) > 1]
    if repeated:
        raise InputError(f"{name}:{number}: two columns are named {repeated[0]}.")
    for number, cells in rows:
        if cells == header_cells:  # files joined with `cat`
            continue
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise InputError(
                f"{name}:{number}: the header has {len(names)} cells and this row has "
                f"{len(cells)}: {cells!s:.100}. A cell that holds {header.delimiter!r} or a line "
                "break needs double quotes."
            )
        if header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            raise InputError(
                f"{name}:{number}: a cell opens with a quote and runs over tabs and lines, so it "
                "may have swallowed rows; save the file as CSV or JSONL."
            )
        row = {column: cell or None for column, cell in zip(names, cells, strict=False)}
        yield number, marshal.dumps(row)


def _find_header(lines: Iterable[str], keys: set[str], usual_delimiter: str) -> _Header | None:
    """The likeliest header, over all the lines and delimiters.

    In this order, it should name a prompt's key, have several columns, come early, and have many.
    """

    def merit(header: _Header) -> tuple[bool, bool, int, int]:
        named = [name.strip('"').casefold() for name in header.names if name]
        return not keys.isdisjoint(named), len(named) > 1, -header.lines_above, len(named)

    candidates = [
        _Header(
            lines_above=index,
            delimiter=delimiter,
            cells=next(csv.reader([line], delimiter=delimiter)),
        )
        for index, line in enumerate(lines)
        if (not index or len(line) <= _MAX_HEADER_CHARACTERS) and line.strip(f'{_DELIMITERS} \n"')
        for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS)
    ]
    return max(candidates, key=merit, default=None)


def _split(lines: Iterable[str], header: _Header, name: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of its first line."""
    number = header.lines_above + 1
    row_bytes = 0

    def counted(line: str) -> str:
        nonlocal row_bytes
        row_bytes += len(line.encode())
        if row_bytes > MAX_ROW_BYTES:
            raise too_large(f"{name}:{number}")
        return line

    reader = csv.reader(
        map(counted, lines), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    try:
        for cells in reader:
            if any(cell and not cell.isspace() for cell in cells):
                yield number, cells
            number = header.lines_above + reader.line_num + 1
            row_bytes = 0
    except csv.Error as error:
        raise InputError(
            f"{name}:{number}: a quoted cell does not end properly ({error}); "
            'a quote within one is written as "".'
        ) from error
