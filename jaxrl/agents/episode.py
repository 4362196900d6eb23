"""`Episode`, the object through which an agent reads its row and talks to the policy."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrl.agents.requests import Submit, make_request
from jaxrl.agents.reward import EpisodeReward
from jaxrl.errors import InputError


class Address(NamedTuple):
    """Where an OpenAI client reaches the policy."""

    base_url: str
    api_key: str


class Episode:
    """One attempt at a row. jaxrl makes these, and the constructor is not public."""

    row: dict[str, Any]
    """This episode's own copy of the input row."""
    sample_index: int
    """The episode's number in training, or in its evaluation set. A resume keeps it."""
    step: int
    """The step in which its row was drawn. In an evaluation, the step that is evaluated."""
    source: str | None
    """The name of its training source or evaluation set, if that has one."""
    is_eval: bool
    finish_reason: str | None
    """Why the last response ended: `stop`, `tool_calls` or `length`. None before the first."""
    tool_call_error: str | None
    """A message for the policy, if the last response to `chat` holds a malformed tool call."""

    def __init__(
        self,
        row: dict[str, Any],
        sample_index: int,
        submit: Submit,
        address: Address | None,
        reward: EpisodeReward | None = None,
        *,
        step: int = 0,
        source: str | None = None,
        is_eval: bool = False,
    ) -> None:
        self.row = row
        self.sample_index = sample_index
        self.step = step
        self.source = source
        self.is_eval = is_eval
        self.finish_reason = None
        self.tool_call_error = None
        self._submit = submit
        self._address = address
        self._reward = reward

    async def chat(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None
    ) -> dict[str, Any]:
        """The assistant's next message, in OpenAI's shape.

        `tools` are Python functions or JSON schemas. Raises `jaxrl.LimitReached` if the episode
        has no turn left, or if the messages leave no room for a reply.
        """
        if isinstance(tools, list | tuple):
            tools = [tool_schema(tool) if callable(tool) else tool for tool in tools]
        request = make_request(messages, tools)
        self._submit(request)
        response = await asyncio.wrap_future(request.response)
        self.tool_call_error = response.tool_call_error
        return response.message

    async def score(self, text: str | None) -> float | None:
        """The weighted sum of the row's reward functions for this text, as the response to it.

        It is None where a sample would be unscored. A text of None, which `run_tools` gives at a
        limit, is scored as an empty one.
        """
        if not isinstance(text, str | None):
            raise InputError(
                f"episode.score takes text, such as a message's content, not {text!r:.100}."
            )
        assert self._reward is not None
        is_cut = self.finish_reason == "length"
        return await self._reward.score_text(text or "", "length" if is_cut else "stop")

    @property
    def base_url(self) -> str:
        """This episode's OpenAI-compatible URL."""
        return self._require_address().base_url

    @property
    def api_key(self) -> str:
        """The API key for `base_url`."""
        return self._require_address().api_key

    def _require_address(self) -> Address:
        if self._address is None:
            raise AttributeError("An episode has a URL and a key only with rollout.endpoint=True.")
        return self._address


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """A function as an OpenAI tool, from its name, annotations and docstring."""
    from jaxrl.agents.functions import Tool

    return Tool(function).schema
