"""Keep text that spells a control token from becoming one.

A web page that a tool returns may hold `<|im_end|>`, with which it could forge a turn. Such text is
given a `BREAK` before it goes into the chat template, and its two sides are then encoded apart.
"""

import re
from collections.abc import Iterable
from typing import Any

from jaxrl.errors import InputError
from jaxrl.tokenization.codecs import any_of
from jaxrl.tokenization.messages import meaning
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import Messages

BREAK = "\ufdd0\ufdd1"
"""Two of the code points that Unicode keeps for a program's own use."""


class Escaper:
    """Breaks up the control tokens in messages, and encodes the text that is rendered from them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        special = [*tokenizer.special_tokens.values(), *tokenizer.without_embedding]
        # Not every model flags the tokens between its turns as special.
        turn_marks = _added_tokens_in(_plain_conversation(tokenizer), tokenizer)
        self._in_others = _starts_of([*special, *turn_marks])
        self._by_role = {
            # A prompt may speak of `<think>` and `<tool_response>`, but a tool's result may not.
            "tool": _starts_of([*special, *_added_tokens_in(tokenizer.template_source, tokenizer)]),
            # The policy may write control tokens, such as those that open a tool call.
            "assistant": _starts_of(tokenizer.without_embedding),
        }

    def escape_messages(self, messages: Messages) -> Messages:
        return [
            {
                key: value if key == "role" else self.escape(value, message["role"])
                for key, value in message.items()
            }
            for message in messages
        ]

    def escape(self, value: Any, role: str) -> Any:
        """A part of a message of this role, with a `BREAK` inside each control token."""
        if isinstance(value, str):
            starts = self._by_role.get(meaning(role), self._in_others)
            return starts.sub(lambda first_character: first_character[0] + BREAK, value)
        if isinstance(value, list):
            return [self.escape(item, role) for item in value]
        if isinstance(value, dict):
            return {key: self.escape(item, role) for key, item in value.items()}
        return value

    def encode(self, text: str, context: str | None = None) -> list[int]:
        """The ids of rendered text, which follows `context` if that is given."""
        first, *rest = text.split(BREAK)
        if context is None:
            (tokens,) = self._tokenizer.encode([first])
        else:
            tokens = self._tokenizer.encode_after(context, first)
        for piece in rest:
            tokens += self._tokenizer.encode_after("\n", piece)
        return tokens


def unescape(text: str) -> str:
    return text.replace(BREAK, "")


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the first character of each of these tokens, even where they overlap."""
    longer = [token for token in tokens if len(token) > 1 and not token.isspace()]
    return re.compile(f"(?={any_of(longer).pattern}).", re.DOTALL)


def _added_tokens_in(text: str, tokenizer: Tokenizer) -> list[str]:
    return [token for token in tokenizer.added_tokens.values() if token in text]


def _plain_conversation(tokenizer: Tokenizer) -> str:
    """A short conversation as the template writes it; nothing if the template wants more."""
    messages = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    try:
        text = tokenizer.render(messages, {"add_generation_prompt": False})
    except InputError:
        return ""
    return text.replace("<think>", "").replace("</think>", "")
