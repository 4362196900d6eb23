"""Convert a row's values to JSON's types, so that a row is the same from every source."""

import datetime
import decimal
import os
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.errors import InputError
from jaxrl.tokenization.limits import MAX_DEPTH, TOO_DEEP

_PLAIN = {str, int, float, bool, type(None)}
_SWITCHES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_SPELLED = (str, datetime.date, datetime.time, datetime.timedelta, uuid.UUID, os.PathLike)


def plain(value: Any, depth: int = 0) -> Any:
    """A copy with only JSON's types. Any other value becomes text that loses nothing."""
    if type(value) in _PLAIN:
        return value
    if depth >= MAX_DEPTH and isinstance(value, Mapping | list | tuple):
        raise InputError(f"the row {TOO_DEEP}")
    if isinstance(value, dict | Mapping):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"
    if isinstance(value, np.floating):
        return float(str(value))
    if isinstance(value, _SPELLED):
        return str(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist(), depth)
    raise InputError(f"a row cannot hold a {type(value).__name__}; remove that column")


def is_gap(value: Any) -> bool:
    """Whether a value is null, blank or NaN, which is how pandas gives an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value)


def is_empty(value: Any) -> bool:
    """Whether a value holds nothing but gaps, also as Arrow and tables write an empty list."""
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    if isinstance(value, list):
        return all(map(is_empty, value))
    return is_gap(value) or value in ("[]", "{}", "null")


def as_switch(value: Any) -> bool | None:
    """True or False, as JSON, a table or a number says it; None for any other value."""
    if isinstance(value, str):
        return _SWITCHES.get(value.strip().lower())
    return bool(value) if value in (0, 1) else None


def without_nulls(value: Any) -> Any:
    """A copy without null fields, which Arrow adds so that a column's objects have equal keys."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
