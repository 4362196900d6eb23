"""Keep text that spells a control token from becoming one.

A web page that a tool returns may hold `<|im_end|>`, with which it could forge a turn. Such text is
given a `BREAK` before it goes into the chat template, and its two sides are then encoded apart.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from jaxrl.errors import InputError
from jaxrl.tokenization import thinking
from jaxrl.tokenization.codecs import any_of
from jaxrl.tokenization.messages import Message, meaning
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
        turn_marks = _turn_marks(tokenizer)
        stops = [tokenizer.added_tokens.get(index, "") for index in tokenizer.stop_ids]
        self._never_in_reply = [*stops, *tokenizer.without_embedding]
        self.longest_added_token = max(map(len, tokenizer.added_tokens.values()), default=0)
        self._controls = any_of([*special, *turn_marks])
        self._in_others = _starts_of({*special, *turn_marks, *stops} - thinking.TOKENS)
        self._by_role = {
            # A prompt may speak of `<think>` and `<tool_response>`, but a tool's result may not.
            "tool": _starts_of([*special, *_added_tokens_in(tokenizer.template_source, tokenizer)]),
            # The policy may write other control tokens, such as those that open a tool call.
            "assistant": _starts_of(
                [*self._never_in_reply, *turn_marks, *_result_marks(tokenizer)]
            ),
        }

    def escape_message(self, message: Message) -> Message:
        role = message["role"]
        escaped = {key: self.escape(value, role) for key, value in message.items()}
        if "tool_calls" in message:
            escaped["tool_calls"] = [self._escape_call(call) for call in message["tool_calls"]]
        return escaped | {"role": role}

    def escape(self, value: Any, role: str) -> Any:
        """A part of a message of this role, with a `BREAK` inside each control token."""
        if isinstance(value, str):
            return _broken(value, self._by_role.get(meaning(role), self._in_others))
        if isinstance(value, list | tuple):
            return [self.escape(item, role) for item in value]
        if isinstance(value, dict):
            return {self.escape(key, role): self.escape(item, role) for key, item in value.items()}
        return value

    def spelled(self, text: str, tokens: Sequence[int]) -> set[str]:
        """The control tokens that a text holds more often than the sampled `tokens` do."""
        sampled = Counter(map(self._tokenizer.added_tokens.get, tokens))
        return set(Counter(self._controls.findall(text)) - sampled)

    def escape_sampled(self, text: str, spelled: Collection[str]) -> str:
        """The policy's own text. It keeps the control tokens that were sampled as such."""
        return _broken(text, _starts_of([*self._never_in_reply, *sorted(spelled)]))

    def _escape_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """A call may quote a tool's result, and so is trusted no more than one."""
        function = {key: self.escape(value, "tool") for key, value in call["function"].items()}
        rest = {key: self.escape(value, "tool") for key, value in call.items() if key != "function"}
        return rest | {"function": function}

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


def text_after(escaped: str, start: str) -> str | None:
    """The rest of a text that begins with `start`, apart from its breaks; else None."""
    pieces = escaped.split(BREAK)
    position = 0
    for index, piece in enumerate(pieces):
        if position + len(piece) >= len(start):
            if not piece.startswith(start[position:]):
                return None
            return BREAK.join([piece[len(start) - position :], *pieces[index + 1 :]])
        if not start.startswith(piece, position):
            return None
        position += len(piece)
    return None


def _broken(text: str, starts: re.Pattern[str]) -> str:
    return starts.sub(lambda first_character: first_character[0] + BREAK, text)


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the first character of each of these tokens, even where they overlap."""
    longer = [token for token in tokens if len(token) > 1 and not token.isspace()]
    return re.compile(f"(?={any_of(longer).pattern}).", re.DOTALL)


def _added_tokens_in(text: str, tokenizer: Tokenizer) -> list[str]:
    return [token for token in tokenizer.added_tokens.values() if token in text]


def _turn_marks(tokenizer: Tokenizer) -> list[str]:
    """The added tokens of a short conversation, with a system message and without."""
    messages = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    text = _rendered(tokenizer, messages) + _rendered(tokenizer, messages[1:])
    return [token for token in _added_tokens_in(text, tokenizer) if token not in thinking.TOKENS]


def _result_marks(tokenizer: Tokenizer) -> list[str]:
    """The added tokens that a tool's result brings into a conversation."""
    call_id = "c0000n000"
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
    messages: Messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "name": "f", "content": "c"},
    ]
    before = _rendered(tokenizer, messages[:-1])
    tokens = _added_tokens_in(_rendered(tokenizer, messages), tokenizer)
    return [token for token in tokens if token not in before and token not in thinking.TOKENS]


def _rendered(tokenizer: Tokenizer, messages: Messages) -> str:
    """A conversation as the template writes it; nothing if the template wants another."""
    try:
        return tokenizer.render(messages, {"add_generation_prompt": False})
    except InputError:
        return ""
