"""How a chat template wants roles, tools, calls and thinking, found by trying each."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrl.errors import InputError
from jaxrl.tokenization.messages import REASONING_KEYS, ROLES, Message, meaning
from jaxrl.tokenization.thinking import ALL_TAGS, ThinkingTags
from jaxrl.types import Messages

_MARK = "JaxrlDialectMark"
_MADE_UP_ROLE = "jaxrlrole"
_QUESTION = {"role": "user", "content": "a"}
_CALL_ID = "c0000n000"  # Mistral's must have 9 characters
_FUNCTION = {"name": f"{_MARK}Name", "arguments": {"a": f"{_MARK}Value"}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "content": f"{_MARK}Result"}


class _CallForm(NamedTuple):
    """How a template wants the assistant's calls. Most want none of these."""

    is_flat: bool = False
    """Whether the name and the arguments are at the top, and not only under `function`."""
    null_for_no_content: bool = False
    arguments_as_text: bool = False

    def apply(self, message: Message) -> Message:
        calls = [self._call(call) for call in message["tool_calls"]]
        if self.null_for_no_content:
            return message | {"tool_calls": calls, "content": message.get("content") or None}
        return message | {"tool_calls": calls}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function", call)
        if self.arguments_as_text and not isinstance(function.get("arguments", ""), str):
            text = json.dumps(function["arguments"], ensure_ascii=False)
            function = function | {"arguments": text}
        return call | {"function": function} | (function if self.is_flat else {})


class Dialect:
    """Puts messages into the terms of one template. `render` applies it to messages and tools."""

    def __init__(self, render: Callable[[Messages, Any], str]) -> None:
        self._render = render
        self._role = functools.lru_cache(256)(self._find_role)

    def translate(self, messages: Messages, tools: Any) -> Messages:
        translated = [part for message in messages for part in self._translate(message)]
        if tools and isinstance(tools, list | tuple) and self._tools_key:
            return _with_tools(translated, tools, self._tools_key)
        return translated

    def _translate(self, message: Message) -> Messages:
        role = message.get("role")
        if isinstance(role, str) and role not in ROLES:
            message = message | {"role": self._role(role)}
        if role == "assistant" and self._thinking_apart:
            message = _with_thinking_apart(message, self._thinking_apart)
        if not message.get("tool_calls"):
            return [message]
        if message.get("content") and self._wants_text_apart:
            return self._text_then_calls(message)
        return [self._in_call_form(message)]

    def _in_call_form(self, message: Message) -> Message:
        return self._call_form.apply(message) if any(self._call_form) else message

    def _text_then_calls(self, message: Message) -> Messages:
        text = {key: value for key, value in message.items() if key != "tool_calls"}
        calls = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        return [text, self._in_call_form(calls | {"content": ""})]

    def _try(self, *messages: Message, tools: Any = None) -> str:
        try:
            return self._render(list(messages), tools)
        except InputError:
            return ""

    def _find_role(self, role: str) -> str:
        """The role itself if the template has a use for it, and else the one that it stands for."""
        usual = meaning(role)
        if usual not in ("system", "tool"):
            return role

        def rendered(name: str) -> str:
            message = {"role": name, "content": _MARK}
            if usual == "system":
                return self._try(message, _QUESTION)
            reply = {"role": "assistant", "content": "b"}
            return self._try(_QUESTION, reply, message | {"tool_call_id": _CALL_ID})

        text = rendered(role)
        if _MARK not in text:
            return usual
        if role == "developer" and role in text:
            return role
        is_like_any_other = text == rendered(_MADE_UP_ROLE).replace(_MADE_UP_ROLE, role)
        return usual if is_like_any_other else role

    @functools.cached_property
    def _call_form(self) -> _CallForm:
        """The first form in which the template writes a call's name and its arguments."""
        for choices in itertools.product([False, True], repeat=len(_CallForm._fields)):
            form = _CallForm(*choices)
            text = self._try(_QUESTION, form.apply(_CALL))
            is_python = repr(_FUNCTION["arguments"]) in text
            if f"{_MARK}Name" in text and f"{_MARK}Value" in text and not is_python:
                return form
        return _CallForm()

    @functools.cached_property
    def _thinking_apart(self) -> ThinkingTags | None:
        """The tags of the thinking, if the template writes it well only from a key of its own.

        Gemma 4's removes any thinking from a message's content.
        """
        mark = f"{_MARK}Thought"
        call = self._in_call_form(_CALL)
        apart = self._try(_QUESTION, call | dict.fromkeys(REASONING_KEYS, mark))
        before, _, after = apart.partition(mark)
        for tags in ALL_TAGS:
            if tags.opening in before and tags.closing in after:
                start = before[before.rindex(tags.opening) :]
                end = after[: after.index(tags.closing)] + tags.closing
                within = self._try(_QUESTION, call | {"content": start + mark + end})
                return None if within.split() == apart.split() else tags
        return None

    @functools.cached_property
    def _wants_text_apart(self) -> bool:
        """Whether the text beside calls stays before them only as a message of its own.

        Gemma 4's template moves it behind their results, and ends the model's turn there.
        """
        mark = f"{_MARK}Text"
        message = _CALL | {"content": mark}
        together = self._try(_QUESTION, self._in_call_form(message), _RESULT)
        if mark not in together.partition(_RESULT["content"])[2]:
            return False
        apart = self._try(_QUESTION, *self._text_then_calls(message), _RESULT)
        return apart.replace(mark, "") == self._try(_QUESTION, self._in_call_form(_CALL), _RESULT)

    @functools.cached_property
    def _tools_key(self) -> str | None:
        """The system message's key for the tools, if the template looks for them only there.

        Phi-4-mini's has `tools`, and that of OLMo 3's thinking models has `functions`.
        """
        system = {"role": "system", "content": "s"}
        tool = {"type": "function", "function": {"name": _MARK, "description": "d"}}
        if self._try(system, _QUESTION, tools=[tool]) != self._try(system, _QUESTION):
            return None
        keys = ("tools", "functions")
        read = (key for key in keys if _MARK in self._try(system | {key: _MARK}, _QUESTION))
        return next(read, None)


def _with_thinking_apart(message: Message, tags: ThinkingTags) -> Message:
    """The message with its thinking moved from its content to the keys that templates read."""
    content = message.get("content")
    if not isinstance(content, str) or any(message.get(key) for key in REASONING_KEYS):
        return message
    thought, found, said = content.partition(tags.closing)
    if not found:
        return message
    return message | dict.fromkeys(REASONING_KEYS, tags.inside(thought)) | {"content": said}


def _with_tools(messages: Messages, tools: Sequence[Any], key: str) -> Messages:
    """The messages with the tools as JSON in the system message, unless that has its own."""
    if key == "tools":  # Phi-4-mini knows them without OpenAI's wrapper.
        tools = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]
    if not messages or messages[0].get("role") != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    system, *rest = messages
    return [{key: json.dumps(tools, ensure_ascii=False)} | system, *rest]
