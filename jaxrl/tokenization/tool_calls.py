"""Find tool calls in a reply, as Qwen and Hermes models, Llama 3 or Mistral write them."""

import json
import re
from typing import Any, NamedTuple, NoReturn

_OPENING = re.compile(r"<tool_call>\s*|<function=([\w.-]+)>\s*")
_CLOSING = re.compile(r"\s*(?:</tool_call>|</function>|\Z)")
_BARE_START = re.compile(r"\s*(?:<\|python_tag\|>\s*)?")
_BARE_GAP = re.compile(r"[\s;]*")
_MISTRAL_OPENING = re.compile(r"\[TOOL_CALLS\]\s*(?:([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*)?")
_ATTEMPT = re.compile(
    r'<tool_call>|<function=|<\|python_tag\|>|\[TOOL_CALLS\]|\A\s*\{\s*"name".*"parameters"', re.S
)


class ToolCall(NamedTuple):
    """A model's request to run a tool."""

    name: str
    arguments: dict[str, Any]


def split_tool_calls(reply: str) -> tuple[str, list[ToolCall]]:
    """The text around a reply's tool calls, and the calls. A malformed call stays in the text."""
    thought, said = _split_thinking(reply)
    text, calls = _bare_calls(said) or _mistral_calls(said) or _tagged_calls(said)
    return ((thought + text).rstrip(), calls) if calls else (reply, [])


def holds_malformed_call(text: str) -> bool:
    """Whether the text that `split_tool_calls` left holds an attempt at a call."""
    _, said = _split_thinking(text)
    return bool(_ATTEMPT.search(said))


def _split_thinking(reply: str) -> tuple[str, str]:
    """The thinking that opens a reply, and the rest. Calls count only in the rest."""
    thought, end, said = reply.partition("</think>")
    if end and thought.count("<tool_call>") <= thought.count("</tool_call>"):
        return thought + end, said
    if reply.lstrip().startswith("<think>"):
        return thought + end, said
    return "", reply


def _tagged_calls(said: str) -> tuple[str, list[ToolCall]]:
    """The text outside the calls that stand in tags, and those calls."""
    text = ""
    calls = []
    done = 0
    for opening in _OPENING.finditer(said):
        if opening.start() < done:  # inside the arguments of the call before
            continue
        value, end = _json_at(said, opening.end())
        call = _as_call({"name": opening[1], "arguments": value} if opening[1] else value)
        closing = _CLOSING.match(said, end)
        if call and value is not None and closing:
            text += said[done : opening.start()]
            calls.append(call)
            done = closing.end()
    return text + said[done:], calls


def _mistral_calls(said: str) -> tuple[str, list[ToolCall]] | None:
    """The text outside the calls that follow `[TOOL_CALLS]`, and those calls; None if it has none.

    Older models write one list of calls. Newer ones write the tag, a name and the arguments.
    """
    text = ""
    calls: list[ToolCall] = []
    done = 0
    for opening in _MISTRAL_OPENING.finditer(said):
        if opening.start() < done:  # inside the arguments of the call before
            continue
        value, end = _json_at(said, opening.end())
        entries = [{"name": opening[1], "arguments": value}] if opening[1] else value
        found = [_as_call(entry) for entry in (entries if isinstance(entries, list) else [entries])]
        if found and all(found):
            text += said[done : opening.start()]
            calls += filter(None, found)
            done = end
    return (text + said[done:], calls) if calls else None


def _bare_calls(said: str) -> tuple[str, list[ToolCall]] | None:
    """The calls of a reply that is nothing but JSON objects, as Llama 3 writes; else None."""
    calls = []
    position = _skip(_BARE_START, said, 0)
    while position < len(said):
        value, end = _json_at(said, position)
        call = _as_call(value)
        if not call or value.keys().isdisjoint(("parameters", "arguments")):
            return None
        calls.append(call)
        position = _skip(_BARE_GAP, said, end)
    return "", calls


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is no JSON")


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The JSON value at `start` and where it ends, or None and `start`."""
    try:
        return json.JSONDecoder(parse_constant=_refuse).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _as_call(value: Any) -> ToolCall | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    name = value["name"]
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):  # some models imitate OpenAI's JSON in a string
        arguments, _ = _json_at(arguments, 0)
    if not name or not isinstance(arguments, dict):
        return None
    try:
        json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):  # half a surrogate pair, or a number beyond a float
        return None
    return ToolCall(name=name, arguments=arguments)
