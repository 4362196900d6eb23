"""Calls whose arguments are JSON but for their quotes and keys: those of Gemma 4 and OLMo 3.

Each parser spells the arguments as JSON, and leaves the rest to the JSON decoder.
"""

import json
import re
from typing import Any

from jaxrl.tokenization.call_parsers.base import (
    JSON_STRING,
    NAME,
    Found,
    Parsed,
    ToolCall,
    Tools,
    checked_call,
    json_or_text,
    take_calls,
)

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CONSTANT = rf"\b(?:{'|'.join(_CONSTANTS)})\b"

_GEMMA_QUOTE = '<|"|>'
_GEMMA_STRING = r'<\|"\|>[^<]*(?:<(?!\|"\|>)[^<]*)*<\|"\|>'
_GEMMA_CALL = re.compile(
    rf"<\|tool_call>\s*call:(?P<name>{NAME})\s*(?P<arguments>\{{[^<]*(?:{_GEMMA_STRING}[^<]*)*)"
    r"(?:<tool_call\|>|\Z)"
)
_GEMMA_PART = re.compile(rf'{_GEMMA_STRING}|(?<=[{{,])(?P<key>[^][{{}},:<"]+):|{_CONSTANT}')

_PYTHON_STRING = JSON_STRING + "|" + JSON_STRING.replace('"', "'")
_OUTSIDE_STRINGS = r"""[^()<"'\\]*"""
_PYTHON_VALUES = re.compile(f"{_OUTSIDE_STRINGS}(?:(?:{_PYTHON_STRING}){_OUTSIDE_STRINGS})*")
_OLMO_CALL = re.compile(rf"\s*({NAME})\(({_PYTHON_VALUES.pattern})\),?")
_OLMO_CALLS = re.compile(
    rf"<function_calls>(?P<calls>(?:{_OLMO_CALL.pattern})+)\s*(?:</function_calls>|\Z)"
)
_PYTHON_PART = re.compile(rf"{_PYTHON_STRING}|(?<![\w.-])(?P<key>[\w.-]+)\s*=|{_CONSTANT}")
_IN_PYTHON_STRING = re.compile(r'\\[\s\S]|["\n\t]')
_IN_JSON_STRING = {"\\'": "'", '"': '\\"', "\n": "\\n", "\t": "\\t"}


def gemma4(text: str, _: Tools) -> Parsed:
    """`<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`"""

    def read(call: re.Match[str]) -> Found:
        arguments = json_or_text(_GEMMA_PART.sub(_as_json, call["arguments"]))
        return Found(calls=[checked_call(call["name"], arguments)], end=call.end())

    return take_calls(text, _GEMMA_CALL, read)


def olmo3(text: str, _: Tools) -> Parsed:
    """`<function_calls>f(a=1, b="text")</function_calls>`, with a line for each call.

    Python's own parser would refuse a tool named `get-time`, or an argument named `from`.
    """

    def as_call(name: str, arguments: str) -> ToolCall | None:
        return checked_call(name, python_or_text(f"{{{arguments}}}"))

    def read(block: re.Match[str]) -> Found:
        calls = [as_call(*call) for call in _OLMO_CALL.findall(block["calls"])]
        return Found(calls=calls, end=block.end())

    return take_calls(text, _OLMO_CALLS, read)


def python_or_text(text: str) -> Any:
    """The value of a text that spells JSON data, as JSON or as Python does; else a string."""
    if not _PYTHON_VALUES.fullmatch(text):
        return text
    return json_or_text(_PYTHON_PART.sub(_as_json, text))


def _as_json(part: re.Match[str]) -> str:
    """A key, a constant or a string, as JSON spells it."""
    if part["key"]:
        return f"{json.dumps(part['key'].strip())}:"
    text = part[0]
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if text.startswith(_GEMMA_QUOTE):
        return json.dumps(text.removeprefix(_GEMMA_QUOTE).removesuffix(_GEMMA_QUOTE))
    content = _IN_PYTHON_STRING.sub(lambda old: _IN_JSON_STRING.get(old[0], old[0]), text[1:-1])
    return f'"{content}"'
