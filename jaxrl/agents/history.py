"""From messages to the tokens that the policy reads, and from its tokens to a message."""

import bisect
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrl.agents.chat_format import ChatFormat, SampledReply
from jaxrl.agents.requests import ChatRequest, ChatResponse, SamplingOverrides
from jaxrl.errors import InputError, LimitReached
from jaxrl.tokenization.call_parsers.base import CallWithId, ToolCall
from jaxrl.tokenization.escaping import text_after, unescape
from jaxrl.tokenization.incremental import IncrementalEncoder
from jaxrl.tokenization.limits import parsed
from jaxrl.tokenization.thinking import ThinkingTags, left_open, trailing_tags
from jaxrl.tokenization.tool_calls import find_malformed_call, split_tool_calls
from jaxrl.types import Turn, shared_length

_MOST_STRIPPED = 16
"""Each token of stripped white space costs a decoding, and a policy may write thousands."""


class _ClosedTurn(NamedTuple):
    """A finished turn, with the texts of its prompt and of its response's first `length` tokens."""

    prompt_text: str
    response_text: str
    turn: Turn
    length: int

    def characters(self) -> int:
        return len(self.prompt_text) + len(self.response_text)


class TokenHistory:
    """The tokens of one conversation's turns, as the policy read and sampled them.

    Encoding a response's text again may give other tokens than were sampled. So where a prompt's
    text starts with an earlier turn's, it keeps that turn's tokens, and only the rest is encoded.
    """

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._tokenizer = chat.tokenizer
        self._prompt_text = ""
        """The prompt of the turn that was opened last."""
        self._fitting_characters = 0
        """The length of the last prompt that had room. So much text is safe to encode."""
        self._whole_prompts = IncrementalEncoder(chat.tokenizer, chat.escaper)
        self._continuations = IncrementalEncoder(chat.tokenizer, chat.escaper)
        self._last_turn: Turn | None = None
        self._closed_turns: list[_ClosedTurn] = []
        """By the length of their texts, and then by age."""
        self._replies: dict[tuple[str, ...], SampledReply] = {}
        """Each response by the `_identity` of its message, with its calls' ids and without."""

    def open_turn(self, request: ChatRequest) -> Turn:
        """A new turn, with the tokens that the policy is to read and none sampled yet."""
        self._chat.ignored.check(request)
        limit = self._chat.context_tokens
        subject = "The messages have" if request.prompt is None else "The prompt has"
        if isinstance(request.prompt, list):
            self._prompt_text = ""
            tokens = request.prompt
            self._check_room(tokens, subject)
            new_text = self._new_text_of_tokens(tokens)
        else:
            if request.prompt is None:
                self._prompt_text = self._chat.render(request, self._as_sampled)
            else:
                self._prompt_text = self._tokenizer.checked(request.prompt)
            if self._tokenizer.is_far_over(self._prompt_text[self._fitting_characters :], limit):
                raise LimitReached(
                    f"{subject} {len(self._prompt_text):,} characters, and far more tokens "
                    f"than rollout.max_context_tokens={limit}."
                )
            tokens, new_text = self._encode(self._prompt_text, is_plain=request.prompt is not None)
            self._check_room(tokens, subject)
            self._fitting_characters = len(self._prompt_text)
        if not tokens:
            raise InputError(
                "the chat template makes no token of the messages"
                if request.prompt is None
                else "the prompt has no token"
            )
        return Turn(
            prompt_tokens=tokens,
            tokens=[],
            stop_reason=None,
            observation=unescape(new_text),
            stop_strings=request.overrides.stop,
        )

    def close_turn(
        self, request: ChatRequest, turn: Turn, call_index: int, logprobs: Sequence[float] = ()
    ) -> ChatResponse:
        """Record the turn that was opened last, now with its tokens, and make its response.

        `call_index` goes into the ids of its tool calls.
        """
        self._remember_turn(request, turn)
        shown = request.overrides.shown(self.text(request, turn))
        opened = self._opened_thinking(turn)
        message: dict[str, Any] = {"role": "assistant", "content": shown}
        tools = self.tools(request)
        calls: list[ToolCall] = []
        mistake = None
        if tools:
            tool_format = self._chat.tool_format
            text, calls = split_tool_calls(shown, tool_format, tools, opened)
            mistake = find_malformed_call(text, tool_format, tools, opened)
        if calls:
            message["content"] = text or None
            message["tool_calls"] = _as_openai_calls(calls, request, call_index)
        self._remember_reply(message, turn, shown)
        return ChatResponse(
            message=message,
            finish_reason="tool_calls" if calls else turn.stop_reason or "stop",
            prompt_tokens=turn.prompt_tokens,
            tokens=turn.tokens,
            logprobs=logprobs,
            decode=self._tokenizer.decode,
            opened_thinking=opened,
            tool_call_error=mistake and f"Error: {mistake}",
            opening=trailing_tags(self._prompt_text),
        )

    def tools(self, request: ChatRequest) -> list[dict[str, Any]] | None:
        """The tools whose calls are looked for in the response."""
        if request.prompt is not None:
            return None
        return request.tools or self._chat.arguments.get("tools")

    def text(self, request: ChatRequest, turn: Turn) -> str:
        """A turn's text so far. That of a plain completion keeps the space after the prompt."""
        if request.prompt is None:
            return turn.completion
        before = turn.prompt_tokens[-1:]
        joined = self._tokenizer.completion(before + turn.tokens)
        return joined.removeprefix(self._tokenizer.decode(before))

    @property
    def thinking_of_prompt(self) -> ThinkingTags | None:
        """The tags of the thinking that the last prompt leaves open."""
        return left_open(trailing_tags(self._prompt_text))

    def _check_room(self, tokens: list[int], subject: str) -> None:
        limit = self._chat.context_tokens
        if len(tokens) >= limit:
            raise LimitReached(
                f"{subject} {len(tokens)} tokens, which leaves no room for a reply in "
                f"rollout.max_context_tokens={limit}."
            )

    def _new_text_of_tokens(self, tokens: list[int]) -> str:
        """Check a prompt of token ids, and decode it from where it leaves the turn before."""
        size = self._tokenizer.size
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < size:
                raise InputError(
                    f"The prompt has the token {token}, out of the vocabulary's range 0 to "
                    f"{size - 1}."
                )
        before = self._last_turn.sequence if self._last_turn else []
        return self._tokenizer.decode(tokens[shared_length(before, tokens) :])

    def _opened_thinking(self, turn: Turn) -> ThinkingTags | None:
        """The tags of the thinking that the turn's prompt has opened.

        A response that ends of its own accord and never closes that thinking has skipped it.
        """
        tags = self.thinking_of_prompt
        if tags is None or turn.stop_reason == "length":
            return tags
        endings = (tags.closing, *turn.stop_strings)
        return tags if any(ending in turn.completion for ending in endings) else None

    def _as_sampled(self, message: dict[str, Any]) -> SampledReply | None:
        """An agent may give the calls ids of its own, so those only tell like replies apart."""
        if message["role"] != "assistant":
            return None
        identity = _identity(message)
        return self._replies.get(identity + _call_ids(message)) or self._replies.get(identity)

    def _remember_reply(self, message: dict[str, Any], turn: Turn, shown: str) -> None:
        spelled = self._chat.escaper.spelled(turn.completion, turn.tokens)
        if "tool_calls" in message:  # The text on the two sides of a call may join to spell one.
            spelled |= self._chat.escaper.spelled(message["content"] or "", turn.tokens)
        opening = trailing_tags(self._prompt_text) if self._opened_thinking(turn) else ""
        reply = SampledReply(text=shown, spelled=spelled, opening=opening)
        identity = _identity(message)
        self._replies[identity + _call_ids(message)] = reply
        self._replies.setdefault(identity, reply)

    def _encode(self, text: str, *, is_plain: bool) -> tuple[list[int], str]:
        """A prompt's tokens, and the part of its text that no earlier turn covers."""
        for closed in reversed(self._closed_turns):
            if not text.startswith(closed.prompt_text):
                continue
            new_text = text_after(text.removeprefix(closed.prompt_text), closed.response_text)
            if new_text or (is_plain and new_text is not None):
                kept = closed.turn.prompt_tokens + closed.turn.tokens[: closed.length]
                last_token_text = self._tokenizer.decode(kept[-1:])
                return kept + self._continuations.encode(new_text, last_token_text), new_text
        tokens = self._whole_prompts.encode(text)
        return self._tokenizer.with_start(tokens) if is_plain else tokens, text

    def _remember_turn(self, request: ChatRequest, turn: Turn) -> None:
        self._last_turn = turn
        if isinstance(request.prompt, list):  # Its client keeps the tokens itself.
            return
        if request.prompt or any(stop in turn.completion for stop in turn.stop_strings):
            self._remember_starts(turn, request.overrides)
        self._remember(turn, len(turn.tokens))

    def _remember_starts(self, turn: Turn, overrides: SamplingOverrides) -> None:
        """Remember the starts of a response that an agent may send back in place of all of it.

        It may leave the stop string out, strip what is left, or put the string back, and a plain
        prompt lacks the stop token. The tokens that lie within such a text are then kept, and the
        rest are a short branch of their own.
        """
        with_stop = overrides._replace(keeps_stop=True).shown(turn.completion)
        without_stop = overrides._replace(keeps_stop=False).shown(turn.completion)
        stripped = without_stop[:-_MOST_STRIPPED] + without_stop[-_MOST_STRIPPED:].rstrip()
        length = len(turn.tokens)
        lengths = set()
        for text in (with_stop, without_stop, stripped):
            while not text.startswith(self._tokenizer.decode(turn.tokens[:length])):
                length -= 1
            lengths.add(length)
        for length in sorted(lengths - {len(turn.tokens)}):
            self._remember(turn, length)

    def _remember(self, turn: Turn, length: int) -> None:
        # A response's text lacks the space with which a SentencePiece token may begin, and some
        # templates write that space back. So a later prompt may hold either spelling.
        decode = self._tokenizer.decode
        token_before = turn.prompt_tokens[-1:]
        tokens = turn.tokens[:length]
        without_space = decode(tokens)
        with_space = decode(token_before + tokens).removeprefix(decode(token_before))
        for spelling in sorted({without_space, with_space}):
            if spelling or not length:
                closed = _ClosedTurn(
                    prompt_text=self._prompt_text,
                    response_text=unescape(spelling),
                    turn=turn,
                    length=length,
                )
                bisect.insort(self._closed_turns, closed, key=_ClosedTurn.characters)


def _as_openai_calls(
    calls: list[ToolCall], request: ChatRequest, call_index: int
) -> list[dict[str, Any]]:
    """A call keeps an id that the policy gave it, so the template writes it as it was sampled."""
    taken = {call_id for message in request.messages for call_id in _call_ids(message)}
    entries = []
    for number, call in enumerate(calls):
        call_id = f"c{call_index:04d}n{number:03d}"  # Mistral's must have 9 characters
        if isinstance(call, CallWithId) and call.id not in taken:
            call_id = call.id
        taken.add(call_id)
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        entries.append({"id": call_id, "type": "function", "function": function})
    return entries


def _identity(message: dict[str, Any]) -> tuple[str, ...]:
    """What tells one of the policy's messages from the others when an agent sends it back."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(function["name"], parsed(function["arguments"])) for function in functions]
    return (message.get("content") or "", json.dumps(calls, sort_keys=True))


def _call_ids(message: dict[str, Any]) -> tuple[str, ...]:
    return tuple(str(call.get("id")) for call in message.get("tool_calls", ()))
