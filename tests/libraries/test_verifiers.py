"""The example that trains on an environment of `verifiers`, with a real harness and tools."""

import itertools
import os
import sys
from dataclasses import replace
from unittest import mock

import pytest

import jaxrl
from jaxrl.config.functions import find_function
from jaxrl.errors import RunError
from tests import fakes, helpers
from tests.libraries import tiny_calls

tiny_calls.require("verifiers", target="test-verifiers")

from verifiers.v1.runtimes import subprocess as runtime

EXAMPLE = helpers.ROOT / "examples" / "verifiers_environment.py"


@pytest.fixture(autouse=True)
def _nothing_is_installed(tmp_path, monkeypatch):
    """The harness runs on this Python, which has all that uv would fetch for it."""

    async def prepare(self, script, env=None, *, activate=True):
        await self.write("harness.py", script.encode())
        return [sys.executable, "harness.py"]

    monkeypatch.setattr(runtime.SubprocessRuntime, "prepare_uv_script", prepare)
    monkeypatch.setattr(runtime, "CACHE_DIR", tmp_path / "cache")
    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(os.environ):
        yield


def tiny_config(folder):
    tiny = tiny_calls.options(folder)
    del tiny["data__train"], tiny["reward__functions"]
    changes = {name.replace("__", "."): value for name, value in tiny.items()} | {
        "model.random_weights": True,
        "data.eval": (),
        "rollout.prompts_per_step": 2,
        "rollout.samples_per_prompt": 2,
        "rollout.max_context_tokens": 128,
        "rollout.agent_timeout_seconds": 600,
        "algorithm.entropy_weight": 0.01,
        "log.samples": True,
    }
    return jaxrl.load_config(EXAMPLE, changes)


def test_the_example_trains_with_tool_calls(tmp_path):
    config = tiny_config(tmp_path)
    with helpers.only_devices(1):
        jaxrl.train(config, tmp_path / "run")
    run = helpers.Folder(tmp_path / "run")
    tiny_calls.assert_trained(run, steps=3)

    for sample in run.samples:
        assert sample["status"] == "trained", sample["failure"]
        task = config.data.train[0].rows[sample["row_index"]]["task_data"]
        turns = sample["turns"]
        assert turns[0]["observation"] == f"{task['prompt']}="
        for call, turn in itertools.pairwise(turns):
            assert tiny_calls.is_call(call["completion"])
            assert turn["continues"]
            assert turn["observation"].endswith(f"Try {', '.join(task['extensions'])}.?")
        answer = "" if tiny_calls.is_call(sample["completion"]) else sample["completion"].strip()
        digits = sum(map(str.isdigit, answer)) / max(1, len(answer))
        assert sample["metrics"]["agent/digits"] == digits
        assert sample["reward"] == pytest.approx(0.2 * digits)
    assert max(run.column("reward/agent/calls")) > 0
    assert any(sample["advantage"] for sample in run.samples)


def test_a_simulated_user_must_not_speak_through_the_policy(tmp_path, monkeypatch):
    config = tiny_config(tmp_path)
    config = replace(config, rollout=replace(config.rollout, prompts_per_step=1, max_refills=0))
    example = find_function("rollout.agent", config.rollout.agent).__globals__
    seat = example["ENVIRONMENT"]["agent"] | {"max_turns": 1}
    seats = {"id": "user-sim", "assistant": seat, "user": seat}
    monkeypatch.setitem(example, "ENVIRONMENT", seats | {"taskset": {"id": "directory_taskset"}})
    with fakes.fake_engine(), pytest.raises(RunError, match="user must not be trained"):
        jaxrl.train(config, tmp_path / "run")
