"""A set of prompts, every row of it checked before any weights load."""

import collections
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxrl.config.schema import DataConfig
from jaxrl.data.chats import Chat, TemplateCheck, as_messages
from jaxrl.data.columns import read_additions
from jaxrl.data.framing import frame
from jaxrl.data.lengths import FAR_OVER, Estimator, settle
from jaxrl.data.rows import Fields, RowReader
from jaxrl.data.source import Part, read_source
from jaxrl.data.unused import NO_TEMPLATE, Unused, UnusedLog, unused_columns, unused_keys
from jaxrl.errors import InputError, RunError
from jaxrl.tokenization.limits import Overlong, is_oversized
from jaxrl.tokenization.messages import normalize
from jaxrl.tokenization.openings import Openings, render_prompt
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.tokenization.turns import check_length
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
        length_advice: str = "",
    ) -> None:
        """`length_advice` is a further sentence for the errors about long rows."""
        self._source = read_source(patterns, config.prompt_key)
        self._readers: dict[Part, RowReader] = collections.defaultdict(
            lambda: self._READER(config.prompt_key, config.answer_key, needs_answers)
        )
        self._config = config
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._length_advice = length_advice
        self._arguments = dict(template_arguments or {})
        self._openings = Openings(tokenizer)
        self.unused = UnusedLog()
        """What the rows hold that other trainers act on, and that has no effect here."""

        digest = hashlib.sha256()
        columns: set[str] = set()

        def record(fields: Fields) -> None:
            columns.update(fields.row)
            stated = (fields.row, fields.stated_prompt, fields.stated_answer)
            digest.update(_canonical(stated).encode())

        lengths = self._scan(record)
        self.columns = tuple(sorted(columns))
        """The columns that any of the rows has."""
        fits = lengths <= max_tokens
        if not fits.any():
            raise InputError(
                f"Every {self._UNIT} in {', '.join(patterns)} is over {max_tokens} tokens "
                f"(data.max_prompt_tokens); the shortest has {_count(lengths.min())}."
                f"{length_advice}"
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
        (tokenized,) = self._each([self.row_index(index)], unless_overlong(self._tokenize))
        prompt, length = tokenized or (None, FAR_OVER)
        if prompt is None or not 0 < length <= self._max_tokens:
            raise RunError(
                f"{self.where(index)}: the {self._UNIT} has {_count(length)} tokens and may have 1 "
                f"to {self._max_tokens}. Remove the row, or undo any change to it."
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

    def _chat(self, fields: Fields) -> Chat:
        """The row as the template gets it. Raises `Overlong` if its size shows that it is."""
        additions = read_additions(fields)
        prompt = fields.prompt
        if additions.history:
            prompt = [*additions.history, *as_messages(prompt)]
        self._check_size(prompt)
        if not isinstance(prompt, str):
            prompt = normalize(prompt)
        framed = frame(prompt, self._config, self._tokenizer.has_template, additions.system)
        if additions.system:
            self._check_size(framed)
        return Chat(prompt=framed, arguments=additions.arguments, applied=additions.applied)

    def _check_size(self, prompt: str | Messages) -> None:
        if is_oversized(prompt, self._max_tokens):
            raise Overlong

    def _texts(self, chat: Chat, messages: Messages, arguments: Mapping[str, Any]) -> Iterable[str]:
        """All that the model would get of the chat, if it had these messages and arguments."""
        return [render_prompt(self._tokenizer, messages, arguments)]

    def _render(self, chat: Chat) -> str:
        text = render_prompt(self._tokenizer, chat.prompt, self._arguments | chat.arguments)
        check_length(self._tokenizer, text, self._max_tokens)
        return text

    def _tokenize(self, fields: Fields) -> tuple[Prompt, int]:
        """The row as a prompt, and the length that the limit applies to."""
        chat = self._chat(fields)
        text = self._render(chat)
        (tokens,) = self._tokenizer.encode([text])
        prompt = Prompt(
            content=fields.prompt,
            answer=fields.answer,
            row=fields.row,
            tokens=tokens,
            framed=chat.prompt,
            opening=self._openings.find(chat.prompt, self._arguments | chat.arguments, text),
            columns=self.columns,
        )
        return prompt, len(tokens)

    def _exact_lengths(self, indices: Sequence[int]) -> Iterator[int]:
        texts = self._each(indices, unless_overlong(lambda row: self._render(self._chat(row))))
        for batch in _batches(texts):
            encoded = iter(self._tokenizer.encode([text for text in batch if text is not None]))
            yield from (FAR_OVER if text is None else len(next(encoded)) for text in batch)

    def _estimator(self) -> Callable[[Chat], int]:
        render = functools.partial(render_prompt, self._tokenizer)
        estimate = Estimator(self._tokenizer, render, self._arguments, self._max_tokens).estimate
        return lambda chat: estimate(chat.prompt, chat.arguments)

    def _scan(self, record: Callable[[Fields], None]) -> np.ndarray:
        """Check every row, pass it to `record`, and return the lengths of all."""
        count = len(self._source)
        estimate = self._estimator() if count > EXACT_ROWS else None
        template_check = TemplateCheck(self._arguments, count)
        indices = itertools.count()

        def visit(fields: Fields) -> int:
            index = next(indices)
            try:
                chat = self._chat(fields)
                self._check(index, fields, chat, template_check)
                length = estimate(chat) if estimate else 0
            except Overlong:
                if self._config.long_prompts == "refuse":
                    raise InputError(self._wrong_length(FAR_OVER)) from None
                length = FAR_OVER
            record(fields)
            return length

        estimates = np.fromiter(self._each(None, visit), np.int32)
        if estimate:
            return settle(estimates, self._max_tokens, self._measure)
        return np.array(self._measure(range(count)), np.int32)

    def _check(self, index: int, fields: Fields, chat: Chat, template_check: TemplateCheck) -> None:
        """Note what is unused in a row, or refuse the row if it is wrong without that."""
        self._note(index, unused_columns(fields, chat.applied))
        if not isinstance(chat.prompt, str):
            self._note(index, [*chat.unused, *unused_keys(chat.prompt)])
        if self._tokenizer.has_template:
            render = functools.partial(self._texts, chat)
            self._note(index, template_check.check(index, chat, render))
        else:
            self._note(index, [Unused(name=name, reason=NO_TEMPLATE) for name in chat.arguments])

    def _note(self, index: int, found: Iterable[Unused]) -> None:
        for unused in found:
            if unused not in self.unused:
                self.unused.add(unused, self._source.where(index))

    def _measure(self, indices: Sequence[int]) -> list[int]:
        """The true lengths of some rows. Refuses an empty row, and an overlong one if told to."""
        lengths: list[int] = []
        for index, length in zip(indices, self._exact_lengths(indices), strict=True):
            if not length or (length > self._max_tokens and self._config.long_prompts == "refuse"):
                raise InputError(f"{self._source.where(index)}: {self._wrong_length(length)}.")
            lengths.append(length)
        return lengths

    def _wrong_length(self, length: int) -> str:
        return (
            f"the {self._UNIT} has {_count(length)} tokens and may have 1 to {self._max_tokens} "
            f"(data.max_prompt_tokens, by default {self._DEFAULT_LIMIT}).{self._length_advice} "
            "data.long_prompts='drop' leaves out longer ones"
        )


def _count(length: int) -> str:
    return "far too many" if length == FAR_OVER else str(length)


def unless_overlong(use: Callable[[Fields], T]) -> Callable[[Fields], T | None]:
    """The function, giving None for a row that is far over the limit."""

    def attempt(fields: Fields) -> T | None:
        try:
            return use(fields)
        except Overlong:
            return None

    return attempt


def _batches(texts: Iterable[str | None]) -> Iterator[list[str | None]]:
    """The texts in lists of a bounded size, which the tokenizer encodes in parallel."""
    batch = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text or "") + 64  # a short text costs memory too
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    yield batch
