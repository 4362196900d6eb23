"""Requests, replies and errors as OpenAI's chat completions write them."""

import json
import secrets
import time
from typing import Any

from jaxrl.agents.requests import ChatResponse, SamplingOverrides, make_request
from jaxrl.errors import InputError

Json = dict[str, Any]


class Completion:
    """One request, and the objects that answer it."""

    def __init__(self, body: bytes, model: str) -> None:
        try:
            request = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The request is not JSON: {error}") from error
        if not isinstance(request, dict):
            raise InputError("The request must be a JSON object.")
        if request.get("n") not in (None, 1):
            raise InputError("n must be 1; ask again for another reply.")
        if request.get("functions"):
            raise InputError("functions is not supported; use tools.")
        tools = None if request.get("tool_choice") == "none" else request.get("tools")
        self.question = make_request(request.get("messages"), tools)
        self.question.wishes = _wishes(request)
        self.streams = bool(request.get("stream"))
        options = request.get("stream_options")
        self._streams_usage = isinstance(options, dict) and options.get("include_usage")
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": request["model"] if isinstance(request.get("model"), str) else model,
        }

    def whole(self, reply: ChatResponse) -> Json:
        choice = _choice(reply.finish_reason, message=reply.message)
        return self._head | {"object": "chat.completion", "choices": [choice]} | _usage(reply)

    def chunk(self, finish_reason: str | None = None, **delta: Any) -> Json:
        choice = _choice(finish_reason, delta=delta)
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def last_chunks(self, reply: ChatResponse, characters_sent: int) -> list[Json]:
        rest = (reply.message["content"] or "")[characters_sent:]
        chunks = [self.chunk(content=rest)] if rest else []
        for index, call in enumerate(reply.message.get("tool_calls", ())):
            chunks.append(self.chunk(tool_calls=[{"index": index, **call}]))
        chunks.append(self.chunk(reply.finish_reason))
        if self._streams_usage:
            chunks.append(self.chunk() | {"choices": []} | _usage(reply))
        return chunks


def error_body(message: str, code: str | None, kind: str = "invalid_request_error") -> Json:
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def model_list(model: str) -> Json:
    entry = {"id": model, "object": "model", "created": 0, "owned_by": "jaxrl"}
    return {"object": "list", "data": [entry]}


def _choice(finish_reason: str | None, **content: Any) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(reply: ChatResponse) -> Json:
    counts = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return {"usage": counts | {"total_tokens": sum(counts.values())}}


def _wishes(request: Json) -> SamplingOverrides:
    def number(name: str, low: int, high: int, kinds: tuple[type, ...] = (int, float)) -> Any:
        value = request.get(name)
        if value is not None and not (type(value) in kinds and low <= value <= high):
            kind = "number" if float in kinds else "whole number"
            raise InputError(f"{name} must be a {kind} from {low} to {high}.")
        return value

    stop = request.get("stop") or []
    stop = stop if isinstance(stop, list) else [stop]
    if not all(isinstance(string, str) and string for string in stop):
        raise InputError("stop must be a string or a list of strings, none of them empty.")
    limits = (number(n, 1, 2**31, (int,)) for n in ("max_completion_tokens", "max_tokens"))
    return SamplingOverrides(
        next(filter(None, limits), None),
        number("temperature", 0, 2),
        number("top_p", 0, 1),
        tuple(stop),
    )
