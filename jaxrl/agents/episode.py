"""What an agent is given."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrl.agents.requests import Ask, make_request


class Address(NamedTuple):
    base_url: str
    api_key: str


class Episode:
    """One attempt at a row. jaxrl makes these, and the constructor is not public."""

    row: dict[str, Any]
    """This episode's own copy of the input row."""
    sample_index: int
    """Its number in training, or in its evaluation set. The same again after a resume."""

    def __init__(
        self, row: dict[str, Any], sample_index: int, ask: Ask, address: Address | None
    ) -> None:
        self.row, self.sample_index, self._ask, self._address = row, sample_index, ask, address

    async def chat(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None
    ) -> dict[str, Any]:
        """The assistant's next message, in OpenAI's shape.

        `tools` are Python functions or JSON schemas. Raises `jaxrl.LimitReached` if the episode
        has no turn left, or if the messages leave no room for a reply.
        """
        if isinstance(tools, list | tuple):
            tools = [tool_schema(tool) if callable(tool) else tool for tool in tools]
        self._ask(question := make_request(messages, tools))
        return (await asyncio.wrap_future(question.reply)).message

    @property
    def base_url(self) -> str:
        """This episode's OpenAI-compatible URL."""
        return self._reachable().base_url

    @property
    def api_key(self) -> str:
        return self._reachable().api_key

    def _reachable(self) -> Address:
        if self._address is None:
            raise AttributeError("An episode has a URL and a key only with rollout.endpoint=True.")
        return self._address


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """A function as an OpenAI tool, from its name, annotations and docstring."""
    from jaxrl.agents.functions import Tool

    return Tool(function).schema
