"""Read gin files with gin's parser, leaving gin's global registry alone."""

import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from gin import config_parser

from jaxrl.errors import InputError, suggest


@dataclass(frozen=True)
class _Macro:
    """A `%NAME` in a value, to be expanded once all files are read."""

    name: str


class _Delegate(config_parser.ParserDelegate):
    """What gin's parser makes of `@name` and `%NAME`."""

    def configurable_reference(self, name: str, evaluate: bool) -> NoReturn:
        raise InputError(f"@{name}: settings are plain values; name a function as 'file.py:name'.")

    def macro(self, name: str) -> _Macro:
        return _Macro(name)


def read_gin(files: Sequence[str], bindings: Sequence[str]) -> dict[str, Any]:
    """The values that the files and then the bindings set, by dotted name."""
    statements: list[Any] = []
    for file in files:
        statements += _file_statements(Path(file), parents=())
    for text in bindings:
        statements += _statements(text, Path("--gin_bindings"), parents=())
    macros = {}
    settings = {}
    for statement in statements:
        name = "/".join(filter(None, (statement.scope, statement.selector)))
        if not statement.arg_name:
            macros[name] = statement.value
        elif statement.scope:
            raise InputError(f"{name}.{statement.arg_name}: nothing reads gin scopes here.")
        else:
            settings[f"{name.removeprefix('jaxrl.')}.{statement.arg_name}"] = statement.value

    used: set[str] = set()

    def expand(value: Any, chain: tuple[str, ...] = ()) -> Any:
        """`value` with its macros replaced. `chain` holds those that are being expanded."""
        if isinstance(value, list | tuple):
            return [expand(item, chain) for item in value]
        if isinstance(value, dict):
            return {expand(key, chain): expand(item, chain) for key, item in value.items()}
        if not isinstance(value, _Macro):
            return value
        if value.name not in macros:
            raise InputError(f"The gin macro {value.name} is not set.{suggest(value.name, macros)}")
        if value.name in chain:
            raise InputError(f"The gin macro {value.name} refers to itself.")
        used.add(value.name)
        return expand(macros[value.name], (*chain, value.name))

    # A macro counts as used even where a later binding replaced the one that names it.
    for statement in statements:
        if statement.arg_name:
            expand(statement.value)
    unused = sorted(macros.keys() - used)
    if unused:
        raise InputError(f"The gin macro {unused[0]} is never used.{suggest(unused[0], used)}")
    return {name: expand(value) for name, value in settings.items()}


def _file_statements(path: Path, parents: tuple[Path, ...]) -> Iterator[Any]:
    """The bindings of a file. `parents` are the files that include it."""
    if path.resolve() in parents:
        raise InputError(f"{path} includes itself.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read the gin file {path}: {error}") from error
    return _statements(text, path, (*parents, path.resolve()))


def _statements(text: str, source: Path, parents: tuple[Path, ...]) -> Iterator[Any]:
    """The bindings in `text`, with those of each included file in its place."""
    try:
        parsed = list(config_parser.ConfigParser(text, _Delegate()))
    except (SyntaxError, tokenize.TokenError) as error:
        line = getattr(error, "text", None) or ""
        raise InputError(f"{source}: {error} {line.strip()}".strip()) from error
    for statement in parsed:
        if isinstance(statement, config_parser.IncludeStatement):
            beside = source.parent / statement.filename
            included = beside if beside.exists() else Path(statement.filename)
            yield from _file_statements(included, parents)
        elif isinstance(statement, config_parser.BindingStatement):
            yield statement
