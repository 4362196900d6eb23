"""The common agent: let the policy call tools until it answers."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl.agents.episode import Episode
from jaxrl.errors import InputError, LimitReached
from jaxrl.tokenization.tool_calls import holds_malformed_call
from jaxrl.types import Messages

_MALFORMED = "Error: a tool call must be a JSON object with the tool's name and its arguments."


async def run_tools(
    episode: Episode,
    messages: Messages,
    tools: Sequence[Callable[..., Any]],
    *,
    timeout_seconds: float = 60.0,
) -> str | None:
    """The policy's first reply that calls no tool, or None if the episode hits a limit before.

    Every reply and result is appended to `messages`. A call that is malformed, raises or takes
    longer than `timeout_seconds` gives the policy an error message, and the episode goes on.
    """
    from jaxrl.agents.functions import Tool

    by_name = {tool.name: tool for tool in map(Tool, tools)}
    if len(by_name) < len(tools):
        raise InputError("Two tools have the same name.")
    schemas, given = [tool.schema for tool in by_name.values()], len(messages)
    while True:
        try:
            message = await episode.chat(messages, schemas)
        except LimitReached:
            if len(messages) == given:  # no fault of the policy's
                raise
            return None
        messages.append(message)
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            result = f"Error: there is no tool {name}. The tools are: {', '.join(by_name)}."
            if name in by_name:
                result = await by_name[name].call(arguments, timeout_seconds)
            result = result.encode(errors="replace").decode()
            messages.append(
                {"role": "tool", "tool_call_id": call["id"], "name": name, "content": result}
            )
        if holds_malformed_call(message["content"] or ""):
            messages.append({"role": "tool", "content": _MALFORMED})
        if messages[-1] is message:
            return message["content"]
