"""The fields that the APIs have in common: sampling settings, and those that have no effect."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import (
    BaseModel,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    ValidationError,
    field_validator,
    model_validator,
)

from jaxrl.agents.requests import SamplingOverrides
from jaxrl.agents.validation import Items, check_shape, first_wrong_field
from jaxrl.errors import InputError

Json = dict[str, Any]

_MAX_STOP_STRINGS = 256
"""The sampler looks for each after every dispatch, while all other requests wait."""
_LIMITS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
"""The spellings of the limit on tokens. The first that a request has is the one that counts."""


class _Sampling(BaseModel):
    """The sampling fields of a request."""

    stop: Items[StrictStr] = Field([], max_length=_MAX_STOP_STRINGS)
    include_stop_str_in_output: StrictBool | None = None
    max_output_tokens: StrictInt | None = Field(None, ge=1, le=2**31)
    max_completion_tokens: StrictInt | None = Field(None, ge=1, le=2**31)
    max_tokens: StrictInt | None = Field(None, ge=1, le=2**31)
    temperature: StrictFloat | None = Field(None, ge=0, le=2)
    top_p: StrictFloat | None = Field(None, ge=0, le=1)
    n: StrictInt | None = Field(None, ge=1, le=1)

    @model_validator(mode="before")
    @classmethod
    def _keep_one_limit(cls, body: Json) -> Json:
        given = [name for name in _LIMITS if body.get(name) is not None]
        return body | dict.fromkeys(given[1:])

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> list[Any]:
        if not stop:
            return []
        return stop if isinstance(stop, list) else [stop]

    @field_validator("stop")
    @classmethod
    def _are_text(cls, strings: list[str]) -> list[str]:
        # Half of a surrogate pair makes `encode` raise a ValueError too.
        if not all(string.encode() for string in strings):
            raise ValueError("a stop string is empty")
        return strings


_MISTAKES = {
    "n": "n must be 1; ask again for another reply.",
    "stop": f"stop must be a string or a list of up to {_MAX_STOP_STRINGS}, none of them empty.",
    "include_stop_str_in_output": "include_stop_str_in_output must be true or false.",
    "temperature": "temperature must be a number from 0 to 2.",
    "top_p": "top_p must be a number from 0 to 1.",
    **{name: f"{name} must be a whole number from 1 to {2**31}." for name in _LIMITS},
}

_ALWAYS_READ = {
    *_Sampling.model_fields,
    *("model", "stream", "stream_options", "return_token_ids", "return_tokens_as_token_ids"),
}
_BOOKKEEPING = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "priority", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_salt"),
    "routed_experts_prompt_start",
}
"""Fields that would not change a reply's text on any server."""
_EMPTY: tuple[Any, ...] = (None, 0, "", [], {})
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "seed": (None,),
    "top_k": (None, 0, -1),
    "repetition_penalty": (None, 1),
    "parallel_tool_calls": (None, True),
    "add_generation_prompt": (None, True),
    "add_special_tokens": (None, True),
    "tool_choice": (None, "auto", "none"),
    "truncation": (None, "disabled"),
    "modalities": (None, ["text"]),
    "response_format": (None, {"type": "text"}),
    "text.format": (None, {"type": "text"}),
}
"""The values that ask for what happens anyway. For any other field they are the `_EMPTY` ones."""


def read_body(data: bytes, max_values: int) -> Json:
    """A request's JSON object."""
    check_shape(data, max_values)
    try:
        body = json.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"The request is not JSON: {error}") from error
    if not isinstance(body, dict):
        raise InputError("The request must be a JSON object.")
    return body


def refuse(body: Json, advice_by_field: Mapping[str, str]) -> None:
    """Refuse these fields by name. Without them, the reply would not be what was asked for."""
    for name, advice in advice_by_field.items():
        if body.get(name):
            raise InputError(f"{name} is not supported; {advice}.")


def sampling_overrides(body: Json) -> SamplingOverrides:
    try:
        asked = _Sampling.model_validate(body)
    except ValidationError as error:
        raise InputError(_MISTAKES[first_wrong_field(error)]) from error
    return SamplingOverrides(
        max_tokens=asked.max_output_tokens or asked.max_completion_tokens or asked.max_tokens,
        temperature=asked.temperature,
        top_p=asked.top_p,
        stop=tuple(asked.stop),
        keeps_stop=bool(asked.include_stop_str_in_output),
    )


def unread_fields(body: Json, read: Collection[str]) -> Json:
    """The fields that ask for something, and that neither all APIs nor this one `read`."""
    known = {*_ALWAYS_READ, *_BOOKKEEPING, *read}
    return {
        name: value
        for name, value in body.items()
        if name not in known and value not in _NEUTRAL.get(name, _EMPTY)
    }
