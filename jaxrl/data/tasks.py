"""The rows of an agent, which writes its own messages."""

from collections.abc import Callable

import numpy as np

from jaxrl.data.keys import TASK_KEYS, Row
from jaxrl.data.prompts import PromptSet
from jaxrl.data.rows import Fields, RowReader
from jaxrl.data.unused import unused_by_agents
from jaxrl.errors import InputError
from jaxrl.types import Prompt


class _TaskReader(RowReader):
    """A reader for rows that need have no prompt and no answer: only the records use them.

    A row's fingerprint depends on whether a prompt is found, so this reader must never find more.
    """

    _USUAL_PROMPTS = TASK_KEYS
    _OTHER_LAYOUTS = False

    def read(self, row: Row, from_arrow: bool, as_spelled: Callable[[], Row]) -> Fields:
        has_keys = self._answer_key or self._prompt_keys != self._USUAL_PROMPTS
        try:
            fields = super().read(row, from_arrow, as_spelled)
        except InputError:
            if has_keys:
                raise
            return _without_prompt(row)
        stated = fields.stated_prompt
        if not has_keys and not isinstance(stated, str) and stated[-1]["role"] == "assistant":
            return fields._replace(stated_prompt="", stated_answer=None)
        return fields


def _without_prompt(row: Row) -> Fields:
    return Fields(
        prompt="", answer=None, row=row, arguments={}, stated_prompt="", stated_answer=None
    )


class TaskSet(PromptSet):
    """The rows of an agent, which writes its own messages: no prompt has tokens."""

    _READER = _TaskReader

    def __getitem__(self, index: int) -> Prompt:
        (fields,) = self._each([self.row_index(index)], lambda fields: fields)
        return Prompt(
            content=fields.prompt,
            answer=fields.answer,
            row=fields.row,
            tokens=[],
            columns=self.columns,
        )

    def _scan(self, record: Callable[[Fields], None]) -> np.ndarray:
        for index, fields in enumerate(self._each(None, lambda fields: fields)):
            record(fields)
            self._note(index, unused_by_agents(fields))
        return np.zeros(len(self._source), np.int32)
