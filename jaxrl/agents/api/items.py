"""The Responses API's items and tools, to and from those of a chat.

One message of the policy's becomes several items: its thinking, its text and each of its calls.
Sent back, they join to the same message, so that the next turn continues the sampled tokens.
"""

import base64
from typing import Any, NamedTuple

from jaxrl.agents.api.fields import Json
from jaxrl.errors import InputError
from jaxrl.tokenization.thinking import ThinkingTags, opened_by
from jaxrl.types import Messages

_SEAL = "jaxrl:"
"""Begins an `encrypted_content` of ours, which is the thinking as sampled, in Base64."""


class Thought(NamedTuple):
    """The thinking that begins a message's content."""

    tags: ThinkingTags
    as_sampled: str
    """With its tags, and the white space that follows."""

    @property
    def text(self) -> str:
        return self.tags.inside(self.as_sampled.partition(self.tags.closing)[0])

    @property
    def is_closed(self) -> bool:
        return self.tags.closing in self.as_sampled


def split_thought(content: str, opened: ThinkingTags | None) -> tuple[Thought | None, str]:
    """A content's thinking and the rest. `opened` has the tags of any that the prompt opened."""
    tags = opened or opened_by(content)
    if tags is None:
        return None, content
    said = content.partition(tags.closing)[2].lstrip()
    return Thought(tags=tags, as_sampled=content[: len(content) - len(said)]), said


def reasoning_item(name: str, text: str, as_sampled: str) -> Json:
    return {
        "type": "reasoning",
        "id": f"rs_{name}",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": text}],
        "encrypted_content": _SEAL + base64.b64encode(as_sampled.encode()).decode(),
    }


def message_item(name: str, text: str, status: str, logprobs: list[Json]) -> Json:
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
    return {
        "type": "message",
        "id": f"msg_{name}",
        "role": "assistant",
        "status": status,
        "content": [part],
    }


def call_item(name: str, call: Json) -> Json:
    return {
        "type": "function_call",
        "id": f"fc_{name}_{call['id']}",
        "call_id": call["id"],
        "name": call["function"]["name"],
        "arguments": call["function"]["arguments"],
        "status": "completed",
    }


def as_chat_tools(tools: Any) -> list[Json]:
    if not isinstance(tools, list):
        raise InputError("tools must be a list of functions, each with a name.")
    converted = []
    for index, tool in enumerate(tools):
        where = f"tools[{index}]"
        kind = _string(tool, "type", where)
        if kind != "function":
            raise InputError(f"{where} has the type {kind!r:.40}; only function is supported.")
        _string(tool, "name", where)
        keys = (key for key in ("name", "description", "parameters") if tool.get(key) is not None)
        converted.append({"type": "function", "function": {key: tool[key] for key in keys}})
    return converted


def as_messages(given: Any) -> Messages:
    """The messages of a request's `input`."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise InputError("input must be text or a list of items.")
    messages: Messages = []
    previous = None
    for index, item in enumerate(given):
        where = f"input[{index}]"
        if not isinstance(item, dict):
            raise InputError(f"{where} must be an object.")
        kind = item.get("type") or "message"
        if kind == "message":
            _add_message(messages, item, where, follows_reasoning=previous == "reasoning")
        elif kind == "reasoning":
            messages.append(_reasoning_message(item, where))
        elif kind == "function_call":
            _add_call(messages, item, where)
        elif kind == "function_call_output":
            call_id = _string(item, "call_id", where)
            result = _text(item.get("output"), f"{where}.output")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
        else:
            raise InputError(
                f"{where} has the type {kind!r:.40}; only message, reasoning, function_call and "
                "function_call_output are supported."
            )
        previous = kind
    return messages


def _add_message(messages: Messages, item: Json, where: str, *, follows_reasoning: bool) -> None:
    role = _string(item, "role", where)
    text = _text(item.get("content"), f"{where}.content")
    last = messages[-1] if messages else {}
    if role == "assistant" and (follows_reasoning or "tool_calls" in last):
        last["content"] += text
    else:
        messages.append({"role": role, "content": text})


def _add_call(messages: Messages, item: Json, where: str) -> None:
    function = {key: _string(item, key, where) for key in ("name", "arguments")}
    call = {"id": _string(item, "call_id", where), "type": "function", "function": function}
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    messages[-1].setdefault("tool_calls", []).append(call)


def _reasoning_message(item: Json, where: str) -> Json:
    """The start of an assistant's message. The template lays out thinking that is not ours."""
    sealed = item.get("encrypted_content")
    if not (isinstance(sealed, str) and sealed.startswith(_SEAL)):
        text = _text(item.get("content") or item.get("summary") or "", f"{where}.content")
        return {"role": "assistant", "content": "", "reasoning_content": text or None}
    try:
        as_sampled = base64.b64decode(sealed.removeprefix(_SEAL), validate=True).decode()
    except ValueError as error:
        raise InputError(f"{where}.encrypted_content is not as it was returned.") from error
    return {"role": "assistant", "content": as_sampled}


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text", part.get("refusal")) for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(texts)
    raise InputError(f"{where} must be text, or a list of text parts.")


def _string(item: Any, key: str, where: str) -> str:
    value = item.get(key) if isinstance(item, dict) else None
    if not isinstance(value, str):
        raise InputError(f"{where}.{key} must be a string.")
    return value
