"""What the parsers share: a call, the reading of JSON, and the taking of calls out of a text."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

NAME = r"[\w.:/-]+"
"""The pattern of a tool's name, where no quotes enclose it."""
JSON_STRING = r'"[^"\\]*(?:\\[\s\S][^"\\]*)*"'


class ToolCall(NamedTuple):
    """A model's request to run a tool."""

    name: str
    arguments: dict[str, Any]


class CallWithId(ToolCall):
    """A call for which the model wrote an id, as Mistral's do. It equals the call without one."""

    id: str


Tools = Sequence[dict[str, Any]]
"""A request's tools, as JSON schemas."""
Parsed = tuple[str, list[ToolCall]]
Parser = Callable[[str, Tools], Parsed]


class Found(NamedTuple):
    """The calls at one place in a text, with None for a malformed one, and where they end."""

    calls: Sequence[ToolCall | None]
    end: int


def take_calls(text: str, start: re.Pattern[str], read: Callable[[re.Match[str]], Found]) -> Parsed:
    """The text without the calls that `read` finds at the matches of `start`, and those calls."""
    outside = []
    calls: list[ToolCall] = []
    done = 0
    for match in start.finditer(text):
        if match.start() < done:  # inside the arguments of the call before
            continue
        found = read(match)
        if found.calls and all(found.calls):
            outside.append(text[done : match.start()])
            calls += filter(None, found.calls)
            done = found.end
    return "".join([*outside, text[done:]]), calls


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is no JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


def json_at(text: str, start: int) -> tuple[Any, int]:
    """The JSON value at `start` and where it ends, or None and `start`."""
    try:
        return _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def json_or_text(text: str) -> Any:
    """The value of a text that is all JSON, and else the text."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return text


def checked_call(name: Any, arguments: Any) -> ToolCall | None:
    """The call, if it has a name and a map of arguments that can be sent on as JSON."""
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        return None
    try:
        json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):  # half a surrogate pair, or a number beyond a float
        return None
    return ToolCall(name=name, arguments=arguments)
