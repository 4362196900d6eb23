"""A tiny Llama learns, from random weights, to look a code up. It takes two turns:

    user: c       assistant: c     it asks the environment for the code named c,
    user: 41      assistant: 41    and reports what it is told.

A name has another code in every row, so only the environment's reply gives the answer.
`--config=configs/lookup.py:openai` runs the same agent with the `openai` package.
"""

import jaxrl


async def play(row, chat):
    messages = [{"role": "user", "content": row["prompt"]}]
    query = await chat(messages)
    told = row["answer"] if query.startswith(row["prompt"]) else "?"
    messages += [{"role": "assistant", "content": query}, {"role": "user", "content": told}]
    answer = await chat(messages)
    # Credit for each character in its place, and for ending there. Only a perfect episode gets 1.
    places = [
        given == wanted
        for text, right in ((query, row["prompt"]), (answer, row["answer"]))
        for given, wanted in zip(f"{text}.".ljust(4), f"{right}.", strict=False)
    ]
    return sum(places) / len(places)


async def agent(episode: jaxrl.Episode) -> float:
    async def chat(messages):
        return (await episode.chat(messages))["content"]

    return await play(episode.row, chat)


async def openai_agent(episode: jaxrl.Episode) -> float:
    from openai import AsyncOpenAI

    async with AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:

        async def chat(messages):
            completion = await client.chat.completions.create(model="policy", messages=messages)
            return completion.choices[0].message.content

        return await play(episode.row, chat)


def get_config(variant=""):
    config = jaxrl.default_config()
    config.model.path = "example:lookup"
    config.model.random_weights = True
    config.data.train = "example:lookup/train.jsonl"
    config.data.eval = "example:lookup/eval.jsonl"
    config.rollout.agent = f"{__file__}:{variant and variant + '_'}agent"
    config.rollout.endpoint = variant == "openai"
    config.rollout.prompts_per_step = 16
    config.rollout.samples_per_prompt = 8
    config.rollout.max_new_tokens = 3
    config.rollout.max_context_tokens = 32
    config.algorithm.entropy_weight = 0.08
    config.optimizer.learning_rate = 1e-3
    config.run.max_steps = 400
    config.eval.every_steps = 50
    return config
