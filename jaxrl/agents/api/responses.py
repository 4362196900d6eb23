"""OpenAI's Responses API."""

import bisect
import itertools

from jaxrl.agents.api import items, logprobs
from jaxrl.agents.api.call import Call, Site
from jaxrl.agents.api.fields import Json, refuse
from jaxrl.agents.api.item_stream import ItemStream
from jaxrl.agents.requests import ChatRequest, ChatResponse, Piece, make_request
from jaxrl.errors import InputError
from jaxrl.tokenization.thinking import ALL_TAGS
from jaxrl.types import Messages

_UNSUPPORTED = {
    "conversation": "use previous_response_id, or send the whole conversation as input",
    "background": "wait for the response, or stream it",
    "prompt": "send instructions and input",
}
_INCLUDES_LOGPROBS = "message.output_text.logprobs"


class ResponsesCall(Call):
    """A call of `/v1/responses`."""

    fields = ("input", "instructions", "tools", "previous_response_id", "include")
    end_of_stream = ""

    def __init__(self, data: bytes, site: Site) -> None:
        super().__init__(data, site)
        self._stream = ItemStream()
        self._event_numbers = itertools.count()
        self._streamed_text = ""
        self._streamed_items: list[Json] = []

    def _flattened(self, body: Json) -> Json:
        flat = dict(body)
        for name in ("text", "reasoning"):
            if isinstance(body.get(name), dict):
                flat |= {f"{name}.{key}": value for key, value in flat.pop(name).items()}
        return flat

    def _read_request(self) -> ChatRequest:
        body = self._body
        refuse(body, _UNSUPPORTED)
        previous = body.get("previous_response_id")
        self._conversation = self._site.conversations.get(previous) if previous else []
        if not previous or body.get("input") is not None:
            self._conversation += items.as_messages(body.get("input"))
        messages = _instructed(self._conversation, body.get("instructions"))
        if not messages:
            raise InputError("input must have at least one item.")
        tools = items.as_chat_tools(body.get("tools") or [])
        return make_request(messages, None if body.get("tool_choice") == "none" else tools)

    def whole(self, response: ChatResponse) -> Json:
        if self._body.get("store") is not False:
            conversation = [*self._conversation, response.message]
            self._site.conversations.add(f"resp_{self._id}", conversation)
        thought, said = items.split_thought(
            response.message["content"] or "", response.opened_thinking
        )
        whole = self._envelope(self._status(response)) | {
            "output": self._output(response, thought, said),
            "usage": _usage(response, thought),
        }
        if response.finish_reason == "length":
            whole["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._body.get("return_token_ids"):
            whole |= {"prompt_token_ids": response.prompt_tokens, "token_ids": response.tokens}
        return whole

    def first_events(self, start: Piece | ChatResponse) -> list[Json]:
        begun = self._envelope("in_progress")
        kinds = ("response.created", "response.in_progress")
        return [{"type": kind, "response": begun} for kind in kinds]

    def piece_events(self, piece: Piece) -> list[Json]:
        self._streamed_text += piece.text
        thought, said = items.split_thought(self._streamed_text, piece.opened_thinking)
        self._streamed_items = []
        if thought:
            text = thought.text
            if not thought.is_closed:  # Its end may be the start of the closing tag.
                text = text[: -len(thought.tags.closing)].rstrip("\n")
            self._streamed_items.append(items.reasoning_item(self._id, text, thought.as_sampled))
        may_open_thinking = any(tags.opening.startswith(said.lstrip()) for tags in ALL_TAGS)
        if said and (thought or not may_open_thinking):
            self._streamed_items.append(items.message_item(self._id, said, "in_progress", []))
        return self._stream.events(self._streamed_items, are_final=False)

    def last_events(self, response: ChatResponse) -> list[Json]:
        whole = self.whole(response)
        output = whole["output"]
        if self._streamed_items and self._streamed_items[0]["type"] != output[0]["type"]:
            # The policy never closed the thinking that its prompt opened, so that was its answer.
            text = self._streamed_items[0]["content"][0]["text"]
            output.insert(0, items.reasoning_item(self._id, text, as_sampled=""))
        last = {"type": f"response.{whole['status']}", "response": whole}
        return [*self._stream.events(output, are_final=True), last]

    def failure_event(self, message: str) -> Json:
        failed = self._envelope("failed") | {"error": {"code": "server_error", "message": message}}
        return {"type": "response.failed", "response": failed}

    def as_text(self, event: Json) -> str:
        numbered = event | {"sequence_number": next(self._event_numbers)}
        return f"event: {event['type']}\n{super().as_text(numbered)}"

    def _status(self, response: ChatResponse) -> str:
        """In an episode, only the request's own limit makes a response `incomplete`.

        openai-agents raises at that status. If the run's limit gave it, the longest replies would
        be unscored, and the policy would never learn to end them.
        """
        is_own_limit = len(response.tokens) == self.request.overrides.max_tokens
        is_told = is_own_limit or not self._site.is_episode
        return "incomplete" if response.finish_reason == "length" and is_told else "completed"

    def _output(
        self, response: ChatResponse, thought: items.Thought | None, said: str
    ) -> list[Json]:
        calls = response.message.get("tool_calls", ())
        output = []
        if thought:
            output.append(items.reasoning_item(self._id, thought.text, thought.as_sampled))
        if said or not calls:
            status = "incomplete" if response.finish_reason == "length" else "completed"
            output.append(items.message_item(self._id, said, status, self._logprobs(response)))
        return output + [items.call_item(self._id, call) for call in calls]

    def _logprobs(self, response: ChatResponse) -> list[Json]:
        included = self._body.get("include")
        if not (isinstance(included, list) and _INCLUDES_LOGPROBS in included):
            return []
        by_id = bool(self._body.get("return_tokens_as_token_ids"))
        return logprobs.as_entries(response, by_id=by_id)

    def _envelope(self, status: str) -> Json:
        """A response with no output yet."""
        body = self._body
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": body.get("instructions"),
            "previous_response_id": body.get("previous_response_id"),
            "metadata": body.get("metadata") or {},
            "max_output_tokens": self.request.overrides.max_tokens,
            "tools": body.get("tools") or [],
            "tool_choice": "none" if body.get("tool_choice") == "none" else "auto",
            "parallel_tool_calls": True,
            "text": {"format": {"type": "text"}},
        }


def _instructed(messages: Messages, instructions: object) -> Messages:
    """The messages with the instructions in the first. Some templates take one system message."""
    if not instructions:
        return messages
    if not isinstance(instructions, str):
        raise InputError("instructions must be text.")
    if messages and messages[0]["role"] in ("system", "developer"):
        instructions += f"\n\n{messages[0]['content']}"
        messages = messages[1:]
    return [{"role": "system", "content": instructions}, *messages]


def _usage(response: ChatResponse, thought: items.Thought | None) -> Json:
    read = len(response.prompt_tokens)
    written = len(response.tokens)
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": _thinking_tokens(response, thought)},
        "total_tokens": read + written,
    }


def _thinking_tokens(response: ChatResponse, thought: items.Thought | None) -> int:
    """How many tokens the thinking has, with its closing tag."""
    if thought is None:
        return 0

    def is_closed_within(count: int) -> bool:
        return thought.tags.closing in response.decode(response.tokens[:count])

    return bisect.bisect_left(range(len(response.tokens)), True, key=is_closed_within)
