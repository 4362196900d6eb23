"""Check the value of a prompt's or an answer's column, and read it as text or as messages."""

import json
import re
from typing import Any

from jaxrl.data.values import without_nulls
from jaxrl.errors import InputError
from jaxrl.tokenization.messages import is_only_text, with_usual_keys
from jaxrl.types import Messages

_GSM8K_ENDING = re.compile(r"####[ \t]*([^\n#]+?)\s*")
_PRINTED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
_PRINTED_SHAREGPT = re.compile(r"""\[\s*\{\s*["']from["']\s*:\s*["'](system|human|user)["']""")


def checked_prompt(
    prompt: Any, key: str, from_arrow: bool, *, other_layouts: bool = True
) -> str | Messages:
    """A prompt as the row has it. With `other_layouts`, messages may have ShareGPT's keys."""
    if isinstance(prompt, str):
        if not prompt or prompt.isspace():
            raise InputError(f"{key} is empty")
        if _PRINTED_MESSAGES.match(prompt) or (other_layouts and _PRINTED_SHAREGPT.match(prompt)):
            raise InputError(
                f"{key} is a list of messages printed as text; save chats as lists, in JSONL or "
                "Parquet"
            )
        return prompt
    if not isinstance(prompt, list):
        raise InputError(f"{key} must be text or a list of messages, not {json.dumps(prompt):.40}")
    if not prompt:
        raise InputError(f"{key} is empty")
    if not all(map(is_message, prompt)):
        prompt = [
            _checked_message(message, f"message {number} of {key}", other_layouts)
            for number, message in enumerate(prompt, start=1)
        ]
    if from_arrow and not all(map(is_only_text, prompt)):
        prompt = without_nulls(prompt)
    return prompt


def _checked_message(given: Any, name: str, other_layouts: bool) -> dict[str, Any]:
    message = _with_parts_joined(given)
    if other_layouts and isinstance(message, dict) and not is_message(message):
        message = _with_parts_joined(with_usual_keys(message))
    if is_message(message):
        return message
    parts = message.get("content") if isinstance(message, dict) else None
    for part in parts if isinstance(parts, list) else ():
        if isinstance(part, dict) and part.get("type") not in ("text", None):
            raise InputError(f"{name} has a part of type {part['type']!r:.40}; only text is read")
    raise InputError(f"{name} needs a role and content, as text")


def _with_parts_joined(message: Any) -> Any:
    """The message with text for content, if it had OpenAI's list of text parts."""
    parts = message.get("content") if isinstance(message, dict) else None
    if isinstance(parts, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in parts
    ):
        return {**message, "content": "".join(part["text"] for part in parts)}
    return message


def is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str) or bool(message.get("tool_calls"))


def answer_text(value: Any, key: str, from_arrow: bool) -> str:
    if key == "completion" and isinstance(value, list) and value and is_message(value[-1]):
        value = value[-1].get("content") or value
    return final_answer(value) if isinstance(value, str) else as_text(value, from_arrow)


def as_text(value: Any, from_arrow: bool) -> str:
    if isinstance(value, str) or type(value) is int:
        return str(value)
    return json.dumps(without_nulls(value) if from_arrow else value, ensure_ascii=False)


def final_answer(text: str) -> str:
    """The 18 of a text that ends in GSM8K's `#### 18`; any other text whole."""
    start = text.rfind("####")
    if start < 0 or (start > 0 and not text[start - 1].isspace()):
        return text
    ending = _GSM8K_ENDING.fullmatch(text, start)
    return ending[1] if ending else text
