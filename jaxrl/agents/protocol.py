"""The JSON of OpenAI's chat completions API: requests, responses and errors."""

import json
import secrets
import time
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    StrictFloat,
    StrictInt,
    StrictStr,
    ValidationError,
    field_validator,
    model_validator,
)

from jaxrl.agents.requests import ChatResponse, SamplingOverrides, make_request
from jaxrl.agents.validation import Items, check_shape, first_wrong_field
from jaxrl.errors import InputError

_MAX_STOP_STRINGS = 256
"""`jaxrl serve` looks for each after every step, while all its clients wait."""

Json = dict[str, Any]
_Model = TypeVar("_Model", bound=BaseModel)


class _Options(BaseModel):
    """The fields of a request that ask for something that the endpoint does not do."""

    n: Literal[1] | None = None
    functions: Annotated[None, BeforeValidator(lambda value: value or None)] = None


class _Sampling(BaseModel):
    """The sampling fields of a request."""

    stop: Items[StrictStr] = Field([], max_length=_MAX_STOP_STRINGS)
    max_completion_tokens: StrictInt | None = Field(None, ge=1, le=2**31)
    max_tokens: StrictInt | None = Field(None, ge=1, le=2**31)
    temperature: StrictFloat | None = Field(None, ge=0, le=2)
    top_p: StrictFloat | None = Field(None, ge=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _prefer_the_newer_limit(cls, body: Json) -> Json:
        """OpenAI has replaced `max_tokens` with `max_completion_tokens`."""
        return body if body.get("max_completion_tokens") is None else body | {"max_tokens": None}

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> list[Any]:
        if not stop:
            return []
        strings = stop if isinstance(stop, list) else [stop]
        if "" in strings:
            raise ValueError("a stop string is empty")
        return strings


_MISTAKES = {
    "": "The request must be a JSON object.",
    "n": "n must be 1; ask again for another reply.",
    "functions": "functions is not supported; use tools.",
    "stop": f"stop must be a string or a list of up to {_MAX_STOP_STRINGS}, none of them empty.",
    "max_completion_tokens": f"max_completion_tokens must be a whole number from 1 to {2**31}.",
    "max_tokens": f"max_tokens must be a whole number from 1 to {2**31}.",
    "temperature": "temperature must be a number from 0 to 2.",
    "top_p": "top_p must be a number from 0 to 1.",
}


class Completion:
    """One call of `/chat/completions`: its checked `request`, and the JSON objects that answer it.

    `model` is the name to answer with if the body names none.
    """

    def __init__(self, raw_body: bytes, model: str) -> None:
        check_shape(raw_body)
        try:
            body = json.loads(raw_body.decode("utf-8-sig"))
        except ValueError as error:
            raise InputError(f"The request is not JSON: {error}") from error
        _validated(_Options, body)
        tools = None if body.get("tool_choice") == "none" else body.get("tools")
        self.request = make_request(body.get("messages"), tools)
        self.request.overrides = _sampling_overrides(body)
        self.streams = bool(body.get("stream"))
        options = body.get("stream_options")
        self._streams_usage = isinstance(options, dict) and options.get("include_usage")
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body["model"] if isinstance(body.get("model"), str) else model,
        }

    def whole(self, response: ChatResponse) -> Json:
        """The response as one object, for a request that does not stream."""
        choice = _choice(response.finish_reason, message=response.message)
        return self._head | {"object": "chat.completion", "choices": [choice]} | _usage(response)

    def chunk(self, finish_reason: str | None = None, **delta: Any) -> Json:
        """One event of a stream, which adds `delta` to the message."""
        choice = _choice(finish_reason, delta=delta)
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def last_chunks(self, response: ChatResponse, characters_sent: int) -> list[Json]:
        """The events that end a stream: unsent text, tool calls, the finish reason and usage."""
        rest = (response.message["content"] or "")[characters_sent:]
        chunks = [self.chunk(content=rest)] if rest else []
        for index, call in enumerate(response.message.get("tool_calls", ())):
            chunks.append(self.chunk(tool_calls=[{"index": index, **call}]))
        chunks.append(self.chunk(response.finish_reason))
        if self._streams_usage:
            chunks.append(self.chunk() | {"choices": []} | _usage(response))
        return chunks


def error_body(message: str, code: str | None, kind: str = "invalid_request_error") -> Json:
    """An error in OpenAI's shape."""
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def model_list(model: str) -> Json:
    """The response to `GET /models`."""
    entry = {"id": model, "object": "model", "created": 0, "owned_by": "jaxrl"}
    return {"object": "list", "data": [entry]}


def _choice(finish_reason: str | None, **content: Any) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(response: ChatResponse) -> Json:
    counts = {
        "prompt_tokens": len(response.prompt_tokens),
        "completion_tokens": len(response.tokens),
    }
    return {"usage": counts | {"total_tokens": sum(counts.values())}}


def _sampling_overrides(body: Json) -> SamplingOverrides:
    sampling = _validated(_Sampling, body)
    return SamplingOverrides(
        max_tokens=sampling.max_completion_tokens or sampling.max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        stop=tuple(sampling.stop),
    )


def _validated(model: type[_Model], body: Any) -> _Model:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise InputError(_MISTAKES[first_wrong_field(error)]) from error
