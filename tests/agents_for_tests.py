"""Agents for the tiny model, whose tokens are the digits and "="."""

import asyncio
import json
import os
import pathlib
import random
import threading
import time
import zlib

import jaxrl

_PAIRS = threading.Barrier(256)
_LIVE = set()
ENDINGS = [
    ("chat", {"stop": ["1", "23"], "max_completion_tokens": 6}),
    ("responses", {"max_output_tokens": 5}),
    ("plain", {"stop": ["4", "56"], "max_tokens": 7}),
    ("chat", {"max_tokens": 8}),
]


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


def checksum(value):
    return zlib.crc32(json.dumps(value).encode()) / 2**32


def brief(episode):
    """Each episode ends its turns in one of `ENDINGS`. Its reward is a checksum of what it got."""
    import openai

    route, ending = ENDINGS[episode.sample_index % len(ENDINGS)]
    options = {"model": "any", "extra_body": {"return_token_ids": True}, **ending}
    messages, prompt, seen = [user(episode.row["prompt"])], episode.row["prompt"], []
    with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        for turn in range(3):
            if route == "responses":
                reply = client.responses.create(input=messages, **options)
                text = reply.output_text
            elif route == "plain":
                (reply,) = client.completions.create(prompt=prompt, **options).choices
                text = reply.text
            else:
                (reply,) = client.chat.completions.create(messages=messages, **options).choices
                text = reply.message.content
            seen.append([text, reply.token_ids])
            messages += [{"role": "assistant", "content": text}, user(str(turn))]
            prompt += f"{text}={turn}"
    return checksum(seen)


async def reports(episode):
    reply = await episode.chat([user(episode.row["prompt"])])
    told = {"step": episode.step, "is_eval": episode.is_eval, f"in_{episode.source}": 1}
    return {"reward": await episode.score(reply["content"]), **told}
