"""A request for the policy's next message, from an agent or over HTTP, and its response."""

import contextlib
import json
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxrl.errors import InputError
from jaxrl.types import Messages


class Ended(RuntimeError):
    """The episode or the server has ended, so a request will get no response."""


class ChatResponse(NamedTuple):
    """The policy's next message, and how many tokens it read and wrote for it."""

    message: dict[str, Any]
    """The assistant's message, in OpenAI's shape."""
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


class SamplingOverrides(NamedTuple):
    """A request's own sampling settings. `jaxrl serve` applies them, and training ignores them."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: tuple[str, ...] = ()


@dataclass
class ChatRequest:
    """A request for the policy's next message. Two are equal if they ask for the same thing."""

    messages: Messages
    """The conversation so far, in the form that chat templates expect."""
    tools: list[dict[str, Any]] | None
    overrides: SamplingOverrides = field(default_factory=SamplingOverrides)
    on_text: Callable[[str], object] | None = field(default=None, compare=False)
    """A callback for streaming. It may get the start of the response's content, piece by piece."""
    response: Future[ChatResponse] = field(default_factory=Future, compare=False)
    """The future that the client waits for. It is cancelled if the client has gone."""

    def answer(self, response: ChatResponse | Exception) -> None:
        """Give the client a response or an error, unless it has gone or has one already."""
        with contextlib.suppress(InvalidStateError):
            if isinstance(response, Exception):
                self.response.set_exception(response)
            else:
                self.response.set_result(response)


Submit = Callable[[ChatRequest], object]
"""A function that hands a request to whoever will answer it, and returns at once."""


def make_request(messages: Any, tools: Any) -> ChatRequest:
    """A checked request. It holds copies, so the caller may go on changing its lists."""
    from jaxrl.agents.validation import check_chat

    try:
        messages, tools = json.loads(json.dumps([messages, tools], default=_dump_model))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"messages and tools must be JSON data: {error}") from error
    check_chat(messages, tools)
    return ChatRequest(
        messages=[_normalize_message(message) for message in messages], tools=tools or None
    )


def _dump_model(value: Any) -> Any:
    """One of the `openai` package's message objects, as a dict."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise TypeError(f"{type(value).__name__} is none")


def _normalize_message(given: dict[str, Any]) -> dict[str, Any]:
    """A message in one of OpenAI's forms, in the form that chat templates expect."""
    # Templates test whether a key is there, and OpenAI's clients send empty ones.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    if message["role"] == "developer":
        message["role"] = "system"
    content = message.setdefault("content", "")
    if isinstance(content, list):
        message["content"] = "".join(part["text"] for part in content)
    if "tool_calls" in message:
        message["tool_calls"] = [_normalize_call(call) for call in message["tool_calls"]]
    return message


def _normalize_call(given: dict[str, Any]) -> dict[str, Any]:
    """A tool call with parsed arguments, and with fixed keys in a fixed order.

    Some templates write a call as JSON, where a client's order and extra keys would show.
    """
    function = given.get("function", given)
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    call = {key: given[key] for key in ("id", "type") if key in given}
    return call | {"function": {"name": function["name"], "arguments": arguments}}
