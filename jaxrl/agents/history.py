"""From messages to the tokens that the policy reads, and from its tokens to a message."""

import json
from typing import Any

from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.requests import ChatRequest, ChatResponse
from jaxrl.errors import InputError, LimitReached
from jaxrl.tokenization.escaping import unescape
from jaxrl.tokenization.tool_calls import split_tool_calls
from jaxrl.types import Turn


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
        self._closed_turns: list[tuple[str, Turn]] = []
        """Each finished turn, after the text of its prompt and response."""
        self._sampled: dict[tuple[str, ...], str] = {}
        """The text that was sampled for each response, by the `_identity` of its message."""

    def open_turn(self, request: ChatRequest) -> Turn:
        """A new turn, with the tokens that the policy is to read and none sampled yet."""
        self._prompt_text = self._chat.render(request, self._as_sampled)
        limit = self._chat.context_tokens
        if self._tokenizer.is_far_over(self._prompt_text, limit):
            raise LimitReached(
                f"The messages have {len(self._prompt_text):,} characters, and far more tokens "
                f"than rollout.max_context_tokens={limit}."
            )
        tokens, new_text = self._encode(self._prompt_text)
        if not tokens:
            raise InputError("the chat template makes no token of the messages")
        if len(tokens) >= limit:
            raise LimitReached(
                f"The messages have {len(tokens)} tokens, which leaves no room for a reply in "
                f"rollout.max_context_tokens={limit}."
            )
        observation = unescape(new_text)
        return Turn(prompt_tokens=tokens, tokens=[], stop_reason=None, observation=observation)

    def close_turn(self, request: ChatRequest, turn: Turn, call_index: int) -> ChatResponse:
        """Record the turn that was opened last, now with its tokens, and make its response.

        `call_index` goes into the ids of its tool calls.
        """
        self._remember(turn)
        message: dict[str, Any] = {"role": "assistant", "content": turn.completion}
        has_tools = request.tools or self._chat.arguments.get("tools")
        text, calls = split_tool_calls(turn.completion) if has_tools else ("", [])
        if calls:
            message["content"] = text or None
            message["tool_calls"] = [
                {
                    "id": f"c{call_index:04d}n{number:03d}",  # Mistral's must have 9 characters
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(given, ensure_ascii=False)},
                }
                for number, (name, given) in enumerate(calls)
            ]
        self._sampled[_identity(message)] = turn.completion
        return ChatResponse(
            message=message,
            finish_reason="tool_calls" if calls else turn.stop_reason or "stop",
            prompt_tokens=len(turn.prompt_tokens),
            completion_tokens=len(turn.tokens),
        )

    def _as_sampled(self, message: dict[str, Any]) -> str | None:
        return self._sampled.get(_identity(message)) if message["role"] == "assistant" else None

    def _encode(self, text: str) -> tuple[list[int], str]:
        """A prompt's tokens, and the part of its text that no earlier turn covers."""
        for earlier_text, earlier in reversed(self._closed_turns):
            if text.startswith(earlier_text) and text != earlier_text:
                new_text = text.removeprefix(earlier_text)
                last_token_text = self._tokenizer.decode(earlier.tokens[-1:])
                new_tokens = self._chat.escaper.encode(new_text, context=last_token_text)
                return earlier.sequence + new_tokens, new_text
        return self._chat.escaper.encode(text), text

    def _remember(self, turn: Turn) -> None:
        # A response's text lacks the space with which a SentencePiece token may begin, and some
        # templates write that space back. So a later prompt may hold either spelling.
        decode = self._tokenizer.decode
        token_before = turn.prompt_tokens[-1:]
        without_space = decode(turn.tokens)
        with_space = decode(token_before + turn.tokens).removeprefix(decode(token_before))
        for spelling in sorted({without_space, with_space}):
            if spelling:
                self._closed_turns.append((self._prompt_text + spelling, turn))


def _identity(message: dict[str, Any]) -> tuple[str, ...]:
    """What tells one of the policy's messages from the others when an agent sends it back."""
    call_ids = [str(call.get("id")) for call in message.get("tool_calls", ())]
    return (message.get("content") or "", *call_ids)
