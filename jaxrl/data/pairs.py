"""Find a preference row's prompt, and the chosen and the rejected side that follow it."""

import json
from collections.abc import Callable

from jaxrl.data.cells import checked_prompt
from jaxrl.data.keys import SIDE_KEYS, Path, Row, find_answer, find_paths
from jaxrl.data.replies import has_role, last_reply
from jaxrl.data.rows import Fields, RowReader, template_arguments
from jaxrl.data.values import is_empty, is_gap
from jaxrl.errors import InputError
from jaxrl.tokenization.messages import normalize
from jaxrl.types import Messages, shared_length

_NO_PROMPT = "chosen and rejected share no prompt"
_NAME_THE_PROMPT = "add a prompt column, or name one with data.prompt_key"


class PairReader(RowReader):
    """A reader of rows with `chosen` and `rejected`.

    The prompt is explicit if it has a column, and implicit if both sides begin with it. The sides
    that it gives are messages, but for two texts with an implicit prompt, which stay texts.
    """

    _USUAL_ANSWERS = ()
    _READS_PAIRS = True

    def __init__(self, prompt_key: str | None, answer_key: str | None, needs_answers: bool) -> None:
        super().__init__(prompt_key, answer_key=None, needs_answers=False)
        self._has_prompt_key = bool(prompt_key)
        self._texts_have_prompts: bool | None = None

    def read(self, row: Row, from_arrow: bool, as_spelled: Callable[[], Row]) -> Fields:
        found = [_side(key, row, from_arrow, as_spelled) for key in SIDE_KEYS]
        chosen, rejected = (side for side, _ in found)
        columns = tuple(path.column for _, path in found)
        if _as_replies(chosen) == _as_replies(rejected):
            raise InputError("chosen and rejected are equal, so neither is preferred")

        paths, _ = self._paths(tuple(row))
        are_texts = isinstance(chosen, str) and isinstance(rejected, str)
        # A gap beside two texts is an error: by chance they may begin with the same word.
        has_prompt = any(are_texts or not is_empty(path.get(row)) for path in paths)
        given = None
        if has_prompt or self._has_prompt_key:
            given, path = self._prompt(paths, row, from_arrow)
            columns = (path.column, *columns)
        if are_texts:
            self._check_same_layout(has_prompt)

        prompt: str | Messages
        sides: tuple[str, ...] | tuple[Messages, ...]
        unused_prompt = None
        if given is None and isinstance(chosen, str) and isinstance(rejected, str):
            prompt, sides = _split_texts(chosen, rejected)
        else:
            shared, sides = _split_chats(_as_replies(chosen), _as_replies(rejected), bool(given))
            whole = _whole_prompt(given, shared, sides) if given else shared
            prompt = whole or shared
            unused_prompt = None if whole else columns[0]
        return Fields(
            prompt=prompt,
            answer=None,
            row=row,
            arguments=template_arguments(row, from_arrow),
            stated_prompt=prompt,
            stated_answer=None,
            columns=columns,
            sides=sides,
            unused_prompt=unused_prompt,
        )

    def _check_same_layout(self, has_prompt: bool) -> None:
        if self._texts_have_prompts not in (None, has_prompt):
            raise InputError(
                f"the row has {'a' if has_prompt else 'no'} prompt column, unlike those before it; "
                "give all the texts of a file a prompt, or none"
            )
        self._texts_have_prompts = has_prompt


def _side(
    key: str, row: Row, from_arrow: bool, as_spelled: Callable[[], Row]
) -> tuple[str | Messages, Path]:
    """A side as text or as messages in the one form, and where it stands."""
    paths = find_paths((key,), tuple(row))
    found = find_answer(paths, row, as_spelled)
    if found is None:
        raise _no_side(key, row, has_column=bool(paths))
    value, path = found
    if type(value) is int:
        value = str(value)
    side = checked_prompt([value] if has_role(value) else value, key, from_arrow)
    if isinstance(side, str):
        return side, path
    last_reply(side, key, or_a_call=True)  # It refuses an empty one.
    messages = normalize(side)
    if messages[-1]["role"] != "assistant":
        raise InputError(
            f"{key} ends with a {messages[-1]['role']!r} message, and must end with the assistant's"
        )
    return messages, path


def _no_side(key: str, row: Row, *, has_column: bool) -> InputError:
    filled = {column: value for column, value in row.items() if not is_gap(value)}
    labels = find_paths(("label", "kto_tag"), tuple(filled))
    if labels and not find_paths(SIDE_KEYS, tuple(filled)):
        label = labels[0].column
        return InputError(
            f"the row has {label}={json.dumps(row[label]):.40} and no pair, as KTO's rows do; dpo "
            "needs a chosen and a rejected response in each row"
        )
    if has_column:
        return InputError(f"{key} is empty")
    return InputError(
        f"no {key}; dpo needs chosen and rejected, and the row has {[*filled]!s:.300}"
    )


def _as_replies(side: str | Messages) -> Messages:
    return [{"role": "assistant", "content": side}] if isinstance(side, str) else side


def _split_texts(chosen: str, rejected: str) -> tuple[str, tuple[str, ...]]:
    """The text that both begin with, and the rest of each, cut where TRL cuts them."""
    cut = shared_length(chosen, rejected)
    if cut == min(len(chosen), len(rejected)) or chosen[:cut].endswith(" "):
        cut -= 1
    if is_gap(chosen[:cut]):
        raise InputError(f"{_NO_PROMPT}, as their texts begin differently; {_NAME_THE_PROMPT}")
    return chosen[:cut], (chosen[cut:], rejected[cut:])


def _split_chats(
    chosen: Messages, rejected: Messages, has_prompt: bool
) -> tuple[Messages, tuple[Messages, ...]]:
    """The messages of a prompt that both begin with, and the rest of each."""
    if has_prompt and chosen[0]["role"] == rejected[0]["role"] == "assistant":
        return [], (chosen, rejected)
    cut = shared_length(chosen[:-1], rejected[:-1])
    for key, side in zip(SIDE_KEYS, (chosen, rejected), strict=True):
        if side[cut]["role"] != "assistant":
            raise InputError(
                f"{_NO_PROMPT}: they first differ at message {cut + 1}, which in {key} is a "
                f"{side[cut]['role']!r} message and not the assistant's"
            )
    if not cut:
        raise InputError(f"{_NO_PROMPT}, as they hold only replies; {_NAME_THE_PROMPT}")
    return chosen[:cut], (chosen[cut:], rejected[cut:])


def _whole_prompt(
    given: str | Messages, shared: Messages, sides: tuple[Messages, ...]
) -> str | Messages | None:
    """The prompt, from its column and from the messages that the sides share.

    Data sets often repeat in that column what the sides hold, or even a whole side. The result is
    None if the column and the sides ask different questions.
    """
    if isinstance(given, str):
        if not shared:
            return given
        return shared if any(given.strip() in message["content"] for message in shared) else None
    messages = normalize(given)
    for side in sides:
        if len(messages) > len(side) and messages[-len(side) :] == side:
            given = messages = messages[: -len(side)]
            break
    if not shared or messages[-len(shared) :] == shared:
        return given
    if all(message in shared for message in messages):
        return shared
    return None if messages[-1]["role"] == "user" else [*given, *shared]
