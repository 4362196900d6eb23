"""Find the overlong rows of a large set without tokenizing every row.

A tokenizer rarely joins text across a space, so a prompt has about the tokens of its words plus
those of its chat template. Both repeat from row to row, and are tokenized once. The estimates
choose which rows to tokenize; a row is refused or dropped only on its true length.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl.errors import InputError
from jaxrl.tokenization.messages import is_only_text
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.tokenization.turns import check_length
from jaxrl.types import Messages

FAR_OVER = 2**30
"""The length of a row that is so far over the limit that its tokens were not counted."""

_CHECKED_ROWS = 2048
_MANY_CHARACTERS_PER_TOKEN = 6
_MAX_CACHED_WORDS = 500_000
_MAX_CACHED_WORD_LENGTH = 48
_MAX_CACHED_OVERHEADS = 256

Render = Callable[[str | Messages, dict[str, Any]], str]
"""From a prompt and the template's arguments to its text."""


class _WordLengths(dict[str, int]):
    """A cache of each word's number of tokens, filled as words are looked up."""

    def __init__(self, tokenizer: Tokenizer, arguments: dict[str, Any], max_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._arguments = arguments
        self._max_tokens = max_tokens
        self._prefix_tokens = len(tokenizer.encode(["a"])[0])

    def __missing__(self, word: str) -> int:
        check_length(self._tokenizer, word, self._max_tokens)
        text = f"a {word}"  # the start of a text is tokenized differently
        self._tokenizer.render(text, self._arguments)  # refuses what the model cannot read
        length = max(1, len(self._tokenizer.encode([text])[0]) - self._prefix_tokens)
        if len(word) <= _MAX_CACHED_WORD_LENGTH and len(self) < _MAX_CACHED_WORDS:
            self[word] = length
        return length


class Estimator:
    """Estimates a prompt's tokens as those of its words plus those of the chat template."""

    def __init__(
        self, tokenizer: Tokenizer, render: Render, arguments: dict[str, Any], max_tokens: int
    ) -> None:
        self._tokenizer = tokenizer
        self._render = render
        self._arguments = arguments
        self._max_tokens = max_tokens
        self._word_length = _WordLengths(tokenizer, arguments, max_tokens).__getitem__
        self._overheads: dict[object, int] = {}

    def estimate(self, prompt: str | Messages, row_arguments: dict[str, Any]) -> int:
        """The prompt's approximate length in tokens.

        It raises what rendering would, unless the template objects to a message's content. A prompt
        that is far over the limit raises `Overlong`.
        """
        if isinstance(prompt, str):
            roles = None
            text = prompt
        elif all(map(is_only_text, prompt)):
            roles = tuple([message["role"] for message in prompt])
            text = " ".join([message["content"] for message in prompt])
        else:
            return self._exact(prompt, row_arguments)
        if len(text) > _MANY_CHARACTERS_PER_TOKEN * self._max_tokens:
            check_length(self._tokenizer, text, self._max_tokens)
        try:
            words = sum(map(self._word_length, text.split(" ")))
            return words + self._overhead(roles, row_arguments)
        except InputError:  # raised for a lone word or a blank prompt; the real one may be fine
            return self._exact(prompt, row_arguments)

    def _overhead(self, roles: tuple[str, ...] | None, row_arguments: dict[str, Any]) -> int:
        """The tokens that the template puts around messages with these roles."""
        key = (roles, json.dumps(row_arguments)) if row_arguments else roles
        overhead = self._overheads.get(key)
        if overhead is None:
            # One token of content for each message.
            blank = [{"role": role, "content": "a"} for role in roles] if roles else "a"
            overhead = self._exact(blank, row_arguments) - len(blank)
            if len(self._overheads) < _MAX_CACHED_OVERHEADS:
                self._overheads[key] = overhead
        return overhead

    def _exact(self, prompt: str | Messages, row_arguments: dict[str, Any]) -> int:
        text = self._render(prompt, self._arguments | row_arguments)
        check_length(self._tokenizer, text, self._max_tokens)
        return len(self._tokenizer.encode([text])[0])


def settle(
    estimates: np.ndarray, limit: int, measure: Callable[[Sequence[int]], list[int]]
) -> np.ndarray:
    """The rows' lengths: true for those that may be over `limit`, and mostly estimates elsewhere.

    `measure` tokenizes the rows at some rising indices. The longest row that stays an estimate
    gets its margin added, so that the largest length covers all rows.
    """
    lengths = estimates.copy()
    bounds = estimates + estimates // 8 + 16
    is_estimate = np.ones(len(lengths), bool)

    def make_exact(indices: np.ndarray) -> None:
        indices = np.sort(indices[is_estimate[indices]])
        lengths[indices] = measure(indices.tolist())
        is_estimate[indices] = False

    make_exact(np.flatnonzero(bounds > limit))

    # Test the margin on the longest of the other rows, and on rows spread over the set.
    others = np.flatnonzero(is_estimate)
    by_length = others[np.argsort(bounds[others], kind="stable")]
    make_exact(by_length[-_CHECKED_ROWS:])
    make_exact(others[:: 1 + len(others) // _CHECKED_ROWS])
    at_least = np.where(lengths == FAR_OVER, limit + 1, lengths)
    if (at_least > bounds).any():  # this tokenizer or template does not add up by words
        make_exact(others)

    estimated = np.flatnonzero(is_estimate)
    if len(estimated):
        longest = estimated[bounds[estimated].argmax()]
        lengths[longest] = bounds[longest]
    return lengths
