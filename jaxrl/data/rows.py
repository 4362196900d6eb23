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
    prompt: str | Messages
    answer: str | None
    row: Row
    arguments: dict[str, Any]
    stated_answer: str | None
    """The answer if it stands under `data.answer_key` or under exactly one of `ANSWER_KEYS`."""
    replies: Sequence[dict[str, Any]] = ()
    """For supervised training, the messages that follow the prompt."""


class _Path(NamedTuple):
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


_INPUT = _Path("input", "input", ())


class RowReader:
    """For one file. A gap in a column is never filled from another."""

    _USUAL_PROMPTS: tuple[str, ...] = PROMPT_KEYS
    _USUAL_ANSWERS: tuple[str, ...] = ANSWER_KEYS

    def __init__(self, prompt_key: str | None, answer_key: str | None, needs_answers: bool) -> None:
        self._prompt_keys = (prompt_key,) if prompt_key else self._USUAL_PROMPTS
        self._answer_keys = (answer_key,) if answer_key else self._USUAL_ANSWERS
        self._answer_key, self._required = answer_key, needs_answers or bool(answer_key)
        self._chosen: set[tuple[str, str]] = set()
        self._outranked: set[tuple[str, str]] = set()
        self._paths = functools.lru_cache(256)(self._find_paths)

    def _find_paths(self, columns: tuple[str, ...]) -> tuple[list[_Path], list[_Path]]:
        answers = _paths(self._answer_keys, columns)
        if not self._answer_key:
            answers += _paths(("completion",), columns)
        prompts = _paths(self._prompt_keys, columns)
        if len(self._prompt_keys) > 1 and "instruction" in columns and prompts[:1] == [_INPUT]:
            raise InputError(
                "the row has instruction and input, and the prompt must be one column; join them, "
                "or set data.prompt_key"
            )
        return self._decisive(prompts, "prompt"), self._decisive(answers, "answer")

    def _decisive(self, paths: list[_Path], what: str) -> list[_Path]:
        """Up to the first whole column. A path inside a column may yet lead nowhere."""
        whole = [path for path in paths if not path.inner]
        if not whole:
            return paths
        self._chosen.add((what, whole[0].key))
        self._outranked.update((what, path.key) for path in whole if path.key != whole[0].key)
        if both := self._chosen & self._outranked:
            raise InputError(
                f"{min(both)[1]} would be the {what} of some rows, but others have it beside "
                f"another {what}. Fill the gaps or set data.{what}_key"
            )
        return paths[: paths.index(whole[0]) + 1]

    def read(self, row: Row, from_arrow: bool, as_spelled: Callable[[], Row]) -> Fields:
        """`as_spelled` gives the row again, with numbers as its file spells them."""
        prompt_paths, answer_paths = self._paths(tuple(row))
        prompt, key = self._prompt(prompt_paths, row, from_arrow)
        prompt, reply = _without_reply(prompt, key)
        answer = stated = None
        if found := _answer(answer_paths, row, as_spelled):
            value, path = found
            answer = _answer_text(value, path.key, from_arrow)
            exact = path.key in self._answer_keys and path.key.startswith(path.column)
            stated = answer if exact or self._answer_key else None
        elif reply is not None and not self._answer_key:
            answer = _final_answer(reply)
        elif self._required:
            raise _missing("answer", answer_paths, self._answer_keys, row)
        return Fields(prompt, answer, row, _template_arguments(row, from_arrow), stated)

    def _prompt(self, paths: list[_Path], row: Row, from_arrow: bool) -> tuple[str | Messages, str]:
        for path in paths:
            if (prompt := path.get(row)) is not None:
                return _checked(prompt, path.key, from_arrow), path.key
        raise _missing("prompt", paths, self._prompt_keys, row)


class ConversationReader(RowReader):
    """For supervised training, where the answer is all that the assistant says."""

    # Chat datasets often repeat their first message as `prompt`.
    _USUAL_PROMPTS = tuple(dict.fromkeys(["messages", *PROMPT_KEYS]))
    _USUAL_ANSWERS = tuple(dict.fromkeys([*REPLY_KEYS, *ANSWER_KEYS]))

    def read(self, row: Row, from_arrow: bool, as_spelled: Callable[[], Row]) -> Fields:
        prompt_paths, answer_paths = self._paths(tuple(row))
        prompt, key = self._prompt(prompt_paths, row, from_arrow)
        spoken = _assistant_turns(prompt, key)
        if 0 in spoken:
            raise InputError(f"{key} opens with the assistant's message, which answers nothing")
        is_closed = len(prompt) - 1 in spoken
        replies: Messages
        if spoken and not self._answer_key and (is_closed or not answer_paths):
            assert isinstance(prompt, list)
            prompt, replies = prompt[: spoken[-1]], [prompt[spoken[-1]]]
        elif found := _answer(answer_paths, row, as_spelled):
            prompt = prompt[:-1] if is_closed else prompt
            replies = _replies(found[0], found[1].key, from_arrow)
        else:
            raise _missing("answer", answer_paths, self._answer_keys, row)
        answer = replies[-1].get("content") or None
        return Fields(prompt, answer, row, _template_arguments(row, from_arrow), answer, replies)


def _assistant_turns(messages: str | Messages, key: str) -> list[int]:
    if isinstance(messages, str):
        return []
    turns = []
    for at, message in enumerate(messages):
        if (role := message["role"]) == "assistant":
            if _is_gap(message.get("content")) and not message.get("tool_calls"):
                raise InputError(f"message {at + 1} of {key} is the assistant's, and is empty")
            turns.append(at)
        elif unicodedata.normalize("NFKC", role).casefold().strip(" .") in _ASSISTANT_NAMES:
            raise InputError(
                f"message {at + 1} of {key} has the role {role!r}, and only 'assistant' is trained"
            )
    return turns


def _replies(value: Any, key: str, from_arrow: bool) -> Messages:
    """An answer as messages, the last of which is the assistant's."""
    if isinstance(value, dict) and "role" in value:
        value = [value]
    is_chat = isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)
    replies = _checked(value if is_chat else _as_text(value, from_arrow), key, from_arrow)
    if isinstance(replies, str):
        return [{"role": "assistant", "content": replies}]
    if not (spoken := _assistant_turns(replies, key)):
        raise InputError(f"{key} has no message of the assistant's")
    return replies[: spoken[-1] + 1]


def _answer(
    paths: list[_Path], row: Row, as_spelled: Callable[[], Row]
) -> tuple[Any, _Path] | None:
    for path in paths:
        if not _is_gap(value := path.get(row)):
            return path.get(as_spelled()) if type(value) is float or value == 0 else value, path
    return None


def _paths(keys: tuple[str, ...], columns: tuple[str, ...]) -> list[_Path]:
    """Where the keys may lie in a row, in their order and in any letter case."""
    paths = []
    for key in keys:
        first, *inner = key.split(".")
        for name, rest in {key: (), first: tuple(inner)}.items():
            alike = (column for column in columns if column.strip().casefold() == name.casefold())
            paths += [_Path(key, column, rest) for column in sorted(alike, key=name.__ne__)]
    return paths


def _is_gap(value: Any) -> bool:
    """pandas gives NaN for an empty cell."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _missing(what: str, paths: list[_Path], usual: tuple[str, ...], row: Row) -> InputError:
    keys = dict.fromkeys(path.key for path in paths) or usual
    filled = [column for column, value in row.items() if not _is_gap(value)]
    return InputError(
        f"no {what} under {' or '.join(keys)}; the row has {filled!s:.300}. "
        f"Fix the row or set data.{what}_key"
    )


def _checked(prompt: Any, key: str, from_arrow: bool) -> str | Messages:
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
        prompt, reply = prompt[:-1], prompt[-1].get("content")
    if prompt[-1]["role"] == "assistant":
        raise InputError(f"{key} ends with the assistant's message, which leaves no question")
    return prompt, reply


def _with_parts_joined(message: Any) -> Any:
    """OpenAI's form of content, a list of typed parts, if they are all text."""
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
    at = text.rfind("####")
    if at < 0 or (at and not text[at - 1].isspace()):
        return text
    ending = _GSM8K_ENDING.fullmatch(text, at)
    return ending[1] if ending else text


def _template_arguments(row: Row, from_arrow: bool) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if row.get("chat_template_kwargs"):
        arguments |= _nested(row, "chat_template_kwargs", dict, from_arrow)
    if row.get("tools") and (tools := _nested(row, "tools", list, from_arrow)):
        arguments["tools"] = tools
    return arguments


def _nested(row: Row, key: str, kind: type, from_arrow: bool) -> Any:
    """Datasets often hold these as JSON text, which Arrow leaves alone."""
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
