"""Agents for the tiny model, whose tokens are the digits and "="."""

import asyncio
import os
import pathlib
import random
import threading
import time

import jaxrl

_PAIRS = threading.Barrier(256)
_LIVE = set()


def user(text):
    return {"role": "user", "content": text}


async def _talk(episode, chat):
    """One to three turns, and observations of up to 20 tokens. Its speed is left to chance."""
    messages, generator = [user(episode.row["prompt"])], random.Random(episode.sample_index)
    for turn in range(1 + episode.sample_index % 3):
        await asyncio.sleep(random.random() / 500)
        text = await chat(messages)
        messages += [{"role": "assistant", "content": text}]
        messages += [user(str(len(text) + turn) * generator.choice([0, 1, 2, 10]))]
    if gates := os.environ.get("GATES"):
        while pathlib.Path(gates, str(episode.sample_index)).exists():
            pathlib.Path(gates, "reached").touch()
            time.sleep(0.01)
    return sum(map(ord, "".join(message["content"] for message in messages))) % 5 / 4


async def talk(episode):
    async def chat(messages):
        return (await episode.chat(messages))["content"]

    return await _talk(episode, chat)


async def talk_by_openai(episode):
    import openai

    client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)

    async def chat(messages):
        wishes = {"temperature": 0, "max_tokens": 99, "stop": ["never"], "model": "gpt"}
        if episode.sample_index % 2:
            chunks = client.chat.completions.create(messages=messages, stream=True, **wishes)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return (
            client.chat.completions.create(messages=messages, **wishes).choices[0].message.content
        )

    with client:
        return await _talk(episode, chat)


async def apart(episode):
    """The members of a group share no prompt."""
    episode.row["prompt"] = str(episode.sample_index % 4) * (1 + episode.sample_index % 5)
    return await talk(episode)


async def once(episode):
    return len((await episode.chat([user(episode.row["prompt"])]))["content"]) % 2


async def twice_the_same(episode):
    first, second = [await episode.chat([user("1")]) for _ in range(2)]
    return float(first == second)


async def lonely(episode):
    """Right if at most two episodes are live."""
    _LIVE.add(episode)
    await episode.chat([user("1")])
    count = len(_LIVE)
    await episode.chat([user("1")])
    _LIVE.remove(episode)
    return count <= 2


async def crowd(episode):
    """It needs 256 episodes at once, of which some fail."""
    _PAIRS.wait(60)
    kind = episode.sample_index % 64
    if kind == 0:
        raise RuntimeError("before any turn")
    await episode.chat([user("1")])
    if kind == 1:
        await episode.chat([user("1" * 500)])
    if kind == 2:
        try:
            while True:
                await episode.chat([user("2")])
        except jaxrl.LimitReached:
            return 0.25
    return await talk(episode)


async def one_hangs(episode):
    reward = await talk(episode)
    if episode.sample_index == 1:
        time.sleep(1e6)
    return reward


async def broken(episode):
    raise RuntimeError("the environment is down")


async def calls(episode):
    tools = [{"type": "function", "function": {"name": "1"}}]
    return len((await episode.chat([user(episode.row["prompt"])], tools)).get("tool_calls", ()))
