"""Find the prompt, the answer and the chat template's arguments in a row."""

import functools
import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrl.data.values import without_nulls
from jaxrl.errors import InputError
from jaxrl.types import Messages

PROMPT_KEYS = ("prompt", "question", "problem", "input", "messages")
ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth", "label", "solution")
REPLY_KEYS = ("completion", "response", "output", "solution")
_ASSISTANT_NAMES = ("assistant", "ai", "bot", "gpt", "model")
_GSM8K_ENDING = re.compile(r"####[ \t]*([^\n#]+?)\s*")
_PRINTED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")

Row = dict[str, Any]


class Fields(NamedTuple):
    """What a reader finds in a row."""

    prompt: str | Messages
    answer: str | None
    row: Row
    arguments: dict[str, Any]
    """The row's own arguments for the chat template."""
    stated_answer: str | None
    """The answer as the fingerprint has it: None unless its column is `data.answer_key`, or is
    spelled exactly as one of `ANSWER_KEYS`."""
    replies: Sequence[dict[str, Any]] = ()
    """For supervised training, the messages that follow the prompt."""


class _Path(NamedTuple):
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


_INPUT = _Path(key="input", column="input", inner=())


class RowReader:
    """Finds the fields in the rows of one file. A gap in a column is never filled from another."""

    _USUAL_PROMPTS: tuple[str, ...] = PROMPT_KEYS
    _USUAL_ANSWERS: tuple[str, ...] = ANSWER_KEYS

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

    def _find_paths(self, columns: tuple[str, ...]) -> tuple[list[_Path], list[_Path]]:
        """The paths to try for the prompt and for the answer, in a row with these columns."""
        answers = _paths(self._answer_keys, columns)
        if not self._answer_key:
            answers += _paths(("completion",), columns)
        prompts = _paths(self._prompt_keys, columns)
        if len(self._prompt_keys) > 1 and "instruction" in columns and prompts[:1] == [_INPUT]:
            raise InputError(
                "the row has instruction and input, and the prompt must be one column; join them, "
                "or set data.prompt_key"
            )
        return self._up_to_first_column(prompts, "prompt"), self._up_to_first_column(
            answers, "answer"
        )

    def _up_to_first_column(self, paths: list[_Path], field: str) -> list[_Path]:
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
        prompt, key = self._prompt(prompt_paths, row, from_arrow)
        prompt, reply = _without_reply(prompt, key)
        answer = None
        stated_answer = None
        found = _find_answer(answer_paths, row, as_spelled)
        if found:
            value, path = found
            answer = _answer_text(value, path.key, from_arrow)
            is_exact = path.key in self._answer_keys and path.key.startswith(path.column)
            stated_answer = answer if is_exact or self._answer_key else None
        elif reply is not None and not self._answer_key:
            answer = _final_answer(reply)
        elif self._needs_answer:
            raise _missing("answer", answer_paths, self._answer_keys, row)
        return Fields(
            prompt=prompt,
            answer=answer,
            row=row,
            arguments=_template_arguments(row, from_arrow),
            stated_answer=stated_answer,
        )

    def _prompt(self, paths: list[_Path], row: Row, from_arrow: bool) -> tuple[str | Messages, str]:
        """The prompt, and the key under which it stands."""
        for path in paths:
            prompt = path.get(row)
            if prompt is not None:
                return _checked_prompt(prompt, path.key, from_arrow), path.key
        raise _missing("prompt", paths, self._prompt_keys, row)


class ConversationReader(RowReader):
    """A reader for supervised training, where the answer is all that the assistant says."""

    # Chat datasets often repeat their first message as `prompt`.
    _USUAL_PROMPTS = tuple(dict.fromkeys(["messages", *PROMPT_KEYS]))
    _USUAL_ANSWERS = tuple(dict.fromkeys([*REPLY_KEYS, *ANSWER_KEYS]))

    def read(self, row: Row, from_arrow: bool, as_spelled: Callable[[], Row]) -> Fields:
        prompt_paths, answer_paths = self._paths(tuple(row))
        prompt, key = self._prompt(prompt_paths, row, from_arrow)
        turns = _assistant_turns(prompt, key)
        if 0 in turns:
            raise InputError(f"{key} opens with the assistant's message, which answers nothing")
        ends_with_reply = len(prompt) - 1 in turns
        replies: Messages
        if turns and not self._answer_key and (ends_with_reply or not answer_paths):
            assert isinstance(prompt, list)
            replies = [prompt[turns[-1]]]
            prompt = prompt[: turns[-1]]
        else:
            found = _find_answer(answer_paths, row, as_spelled)
            if not found:
                raise _missing("answer", answer_paths, self._answer_keys, row)
            value, path = found
            replies = _replies(value, path.key, from_arrow)
            if ends_with_reply:  # the answer replaces it
                prompt = prompt[:-1]
        answer = replies[-1].get("content") or None
        return Fields(
            prompt=prompt,
            answer=answer,
            row=row,
            arguments=_template_arguments(row, from_arrow),
            stated_answer=answer,
            replies=replies,
        )


def _assistant_turns(messages: str | Messages, key: str) -> list[int]:
    """The positions of the assistant's messages."""
    if isinstance(messages, str):
        return []
    turns = []
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "assistant":
            if _is_gap(message.get("content")) and not message.get("tool_calls"):
                raise InputError(f"message {index + 1} of {key} is the assistant's, and is empty")
            turns.append(index)
        elif unicodedata.normalize("NFKC", role).casefold().strip(" .") in _ASSISTANT_NAMES:
            raise InputError(
                f"message {index + 1} of {key} has the role {role!r}, "
                "and only 'assistant' is trained"
            )
    return turns


def _replies(value: Any, key: str, from_arrow: bool) -> Messages:
    """An answer as messages, the last of which is the assistant's."""
    if isinstance(value, dict) and "role" in value:
        value = [value]
    is_chat = isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)
    replies = _checked_prompt(value if is_chat else _as_text(value, from_arrow), key, from_arrow)
    if isinstance(replies, str):
        return [{"role": "assistant", "content": replies}]
    turns = _assistant_turns(replies, key)
    if not turns:
        raise InputError(f"{key} has no message of the assistant's")
    return replies[: turns[-1] + 1]


def _find_answer(
    paths: list[_Path], row: Row, as_spelled: Callable[[], Row]
) -> tuple[Any, _Path] | None:
    """The first value on these paths that is no gap, and its path."""
    for path in paths:
        value = path.get(row)
        if _is_gap(value):
            continue
        if type(value) is float or value == 0:  # parsing loses the spelling of 1.50 and of -0
            value = path.get(as_spelled())
        return value, path
    return None


def _paths(keys: tuple[str, ...], columns: tuple[str, ...]) -> list[_Path]:
    """Where the keys may lie in a row, in their order and in any letter case."""
    paths = []
    for key in keys:
        first, *inner = key.split(".")
        for name, rest in {key: (), first: tuple(inner)}.items():
            alike = (column for column in columns if column.strip().casefold() == name.casefold())
            exact_first = sorted(alike, key=name.__ne__)
            paths += [_Path(key=key, column=column, inner=rest) for column in exact_first]
    return paths


def _is_gap(value: Any) -> bool:
    """Whether a value is null, blank or NaN, which is how pandas gives an empty cell."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _missing(field: str, paths: list[_Path], usual: tuple[str, ...], row: Row) -> InputError:
    keys = dict.fromkeys(path.key for path in paths) or usual
    filled = [column for column, value in row.items() if not _is_gap(value)]
    return InputError(
        f"no {field} under {' or '.join(keys)}; the row has {filled!s:.300}. "
        f"Fix the row or set data.{field}_key"
    )


def _checked_prompt(prompt: Any, key: str, from_arrow: bool) -> str | Messages:
    if isinstance(prompt, str):
        if not prompt or prompt.isspace():
            raise InputError(f"{key} is empty")
        if _PRINTED_MESSAGES.match(prompt):
            raise InputError(
                f"{key} is a list of messages printed as text; save chats as lists, in JSONL or "
                "Parquet"
            )
        return prompt
    if not isinstance(prompt, list):
        raise InputError(f"{key} must be text or a list of messages, not {json.dumps(prompt):.40}")
    if not prompt:
        raise InputError(f"{key} is empty")
    if not all(map(_is_message, prompt)):
        prompt = list(map(_with_parts_joined, prompt))
        for number, message in enumerate(prompt, start=1):
            if not _is_message(message):
                raise InputError(f"message {number} of {key} needs a role and content, as text")
    if from_arrow and not all(map(is_only_text, prompt)):
        prompt = without_nulls(prompt)
    return prompt


def _without_reply(prompt: str | Messages, key: str) -> tuple[str | Messages, str | None]:
    """The prompt, and the assistant's reply if a whole conversation ends with one."""
    if isinstance(prompt, str):
        return prompt, None
    reply = None
    if key == "messages" and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        reply = prompt[-1].get("content")
        prompt = prompt[:-1]
    if prompt[-1]["role"] == "assistant":
        raise InputError(f"{key} ends with the assistant's message, which leaves no question")
    return prompt, reply


def _with_parts_joined(message: Any) -> Any:
    """The message with text for content, if it had OpenAI's list of text parts."""
    parts = message.get("content") if isinstance(message, dict) else None
    if isinstance(parts, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in parts
    ):
        return {**message, "content": "".join(part["text"] for part in parts)}
    return message


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str) or bool(message.get("tool_calls"))


def is_only_text(message: dict[str, Any]) -> bool:
    """Whether a message is a role and text, with no tool calls or other keys."""
    return len(message) == 2 and isinstance(message.get("content"), str)


def _answer_text(value: Any, key: str, from_arrow: bool) -> str:
    if key == "completion" and isinstance(value, list) and value and _is_message(value[-1]):
        value = value[-1].get("content") or value
    return _final_answer(value) if isinstance(value, str) else _as_text(value, from_arrow)


def _as_text(value: Any, from_arrow: bool) -> str:
    if isinstance(value, str) or type(value) is int:
        return str(value)
    return json.dumps(without_nulls(value) if from_arrow else value, ensure_ascii=False)


def _final_answer(text: str) -> str:
    """The 18 of a text that ends in GSM8K's `#### 18`; any other text whole."""
    start = text.rfind("####")
    if start < 0 or (start > 0 and not text[start - 1].isspace()):
        return text
    ending = _GSM8K_ENDING.fullmatch(text, start)
    return ending[1] if ending else text


def _template_arguments(row: Row, from_arrow: bool) -> dict[str, Any]:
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
    value = without_nulls(row[key]) if from_arrow else row[key]
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        value = None
    if not isinstance(value, kind):
        raise InputError(
            f"{key} goes to the chat template and must be a {kind.__name__}, "
            f"not {json.dumps(row[key]):.40}; fix or rename the column"
        )
    return value
