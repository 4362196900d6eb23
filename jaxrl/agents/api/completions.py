"""The APIs that answer with `choices`: chat completions, plain ones, and vLLM's for token ids."""

import abc
from typing import Any, ClassVar

from jaxrl.agents.api import logprobs
from jaxrl.agents.api.call import Call
from jaxrl.agents.api.fields import Json, refuse
from jaxrl.agents.requests import ChatRequest, ChatResponse, Piece, make_request
from jaxrl.errors import InputError

_MAX_VALUES_WITH_TOKEN_IDS = 2**20


class _ChoicesCall(Call):
    """A call that is answered by one choice, or by chunks that each add to it."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    _characters_sent = 0

    @abc.abstractmethod
    def _logprobs(self, response: ChatResponse) -> Json | None:
        """The choice's `logprobs`, or None if they were not asked for."""

    def _whole(self, response: ChatResponse, **content: Any) -> Json:
        choice = _choice(**content) | self._ending(response)
        return self._head(self.whole_object) | {"choices": [choice], "usage": _usage(response)}

    def _chunk(self, **content: Any) -> Json:
        return self._head(self.chunk_object) | {"choices": [_choice(**content)]}

    def _closing_chunks(self, response: ChatResponse, **content: Any) -> list[Json]:
        """The chunk with the finish reason and all that is said of the tokens, and the usage."""
        chunks = [self._chunk(**content, **self._ending(response))]
        options = self._body.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            chunks.append(self._chunk() | {"choices": [], "usage": _usage(response)})
        return chunks

    def _unsent_text(self, response: ChatResponse) -> str:
        return (response.message["content"] or "")[self._characters_sent :]

    def _prompt_ids(self, start: Piece | ChatResponse) -> Json:
        return {"prompt_token_ids": start.prompt_tokens} if self._returns_ids else {}

    def _ending(self, response: ChatResponse) -> Json:
        ending = {"finish_reason": response.finish_reason, "logprobs": self._logprobs(response)}
        return ending | ({"token_ids": response.tokens} if self._returns_ids else {})

    def _head(self, kind: str) -> Json:
        name = f"{self.id_prefix}-{self._id}"
        return {"id": name, "object": kind, "created": self._created, "model": self._model}

    @property
    def _returns_ids(self) -> bool:
        return bool(self._body.get("return_token_ids"))

    @property
    def _names_by_id(self) -> bool:
        return bool(self._body.get("return_tokens_as_token_ids"))


class ChatCompletion(_ChoicesCall):
    """A call of `/v1/chat/completions`."""

    fields = ("messages", "tools", "logprobs")
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _read_request(self) -> ChatRequest:
        body = self._body
        refuse(body, {"functions": "use tools"})
        tools = None if body.get("tool_choice") == "none" else body.get("tools")
        return make_request(body.get("messages"), tools)

    def whole(self, response: ChatResponse) -> Json:
        return self._whole(response, message=response.message) | self._prompt_ids(response)

    def first_events(self, start: Piece | ChatResponse) -> list[Json]:
        return [self._chunk(delta={"role": "assistant", "content": ""}) | self._prompt_ids(start)]

    def piece_events(self, piece: Piece) -> list[Json]:
        self._characters_sent += len(piece.text)
        return [self._chunk(delta={"content": piece.text})]

    def last_events(self, response: ChatResponse) -> list[Json]:
        rest = self._unsent_text(response)
        chunks = [self._chunk(delta={"content": rest})] if rest else []
        for index, call in enumerate(response.message.get("tool_calls", ())):
            chunks.append(self._chunk(delta={"tool_calls": [{"index": index, **call}]}))
        return chunks + self._closing_chunks(response, delta={})

    def _logprobs(self, response: ChatResponse) -> Json | None:
        if not self._body.get("logprobs"):
            return None
        return {"content": logprobs.as_entries(response, by_id=self._names_by_id)}


class PlainCompletion(_ChoicesCall):
    """A call of `/v1/completions`. Its prompt is text or token ids, and gets no chat template."""

    max_values = _MAX_VALUES_WITH_TOKEN_IDS
    fields = ("prompt", "logprobs", "best_of")
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _read_request(self) -> ChatRequest:
        body = self._body
        refuse(body, {"echo": "only sampled tokens are returned", "suffix": "put it in the prompt"})
        if body.get("best_of") not in (None, 1):
            raise InputError("best_of must be 1; ask again for another reply.")
        prompt = body.get("prompt")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise InputError("prompt must be one prompt; send a request for each.")
            (prompt,) = prompt
        if not (isinstance(prompt, str) or _are_token_ids(prompt)) or not prompt:
            raise InputError("prompt must be text or a list of token ids, and not empty.")
        return ChatRequest(messages=[], tools=None, prompt=prompt, unread=_alternatives(body))

    def whole(self, response: ChatResponse) -> Json:
        text = response.message["content"]
        return self._whole(response, text=text, **self._prompt_ids(response))

    def first_events(self, start: Piece | ChatResponse) -> list[Json]:
        return [self._chunk(text="", **self._prompt_ids(start))]

    def piece_events(self, piece: Piece) -> list[Json]:
        self._characters_sent += len(piece.text)
        return [self._chunk(text=piece.text)]

    def last_events(self, response: ChatResponse) -> list[Json]:
        return self._closing_chunks(response, text=self._unsent_text(response))

    def _logprobs(self, response: ChatResponse) -> Json | None:
        asked = self._body.get("logprobs")  # It counts the alternatives, so 0 asks for them too.
        if asked is None or asked is False:
            return None
        return logprobs.as_columns(response, by_id=self._names_by_id)


class TokenCompletion(PlainCompletion):
    """A call of vLLM's `/inference/v1/generate`, from which `verifiers` reads token ids."""

    fields = ("token_ids", "sampling_params", "logprobs")

    def _flattened(self, body: Json) -> Json:
        sampling = body.get("sampling_params") or {}
        if not isinstance(sampling, dict):
            raise InputError("sampling_params must be an object.")
        return sampling | body | {"return_token_ids": True}

    def _read_request(self) -> ChatRequest:
        body = self._body
        refuse(body, dict.fromkeys(["features", "content_parts"], "only text is read"))
        prompt = body.get("token_ids")
        if not _are_token_ids(prompt) or not prompt:
            raise InputError("token_ids must be a list of token ids, and not empty.")
        return ChatRequest(messages=[], tools=None, prompt=prompt, unread=_alternatives(body))

    def whole(self, response: ChatResponse) -> Json:
        whole = self._whole(response, text=response.message["content"])
        return whole | {"request_id": whole["id"]} | self._prompt_ids(response)

    def _logprobs(self, response: ChatResponse) -> Json | None:
        if self._body.get("logprobs") is None:
            return None
        return {"content": logprobs.as_entries(response, by_id=True)}


def _are_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(type(token) is int for token in prompt)


def _alternatives(body: Json) -> Json:
    """The unread wish for other tokens' log-probabilities. Clients send 1 for the sampled one's."""
    return {} if body.get("logprobs") in (None, 0, 1) else {"top_logprobs": body["logprobs"]}


def _choice(**content: Any) -> Json:
    return {"index": 0, "logprobs": None, "finish_reason": None} | content


def _usage(response: ChatResponse) -> Json:
    read = len(response.prompt_tokens)
    written = len(response.tokens)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
