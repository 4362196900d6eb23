"""What a chat request must look like, as pydantic models.

The models only check. The request goes on as the client wrote it, because a chat template may
write out any key, in its order. Import this module only when a request comes: pydantic is slow to
import, and reward processes do not need it.
"""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, StrictStr, ValidationError, model_validator

from jaxrl.errors import InputError
from jaxrl.tokenization.limits import MAX_DEPTH, MAX_MESSAGES, TOO_DEEP, json_shape

MAX_VALUES = 100_000

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
"""A list whose check ends at the first mistake. Noting each would let a long one take seconds."""


class _NamedFunction(BaseModel):
    """A tool or a tool call. Its name is under `function`, as OpenAI has it, or at the top."""

    name: StrictStr

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, given: Any) -> Any:
        return given.get("function", given) if isinstance(given, dict) else given


class _TextPart(BaseModel):
    text: StrictStr


class _Message(BaseModel):
    role: StrictStr
    content: StrictStr | Items[_TextPart] | None = None
    tool_calls: Items[_NamedFunction] | None = None


class _Chat(BaseModel):
    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[_NamedFunction] | None


_MISTAKES = {
    "messages": f"messages must be a list with at least one message, and at most {MAX_MESSAGES:,}.",
    "tools": "tools must be a list of functions, each with a name.",
    "content": "{where}.content must be text, or a list of text parts.",
    "tool_calls": "{where}.tool_calls must be a list of calls, each with a name.",
    "role": "{where} must be an object with a role.",
}


def check_shape(data: bytes, max_values: int = MAX_VALUES) -> None:
    """Refuse a request's JSON, unparsed, if it is nested too deeply or has too many values."""
    shape = json_shape(data)
    if shape.depth > MAX_DEPTH:
        raise InputError(f"The request {TOO_DEEP}.")
    if shape.values > max_values:
        raise InputError(f"The request has more than {max_values:,} JSON values.")


def check_chat(messages: Any, tools: Any) -> None:
    """Raise an InputError that names the first mistake in these messages and tools."""
    try:
        _Chat.model_validate({"messages": messages, "tools": tools})
    except ValidationError as error:
        raise InputError(_MISTAKES[first_wrong_field(error)]) from error
    for index, message in enumerate(messages):
        try:
            _Message.model_validate(message)
        except ValidationError as error:
            mistake = _MISTAKES[first_wrong_field(error) or "role"]
            raise InputError(mistake.format(where=f"messages[{index}]")) from error


def first_wrong_field(error: ValidationError) -> str:
    """The name of the first field that failed; empty if the input was no object at all."""
    location = error.errors()[0]["loc"]
    return str(location[0]) if location else ""
