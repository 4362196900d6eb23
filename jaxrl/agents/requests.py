"""A request for the policy's next message, from an agent or over HTTP, and its response."""

import contextlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxrl.errors import InputError
from jaxrl.tokenization.limits import TOO_DEEP
from jaxrl.tokenization.messages import normalize
from jaxrl.tokenization.thinking import ThinkingTags
from jaxrl.types import Messages


class Ended(RuntimeError):
    """The episode or the server has ended, so a request will get no response."""


class ChatResponse(NamedTuple):
    """The policy's next message, and the tokens that it read and wrote for it."""

    message: dict[str, Any]
    """The assistant's message, in OpenAI's shape."""
    finish_reason: str
    prompt_tokens: Sequence[int]
    tokens: Sequence[int]
    """All that were sampled, with a stop token or stop string that the message leaves out."""
    logprobs: Sequence[float]
    decode: Callable[[Sequence[int]], str]
    """Gives the text of some tokens."""
    opened_thinking: ThinkingTags | None = None
    """The tags of the thinking that the prompt has opened, and that the content continues."""
    tool_call_error: str | None = None
    """What to tell the policy, if the message's content holds a malformed call."""
    opening: str = ""
    """The thinking tags with which the prompt ends, whether they open it, close it or do both."""


class Piece(NamedTuple):
    """More text of a response that is still being sampled."""

    text: str
    prompt_tokens: Sequence[int]
    opened_thinking: ThinkingTags | None = None


class SamplingOverrides(NamedTuple):
    """A request's own sampling settings. Training ignores `temperature` and `top_p`."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: tuple[str, ...] = ()
    keeps_stop: bool = False
    """Whether the response's text ends with the stop string, and not just before it."""

    def shown(self, text: str) -> str:
        """The part of a sampled text that the client gets, up to the first of the stop strings."""
        found = [(text.index(stop), len(stop)) for stop in self.stop if stop in text]
        if not found:
            return text
        start, length = min(found)
        return text[: start + length if self.keeps_stop else start]


@dataclass
class ChatRequest:
    """A request for the policy's next message. Two are equal if they ask for the same thing."""

    messages: Messages
    """The conversation so far, in the form that chat templates expect."""
    tools: list[dict[str, Any]] | None
    prompt: str | list[int] | None = None
    """For a plain completion, the text or the tokens to continue, in place of any messages."""
    overrides: SamplingOverrides = field(default_factory=SamplingOverrides)
    unread: dict[str, Any] = field(default_factory=dict, compare=False)
    """The fields of an HTTP request that ask for something that no one does."""
    on_text: Callable[[Piece], object] | None = field(default=None, compare=False)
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
    from jaxrl.agents.validation import check_chat, check_shape

    try:
        data = json.dumps({"messages": messages, "tools": tools}, default=_dump_model).encode()
    except RecursionError as error:
        raise InputError(f"The request {TOO_DEEP}.") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"messages and tools must be JSON data: {error}") from error
    check_shape(data)
    copies = json.loads(data)
    check_chat(copies["messages"], copies["tools"])
    for message in copies["messages"]:
        if message["role"] == "developer":  # OpenAI's clients send this in the place of `system`.
            message["role"] = "system"
    return ChatRequest(messages=normalize(copies["messages"]), tools=copies["tools"] or None)


def _dump_model(value: Any) -> Any:
    """One of the `openai` package's message objects, as a dict."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise TypeError(f"{type(value).__name__} is none")
