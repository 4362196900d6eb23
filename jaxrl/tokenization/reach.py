"""Check that a chat template writes all of a conversation.

Each part gets a mark of letters and digits at its end, and the marks are looked for in the rendered
text. So a template may trim, escape, move or merge what it writes, and drop earlier thinking.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from jaxrl.errors import InputError
from jaxrl.tokenization.messages import REASONING_KEYS, Message, meaning
from jaxrl.types import Messages

Render = Callable[[Messages, Mapping[str, Any]], Iterable[str]]
"""From messages and template arguments to each text that the model gets of them."""


class _Part(NamedTuple):
    """Something in a conversation that the model should get."""

    name: str
    is_needed: bool
    """Whether the conversation means something else without it."""


def shape(messages: Messages, arguments: Mapping[str, Any]) -> Hashable:
    """All that a template usually goes by, when it decides what to write."""
    layout = [
        (message["role"], not message["content"], len(message.get("tool_calls", ())), *message)
        for message in messages
    ]
    switches = [(name, bool(value)) for name, value in arguments.items()]
    return (*layout, *switches)


def left_out(
    messages: Messages, arguments: Mapping[str, Any], render: Render, trained: Collection[int] = ()
) -> list[str]:
    """The names of the lesser parts that the template leaves out. A lost message is an error.

    `trained` has the positions of the messages whose reasoning should be written too.
    """
    parts: dict[str, _Part] = {}

    def marked(text: str, name: str, *, is_needed: bool) -> str:
        mark = f"jaxrl{len(parts)}mark"
        parts[mark] = _Part(name=name, is_needed=is_needed)
        return text + mark

    copies = [_marked(message, at in trained, marked) for at, message in enumerate(messages)]
    try:
        for text in render(copies, arguments):
            lowered = text.lower()
            parts = {mark: part for mark, part in parts.items() if mark not in lowered}
            if not parts:
                break
    except InputError:  # If the marks are not the cause, the real messages will raise it again.
        return []
    for part in parts.values():
        if part.is_needed:
            raise InputError(
                f"the chat template leaves out {part.name}; change the messages or the template"
            )
    return list(dict.fromkeys(part.name for part in parts.values()))


def _marked(message: Message, is_trained: bool, marked: Callable[..., str]) -> Message:
    copy = dict(message)
    role = message["role"]
    content = message["content"]
    calls = message.get("tool_calls")
    if calls:
        copy["tool_calls"] = [_marked_call(call, marked) for call in calls]
    if content.strip() and calls:
        copy["content"] = marked(content, "the text beside tool calls", is_needed=False)
    elif content.strip():
        name = f"the {role!r} message {content[:40]!r}"
        copy["content"] = marked(content, name, is_needed=True)
    if is_trained and isinstance(message.get("reasoning_content"), str) and message.get("thinking"):
        reasoning = marked(message["reasoning_content"], "reasoning_content", is_needed=False)
        copy |= {key: reasoning for key in REASONING_KEYS if key in message}
    # A tool's name is in the call that its result answers.
    for key in ("refusal",) if meaning(role) == "tool" else ("refusal", "name"):
        if message.get(key) and isinstance(message[key], str):
            copy[key] = marked(message[key], f"a message's {key}", is_needed=False)
    return copy


def _marked_call(call: dict[str, Any], marked: Callable[..., str]) -> dict[str, Any]:
    name = call["function"]["name"]
    arguments = call["function"]["arguments"]
    marked_name = marked(name, f"the assistant's tool calls, such as {name!r}", is_needed=True)
    if arguments and isinstance(arguments, dict):
        mark = marked("", f"the arguments of the call of {name!r}", is_needed=True)
        arguments = arguments | {next(iter(arguments)): mark}
    return call | {"function": {"name": marked_name, "arguments": arguments}}


def ignored_arguments(
    messages: Messages, arguments: Mapping[str, Any], names: Iterable[str], render: Render
) -> list[str]:
    """Those of the named arguments for which another value gives the same text."""

    def first_text(changes: Mapping[str, Any]) -> str | None:
        try:
            return next(iter(render(messages, {**arguments, **changes})))
        except InputError:
            return None

    def is_ignored(name: str) -> bool:
        value = arguments[name]
        others = [None] if name == "tools" else [True, False, "jaxrlmark"]
        text = first_text({})
        return all(first_text({name: other}) == text for other in others if other is not value)

    return list(filter(is_ignored, names))
