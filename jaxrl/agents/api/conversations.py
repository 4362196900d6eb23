"""The conversations that a later request may go on with, by their `previous_response_id`."""

from typing import Any, NamedTuple

from jaxrl.errors import InputError
from jaxrl.types import Messages

_KEPT_CHARACTERS = 256 << 20
_OVERHEAD_CHARACTERS = 512
"""What a message counts besides its text, so that short ones are bounded too."""


class _Conversation(NamedTuple):
    messages: Messages
    characters: int


class Conversations:
    """The messages up to each response of one base URL. The oldest go when they grow too large."""

    def __init__(self) -> None:
        self._by_id: dict[str, _Conversation] = {}
        self._characters = 0

    def get(self, response_id: Any) -> Messages:
        if not isinstance(response_id, str) or response_id not in self._by_id:
            raise InputError(
                f"previous_response_id={response_id!r:.80} is not a stored response of this URL's; "
                "send the whole conversation as input."
            )
        return list(self._by_id[response_id].messages)

    def add(self, response_id: str, messages: Messages) -> None:
        """Keep a conversation. It shares the messages that it has in common with the last one.

        Most clients send all messages each time, and copies would grow with the square of turns.
        """
        last = next(reversed(self._by_id.values())).messages if self._by_id else []
        shared = [old if old == new else new for old, new in zip(last, messages, strict=False)]
        characters = sum(len(str(message)) + _OVERHEAD_CHARACTERS for message in messages)
        self._by_id[response_id] = _Conversation(shared + messages[len(shared) :], characters)
        self._characters += characters
        while self._characters > _KEPT_CHARACTERS and len(self._by_id) > 1:
            self._characters -= self._by_id.pop(next(iter(self._by_id))).characters
