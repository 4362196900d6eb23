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
    """The rows of some data files, as a sequence of tokenized prompts.

    Rows over `max_tokens` are refused or left out. A row is read and tokenized when it is asked
    for, so no text stays in memory.
    """

    _READER = RowReader
    # For error messages: what a row is, and where the limit comes from unless it is set.
    _UNIT = "prompt"
    _DEFAULT_LIMIT = "the model's context less rollout.max_new_tokens"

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
        self._config = config
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._arguments = dict(template_arguments or {})

        digest = hashlib.sha256()

        def record(fields: Fields) -> None:
            digest.update(_canonical((fields.row, fields.prompt, fields.stated_answer)).encode())

        lengths = self._scan(record)
        fits = lengths <= max_tokens
        if not fits.any():
            raise InputError(
                f"Every {self._UNIT} in {', '.join(patterns)} is over {max_tokens} tokens "
                f"(data.max_prompt_tokens); the shortest has {lengths.min()}."
            )
        self._kept = np.flatnonzero(fits)
        self.dropped = len(lengths) - len(self._kept)
        self.lengths = lengths[fits]
        """Each row's tokens, for sizing memory. Past `EXACT_ROWS` rows most are estimates, and
        the largest has a margin to cover the others."""

        if config.system_prompt or config.prompt_template:
            digest.update(_canonical([config.system_prompt, config.prompt_template]).encode())
        if self.dropped:
            digest.update(_canonical(np.flatnonzero(~fits).tolist()).encode())
        self.fingerprint = digest.hexdigest()
        """A hash of the rows' values and order, whatever the files' names and formatting."""

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> Prompt:
        ((prompt, length),) = self._each([self.row_index(index)], self._tokenize)
        if not 0 < length <= self._max_tokens:
            raise RunError(
                f"{self.where(index)}: the {self._UNIT} has {length} tokens and may have 1 to "
                f"{self._max_tokens}. Remove the row, or undo any change to it."
            )
        return prompt

    def row_index(self, index: int) -> int:
        """The row's position in the files as given."""
        return int(self._kept[index])

    def where(self, index: int) -> str:
        """The row's file and line, for an error message."""
        return self._source.where(self.row_index(index))

    def answers(self) -> Iterator[tuple[str, str | None]]:
        """Each row's place and answer, with nothing tokenized."""
        for part, indices in self._source.split(self._kept.tolist() if self.dropped else None):
            for index, row in zip(indices, part.rows(indices), strict=True):
                spelled = functools.partial(part.as_spelled, index)
                fields = self._readers[part].read(row, part.from_arrow, spelled)
                yield part.where(index), fields.answer

    def _each(self, indices: Sequence[int] | None, use: Callable[[Fields], T]) -> Iterator[T]:
        """Apply `use` to the rows at rising indices, or to all. An error names its row."""
        for part, part_indices in self._source.split(indices):
            rows = part.rows(part_indices)
            for index in part_indices:
                try:
                    spelled = functools.partial(part.as_spelled, index)
                    fields = self._readers[part].read(next(rows), part.from_arrow, spelled)
                    result = use(fields)
                except InputError as error:
                    raise InputError(f"{part.where(index)}: {error}.") from error
                yield result

    def _frame(self, fields: Fields) -> str | Messages:
        return frame(fields.prompt, self._config, self._tokenizer.has_template)

    def _render(self, fields: Fields) -> str:
        return self._tokenizer.render(self._frame(fields), self._arguments | fields.arguments)

    def _tokenize(self, fields: Fields) -> tuple[Prompt, int]:
        """The row as a prompt, and the length that the limit applies to."""
        (tokens,) = self._tokenizer.encode([self._render(fields)])
        prompt = Prompt(content=fields.prompt, answer=fields.answer, row=fields.row, tokens=tokens)
        return prompt, len(tokens)

    def _exact_lengths(self, indices: Sequence[int]) -> Iterator[int]:
        for batch in _batches(self._each(indices, self._render)):
            yield from map(len, self._tokenizer.encode(batch))

    def _estimator(self) -> Callable[[Fields], int]:
        estimate = Estimator(self._tokenizer, self._arguments).estimate
        return lambda fields: estimate(self._frame(fields), fields.arguments)

    def _scan(self, record: Callable[[Fields], None]) -> np.ndarray:
        """Check every row, pass it to `record`, and return the lengths of all."""
        count = len(self._source)
        if count <= EXACT_ROWS:
            self._visit_all(record)
            return np.array(self._measure(range(count)), np.int32)
        estimate = self._estimator()

        def record_and_estimate(fields: Fields) -> int:
            record(fields)
            return estimate(fields)

        estimates = np.fromiter(self._each(None, record_and_estimate), np.int32)
        return settle(estimates, self._max_tokens, self._measure)

    def _visit_all(self, visit: Callable[[Fields], None]) -> None:
        for _ in self._each(None, visit):
            pass

    def _measure(self, indices: Sequence[int]) -> list[int]:
        """The true lengths of some rows. Refuses an empty row, and an overlong one if told to."""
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
    """The texts in lists of a bounded size, which the tokenizer encodes in parallel."""
    batch = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text) + 64  # a short text costs memory too
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    yield batch
