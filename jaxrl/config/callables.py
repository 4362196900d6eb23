"""Functions given from Python, in the place of `file.py:function`."""

import functools
import re
from collections.abc import Callable
from typing import Any

_SOURCE = "<function from Python>"


class GivenFunction(str):
    """A setting's text, `<function from Python>:name`, that carries the function itself.

    The text is the same in every process, and is all that JSON or pickle keeps. So a given
    function equals its text, and a run's stored config equals the config that resumes it. Two
    given functions are equal only if they are one object: two lambdas never share a cache entry.
    """

    function: Callable[..., Any]

    def __new__(cls, function: Callable[..., Any]) -> "GivenFunction":
        self = super().__new__(cls, f"{_SOURCE}:{_name_of(function)}")
        self.function = function
        return self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, GivenFunction):
            return self.function is other.function
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()

    def __deepcopy__(self, memo: object) -> "GivenFunction":
        return self

    def __copy__(self) -> "GivenFunction":
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def was_given(spec: str) -> bool:
    """Whether `spec` is a `GivenFunction`, or the text that is left of one in a stored config."""
    return spec.startswith(f"{_SOURCE}:")


def wrap_functions(value: Any) -> Any:
    """A function setting's value, with each callable in it as a `GivenFunction`."""
    if callable(value):
        return GivenFunction(value)
    if hasattr(value, "items"):
        return {name: wrap_functions(item) for name, item in value.items()}
    if isinstance(value, list | tuple) and any(map(callable, value)):
        return [wrap_functions(item) for item in value]
    return value


def _name_of(function: Callable[..., Any]) -> str:
    """The name for metrics and messages. An object that has none goes by its class."""
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return re.sub(r"\W", "", str(name)) or "function"
