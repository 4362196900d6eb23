"""One request for the policy's next message, from an agent or over HTTP, and its reply."""

import contextlib
import json
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxrl.errors import InputError
from jaxrl.types import Messages


class Ended(RuntimeError):
    """Nobody is left to answer."""


class ChatResponse(NamedTuple):
    message: dict[str, Any]
    """In OpenAI's shape."""
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


class SamplingOverrides(NamedTuple):
    """A request's own sampling settings. Only `jaxrl serve` grants them."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: tuple[str, ...] = ()


@dataclass
class ChatRequest:
    messages: Messages
    """As chat templates expect them."""
    tools: list[dict[str, Any]] | None
    wishes: SamplingOverrides = field(default_factory=SamplingOverrides)
    on_text: Callable[[str], object] | None = field(default=None, compare=False)
    """May be given the start of the reply's content, piece by piece."""
    reply: Future[ChatResponse] = field(default_factory=Future, compare=False)
    """Cancelled if the asker has gone."""

    def answer(self, reply: ChatResponse | Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            if isinstance(reply, Exception):
                self.reply.set_exception(reply)
            else:
                self.reply.set_result(reply)


Ask = Callable[[ChatRequest], object]


def make_request(messages: Any, tools: Any) -> ChatRequest:
    """Checks and copies, so that the asker may go on changing its lists."""
    try:
        messages, tools = json.loads(json.dumps([messages, tools], default=_dumped))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"messages and tools must be JSON data: {error}") from error
    if not isinstance(messages, list) or not messages:
        raise InputError("messages must be a list with at least one message.")
    if tools is not None and not (isinstance(tools, list) and all(map(_is_named, tools))):
        raise InputError("tools must be a list of functions, each with a name.")
    return ChatRequest(
        [_message(m, f"messages[{i}]") for i, m in enumerate(messages)], tools or None
    )


def _dumped(value: Any) -> Any:
    """The `openai` package's own message objects."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise TypeError(f"{type(value).__name__} is none")


def _is_named(tool: Any) -> bool:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _message(given: Any, where: str) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError(f"{where} must be an object with a role.")
    # Templates ask whether a key is there, and OpenAI's clients send empty ones.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    if message["role"] == "developer":
        message["role"] = "system"
    message["content"] = _text(message.get("content", ""), where)
    if "tool_calls" in message:
        calls = message["tool_calls"]
        if not isinstance(calls, list) or not all(map(_is_named, calls)):
            raise InputError(f"{where}.tool_calls must be a list of calls, each with a name.")
        message["tool_calls"] = list(map(_call, calls))
    return message


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """Some templates write a call as JSON, so a client's order and extra keys must not show."""
    function = given.get("function", given)
    if isinstance(arguments := function.get("arguments", {}), str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    head = {key: given[key] for key in ("id", "type") if key in given}
    return head | {"function": {"name": function["name"], "arguments": arguments}}


def _text(content: Any, where: str) -> str:
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise InputError(f"{where}.content must be text, or a list of text parts.")
    return "".join(part["text"] for part in parts)
