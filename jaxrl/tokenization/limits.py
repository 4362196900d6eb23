"""Limits on the size and nesting of rows and requests. Each is tested before the costly work."""

import json
from typing import Any, NamedTuple

from jaxrl.types import Messages

MAX_DEPTH = 200
"""Copying or pickling a value takes two frames for each level, and Python allows 1,000."""
MAX_MESSAGES = 10_000
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"

_MAX_CHARACTERS_PER_TOKEN = 32
_ALWAYS_ALLOWED_CHARACTERS = 2**20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


class Overlong(Exception):
    """A prompt is so far over its limit on tokens that they were not counted."""


class JsonShape(NamedTuple):
    """How deeply some JSON is nested, and about how many values it holds."""

    depth: int
    values: int


def json_shape(data: bytes) -> JsonShape:
    """Measure JSON without parsing it, which can take 25 times its size in memory."""
    import numpy as np  # Reward processes import this module, and need no NumPy.

    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quoted = np.logical_xor.accumulate(marks == ord('"'))
    marks = marks[~is_quoted]
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    # A sum that overflows has passed the largest int16 on its way, so the maximum shows it.
    depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int16)
    values = np.count_nonzero(opens) + np.count_nonzero(marks == ord(","))
    return JsonShape(depth=int(depths.max(initial=0)), values=int(values))


def is_too_deep(data: bytes) -> bool:
    """Whether some JSON is nested more than `MAX_DEPTH` levels deep."""
    brackets = data.count(b"[") + data.count(b"{")
    return brackets > MAX_DEPTH and json_shape(data).depth > MAX_DEPTH


def parsed(value: Any) -> Any:
    """What a value stands for if it is JSON text within the limit on nesting; else the value."""
    if not isinstance(value, str) or is_too_deep(value.encode(errors="replace")):
        return value
    try:
        return json.loads(value)
    except ValueError:
        return value


def is_oversized(prompt: str | Messages, max_tokens: int) -> bool:
    """Whether a prompt's size alone puts it over `max_tokens`, so that it need not be rendered."""
    if isinstance(prompt, str):
        characters = len(prompt)
    elif len(prompt) > MAX_MESSAGES:
        return True
    else:
        contents = [message.get("content") for message in prompt]
        characters = sum([len(content) for content in contents if isinstance(content, str)])
    return characters > max(_ALWAYS_ALLOWED_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * max_tokens)
