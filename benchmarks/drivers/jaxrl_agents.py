"""The agents of `benchmarks.agents`, and one run with them. Any checkout's jaxrl may be imported.

Their messages are digits, each of which is a token of the example model and of SmolLM2.
"""

import asyncio
import json
import math
import random
import sys
import urllib.request
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import jaxrl
from benchmarks.memory import peak_bytes

Messages = list[dict[str, Any]]

_TOOL_SPREAD = 30


def digits(count: int, seed: str) -> str:
    return "".join(random.Random(seed).choices("0123456789", k=count))


def tool_seconds(row: dict[str, Any], sample_index: int) -> list[float]:
    """The times of an episode's tools, which are spread log-uniformly."""
    generator = random.Random(sample_index)
    shares = (math.pow(_TOOL_SPREAD, -generator.random()) for _ in range(row["turns"]))
    return [row["longest_tool_seconds"] * share for share in shares]


async def _converse(episode: jaxrl.Episode, chat: Callable[[Messages], Awaitable[str]]) -> float:
    row = episode.row
    messages = [{"role": "user", "content": row["prompt"]}]
    for turn, seconds in enumerate(tool_seconds(row, episode.sample_index)):
        messages.append({"role": "assistant", "content": await chat(messages)})
        await asyncio.sleep(seconds)
        result = digits(row["result_tokens"], f"{episode.sample_index} {turn}")
        messages.append({"role": "user", "content": result})
    return episode.sample_index % 2  # So every episode has an advantage, and is trained on.


async def direct(episode: jaxrl.Episode) -> float:
    async def chat(messages: Messages) -> str:
        return (await episode.chat(messages))["content"]

    return await _converse(episode, chat)


async def by_urllib(episode: jaxrl.Episode) -> float:
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    headers = {"Authorization": f"Bearer {episode.api_key}"}

    async def chat(messages: Messages) -> str:
        body = json.dumps({"messages": messages}).encode()
        request = urllib.request.Request(f"{episode.base_url}/chat/completions", body, headers)
        with opener.open(request) as response:
            return json.load(response)["choices"][0]["message"]["content"]

    return await _converse(episode, chat)


async def by_openai(episode: jaxrl.Episode) -> float:
    import openai

    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:

        async def chat(messages: Any) -> str:
            response = await client.chat.completions.create(model="policy", messages=messages)
            return response.choices[0].message.content or ""

        return await _converse(episode, chat)


def main() -> None:
    """Train with the `config.json` of the folder that is the argument, and note the memory."""
    folder = Path(sys.argv[1])
    jaxrl.train(json.loads((folder / "config.json").read_text()), folder / "run")
    (folder / "peak_bytes").write_text(str(peak_bytes()))


if __name__ == "__main__":
    main()
