"""From messages to the tokens that the policy reads, and from its tokens to a message."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxrl.agents.requests import ChatRequest, ChatResponse
from jaxrl.errors import InputError, LimitReached
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.tokenization.tool_calls import split_tool_calls
from jaxrl.types import Turn


def require_template(tokenizer: Tokenizer) -> None:
    """Raise an InputError if the model has no chat template."""
    if not tokenizer.has_template:
        raise InputError(
            "model.path has no chat template, which agents and `jaxrl serve` need; "
            "put one in its folder as chat_template.jinja."
        )


@dataclass
class ChatFormat:
    """A model's chat template, with its arguments and context limit. All episodes share one."""

    tokenizer: Tokenizer
    arguments: Mapping[str, Any]
    context_tokens: int
    warn: Callable[[str], None]
    _tools_checked: bool = False

    def __post_init__(self) -> None:
        require_template(self.tokenizer)

    def render(self, request: ChatRequest) -> str:
        """The prompt's text. It warns, once, if the template ignores the request's tools."""

        def with_tools(tools: Any) -> str:
            return self.tokenizer.render(request.messages, {**self.arguments, "tools": tools})

        try:
            text = with_tools(request.tools or self.arguments.get("tools"))
            if request.tools and not self._tools_checked:
                self._tools_checked = True
                if text == with_tools(None):
                    self.warn(
                        "the chat template leaves out tools, so the model does not see them; "
                        "describe them in a message, or use another template"
                    )
        except InputError:
            raise
        except Exception as error:  # a template may do anything with a message it did not expect
            raise InputError(f"the chat template rejects the messages: {error!r}") from error
        return text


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

    def open_turn(self, request: ChatRequest) -> Turn:
        """A new turn, with the tokens that the policy is to read and none sampled yet."""
        self._prompt_text = self._chat.render(request)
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
        return Turn(prompt_tokens=tokens, tokens=[], stop_reason=None, observation=new_text)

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
        return ChatResponse(
            message=message,
            finish_reason="tool_calls" if calls else turn.stop_reason or "stop",
            prompt_tokens=len(turn.prompt_tokens),
            completion_tokens=len(turn.tokens),
        )

    def _encode(self, text: str) -> tuple[list[int], str]:
        """A prompt's tokens, and the part of its text that no earlier turn covers."""
        for earlier_text, earlier in reversed(self._closed_turns):
            if text.startswith(earlier_text) and text != earlier_text:
                new_text = text.removeprefix(earlier_text)
                last_token_text = self._tokenizer.decode(earlier.tokens[-1:])
                new_tokens = self._tokenizer.encode_after(last_token_text, new_text)
                return earlier.sequence + new_tokens, new_text
        (tokens,) = self._tokenizer.encode([text])
        return tokens, text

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
