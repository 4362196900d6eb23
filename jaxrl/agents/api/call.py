"""One HTTP call of any of the APIs: its checked request, and the JSON that answers it."""

import abc
import json
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar

from jaxrl.agents.api.conversations import Conversations
from jaxrl.agents.api.fields import Json, read_body, sampling_overrides, unread_fields
from jaxrl.agents.requests import ChatRequest, ChatResponse, Piece, Submit
from jaxrl.agents.validation import MAX_VALUES


@dataclass(kw_only=True)
class Site:
    """What stands behind one base URL: an episode, or the model of `jaxrl serve`."""

    submit: Submit
    model: str
    """The name to answer with if a request names none."""
    is_episode: bool
    conversations: Conversations = field(default_factory=Conversations)


class Call(abc.ABC):
    """The answer is `whole`, or if the call `streams`, the events of the other methods in turn."""

    max_values: ClassVar[int] = MAX_VALUES
    end_of_stream: ClassVar[str] = "data: [DONE]\n\n"
    fields: ClassVar[Collection[str]]
    """The fields that this API reads, besides those that all do."""

    def __init__(self, data: bytes, site: Site) -> None:
        self._site = site
        self._body = self._flattened(read_body(data, self.max_values))
        overrides = sampling_overrides(self._body)
        self.request = self._read_request()
        self.request.overrides = overrides
        self.request.unread |= unread_fields(self._body, self.fields)
        self.streams = bool(self._body.get("stream"))
        named = self._body.get("model")
        self._model = named if isinstance(named, str) else site.model
        self._id = secrets.token_hex(12)
        self._created = int(time.time())

    @abc.abstractmethod
    def _read_request(self) -> ChatRequest:
        """What the policy is to read."""

    def _flattened(self, body: Json) -> Json:
        """The body with all its fields at the top."""
        return body

    @abc.abstractmethod
    def whole(self, response: ChatResponse) -> Json:
        """The response as one object."""

    @abc.abstractmethod
    def first_events(self, start: Piece | ChatResponse) -> list[Json]:
        """The events that open a stream, given the first thing that the policy has answered."""

    @abc.abstractmethod
    def piece_events(self, piece: Piece) -> list[Json]:
        """The events that add some text."""

    @abc.abstractmethod
    def last_events(self, response: ChatResponse) -> list[Json]:
        """The events with all of the response that the pieces have not held."""

    def failure_event(self, message: str) -> Json:
        return error_body(message, None, "server_error")

    def as_text(self, event: Json) -> str:
        """An event in the format of server-sent events."""
        return f"data: {json.dumps(event)}\n\n"


def error_body(message: str, code: str | None, kind: str = "invalid_request_error") -> Json:
    """An error in OpenAI's shape."""
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
