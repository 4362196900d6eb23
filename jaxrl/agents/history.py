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
    if not tokenizer.has_template:
        raise InputError(
            "model.path has no chat template, which agents and `jaxrl serve` need; "
            "put one in its folder as chat_template.jinja."
        )


@dataclass
class ChatFormat:
    """What all dialogues with one model have in common."""

    tokenizer: Tokenizer
    arguments: Mapping[str, Any]
    context_tokens: int
    warn: Callable[[str], None]
    _tools_checked: bool = False

    def __post_init__(self) -> None:
        require_template(self.tokenizer)

    def render(self, question: ChatRequest) -> str:
        def with_tools(tools: Any) -> str:
            return self.tokenizer.render(question.messages, {**self.arguments, "tools": tools})

        try:
            text = with_tools(question.tools or self.arguments.get("tools"))
            if question.tools and not self._tools_checked:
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
    """Remembers the policy's replies, so that their text is never encoded anew."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat, self._tokenizer, self._text = chat, chat.tokenizer, ""
        self._past: list[tuple[str, Turn]] = []

    def open_turn(self, question: ChatRequest) -> Turn:
        """What the policy is to read."""
        self._text = text = self._chat.render(question)
        for known, earlier in reversed(self._past):
            if text.startswith(known) and (new := text[len(known) :]):
                seam = self._tokenizer.decode(earlier.tokens[-1:])
                tokens = earlier.sequence + self._tokenizer.encode_after(seam, new)
                break
        else:
            new, (tokens,) = text, self._tokenizer.encode([text])
        if not tokens:
            raise InputError("the chat template makes no token of the messages")
        if len(tokens) >= (limit := self._chat.context_tokens):
            raise LimitReached(
                f"The messages have {len(tokens)} tokens, which leaves no room for a reply in "
                f"rollout.max_context_tokens={limit}."
            )
        return Turn(tokens, [], None, observation=new)

    def close_turn(self, question: ChatRequest, turn: Turn, call_index: int) -> ChatResponse:
        """`turn` is the one last opened, with its tokens."""
        decode, last = self._tokenizer.decode, turn.prompt_tokens[-1:]
        # A reply's text lacks the space with which a SentencePiece token may begin. Some
        # templates write it back.
        written = {decode(turn.tokens), decode(last + turn.tokens).removeprefix(decode(last))}
        self._past += [(self._text + text, turn) for text in sorted(written) if text]

        message: dict[str, Any] = {"role": "assistant", "content": turn.completion}
        has_tools = question.tools or self._chat.arguments.get("tools")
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
        reason = "tool_calls" if calls else turn.stop_reason or "stop"
        return ChatResponse(message, reason, len(turn.prompt_tokens), len(turn.tokens))
