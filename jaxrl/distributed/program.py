"""A compiled program's description, from which it can be compiled before it has any input."""

from typing import Any, NamedTuple


class Program(NamedTuple):
    """A jitted function, and the shapes and shardings of its arguments."""

    function: Any
    arguments: tuple[Any, ...]

    def lower(self) -> Any:
        return self.function.lower(*self.arguments)
