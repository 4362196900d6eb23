"""Check a value against a type of the schema, with pydantic.

pydantic's own conversions are off, as they would read "1" as a number and "no" as false. The few
that settings allow are spelled out here. Import this module only to check a config: pydantic is
slow to import, and reward processes do not need it.
"""

import functools
import json
import math
import numbers
import operator
import os
import re
import types
from collections.abc import Mapping
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    InstanceOf,
    StrictBool,
    StrictFloat,
    StrictInt,
    TypeAdapter,
)

from jaxrl.config.mappings import as_mapping
from jaxrl.config.schema import Function


def convert(schema_type: Any, value: Any) -> Any:
    """`value` as a `Config` holds it. Raises ValueError if it is not of `schema_type`."""
    return _adapter(schema_type).validate_python(value)


@functools.cache
def _adapter(schema_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_annotated(schema_type))


def _annotated(schema_type: Any) -> Any:
    """A type of the schema, with the conversions that it allows as pydantic's annotations."""
    origin = get_origin(schema_type)
    arguments = get_args(schema_type)
    if origin in (Union, types.UnionType):
        options = functools.reduce(operator.or_, map(_annotated, arguments))
        has_choice = len(set(arguments) - {types.NoneType}) > 1
        return Annotated[options, Field(union_mode="left_to_right")] if has_choice else options
    if origin is tuple:
        items = types.GenericAlias(tuple, (_annotated(arguments[0]), ...))
        return Annotated[items, BeforeValidator(_as_texts if arguments[0] is str else _as_items)]
    if origin is dict:
        entries = types.GenericAlias(dict, (Any, _annotated(arguments[1])))
        return Annotated[entries, BeforeValidator(_as_entries)]
    return _SCALARS.get(schema_type, schema_type)


def _as_items(value: Any) -> tuple[Any, ...]:
    """One value stands for a list of one."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _as_texts(value: Any) -> tuple[Any, ...]:
    """None stands for a list of no texts."""
    return () if value is None else _as_items(value)


def _as_entries(value: Any) -> dict[str, Any]:
    return {str(key): item for key, item in _require_mapping(value).items()}


def _require_mapping(value: Any) -> Mapping[Any, Any]:
    mapping = as_mapping(value)
    if mapping is None:
        raise ValueError("not a mapping")
    return mapping


def _as_number(number_type: type, value: Any) -> Any:
    """Any finite real number that converts without loss, such as NumPy's, or 1e3 for an int."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError("not a number")
    try:
        is_exact = math.isfinite(value) and number_type(value) == value
    except OverflowError as error:
        raise ValueError("too large") from error
    if not is_exact:
        raise ValueError(f"not exactly a finite {number_type.__name__}")
    return number_type(value)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_function(spec: str) -> str:
    if not re.fullmatch(r".+:\w+", spec):
        raise ValueError("not source:name")
    return spec


def _through_json(value: Any) -> Any:
    """`value` as a stored config gives it back, so that a resume sees no change."""
    try:
        text = json.dumps(value, allow_nan=False, default=lambda v: dict(_require_mapping(v)))
    except TypeError as error:
        raise ValueError("a key is not JSON data") from error
    return json.loads(text)


# pydantic's `str` would copy the text of a `GivenRows` or `GivenFunction` and lose what it carries.
_SCALARS: dict[Any, Any] = {
    bool: StrictBool,
    int: Annotated[StrictInt, BeforeValidator(lambda value: _as_number(int, value))],
    float: Annotated[StrictFloat, BeforeValidator(lambda value: _as_number(float, value))],
    str: Annotated[InstanceOf[str], BeforeValidator(_path_as_text)],
    Function: Annotated[InstanceOf[str], AfterValidator(_check_function)],
    Any: Annotated[Any, AfterValidator(_through_json)],
}
