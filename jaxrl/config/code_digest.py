"""A digest of a function that was given from Python, which may have no file to read.

A resume compares it to tell whether the function has changed. It covers the function's bytecode,
that of the user's functions and classes that it refers to, and the constants that they read. It
leaves out what differs between two starts of one program: file names, line numbers, addresses,
and state, such as a list of calls or a counter. A library's function counts by its name alone.
"""

import contextlib
import dis
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_CONSTRUCTORS = ("__init__", "__post_init__")


def digest_code(function: Callable[..., Any]) -> bytes:
    """The digest of any callable: a function, a method, a partial or an object."""
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    walk = _Walk(home_module=getattr(inner, "__module__", None))
    walk.visit("", function)
    facts = [(name, text) for name, text in walk.facts if name not in walk.assigned_names]
    return hashlib.sha256(ascii(facts).encode()).digest()


class _Walk:
    """A walk from a callable through everything that it refers to."""

    def __init__(self, home_module: str | None) -> None:
        self.facts: list[tuple[str, str]] = []
        """Each constant or piece of code that was found, with the name that refers to it."""
        self.assigned_names: set[str] = set()
        """The variables and attributes that the code assigns to. They are state, not constants."""
        self._own_modules = (home_module, "__main__")
        self._visited: dict[int, Any] = {}

    def visit(self, name: str, value: Any) -> None:
        constant = _constant_text(value)
        if constant is not None:
            self.facts.append((name, constant))
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            for part_name, part in self._parts(name, value):
                self.visit(part_name, part)

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """The named values that decide what `value` does."""
        if isinstance(value, functools.partial):
            yield name, value.func
            yield from ((name, argument) for argument in value.args)
            yield from value.keywords.items()
        elif inspect.ismethod(value):
            yield name, value.__func__
            yield name, value.__self__
        elif isinstance(value, property):
            yield name, value.fget
        elif inspect.isfunction(value) and self._is_own(value):
            yield from self._function_parts(value)
        elif inspect.isclass(value) and self._is_own(value):
            yield from (("", base) for base in value.__bases__)
            for key, member in vars(value).items():
                if inspect.isfunction(member) or not key.startswith("__"):
                    yield key, member
        elif self._is_own(type(value)):
            yield "", type(value)
            yield from getattr(value, "__dict__", {}).items()
        elif callable(value) or isinstance(value, classmethod):
            yield name, getattr(value, "__qualname__", type(value).__qualname__)
            yield name, getattr(value, "__wrapped__", None)  # as under `jax.jit` or a cache

    def _function_parts(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        yield "", function.__code__
        yield from (("", default) for default in function.__defaults__ or ())
        yield from (function.__kwdefaults__ or {}).items()
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                yield name, cell.cell_contents
        for instruction in _instructions(function.__code__):
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL" and name in function.__globals__:
                yield name, function.__globals__[name]
            elif instruction.opname in _ASSIGNMENTS and function.__name__ not in _CONSTRUCTORS:
                self.assigned_names.add(name)

    def _is_own(self, definition: Any) -> bool:
        """Whether a function or class is the user's. A config file's module is not registered."""
        module = definition.__module__
        return module != "builtins" and (module in self._own_modules or module not in sys.modules)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of `code` and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _constant_text(value: Any) -> str | None:
    """An immutable value as text that is the same in every process; None for any other value."""
    if value is None or isinstance(value, int | float | complex | str | bytes):
        return repr(value)
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if isinstance(value, CodeType):
        return _constant_text((value.co_code, value.co_names, value.co_consts))
    if isinstance(value, tuple):
        return f"({', '.join(str(_constant_text(item)) for item in value)})"
    if isinstance(value, frozenset):  # its order differs between processes
        return f"{{{', '.join(sorted(str(_constant_text(item)) for item in value))}}}"
    return None
