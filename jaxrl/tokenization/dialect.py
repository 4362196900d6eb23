"""The roles and the form of tool calls that a chat template understands, found by trying them."""

import functools
import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrl.errors import InputError
from jaxrl.tokenization.messages import ROLES, Message, meaning
from jaxrl.types import Messages

_MARK = "JaxrlDialectMark"
_MADE_UP_ROLE = "jaxrlrole"
_QUESTION = {"role": "user", "content": "a"}
_CALL_ID = "c0000n000"  # Mistral's must have 9 characters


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
    """Puts messages into the terms of one template. `render` applies that template."""

    def __init__(self, render: Callable[[Messages], str]) -> None:
        self._render = render
        self._role = functools.lru_cache(256)(self._find_role)

    def translate(self, message: Message) -> Message:
        role = message.get("role")
        if isinstance(role, str) and role not in ROLES:
            message = message | {"role": self._role(role)}
        if message.get("tool_calls") and any(self._call_form):
            message = self._call_form.apply(message)
        return message

    def _try(self, *messages: Message) -> str:
        try:
            return self._render(list(messages))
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
        function = {"name": f"{_MARK}Name", "arguments": {"a": f"{_MARK}Value"}}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        for choices in itertools.product([False, True], repeat=len(_CallForm._fields)):
            form = _CallForm(*choices)
            text = self._try(_QUESTION, form.apply(message))
            is_python = repr(function["arguments"]) in text
            if f"{_MARK}Name" in text and f"{_MARK}Value" in text and not is_python:
                return form
        return _CallForm()
