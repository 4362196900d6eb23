"""A Python function as a tool: its schema, and a call with a model's arguments."""

import asyncio
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import docstring_parser
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ArgsKwargs, to_jsonable_python

from jaxrl.errors import InputError


class _WithoutTitles(GenerateJsonSchema):
    """A title only repeats a parameter's name, and costs tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        named = function.func if isinstance(function, functools.partial) else function
        if not (inspect.isfunction(inspect.unwrap(named)) or inspect.ismethod(named)):
            raise InputError(f"A tool must be a Python function or method, not {function!r:.100}.")
        self.name = named.__name__
        # What a partial fixes is not the model's to see or to change.
        fixed = function.keywords if isinstance(function, functools.partial) else {}
        try:
            self._adapter = TypeAdapter[Any](_for_the_model(function, fixed))
            parameters = self._adapter.json_schema(schema_generator=_WithoutTitles)
        except (PydanticUserError, NameError) as error:
            raise InputError(f"The tool {self.name} has no JSON schema: {error}") from error
        if parameters.get("type") != "object":
            raise InputError(f"The tool {self.name} must take its arguments by name.")
        parameters.pop("additionalProperties", None)
        doc = docstring_parser.parse(inspect.getdoc(named) or "")
        for entry in doc.params:
            if entry.description and entry.arg_name in parameters["properties"]:
                parameters["properties"][entry.arg_name]["description"] = entry.description
        described = {"name": self.name, "description": (doc.description or "").strip()}
        self.schema = {"type": "function", "function": described | {"parameters": parameters}}

    async def call(self, arguments: dict[str, Any], seconds: float) -> str:
        """The result as text for the model, who also hears of whatever went wrong."""
        try:
            bound = self._adapter.validate_python(ArgsKwargs((), arguments))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return f"Error: wrong arguments for {self.name}. {'; '.join(faults)}"
        try:
            async with asyncio.timeout(seconds) as limit:
                result = await _in_thread(bound)
                result = await result if inspect.isawaitable(result) else result
                return result if isinstance(result, str) else await _in_thread(_as_json, result)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # the user's own code, or the model's, which may even exit
            if limit.expired():
                return f"Error: {self.name} gave no result in {seconds:g} seconds."
            return f"Error: {type(error).__name__}: {error}"


async def _in_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    def call() -> Any:
        try:
            return function(*arguments)
        except StopIteration as error:  # a future cannot carry it
            raise RuntimeError("the tool raised StopIteration") from error

    return await asyncio.to_thread(call)


def _as_json(result: Any) -> str:
    return json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)


def _for_the_model(function: Callable[..., Any], fixed: dict[str, Any]) -> Any:
    """Takes the function's open parameters, and returns the call without making it."""

    def bind(*positional: Any, **arguments: Any) -> Callable[[], Any]:
        return functools.partial(function, *positional, **arguments | fixed)

    given = inspect.signature(function, eval_str=True).parameters.values()
    parameters = [parameter for parameter in given if parameter.name not in fixed]
    bind.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    bind.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    return bind
