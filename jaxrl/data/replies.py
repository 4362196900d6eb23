"""Find a supervised row's prompt, and the replies that follow it."""

from collections.abc import Callable
from typing import Any

from jaxrl.data.cells import as_text, checked_prompt
from jaxrl.data.keys import ANSWER_KEYS, COMPLETION_KEYS, PROMPT_KEYS, Row, find_answer, missing
from jaxrl.data.rows import Fields, RowReader, template_arguments
from jaxrl.data.values import is_gap
from jaxrl.errors import InputError
from jaxrl.tokenization.messages import CALL, meaning
from jaxrl.types import Messages


class ConversationReader(RowReader):
    """A reader for supervised training, where the answer is all that the assistant says."""

    # Chat datasets often repeat their first message as `prompt`.
    _USUAL_PROMPTS = tuple(dict.fromkeys(["messages", *PROMPT_KEYS]))
    _USUAL_ANSWERS = tuple(dict.fromkeys([*COMPLETION_KEYS, "solution", *ANSWER_KEYS]))

    def read(self, row: Row, from_arrow: bool, as_spelled: Callable[[], Row]) -> Fields:
        prompt_paths, answer_paths = self._paths(tuple(row))
        whole, path = self._prompt(prompt_paths, row, from_arrow)
        last = last_reply(whole, path.key, or_a_call=not answer_paths)
        if not isinstance(whole, str) and meaning(whole[0]["role"]) in ("assistant", CALL):
            raise InputError(
                f"{path.key} opens with the assistant's message, which answers nothing"
            )
        ends_with_reply = last == len(whole) - 1
        holds_reply = bool(last) and not self._answer_key and (ends_with_reply or not answer_paths)
        found = find_answer(answer_paths, row, as_spelled)
        # Beside a completion, the prompt's last message is the start of the reply.
        is_continued = bool(
            ends_with_reply and path.key == "prompt" and found and found[1].key in COMPLETION_KEYS
        )

        columns: tuple[str, ...] = (path.column,)
        if holds_reply and not is_continued:
            assert isinstance(whole, list)
            prompt: str | Messages = whole[:last]
            replies = whole[last:]
            answer = replies[0].get("content") or None
        elif found:
            value, answer_path = found
            prompt = whole[:-1] if ends_with_reply and not is_continued else whole
            replies, answer = _replies(value, answer_path.key, from_arrow)
            columns += (answer_path.column,)
        else:
            raise missing("answer", answer_paths, self._answer_keys, row)

        stated_answer = answer
        if holds_reply and is_continued:
            assert isinstance(whole, list)
            stated_answer = whole[-1].get("content") or None
        is_whole = path.is_conversation or holds_reply or ends_with_reply
        return Fields(
            prompt=prompt,
            answer=answer,
            row=row,
            arguments=template_arguments(row, from_arrow),
            stated_prompt=whole[:-1] if is_continued else prompt,
            stated_answer=stated_answer,
            columns=columns,
            replies=replies,
            trains_prompt=isinstance(whole, str) or (is_whole and not is_continued),
        )


def last_reply(messages: str | Messages, key: str, *, or_a_call: bool) -> int | None:
    """The position of the assistant's last message; `or_a_call`, failing that, its first call."""
    if isinstance(messages, str):
        return None
    last = None
    for index, message in enumerate(messages):
        role = meaning(message["role"])
        if role == "assistant":
            has_calls = message.get("tool_calls") or message.get("function_call")
            if is_gap(message.get("content")) and not has_calls:
                raise InputError(f"message {index + 1} of {key} is the assistant's, and is empty")
            last = index
        elif role == CALL and or_a_call and last is None:
            last = index
    return last


def _replies(value: Any, key: str, from_arrow: bool) -> tuple[Messages, str | None]:
    """An answer as messages, and the text of the assistant's last one."""
    if has_role(value):
        value = [value]
    is_chat = isinstance(value, list) and all(map(has_role, value))
    replies = checked_prompt(value if is_chat else as_text(value, from_arrow), key, from_arrow)
    if isinstance(replies, str):
        return [{"role": "assistant", "content": replies}], replies
    last = last_reply(replies, key, or_a_call=True)
    if last is None:
        raise InputError(f"{key} has no message of the assistant's")
    return replies, replies[last].get("content") or None


def has_role(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    speaker = value.get("from") if "value" in value else None
    is_sharegpt = isinstance(speaker, str) and meaning(speaker) in (
        "assistant",
        "user",
        "tool",
        CALL,
    )
    return "role" in value or is_sharegpt
