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
    """A schema generator that leaves out titles, which repeat the names and cost tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """A Python function that the policy may call, with its `name` and its JSON `schema`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        named = function.func if isinstance(function, functools.partial) else function
        if not (inspect.isfunction(inspect.unwrap(named)) or inspect.ismethod(named)):
            raise InputError(f"A tool must be a Python function or method, not {function!r:.100}.")
        self.name = named.__name__
        # The model may neither see nor change the keywords that a partial fixes.
        fixed = function.keywords if isinstance(function, functools.partial) else {}
        try:
            self._adapter = TypeAdapter[Any](_make_binder(function, fixed))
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
        """Call the function, and return its result or its error as text for the model."""
        try:
            bound = self._adapter.validate_python(ArgsKwargs((), arguments))
        except ValidationError as error:
            faults = [
                f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()
            ]
            return f"Error: wrong arguments for {self.name}. {'; '.join(faults)}"
        try:
            async with asyncio.timeout(seconds) as limit:
                result = await _in_thread(bound)
                if inspect.isawaitable(result):
                    result = await result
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


def _make_binder(function: Callable[..., Any], fixed: dict[str, Any]) -> Any:
    """A stand-in for `function` that returns the call, ready to be made, instead of making it.

    Its signature lacks the `fixed` parameters. pydantic builds the schema from that signature, and
    checks the model's arguments against it.
    """

    def bind(*positional: Any, **arguments: Any) -> Callable[[], Any]:
        return functools.partial(function, *positional, **arguments | fixed)

    given = inspect.signature(function, eval_str=True).parameters.values()
    parameters = [parameter for parameter in given if parameter.name not in fixed]
    bind.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    bind.__annotations__ = {
        parameter.name: parameter.annotation
        for parameter in parameters
        if parameter.annotation is not parameter.empty
    }
    return bind
