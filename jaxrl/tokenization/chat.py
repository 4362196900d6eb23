"""Render a model's chat template in a sandbox, with the helpers that templates expect."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any, NoReturn

import jinja2
from jinja2 import meta
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxrl.errors import InputError
from jaxrl.tokenization.dialect import Dialect
from jaxrl.types import Messages

_AS_FINISHED: dict[str, Any] = {"add_generation_prompt": False}


class ChatTemplate:
    """A model's Jinja template, which turns messages into the text that the model reads."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], today: date) -> None:
        """`today` is the date that the template sees; a prompt must not depend on the clock."""
        environment = _environment()
        environment.globals.update(
            special_tokens, raise_exception=_raise_exception, strftime_now=today.strftime
        )
        with _naming_the_line("The chat template"):
            self._template = environment.from_string(source)
        self._dialect = Dialect(
            lambda messages, tools: self._render(messages, _AS_FINISHED | {"tools": tools})
        )

    def render(self, messages: Messages, arguments: Mapping[str, Any]) -> str:
        """The conversation as text, ending where the assistant's reply begins."""
        return self._render(self._dialect.translate(messages, arguments.get("tools")), arguments)

    def _render(self, messages: Messages, arguments: Mapping[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return self._template.render({**defaults, **arguments, "messages": messages})
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template rejects the prompt: {error}") from error
        except Exception as error:  # the template is the model's own code, and may raise anything
            raise InputError(f"the chat template fails on the prompt: {error!r}") from error


def variables_of(source: str, name: str) -> set[str]:
    """The variables that a template reads. `name` says in an error which template it is."""
    environment = _environment()
    with _naming_the_line(name):
        environment.compile(source)
        return meta.find_undeclared_variables(environment.parse(source))


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols", _Generation],
    )
    environment.filters["tojson"] = _to_json
    return environment


@contextlib.contextmanager
def _naming_the_line(name: str) -> Iterator[None]:
    try:
        yield
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{name}, line {error.lineno}: {error.message}") from error
    except SyntaxError as error:  # Jinja leaves some mistakes to Python, such as a stray `break`.
        raise InputError(f"{name}: {error.msg}") from error


class _Generation(Extension):
    """The tag `{% generation %}`, which marks the assistant's text and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Plain JSON; Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
