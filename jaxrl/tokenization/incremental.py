"""Encode one long prompt after another, without encoding again what they begin with."""

from jaxrl.tokenization.escaping import Escaper
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import shared_length


class IncrementalEncoder:
    """Gives the ids of `Escaper.encode`, for texts that mostly begin like the one before.

    A tokenizer splits a text at its added tokens before all else. So the last text's ids hold up to
    any end of a message that both texts have, and only the rest is encoded.
    """

    def __init__(self, tokenizer: Tokenizer, escaper: Escaper) -> None:
        self._escaper = escaper
        added = tokenizer.added_tokens
        self._marks = {index: added[index] for index in tokenizer.stop_ids if index in added}
        self._margin = escaper.longest_added_token
        """Whether a mark is read as its token may depend on this many characters after it."""
        self._context: str | None = None
        self._text = ""
        self._tokens: list[int] = []

    def encode(self, text: str, context: str | None = None) -> list[int]:
        """The ids of rendered text, which follows `context` if that is given."""
        tokens = self._from_last(text) if context == self._context else None
        if tokens is None:
            tokens = self._escaper.encode(text, context)
        self._context = context
        self._text = text
        self._tokens = tokens
        return list(tokens)

    def _from_last(self, text: str) -> list[int] | None:
        """The ids, if the last text has a mark within what the two share."""
        end = max(0, shared_length(self._text, text) - self._margin)
        cuts = [(text.rfind(mark, 0, end), index) for index, mark in self._marks.items()]
        cut, index = max(cuts, default=(-1, 0))
        mark = self._marks.get(index, "")
        if cut < 0 or self._text.count(mark) != self._tokens.count(index):
            return None
        position = -1
        for _ in range(text.count(mark, 0, cut) + 1):
            position = self._tokens.index(index, position + 1)
        rest = self._escaper.encode(text[cut:])
        return self._tokens[:position] + rest if rest[:1] == [index] else None
