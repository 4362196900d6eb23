"""What a chat request must look like, as pydantic models.

The models only check. The request goes on as the client wrote it, because a chat template may
write out any key, in its order. Import this module only when a request comes: pydantic is slow to
import, and reward processes do not need it.
"""

from typing import Any

from pydantic import BaseModel, Field, StrictStr, ValidationError, model_validator

from jaxrl.errors import InputError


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
    content: StrictStr | list[_TextPart] | None = None
    tool_calls: list[_NamedFunction] | None = None


class _Chat(BaseModel):
    messages: list[Any] = Field(min_length=1)
    tools: list[_NamedFunction] | None


_MISTAKES = {
    "messages": "messages must be a list with at least one message.",
    "tools": "tools must be a list of functions, each with a name.",
    "content": "{where}.content must be text, or a list of text parts.",
    "tool_calls": "{where}.tool_calls must be a list of calls, each with a name.",
    "role": "{where} must be an object with a role.",
}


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
