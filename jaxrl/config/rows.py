"""Rows given from Python, in the place of a path."""

import os
import re
from collections.abc import Mapping
from typing import Any

from jaxrl.errors import InputError


class GivenRows(str):
    """A setting's text, `<N rows from Python>`, that carries the rows themselves.

    Compared, stored or pickled, it is only its text. Copying it does not copy the rows.
    """

    rows: Any

    def __new__(cls, rows: Any) -> "GivenRows":
        self = super().__new__(cls, f"<{len(rows)} rows from Python>")
        self.rows = rows
        return self

    def __deepcopy__(self, memo: object) -> "GivenRows":
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def is_placeholder(path: str) -> bool:
    """Whether `path` is a `GivenRows`, or the text that is left of one in a stored config."""
    return bool(re.fullmatch(r"<\d+ rows from Python>", path))


def wrap_rows(value: Any) -> Any:
    """A value of `data.train` or `data.eval`, with each sequence of rows in it as `GivenRows`."""
    if isinstance(value, str | bytes | os.PathLike):
        return value
    if hasattr(value, "iloc"):
        raise InputError("Give a pandas table as rows: table.to_dict('records').")
    if hasattr(value, "keys"):
        return {name: wrap_rows(item) for name, item in value.items()}
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], Mapping)):
        return [wrap_rows(item) for item in value]
    is_sequence = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return GivenRows(value) if is_sequence else value
