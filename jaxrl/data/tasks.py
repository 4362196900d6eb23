"""The rows of an agent, which writes its own messages."""

from collections.abc import Callable, Iterator, Sequence

from jaxrl.data.prompts import PromptSet
from jaxrl.data.rows import Fields, Row, RowReader
from jaxrl.errors import InputError
from jaxrl.types import Prompt


class _TaskReader(RowReader):
    """A prompt and an answer are only for the records, and a row need have neither."""

    def read(self, row: Row, from_arrow: bool, as_spelled: Callable[[], Row]) -> Fields:
        try:
            return super().read(row, from_arrow, as_spelled)
        except InputError:
            if self._answer_key or self._prompt_keys != self._USUAL_PROMPTS:
                raise
            return Fields("", None, row, {}, None)


class TaskSet(PromptSet):
    """Nothing is tokenized, and every row counts as one token."""

    _READER = _TaskReader

    def _tokenize(self, fields: Fields) -> tuple[Prompt, int]:
        return Prompt(fields.prompt, fields.answer, fields.row, []), 1

    def _exact_lengths(self, indices: Sequence[int]) -> Iterator[int]:
        return (1 for _ in indices)

    def _estimator(self) -> Callable[[Fields], int]:
        return lambda fields: 1
