"""The names under which rows hold their prompt and answer, and where a name leads in a row."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrl.data.values import is_gap
from jaxrl.errors import InputError

Row = dict[str, Any]

TASK_KEYS = ("prompt", "question", "problem", "input", "messages")
"""The prompt's names in an agent's rows. More would change the fingerprints of stored runs."""
PROMPT_KEYS = (*TASK_KEYS, "conversations", "conversation", "query")
ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth", "label", "solution")
COMPLETION_KEYS = ("completion", "response", "output")
CONVERSATION_KEYS = ("messages", "conversations", "conversation", "chosen")
"""These hold a whole conversation: a last message of the assistant's is the answer."""
SIDE_KEYS = ("chosen", "rejected")


class Path(NamedTuple):
    """Where a dotted key leads in a row: to a column, and then to parts of its value."""

    key: str
    column: str
    inner: tuple[str, ...]

    def get(self, row: Row) -> Any:
        value = row[self.column]
        for part in self.inner:
            if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
                value = value[int(part)]
            else:
                value = value.get(part) if isinstance(value, dict) else None
        return value

    @property
    def is_conversation(self) -> bool:
        return self.key.rpartition(".")[2].casefold() in CONVERSATION_KEYS


def find_paths(keys: tuple[str, ...], columns: tuple[str, ...]) -> list[Path]:
    """Where the keys may lie in a row, in their order and in any letter case."""
    paths = []
    for key in keys:
        first, *inner = key.split(".")
        for name, rest in {key: (), first: tuple(inner)}.items():
            alike = (column for column in columns if column.strip().casefold() == name.casefold())
            exact_first = sorted(alike, key=name.__ne__)
            paths += [Path(key=key, column=column, inner=rest) for column in exact_first]
    return paths


def find_answer(
    paths: list[Path], row: Row, as_spelled: Callable[[], Row]
) -> tuple[Any, Path] | None:
    """The first value on these paths that is no gap, and its path."""
    for path in paths:
        value = path.get(row)
        if is_gap(value):
            continue
        if type(value) is float or value == 0:  # parsing loses the spelling of 1.50 and of -0
            value = path.get(as_spelled())
        return value, path
    return None


def missing(
    field: str, paths: list[Path], usual: tuple[str, ...], row: Row, *, reads_pairs: bool = False
) -> InputError:
    keys = dict.fromkeys(path.key for path in paths) or usual
    filled = [column for column, value in row.items() if not is_gap(value)]
    advice = f"Fix the row or set data.{field}_key"
    if all(find_paths((key,), tuple(filled)) for key in SIDE_KEYS) and not reads_pairs:
        advice = f"That is a preference pair: set algorithm.name=dpo, or else data.{field}_key"
    return InputError(
        f"no {field} under {' or '.join(keys)}; the row has {filled!s:.300}. {advice}"
    )
