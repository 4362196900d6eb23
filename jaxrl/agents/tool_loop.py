"""The common agent: let the policy call tools until it answers."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl.agents.episode import Episode
from jaxrl.errors import InputError, LimitReached
from jaxrl.types import Messages


async def run_tools(
    episode: Episode,
    messages: Messages,
    tools: Sequence[Callable[..., Any]],
    *,
    timeout_seconds: float = 60.0,
) -> str | None:
    """Let the policy call `tools` until it answers. Return that text, or None at a limit.

    Every response and result is appended to `messages`. A call that is malformed, raises or takes
    longer than `timeout_seconds` gives the policy an error message, and the episode goes on.
    """
    from jaxrl.agents.functions import Tool

    by_name = {tool.name: tool for tool in map(Tool, tools)}
    if len(by_name) < len(tools):
        raise InputError("Two tools have the same name.")
    schemas = [tool.schema for tool in by_name.values()]
    starting_length = len(messages)
    while True:
        try:
            message = await episode.chat(messages, schemas)
        except LimitReached:
            if len(messages) == starting_length:  # the agent's own messages hit the limit
                raise
            return None
        messages.append(message)
        error = episode.tool_call_error
        for call in message.get("tool_calls", ()):
            name = call["function"]["name"]
            arguments = json.loads(call["function"]["arguments"])
            if name in by_name:
                result = await by_name[name].call(arguments, timeout_seconds)
            else:
                result = f"Error: there is no tool {name}. The tools are: {', '.join(by_name)}."
            result = result.encode(errors="replace").decode()  # no tokenizer takes a lone surrogate
            messages.append(
                {"role": "tool", "tool_call_id": call["id"], "name": name, "content": result}
            )
        if error:
            messages.append({"role": "tool", "content": error})
        if messages[-1] is message:
            return None if episode.finish_reason == "length" else message["content"]
