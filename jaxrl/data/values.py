"""Convert a row's values to JSON's types, so that a row is the same from every source."""

import datetime
import decimal
import os
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.errors import InputError

_PLAIN = {str, int, float, bool, type(None)}
_SPELLED = (str, datetime.date, datetime.time, datetime.timedelta, uuid.UUID, os.PathLike)


def plain(value: Any) -> Any:
    """A copy with only JSON's types. Any other value becomes text that loses nothing."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict | Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"
    if isinstance(value, np.floating):
        return float(str(value))
    if isinstance(value, _SPELLED):
        return str(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    raise InputError(f"a row cannot hold a {type(value).__name__}; remove that column")


def without_nulls(value: Any) -> Any:
    """A copy without null fields, which Arrow adds so that a column's objects have equal keys."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
