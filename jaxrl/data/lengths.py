"""The lengths of many prompts, without tokenizing each one.

A tokenizer rarely joins text across a space, so a prompt has about the tokens of its words and of
its chat template. Both repeat from row to row, and are tokenized once.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl.data.rows import is_only_text
from jaxrl.errors import InputError
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import Messages

_CHECKED_ROWS = 2048
_KEPT_WORDS, _KEPT_WORD_LENGTH, _KEPT_SHAPES = 500_000, 48, 256


class _WordLengths(dict[str, int]):
    def __init__(self, tokenizer: Tokenizer, arguments: dict[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments
        self._lead = len(tokenizer.encode(["a"])[0])

    def __missing__(self, word: str) -> int:
        text = f"a {word}"  # the start of a text is tokenized differently
        self._tokenizer.render(text, self._arguments)  # refuses what the model cannot read
        length = max(1, len(self._tokenizer.encode([text])[0]) - self._lead)
        if len(word) <= _KEPT_WORD_LENGTH and len(self) < _KEPT_WORDS:
            self[word] = length
        return length


class Estimator:
    def __init__(self, tokenizer: Tokenizer, arguments: dict[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments
        self._word_length = _WordLengths(tokenizer, arguments).__getitem__
        self._overheads: dict[object, int] = {}

    def estimate(self, prompt: str | Messages, own_arguments: dict[str, Any]) -> int:
        """Raises what rendering would, unless the template objects to a message's very words."""
        if isinstance(prompt, str):
            roles, text = None, prompt
        elif all(map(is_only_text, prompt)):
            roles = tuple([message["role"] for message in prompt])
            text = " ".join([message["content"] for message in prompt])
        else:
            return self._exact(prompt, own_arguments)
        try:
            words = sum(map(self._word_length, text.split(" ")))
            return words + self._overhead(roles, own_arguments)
        except InputError:  # about a stand-in; only the prompt itself can tell
            return self._exact(prompt, own_arguments)

    def _overhead(self, roles: tuple[str, ...] | None, own_arguments: dict[str, Any]) -> int:
        shape = (roles, json.dumps(own_arguments)) if own_arguments else roles
        if (overhead := self._overheads.get(shape)) is None:
            blank = [{"role": role, "content": "a"} for role in roles] if roles else "a"
            overhead = self._exact(blank, own_arguments) - len(blank)
            if len(self._overheads) < _KEPT_SHAPES:
                self._overheads[shape] = overhead
        return overhead

    def _exact(self, prompt: str | Messages, own_arguments: dict[str, Any]) -> int:
        text = self._tokenizer.render(prompt, self._arguments | own_arguments)
        return len(self._tokenizer.encode([text])[0])


def settle(
    estimates: np.ndarray, limit: int, measure: Callable[[Sequence[int]], list[int]]
) -> np.ndarray:
    """Lengths that are exact near `limit`, and whose largest within it covers every row within it.

    `measure` tokenizes the rows at some rising indices.
    """
    lengths, bounds = estimates.copy(), estimates + estimates // 8 + 16
    estimated = np.ones(len(lengths), bool)

    def make_exact(indices: np.ndarray) -> None:
        indices = np.sort(indices[estimated[indices]])
        lengths[indices], estimated[indices] = measure(indices.tolist()), False

    make_exact(np.flatnonzero(bounds > limit))
    rest = np.flatnonzero(estimated)
    make_exact(rest[np.argsort(bounds[rest], kind="stable")[-_CHECKED_ROWS:]])
    make_exact(rest[:: 1 + len(rest) // _CHECKED_ROWS])
    if (lengths > bounds).any():  # this tokenizer or template does not add up by words
        make_exact(rest)
    if len(rest := np.flatnonzero(estimated)):
        largest = rest[bounds[rest].argmax()]
        lengths[largest] = bounds[largest]
    return lengths
