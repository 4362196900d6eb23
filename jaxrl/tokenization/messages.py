"""The one form of a message, whichever trainer's file or client's request it comes from.

In that form `content` is text, no key is null, and the assistant's calls are under `tool_calls`
with their arguments parsed. `dialect.py` has what depends on the chat template.
"""

import functools
import unicodedata
from typing import Any

from jaxrl.errors import InputError
from jaxrl.tokenization.limits import parsed
from jaxrl.types import Messages

Message = dict[str, Any]

ROLES = frozenset({"system", "user", "assistant", "tool"})
CALL = "tool_call"
"""The role of a message whose content is a call of the assistant's, as in ms-swift and ShareGPT."""
LOSS_KEYS = ("weight", "loss", "loss_scale", "step_loss_mask", "loss_mask", "train", "trainable")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_MEANINGS = {
    **{role: role for role in ROLES},
    "developer": "system",
    "human": "user",
    **dict.fromkeys(["ai", "bot", "gpt", "model"], "assistant"),
    **dict.fromkeys([CALL, "function_call"], CALL),
    **dict.fromkeys(["tool_response", "function", "function_response", "ipython"], "tool"),
    **dict.fromkeys(["observation", "observations"], "tool"),
}


@functools.lru_cache(256)
def meaning(role: str) -> str:
    """The one of `ROLES`, or `CALL`, that a role stands for. An unknown role stands for itself."""
    name = unicodedata.normalize("NFKC", role).casefold().strip(" .").replace("-", "_")
    return _MEANINGS.get(name, role)


def is_only_text(message: Message) -> bool:
    """Whether a message is a role and text, with no tool calls or other keys."""
    return len(message) == 2 and isinstance(message.get("content"), str)


def normalize(messages: Messages) -> Messages:
    """The messages in the one form. Each must have a role. The given ones are left as they are."""
    result: Messages = []
    for given in messages:
        if given["role"] in ROLES and is_only_text(given):
            result.append(given)
            continue
        message = _normalize_message(given)
        if meaning(given["role"]) == CALL and result and result[-1]["role"] == "assistant":
            message = _joined(result.pop(), message)
        result.append(message)
    return result


def with_usual_keys(given: Message) -> Message:
    """A message with no empty key, and with ShareGPT's and OpenAI's older keys renamed."""
    # Templates test whether a key is there. Arrow and OpenAI's clients add empty ones.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    for theirs, ours in (("from", "role"), ("value", "content"), ("refusal", "content")):
        if theirs in message and not message.get(ours):
            message[ours] = message.pop(theirs)
    if message.get("function_call") and not message.get("tool_calls"):
        call = parsed(message.pop("function_call"))
        message["tool_calls"] = [{"type": "function", "function": call}]
    return message


def _normalize_message(given: Message) -> Message:
    message = with_usual_keys(given)
    message["content"] = _text(message)
    role = meaning(message["role"])
    if role == CALL:
        calls = parsed(message["content"])
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        message["content"] = ""
        role = "assistant"
    if role in ("user", "assistant"):  # A template may have its own use for the other names.
        message["role"] = role
    if "tool_calls" in message:
        calls = parsed(message["tool_calls"]) or []
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_normalize_call(call) for call in calls]
        if not calls:
            del message["tool_calls"]
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
    if isinstance(reasoning, str):  # Templates look for it under one of these two names.
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    return message


def _text(message: Message) -> str:
    content = message.get("content", "")
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise InputError(f"the content of a {message['role']!r} message must be text, or text parts")


def _normalize_call(given: Any) -> dict[str, Any]:
    """A tool call with parsed arguments, and with fixed keys in a fixed order.

    Some templates write a call as JSON, where a client's order and extra keys would show.
    """
    given = parsed(given)
    function = given.get("function") or given if isinstance(given, dict) else given
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(
            f"a tool call must be a JSON object with a name and arguments, not {function!r:.60}"
        )
    arguments = parsed(function.get("arguments", function.get("parameters")))
    if arguments is None or arguments == "":
        arguments = {}
    call = {key: given[key] for key in ("id", "type") if key in given}
    return call | {"function": {"name": function["name"], "arguments": arguments}}


def _joined(before: Message, calls: Message) -> Message:
    """The assistant's message, with the calls that follow it as messages of their own."""
    for key in LOSS_KEYS:
        if before.get(key, 1) != calls.get(key, 1):
            raise InputError(
                f"a tool call and the assistant's message before it are trained as one turn, so "
                f"they must not differ in {key}"
            )
    return (
        calls | before | {"tool_calls": before.get("tool_calls", []) + calls.get("tool_calls", [])}
    )
