"""The columns beside the prompt that change what the model reads, as in other trainers."""

import ast
import functools
from typing import Any, NamedTuple

from jaxrl.data.cells import is_message
from jaxrl.data.framing import has_system_message
from jaxrl.data.rows import Fields
from jaxrl.data.values import as_switch, is_empty, without_nulls
from jaxrl.errors import InputError
from jaxrl.tokenization.limits import parsed
from jaxrl.types import Messages

_NAMES = frozenset({"system", "system_prompt", "history", "enable_thinking", "functions"})
_MAX_PRINTED_HISTORY = 2**19
"""Python's parser takes a hundred times a text's size in memory."""


class Additions(NamedTuple):
    """What a row's other columns add to its prompt."""

    arguments: dict[str, Any]
    """All of the row's own arguments for the chat template."""
    system: str | None = None
    history: Messages | None = None
    applied: tuple[str, ...] = ()
    """The columns that these come from, or that only repeat the prompt."""


@functools.lru_cache(1024)
def spellings(names: frozenset[str], columns: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    """Each column that has one of these names, in any letter case or as words, after that name."""
    pairs = (("_".join(column.casefold().split()), column) for column in columns)
    return tuple(pair for pair in pairs if pair[0] in names)


def read_additions(fields: Fields) -> Additions:
    """A column that cannot be applied is left out of `applied`, so that a warning names it."""
    arguments = fields.arguments
    system = None
    history = None
    applied = []
    for name, column in spellings(_NAMES, tuple(fields.row)):
        value = fields.row[column]
        if column in fields.columns or is_empty(value):
            continue
        if name == "enable_thinking":
            arguments = arguments | {name: _thinking(value, arguments)}
        elif name == "functions":
            tools = _as_tools(value)
            if not tools or "tools" in arguments:
                continue
            arguments = arguments | {"tools": tools}
        elif name == "history":
            history = _as_messages(value) if isinstance(fields.prompt, str) else None
            if not history:
                continue
        elif not isinstance(value, str):
            continue
        elif value != system and not _opens_with(fields.prompt, value):
            if system or (not isinstance(fields.prompt, str) and has_system_message(fields.prompt)):
                continue
            system = value
        applied.append(column)
    return Additions(arguments=arguments, system=system, history=history, applied=tuple(applied))


def _opens_with(prompt: str | Messages, system: str) -> bool:
    """Whether the prompt has the system's text already, as its first message or as a paragraph."""
    first = prompt if isinstance(prompt, str) else prompt[0].get("content")
    return isinstance(first, str) and (first == system or first.startswith(f"{system}\n"))


def _thinking(value: Any, arguments: dict[str, Any]) -> bool:
    switch = as_switch(value)
    if switch is None:
        raise InputError(f"enable_thinking must be true or false, not {value!r:.40}")
    if arguments.get("enable_thinking", switch) != switch:
        raise InputError("enable_thinking and chat_template_kwargs contradict each other")
    return switch


def _as_tools(value: Any) -> list[dict[str, Any]] | None:
    """OpenAI's older list of functions, as tools."""
    functions = parsed(without_nulls(value))
    if isinstance(functions, list) and all(
        isinstance(function, dict) and "name" in function for function in functions
    ):
        return [{"type": "function", "function": function} for function in functions]
    return None


def _as_messages(value: Any) -> Messages | None:
    """A history of messages, or of pairs of a question and its reply."""
    history = parsed(value)
    if isinstance(history, str) and history.startswith("[") and len(history) < _MAX_PRINTED_HISTORY:
        try:
            history = ast.literal_eval(history)  # as pandas writes a list into a table
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            return None
    if not isinstance(history, list):
        return None
    if all(map(is_message, history)):
        return without_nulls(history)
    messages = []
    for pair in history:
        if not isinstance(pair, list | tuple) or list(map(type, pair)) != [str, str]:
            return None
        messages += [
            {"role": "user", "content": pair[0]},
            {"role": "assistant", "content": pair[1]},
        ]
    return messages
