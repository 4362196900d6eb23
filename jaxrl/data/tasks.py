"""The rows of an agent, which writes its own messages."""

from collections.abc import Callable

import numpy as np

from jaxrl.data.prompts import PromptSet
from jaxrl.data.rows import Fields, Row, RowReader
from jaxrl.errors import InputError
from jaxrl.types import Prompt


class _TaskReader(RowReader):
    """A reader for rows that need have no prompt and no answer: only the records use them."""

    def read(self, row: Row, from_arrow: bool, as_spelled: Callable[[], Row]) -> Fields:
        try:
            return super().read(row, from_arrow, as_spelled)
        except InputError:
            if self._answer_key or self._prompt_keys != self._USUAL_PROMPTS:
                raise
            return Fields(prompt="", answer=None, row=row, arguments={}, stated_answer=None)


class TaskSet(PromptSet):
    """The rows of an agent, which writes its own messages: no prompt has tokens."""

    _READER = _TaskReader

    def __getitem__(self, index: int) -> Prompt:
        (fields,) = self._each([self.row_index(index)], lambda fields: fields)
        return Prompt(content=fields.prompt, answer=fields.answer, row=fields.row, tokens=[])

    def _scan(self, record: Callable[[Fields], None]) -> np.ndarray:
        self._visit_all(record)
        return np.zeros(len(self._source), np.int32)
