"""Calls with tags around each argument: those of Qwen3.5 and Qwen3-Coder, and of GLM.

A string stands there without quotes, so only the tool's schema tells "12" from 12.
"""

import re
from typing import Any

from jaxrl.tokenization.call_parsers.base import (
    NAME,
    Found,
    Parsed,
    Tools,
    checked_call,
    take_calls,
)
from jaxrl.tokenization.call_parsers.literal_calls import python_or_text

# A value cannot hold the tag that opens an argument. So one that lacks its closing tag is a
# mistake, and does not swallow the next.
_QWEN_ARGUMENT = re.compile(
    r"\s*<parameter=([^<>]+)>([^<]*(?:<(?!/parameter>|parameter=)[^<]*)*)</parameter>"
)
_QWEN_CALL = re.compile(
    rf"(?:<tool_call>\s*)?<function=(?P<name>{NAME})>(?P<arguments>(?:{_QWEN_ARGUMENT.pattern})*)"
    r"\s*</function>(?:\s*</tool_call>)?"
)
_GLM_ARGUMENT = re.compile(
    r"\s*<arg_key>([^<]+)</arg_key>"
    r"\s*<arg_value>([^<]*(?:<(?!/arg_value>|arg_key>)[^<]*)*)</arg_value>"
)
_GLM_CALL = re.compile(
    rf"<tool_call>\s*(?P<name>{NAME})(?P<arguments>(?:{_GLM_ARGUMENT.pattern})*)\s*</tool_call>"
)
_SCHEMA_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def qwen3_xml(text: str, tools: Tools) -> Parsed:
    """`<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`"""

    def read(call: re.Match[str]) -> Found:
        pairs = _QWEN_ARGUMENT.findall(call["arguments"])
        texts = {key: value.removeprefix("\n").removesuffix("\n") for key, value in pairs}
        return _typed_call(call, texts, tools)

    return take_calls(text, _QWEN_CALL, read)


def glm45(text: str, tools: Tools) -> Parsed:
    """`<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`"""

    def read(call: re.Match[str]) -> Found:
        return _typed_call(call, dict(_GLM_ARGUMENT.findall(call["arguments"])), tools)

    return take_calls(text, _GLM_CALL, read)


def _typed_call(call: re.Match[str], texts: dict[str, str], tools: Tools) -> Found:
    functions = (_member(tool, "function") or tool for tool in tools)
    function = next((one for one in functions if _member(one, "name") == call["name"]), None)
    schema = _member(function, "parameters")
    properties = _member(schema, "properties")
    arguments = {
        key: _typed(text, _allowed_types(_member(properties, key), schema))
        for key, text in texts.items()
    }
    return Found(calls=[checked_call(call["name"], arguments)], end=call.end())


def _typed(text: str, allowed: set[str]) -> Any:
    """The value that a text spells, unless the schema wants a string in the place of that."""
    value = python_or_text(text)  # Qwen's templates write `True`, and some write `['a']`.
    is_unwanted = "string" in allowed and allowed.isdisjoint(_SCHEMA_TYPES[type(value)])
    return text if is_unwanted or isinstance(value, str) else value


def _allowed_types(schema: Any, root: Any) -> set[str]:
    """The types that a schema names, with those of its alternatives and of what it refers to."""
    allowed: set[str] = set()
    followed = set()
    pending = [schema]
    while pending:
        part = pending.pop()
        if not isinstance(part, dict):
            continue
        allowed |= {name.lower() for name in _items(part, "type") if isinstance(name, str)}
        if part.get("nullable") is True:
            allowed.add("null")
        for choice in [*_items(part, "enum"), *_items(part, "const")]:
            allowed |= _SCHEMA_TYPES.get(type(choice), set())
        for key in ("anyOf", "oneOf", "allOf"):
            pending += _items(part, key)
        reference = part.get("$ref")
        if isinstance(reference, str) and reference not in followed:
            followed.add(reference)
            target = root
            for key in reference.split("/")[1:]:
                target = _member(target, key)
            pending.append(target)
    return allowed


def _member(value: Any, key: str) -> Any:
    """A schema is the client's, and any part of it may be missing or of another kind."""
    return value.get(key) if isinstance(value, dict) else None


def _items(schema: dict[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]
