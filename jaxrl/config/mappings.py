"""Read the containers that a config may come in."""

import dataclasses
from collections.abc import Mapping
from typing import Any


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """The entries of a dataclass, a `ConfigDict` or a mapping; None for any other value."""
    if dataclasses.is_dataclass(value):
        return vars(value)
    if hasattr(value, "to_dict") and hasattr(value, "keys"):  # a dataset has only the first
        return value.to_dict()
    return value if isinstance(value, Mapping) else None
