"""Choose the format of the policy's tool calls: the one that is set, or else the template's."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl.config.functions import find_function, users_traceback
from jaxrl.errors import InputError
from jaxrl.tokenization.call_parsers.base import Parsed, ToolCall, Tools, checked_call
from jaxrl.tokenization.codecs import any_of
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.tokenization.tool_calls import (
    ANY_JSON,
    FORMATS,
    ToolFormat,
    or_any_json,
    split_tool_calls,
)

_SETTING = "rollout.tool_format"
_TRIAL_CALL = ToolCall(name="trial_function", arguments={"word": "trial"})
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": _TRIAL_CALL.name,
        "description": "Tries the template.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "Any word."}},
            "required": ["word"],
        },
    },
}


def write_trial_call(tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> str | None:
    """A reply with one call, as the template writes it.

    It is empty if the template leaves calls out, and None if it rejects them.
    """
    question = {"role": "user", "content": "Call it."}
    call = {"id": "c0000n000", "type": "function", "function": _TRIAL_CALL._asdict()}

    def rendered(*replies: dict[str, Any]) -> str:
        more = {"tools": [_TRIAL_TOOL], "add_generation_prompt": not replies}
        return tokenizer.render([question, *replies], {**arguments, **more})

    try:
        whole = rendered({"role": "assistant", "content": "", "tool_calls": [call]})
        # A generation prompt may end with a tag that begins as the call's does. A reply has none.
        others = [rendered(), rendered({"role": "assistant", "content": "Done."})]
    except InputError:
        return None
    written = whole.removeprefix(os.path.commonprefix([whole, *others]))  # noqa: RUF071
    before, name, after = written.partition(_TRIAL_CALL.name)
    stops = any_of(tokenizer.decode([stop_id]) for stop_id in tokenizer.stop_ids)
    return before + name + stops.split(after)[0] if name else ""


def reads_trial_call(tool_format: ToolFormat, written: str) -> bool:
    _, calls = split_tool_calls(written, tool_format, [_TRIAL_TOOL])
    return calls == [_TRIAL_CALL]


def choose_tool_format(
    setting: str | None, tokenizer: Tokenizer, written: str | None, warn: Callable[[str], None]
) -> ToolFormat:
    """`written` is what `write_trial_call` gave."""
    if setting in FORMATS:
        return FORMATS[setting]
    if setting:
        parser = _UsersParser(setting, warn)
        return ToolFormat(parse=parser.parse, find_mistake=parser.find_mistake)
    if written and reads_trial_call(ANY_JSON, written):
        return ANY_JSON
    tokens = set(tokenizer.added_tokens.values())
    for candidate in FORMATS.values():
        if reads_trial_call(candidate, written) if written else candidate.token in tokens:
            return or_any_json(candidate)
    return ANY_JSON


class _UsersParser:
    """A user's `function(text, tools)`. Whatever it makes of a reply, the run goes on."""

    def __init__(self, spec: str, warn: Callable[[str], None]) -> None:
        self._spec = spec
        self._warn = warn
        self._has_warned = False
        self._function = find_function(_SETTING, spec, "text", "tools")
        try:
            self._call("Hello.", [_TRIAL_TOOL])
        except Exception as error:  # the user's own code, which may raise anything
            raise InputError(
                f"{_SETTING}: {spec} fails on a reply with no call: {type(error).__name__}: {error}"
            ) from error

    def parse(self, text: str, tools: Tools) -> Parsed:
        try:
            return self._call(text, tools)
        except ValueError:
            return text, []
        except Exception as error:  # the user's own code, which may raise anything
            if not self._has_warned:
                self._has_warned = True
                self._warn(
                    f"{_SETTING}: {self._spec} failed, so the reply counts as a malformed call:\n"
                    + users_traceback(error)
                )
            return text, []

    def find_mistake(self, text: str, tools: Tools) -> str | None:
        try:
            self._call(text, tools)
        except Exception as error:  # the user's own code, which may raise anything
            advice = str(error) if isinstance(error, ValueError) else ""
            return advice.encode(errors="replace").decode() or "the tool call is malformed."
        return None

    def _call(self, text: str, tools: Tools) -> Parsed:
        result = self._function(text, tools)
        match result:
            case (str(rest), [*entries]) if all(isinstance(entry, dict) for entry in entries):
                calls = [checked_call(one["name"], one["arguments"]) for one in entries]
            case _:
                raise TypeError(f"it must return the text and a list of dicts, not {result!r:.100}")
        if not all(calls):
            raise ValueError("a tool call needs a name, and arguments that are a JSON object.")
        return rest, list(filter(None, calls))
