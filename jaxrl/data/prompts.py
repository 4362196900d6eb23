"""A set of prompts, every row of it checked before any weights load."""

import collections
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxrl.config.schema import DataConfig
from jaxrl.data.framing import frame
from jaxrl.data.lengths import Estimator, settle
from jaxrl.data.rows import Fields, RowReader
from jaxrl.data.source import Part, read_source
from jaxrl.errors import InputError, RunError
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import Messages, Prompt

__all__ = ["PromptSet", "read_source"]

T = TypeVar("T")

EXACT_ROWS = 20_000
"""A set of up to this many rows is tokenized whole at the start."""
_BATCH_CHARACTERS = 2**19
_canonical = json.JSONEncoder(sort_keys=True, check_circular=False).encode


class PromptSet:
    """Random access to tokenized rows, without the dropped ones. No text stays in memory."""

    _READER = RowReader
    _UNIT, _DEFAULT_LIMIT = "prompt", "the model's context less rollout.max_new_tokens"

    def __init__(
        self,
        patterns: Sequence[str],
        config: DataConfig,
        tokenizer: Tokenizer,
        max_tokens: int,
        needs_answers: bool,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self._source = read_source(patterns, config.prompt_key)
        self._readers: dict[Part, RowReader] = collections.defaultdict(
            lambda: self._READER(config.prompt_key, config.answer_key, needs_answers)
        )
        self._config, self._tokenizer, self._max_tokens = config, tokenizer, max_tokens
        self._arguments = dict(template_arguments or {})

        digest = hashlib.sha256()
        lengths = self._scan(digest.update)
        fits = lengths <= max_tokens
        if not fits.any():
            raise InputError(
                f"Every {self._UNIT} in {', '.join(patterns)} is over {max_tokens} tokens "
                f"(data.max_prompt_tokens); the shortest has {lengths.min()}."
            )
        self._kept = np.flatnonzero(fits)
        self.dropped = len(lengths) - len(self._kept)
        self.lengths = lengths[fits]
        """In tokens. Past `EXACT_ROWS` rows most are estimates, but the largest covers them all."""
        self._longest = int(self.lengths.max())

        if config.system_prompt or config.prompt_template:
            digest.update(_canonical([config.system_prompt, config.prompt_template]).encode())
        if self.dropped:
            digest.update(_canonical(np.flatnonzero(~fits).tolist()).encode())
        self.fingerprint = digest.hexdigest()
        """Of the rows' values and order, whatever the files' names and formatting."""

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> Prompt:
        ((prompt, length),) = self._each([self.row_index(index)], self._tokenize)
        if not 0 < length <= self._longest:
            raise RunError(
                f"{self.where(index)}: the {self._UNIT} has {length} tokens, but the run was "
                f"shaped for 1 to {self._longest}. Remove the row, or undo any change to it."
            )
        return prompt

    def row_index(self, index: int) -> int:
        """The row's position in the files as given."""
        return int(self._kept[index])

    def where(self, index: int) -> str:
        return self._source.where(self.row_index(index))

    def answers(self) -> Iterator[tuple[str, str | None]]:
        """Each row's place and answer, with nothing tokenized."""
        for part, indices in self._source.split(self._kept.tolist() if self.dropped else None):
            for index, row in zip(indices, part.rows(indices), strict=True):
                spelled = functools.partial(part.as_spelled, index)
                yield (
                    part.where(index),
                    self._readers[part].read(row, part.from_arrow, spelled).answer,
                )

    def _each(self, indices: Sequence[int] | None, use: Callable[[Fields], T]) -> Iterator[T]:
        """`use` on the rows at rising indices, or on all. An error gets its row's place."""
        for part, within in self._source.split(indices):
            rows = part.rows(within)
            for index in within:
                try:
                    spelled = functools.partial(part.as_spelled, index)
                    result = use(self._readers[part].read(next(rows), part.from_arrow, spelled))
                except InputError as error:
                    raise InputError(f"{part.where(index)}: {error}.") from error
                yield result

    def _frame(self, fields: Fields) -> str | Messages:
        return frame(fields.prompt, self._config, self._tokenizer.has_template)

    def _render(self, fields: Fields) -> str:
        return self._tokenizer.render(self._frame(fields), self._arguments | fields.arguments)

    def _tokenize(self, fields: Fields) -> tuple[Prompt, int]:
        """The row, and the length that the limit applies to."""
        (tokens,) = self._tokenizer.encode([self._render(fields)])
        return Prompt(fields.prompt, fields.answer, fields.row, tokens), len(tokens)

    def _exact_lengths(self, indices: Sequence[int]) -> Iterator[int]:
        for batch in _batches(self._each(indices, self._render)):
            yield from map(len, self._tokenizer.encode(batch))

    def _estimator(self) -> Callable[[Fields], int]:
        estimate = Estimator(self._tokenizer, self._arguments).estimate
        return lambda fields: estimate(self._frame(fields), fields.arguments)

    def _scan(self, record: Callable[[bytes], None]) -> np.ndarray:
        """Check and `record` every row, and give the lengths of all."""
        count, estimate = len(self._source), self._estimator()

        def visit(fields: Fields) -> int:
            record(_canonical((fields.row, fields.prompt, fields.stated_answer)).encode())
            return 0 if count <= EXACT_ROWS else estimate(fields)

        estimates = np.fromiter(self._each(None, visit), np.int32)
        if count <= EXACT_ROWS:
            return np.array(self._measure(range(count)), np.int32)
        return settle(estimates, self._max_tokens, self._measure)

    def _measure(self, indices: Sequence[int]) -> list[int]:
        lengths: list[int] = []
        for index, length in zip(indices, self._exact_lengths(indices), strict=True):
            if not length or (length > self._max_tokens and self._config.long_prompts == "refuse"):
                raise InputError(
                    f"{self._source.where(index)}: the {self._UNIT} has {length} tokens and may "
                    f"have 1 to {self._max_tokens} (data.max_prompt_tokens, by default "
                    f"{self._DEFAULT_LIMIT}). data.long_prompts='drop' leaves out longer ones."
                )
            lengths.append(length)
        return lengths


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text) + 64) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
