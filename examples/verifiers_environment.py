"""Train on an environment of the `verifiers` library, which runs the episodes and scores them.

    pip install '.[verifiers]'
    jaxrl train --config=examples/verifiers_environment.py --workdir=runs/verifiers

For another environment, install it and change `ENVIRONMENT`.
"""

import asyncio
import collections
import copy
import os
import statistics
import sys
import threading
from pathlib import Path
from typing import Any

import verifiers.v1 as vf

import jaxrl

ENVIRONMENT = {
    "taskset": {"id": "directory_taskset"},
    # By default, verifiers gives the model a shell, in a sandbox that it rents in the cloud.
    "agent": {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}, "max_turns": 3},
}
"""The `[env]` table of a verifiers config."""
TRAIN_TASKS = 480
EVAL_TASKS = 32

# verifiers imports a taskset by its id, here and in its tool servers. Ours is not installed.
FOLDER = str(Path(__file__).resolve().parent)
sys.path.append(FOLDER)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), FOLDER]))

# verifiers shares asyncio locks among its episodes, so they must all run on one event loop.
LOOP = asyncio.new_event_loop()
threading.Thread(target=LOOP.run_forever, name="verifiers", daemon=True).start()


def load_environment() -> vf.Env:
    return vf.load_environment(vf.resolve_env_config(copy.deepcopy(ENVIRONMENT)))


async def play(episode: jaxrl.Episode, client: vf.EvalClientConfig) -> vf.Episode:
    """Play one episode, with servers of its own: they keep a client for each URL until they end."""
    environment = load_environment()
    task_type = environment.taskset.task_type()
    data = task_type.data_type().model_validate(episode.row["task_data"])
    task = task_type(data, environment.config.taskset.task)
    async with environment.serving():
        return await environment.run_episode(task, vf.ModelContext(model="policy", client=client))


async def agent(episode: jaxrl.Episode) -> dict[str, float]:
    # verifiers would read the key from an environment variable, which all episodes share. So it
    # gets the name of one that is not set, and the key goes in a header.
    client = vf.EvalClientConfig(
        base_url=episode.base_url, api_key_var="NO_API_KEY", headers={"api-key": episode.api_key}
    )
    played = await asyncio.wrap_future(
        asyncio.run_coroutine_threadsafe(play(episode, client), LOOP)
    )
    if not played.ok:
        errors = [*played.errors, *(error for trace in played.traces for error in trace.errors)]
        raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))

    values = collections.defaultdict(list)
    for trace in played.traces:
        if trace.agent.trainable:
            parts = {name: part.score for name, part in trace.rewards.items() if part is not None}
            for name, value in (trace.metrics | parts | {"reward": trace.reward}).items():
                if value is not None:
                    values[name].append(value)
        elif trace.agent.config.client == client:
            raise ValueError(
                f"jaxrl trains on all that the policy says, and {trace.agent.name} must not be "
                "trained. Give it a model and a client of its own in ENVIRONMENT."
            )
    return {name: statistics.fmean(values[name]) for name in values}


def get_config() -> Any:
    rows = [
        {"prompt": task.data.prompt_text, "task_data": task.data.model_dump(mode="json")}
        for task in load_environment().taskset.take(EVAL_TASKS + TRAIN_TASKS)
    ]
    config = jaxrl.default_config()
    config.model.path = "Qwen/Qwen3-0.6B"
    config.model.template_arguments = {"enable_thinking": False}
    config.data.train = rows[EVAL_TASKS:]
    config.data.eval = rows[:EVAL_TASKS]
    config.rollout.agent = f"{__file__}:agent"
    config.rollout.endpoint = True
    config.rollout.prompts_per_step = 4
    config.rollout.samples_per_prompt = 8
    config.rollout.max_new_tokens = 64
    config.rollout.max_context_tokens = 1024
    config.optimizer.learning_rate = 3e-6
    config.run.max_steps = 30
    config.eval.every_steps = 10
    return config
