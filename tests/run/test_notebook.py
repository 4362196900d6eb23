"""`jaxrl.train` with functions as values, as a notebook or a script gives them."""

import functools
import json
import os
import re
import subprocess
import sys

import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.cli.main import run as run_command
from tests.helpers import Folder, assert_identical, cache_variables

SETTINGS = {
    "model": {"path": "example:reverse", "random_weights": True, "dtype": "float32"},
    "data": {"train": "example:reverse/eval.jsonl"},
    "rollout": {"prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 8},
    "reward": {"workers_per_host": 1},
    "optimizer": {"learning_rate": 1e-3},
    "log": {"samples": True},
}

# It is read from standard input, so it has no file, and it has no `if __name__` guard.
NOTEBOOK = """
import json, sys
import jaxrl

print("the notebook runs", file=sys.stderr)
MODULUS = 5

def remainder(tokens):
    return sum(tokens) % MODULUS

def reward(sample):
    return remainder(sample.tokens) / MODULUS

def train(workdir, steps):
    config = json.loads(sys.argv[1])
    config["reward"]["functions"] = [reward, lambda completions: [len(completions[0])]]
    config["rollout"] |= {"prompts_in_flight": 4, "round_tokens": 2}
    config["run"] = {"max_steps": steps}
    jaxrl.train(config, workdir)
"""


def run_notebook(folder, last_cell):
    process = subprocess.run(
        [sys.executable, "-", json.dumps(SETTINGS)],
        input=NOTEBOOK + last_cell,
        cwd=folder,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | cache_variables(),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("the notebook runs") == 1
    return process.stdout + process.stderr


def train(workdir, **sections):
    config = {name: SETTINGS.get(name, {}) | sections.get(name, {}) for name in SETTINGS | sections}
    jaxrl.train(config | {"run": {"max_steps": 1}}, workdir)
    return Folder(workdir)


@pytest.fixture(scope="module")
def notebook_folder(tmp_path_factory):
    """The runs `whole` and `resumed`; a new process has made the last step of `resumed`."""
    folder = tmp_path_factory.mktemp("notebook")
    run_notebook(folder, "train('resumed', 1)")
    output = run_notebook(folder, "train('resumed', 2)\ntrain('whole', 2)")
    (folder / "output.txt").write_text(output)
    return folder


def test_rewards_defined_in_a_notebook_score_the_samples(notebook_folder):
    run = Folder(notebook_folder / "whole")
    assert len(run.samples) == 16
    for sample in run.samples:
        text = re.sub("<unk>|<s>", "", sample["completion"])  # TRL decodes no special token.
        expected = sum(sample["tokens"]) % 5 / 5 + len(text)
        assert sample["reward"] == pytest.approx(expected)
    assert {"reward/reward/mean", "reward/lambda/mean"} <= run.metrics[0].keys()


def test_a_new_process_with_the_same_functions_resumes_the_same_run(notebook_folder):
    resumed = Folder(notebook_folder / "resumed")
    assert resumed.metrics[0]["data/pending"] > 0
    assert_identical(resumed, Folder(notebook_folder / "whole"))
    output = (notebook_folder / "output.txt").read_text()
    assert "run.max_steps: 1 -> 2" in output
    assert "reward.functions" not in output
    assert "scored anew" not in output


def test_only_commands_that_score_need_the_functions_again(notebook_folder, tmp_path, capsys):
    workdir = f"--workdir={notebook_folder / 'whole'}"
    assert run_command(["eval", workdir, "--config.data.eval=example:reverse/eval.jsonl"]) == 2
    assert "--config.reward.functions=FILE.py:NAME" in capsys.readouterr().err
    assert run_command(["export", workdir, f"--output={tmp_path / 'model'}"]) == 0
    assert run_command(["sample", workdir, "--prompt=123="]) == 0
    assert run_command(["report", workdir]) == 0


def test_an_agent_a_filter_an_advantage_a_surrogate_and_an_optimizer_may_be_values(tmp_path):
    async def agent(episode):
        await episode.chat([{"role": "user", "content": episode.row["prompt"]}])
        return episode.sample_index

    class KeepOddDraws:
        def __call__(self, rewards, samples):
            return samples[0].sample_index // len(samples) % 2 == 1

    def scaled_rewards(rewards, samples, scale):
        return [scale * group for group in rewards]

    run = train(
        tmp_path,
        model={"path": "example:lookup"},
        data={"train": "example:lookup/eval.jsonl"},
        rollout={"agent": agent, "group_filter": KeepOddDraws(), "max_context_tokens": 32},
        algorithm={
            "advantage": functools.partial(scaled_rewards, scale=2),
            "surrogate": lambda logprobs, old_logprobs, advantages: (
                advantages + logprobs - old_logprobs
            ),
        },
        optimizer={"function": optax.sgd},
    )
    trained = [sample for sample in run.samples if sample["status"] == "trained"]
    assert {sample["draw_index"] for sample in trained} == {1, 3}
    advantages = [sample["advantage"] for sample in trained]
    assert advantages == [2 * sample["sample_index"] for sample in trained]
    assert run.metrics[0]["train/loss"] == pytest.approx(np.mean(advantages))
    assert run.metrics[0]["train/grad_norm"] > 0
    with pytest.raises(jaxrl.InputError, match=r"optimizer\.function: .*lambda gives no Optax"):
        train(tmp_path / "other", optimizer={"function": lambda learning_rate: None})
