"""Calls whose arguments are JSON: those of Hermes and Qwen, Llama 3, Mistral and Phi-4."""

import re
from typing import Any

from jaxrl.tokenization.call_parsers.base import (
    JSON_STRING,
    CallWithId,
    Found,
    Parsed,
    ToolCall,
    Tools,
    checked_call,
    json_at,
    take_calls,
)

_OUTSIDE_STRINGS = r"[][{}\s,:.+\-\dEaeflnrstu]*"
_MAYBE_JSON = re.compile(f"{_OUTSIDE_STRINGS}(?:{JSON_STRING}{_OUTSIDE_STRINGS})*")
_HERMES_OPENING = re.compile(r"<tool_call>\s*")
_LLAMA_OPENING = re.compile(r"<function=(?P<name>[\w.-]+)>\s*")
_EITHER_OPENING = re.compile(f"{_HERMES_OPENING.pattern}|{_LLAMA_OPENING.pattern}")
_CLOSING = re.compile(r"\s*(?:</tool_call>|</function>|\Z)")
_BARE_START = re.compile(r"\s*(?:<\|python_tag\|>\s*)?")
_BARE_GAP = re.compile(r"[\s;]*")
_MISTRAL_OPENING = re.compile(
    r"\[TOOL_CALLS\]\s*(?:(?P<name>[\w.-]+)(?:\[CALL_ID\](?P<id>\w+))?(?:\[ARGS\])?\s*)?"
)
_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}")
_PHI_OPENING = re.compile(r"<\|tool_call\|>\s*|\bfunctools(?=\[)")
_PHI_CLOSING = re.compile(r"(?:\s*<\|/tool_call\|>)?")


def hermes(text: str, _: Tools) -> Parsed:
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`"""
    return take_calls(text, _HERMES_OPENING, _read_tagged)


def llama3(text: str, _: Tools) -> Parsed:
    """A reply that is nothing but calls as JSON objects, or `<function=f>{...}</function>`."""
    return _bare_calls(text) or take_calls(text, _LLAMA_OPENING, _read_tagged)


def mistral(text: str, _: Tools) -> Parsed:
    """`[TOOL_CALLS]` before a list of calls, or in newer models before each name and arguments."""
    return take_calls(text, _MISTRAL_OPENING, _read_mistral)


def phi4(text: str, _: Tools) -> Parsed:
    """A list of calls, between `<|tool_call|>` and `<|/tool_call|>` or after `functools`."""
    return take_calls(text, _PHI_OPENING, _read_phi)


def any_json(text: str, tools: Tools) -> Parsed:
    """The calls of Hermes, Llama 3 or Mistral, whichever the text has."""
    rest, calls = _bare_calls(text) or mistral(text, tools)
    return (rest, calls) if calls else take_calls(text, _EITHER_OPENING, _read_tagged)


def _read_tagged(opening: re.Match[str]) -> Found:
    value, end = _json_after(opening)
    name = opening.groupdict().get("name")
    call = _as_call({"name": name, "arguments": value} if name else value)
    closing = _CLOSING.match(opening.string, end)
    return Found(calls=[call], end=closing.end()) if closing else Found(calls=[], end=end)


def _read_mistral(opening: re.Match[str]) -> Found:
    value, end = _json_after(opening)
    if opening["name"]:
        value = {"name": opening["name"], "arguments": value, "id": opening["id"]}
    return Found(calls=[_as_mistral_call(entry) for entry in _as_list(value)], end=end)


def _read_phi(opening: re.Match[str]) -> Found:
    value, end = _json_after(opening)
    calls = [_as_call(entry) for entry in _as_list(value)]
    return Found(calls=calls, end=_skip(_PHI_CLOSING, opening.string, end))


def _bare_calls(text: str) -> Parsed | None:
    calls = []
    position = _skip(_BARE_START, text, 0)
    while position < len(text):
        value, end = json_at(text, position)
        call = _as_call(value)
        if not call or value.keys().isdisjoint(("parameters", "arguments")):
            return None
        calls.append(call)
        position = _skip(_BARE_GAP, text, end)
    return "", calls


def _json_after(opening: re.Match[str]) -> tuple[Any, int]:
    """The JSON value after a match, and where it ends.

    An error of the decoder's counts the lines before it. With many malformed calls that would take
    quadratic time, so the decoder gets only the piece that may be JSON.
    """
    start = opening.end()
    stop = _skip(_MAYBE_JSON, opening.string, start)
    value, length = json_at(opening.string[start:stop], 0)
    return value, start + length


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_call(value: Any) -> ToolCall | None:
    if not isinstance(value, dict):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):  # some models imitate OpenAI's JSON in a string
        arguments, _ = json_at(arguments, 0)
    return checked_call(value.get("name"), arguments)


def _as_mistral_call(value: Any) -> ToolCall | None:
    call = _as_call(value)
    if not (call and isinstance(value.get("id"), str) and _MISTRAL_ID.fullmatch(value["id"])):
        return call
    with_id = CallWithId(name=call.name, arguments=call.arguments)
    with_id.id = value["id"]
    return with_id
