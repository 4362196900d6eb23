"""Find the prompt, the answer and the chat template's arguments in a row."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrl.data.cells import answer_text, checked_prompt, final_answer
from jaxrl.data.keys import ANSWER_KEYS, PROMPT_KEYS, Path, Row, find_answer, find_paths, missing
from jaxrl.data.values import without_nulls
from jaxrl.errors import InputError
from jaxrl.tokenization.limits import parsed
from jaxrl.tokenization.messages import CALL, meaning
from jaxrl.types import Messages

_INPUT = Path(key="input", column="input", inner=())


class Fields(NamedTuple):
    """What a reader finds in a row. Messages are still spelled as the row has them."""

    prompt: str | Messages
    answer: str | None
    row: Row
    arguments: dict[str, Any]
    """The row's own arguments for the chat template."""
    stated_prompt: str | Messages
    """The prompt as the fingerprint has it. Stored runs hold that, so it must never change."""
    stated_answer: str | None
    """The answer as the fingerprint has it: None unless its column is `data.answer_key`, or is
    spelled exactly as one of `ANSWER_KEYS`."""
    columns: tuple[str, ...] = ()
    """The columns that the prompt and the answer come from."""
    replies: Sequence[dict[str, Any]] = ()
    """For supervised training, the messages that follow the prompt."""
    trains_prompt: bool = False
    """For supervised training, whether the assistant's messages in the prompt are trained too."""
    sides: Sequence[Any] = ()
    """Of a preference pair, what follows the prompt: two texts, or two lists of messages."""
    unused_prompt: str | None = None
    """The column of a prompt that a pair's conversations do not hold, and take the place of."""


class RowReader:
    """Finds the fields in the rows of one file. A gap in a column is never filled from another."""

    _USUAL_PROMPTS: tuple[str, ...] = PROMPT_KEYS
    _USUAL_ANSWERS: tuple[str, ...] = ANSWER_KEYS
    _OTHER_LAYOUTS = True
    _READS_PAIRS = False

    def __init__(self, prompt_key: str | None, answer_key: str | None, needs_answers: bool) -> None:
        self._prompt_keys = (prompt_key,) if prompt_key else self._USUAL_PROMPTS
        self._answer_keys = (answer_key,) if answer_key else self._USUAL_ANSWERS
        self._answer_key = answer_key
        self._needs_answer = needs_answers or bool(answer_key)
        # Pairs of a field and a key: those that some row used, and those that some row had
        # beside a preferred key.
        self._chosen: set[tuple[str, str]] = set()
        self._outranked: set[tuple[str, str]] = set()
        self._paths = functools.lru_cache(256)(self._find_paths)

    def _find_paths(self, columns: tuple[str, ...]) -> tuple[list[Path], list[Path]]:
        """The paths to try for the prompt and for the answer, in a row with these columns."""
        answers = find_paths(self._answer_keys, columns)
        if not self._answer_key:
            answers += find_paths(("completion",), columns)
        prompts = find_paths(self._prompt_keys, columns)
        if len(self._prompt_keys) > 1 and "instruction" in columns and prompts[:1] == [_INPUT]:
            raise InputError(
                "the row has instruction and input, and the prompt must be one column; join them, "
                "or set data.prompt_key"
            )
        return self._up_to_first_column(prompts, "prompt"), self._up_to_first_column(
            answers, "answer"
        )

    def _up_to_first_column(self, paths: list[Path], field: str) -> list[Path]:
        """The paths up to the first that is a whole column. Those before it may lead nowhere."""
        whole = [path for path in paths if not path.inner]
        if not whole:
            return paths
        self._chosen.add((field, whole[0].key))
        self._outranked.update((field, path.key) for path in whole if path.key != whole[0].key)
        ambiguous = self._chosen & self._outranked
        if ambiguous:
            _, key = min(ambiguous)
            raise InputError(
                f"{key} would be the {field} of some rows, but others have it beside "
                f"another {field}. Fill the gaps or set data.{field}_key"
            )
        return paths[: paths.index(whole[0]) + 1]

    def read(self, row: Row, from_arrow: bool, as_spelled: Callable[[], Row]) -> Fields:
        """The row's fields. `as_spelled` gives the row again, with numbers as in its file."""
        prompt_paths, answer_paths = self._paths(tuple(row))
        whole, prompt_path = self._prompt(prompt_paths, row, from_arrow)
        prompt, reply = _without_reply(whole, prompt_path)
        columns: tuple[str, ...] = (prompt_path.column,)
        answer = None
        stated_answer = None
        found = find_answer(answer_paths, row, as_spelled)
        if found:
            value, path = found
            answer = answer_text(value, path.key, from_arrow)
            is_exact = path.key in self._answer_keys and path.key.startswith(path.column)
            stated_answer = answer if is_exact or self._answer_key else None
            columns += (path.column,)
        elif reply and isinstance(reply.get("content"), str) and not self._answer_key:
            answer = final_answer(reply["content"])
        elif self._needs_answer:
            raise missing("answer", answer_paths, self._answer_keys, row)
        return Fields(
            prompt=prompt,
            answer=answer,
            row=row,
            arguments=template_arguments(row, from_arrow),
            stated_prompt=prompt if reply and reply["role"] == "assistant" else whole,
            stated_answer=stated_answer,
            columns=columns,
        )

    def _prompt(self, paths: list[Path], row: Row, from_arrow: bool) -> tuple[str | Messages, Path]:
        """The prompt, and where it stands."""
        for path in paths:
            value = path.get(row)
            if value is not None:
                lenient = self._OTHER_LAYOUTS
                return checked_prompt(value, path.key, from_arrow, other_layouts=lenient), path
        raise missing("prompt", paths, self._prompt_keys, row, reads_pairs=self._READS_PAIRS)


def _without_reply(
    prompt: str | Messages, path: Path
) -> tuple[str | Messages, dict[str, Any] | None]:
    """The prompt, and the assistant's last message if a whole conversation ends with one."""
    if isinstance(prompt, str) or not path.is_conversation or not _is_assistants(prompt[-1]):
        return prompt, None
    start = len(prompt) - 1
    while start and meaning(prompt[start]["role"]) == CALL and _is_assistants(prompt[start - 1]):
        start -= 1
    return (prompt[:start], prompt[-1]) if start else (prompt, None)


def _is_assistants(message: dict[str, Any]) -> bool:
    return meaning(message["role"]) in ("assistant", CALL)


def template_arguments(row: Row, from_arrow: bool) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if row.get("chat_template_kwargs"):
        arguments |= _nested(row, "chat_template_kwargs", dict, from_arrow)
    if row.get("tools"):
        tools = _nested(row, "tools", list, from_arrow)
        if tools:
            arguments["tools"] = tools
    return arguments


def _nested(row: Row, key: str, kind: type, from_arrow: bool) -> Any:
    """A column's dict or list. Datasets often hold it as JSON text, which Arrow leaves alone."""
    value = parsed(without_nulls(row[key]) if from_arrow else row[key])
    if not isinstance(value, kind):
        raise InputError(
            f"{key} goes to the chat template and must be a {kind.__name__}, "
            f"not {json.dumps(row[key]):.40}; fix or rename the column"
        )
    return value
