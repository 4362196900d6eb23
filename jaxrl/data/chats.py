"""A row as the chat template gets it, and the check that the template writes all of it."""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from jaxrl.data.unused import TEMPLATE, Unused
from jaxrl.tokenization import reach
from jaxrl.types import Messages

_SPREAD_ROWS = 128


class Chat(NamedTuple):
    """A row's messages in the one form, with its other columns and the settings applied."""

    prompt: str | Messages
    """For supervised training, the whole conversation."""
    arguments: dict[str, Any]
    """The row's own arguments for the chat template."""
    applied: tuple[str, ...]
    """The columns besides the prompt and the answer that have gone into it."""
    trained: Mapping[int, int] = MappingProxyType({})
    """The positions of the trained messages, each with the number of its characters that are
    given."""
    unused: tuple[Unused, ...] = ()
    sides: Sequence[Any] = ()
    """Of a preference pair, what follows the prompt: two texts, or two lists of messages."""


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


class TemplateCheck:
    """Checks the first row of each shape, and some rows that are spread over the set."""

    def __init__(self, arguments: dict[str, Any], rows: int) -> None:
        """`arguments` are the model's for the template, and `rows` is the size of the set."""
        self._arguments = arguments
        self._stride = 1 + rows // _SPREAD_ROWS
        self._shapes: set[int] = set()

    def check(self, index: int, chat: Chat, render: reach.Render) -> Iterator[Unused]:
        """What the template leaves out of the row at `index`. A lost message is an error."""
        messages = as_messages(chat.prompt)
        shape = hash((reach.shape(messages, chat.arguments), *chat.trained))
        is_new = shape not in self._shapes
        if not is_new and index % self._stride:
            return
        self._shapes.add(shape)
        arguments = self._arguments | chat.arguments
        names = reach.left_out(messages, arguments, render, chat.trained)
        if is_new:
            names += reach.ignored_arguments(messages, arguments, chat.arguments, render)
        for name in names:
            yield Unused(name=name, reason=TEMPLATE)
