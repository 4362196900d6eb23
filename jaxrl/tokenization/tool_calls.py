"""The formats in which models write tool calls, and the calls that a reply makes in one."""

import re
from collections.abc import Callable
from typing import NamedTuple

from jaxrl.tokenization import thinking
from jaxrl.tokenization.call_parsers import json_calls, literal_calls, xml_calls
from jaxrl.tokenization.call_parsers.base import Parsed, Parser, Tools
from jaxrl.tokenization.thinking import THINK, ThinkingTags

_AS_JSON = "a tool call must be a JSON object with the tool's name and its arguments."


class ToolFormat(NamedTuple):
    """One way to write tool calls."""

    parse: Parser
    find_mistake: Callable[[str, Tools], str | None]
    """Given the text that `parse` left, what to tell the model if that holds a malformed call."""
    token: str | None = None
    """A token that only this format has. It shows the format where the template writes no calls."""


def _format(parse: Parser, attempt: str, advice: str, token: str | None = None) -> ToolFormat:
    """`attempt` is the pattern by which a malformed call is noticed."""
    pattern = re.compile(attempt, re.DOTALL)

    def find_mistake(text: str, _: Tools) -> str | None:
        return advice if pattern.search(text) else None

    return ToolFormat(parse=parse, find_mistake=find_mistake, token=token)


def _like(example: str) -> str:
    return f"a tool call must have the form {example}"


_HERMES_ATTEMPT = "<tool_call>"
_LLAMA_ATTEMPT = r'<function=|<\|python_tag\|>|\A\s*\{\s*"name".*"parameters"'
_MISTRAL_ATTEMPT = r"\[TOOL_CALLS\]"

FORMATS = {
    "hermes": _format(json_calls.hermes, _HERMES_ATTEMPT, _AS_JSON),
    "llama3": _format(json_calls.llama3, _LLAMA_ATTEMPT, _AS_JSON),
    "mistral": _format(json_calls.mistral, _MISTRAL_ATTEMPT, _AS_JSON),
    "phi4": _format(json_calls.phi4, r"<\|tool_call\|>|\bfunctools\[", _AS_JSON, "<|tool_call|>"),
    "qwen3_xml": _format(
        xml_calls.qwen3_xml,
        "<tool_call>|<function=",
        _like("<function=NAME><parameter=KEY>VALUE</parameter></function>"),
    ),
    "glm45": _format(
        xml_calls.glm45,
        "<tool_call>",
        _like("<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"),
        "<arg_key>",
    ),
    "gemma4": _format(
        literal_calls.gemma4, r"<\|tool_call>", _like("call:NAME{KEY:VALUE}"), "<|tool_call>"
    ),
    "olmo3": _format(
        literal_calls.olmo3, "<function_calls>", _like("NAME(KEY=VALUE)"), "<function_calls>"
    ),
}
"""The built-in formats, by the names that `rollout.tool_format` takes."""

ANY_JSON = _format(
    json_calls.any_json, f"{_HERMES_ATTEMPT}|{_LLAMA_ATTEMPT}|{_MISTRAL_ATTEMPT}", _AS_JSON
)
"""The formats `hermes`, `llama3` and `mistral` together."""


def or_any_json(first: ToolFormat) -> ToolFormat:
    """A format that reads `ANY_JSON` in a reply that has no call in the format `first`."""

    def parse(text: str, tools: Tools) -> Parsed:
        rest, calls = first.parse(text, tools)
        return (rest, calls) if calls else ANY_JSON.parse(text, tools)

    def find_mistake(text: str, tools: Tools) -> str | None:
        return first.find_mistake(text, tools) or ANY_JSON.find_mistake(text, tools)

    return ToolFormat(parse=parse, find_mistake=find_mistake)


def split_tool_calls(
    reply: str,
    tool_format: ToolFormat = ANY_JSON,
    tools: Tools = (),
    opened: ThinkingTags | None = None,
) -> Parsed:
    """The text around a reply's tool calls, and the calls. A malformed call stays in the text.

    Calls count only after the thinking. `opened` has the tags of any that the prompt has opened.
    """
    thought, said = _split_thinking(reply, opened)
    if thought and not (opened or thinking.opened_by(reply)):
        text, calls = tool_format.parse(reply, tools)
        if calls and THINK.closing not in text:  # The tag was only quoted in a call.
            return text.rstrip(), calls
    text, calls = tool_format.parse(said, tools)
    return ((thought + text).rstrip(), calls) if calls else (reply, [])


def find_malformed_call(
    text: str,
    tool_format: ToolFormat = ANY_JSON,
    tools: Tools = (),
    opened: ThinkingTags | None = None,
) -> str | None:
    """What to tell the model, if the text that `split_tool_calls` left has an attempt at a call."""
    _, said = _split_thinking(text, opened)
    return tool_format.find_mistake(said, tools)


def _split_thinking(reply: str, opened: ThinkingTags | None) -> tuple[str, str]:
    """The thinking that begins a reply, and the rest."""
    tags = opened or thinking.opened_by(reply)
    thought, end, said = reply.partition((tags or THINK).closing)
    # Some models begin to think with no tag.
    ends_thinking = end and thought.count("<tool_call>") <= thought.count("</tool_call>")
    return (thought + end, said) if tags or ends_thinking else ("", reply)
