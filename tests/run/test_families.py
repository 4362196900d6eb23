"""Whole runs of a mixture of experts and of a hybrid, with the real sampler and trainer."""

import json
import signal

import numpy as np
import openai
import pytest

import jaxrl
from tests import helpers
from tests.helpers import ROOT, Folder, assert_identical, assert_same_to_rounding, finish, flags
from tests.models import tiny
from tests.run.test_asynchronous import OPTIONS, cut_back, half_sampled
from tests.run.test_episodes import CARRYING, EAGER, PLAIN, REWRITING, options_for
from tests.tokenization.chats import user

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

BOTH = "qwen3_5_moe"
"""It has experts and a delta net."""
QUICKSTART_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 16,
    "initializer_range": 0.05,
}
LEARNERS = {
    "qwen3_moe": {"num_hidden_layers": 2, "mlp_only_layers": [], "moe_intermediate_size": 64},
    "qwen3_5": {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
}


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("name", slow(*LEARNERS))
def test_it_learns_the_quickstart_task_from_random_weights(name, tmp_path):
    tiny.save_config(name, tmp_path / "model", **QUICKSTART_SIZES | LEARNERS[name])
    changes = {"model.path": str(tmp_path / "model")}
    with helpers.only_devices(1):
        jaxrl.train(jaxrl.load_config(ROOT / "configs/quickstart.py", changes), tmp_path / "run")
    accuracies = [step["eval/accuracy"] for step in Folder(tmp_path / "run").evaluations]
    assert accuracies[0] < 0.1
    assert accuracies[-1] >= 0.9


@pytest.fixture(scope="module", params=[BOTH, *slow(*LEARNERS)])
def carrying(request, tmp_path_factory):
    """The settings of a run that carries samples over, and that run."""
    options = OPTIONS | tiny.save_config(request.param, tmp_path_factory.mktemp("model"))
    return options, helpers.train(tmp_path_factory.mktemp("unbroken"), **options)


def test_sampler_and_trainer_agree_on_carried_samples(carrying):
    options, run = carrying
    assert any(len(set(sample["policy_versions"])) > 2 for sample in run.samples)
    assert max(run.column("train/logprob_gap_max")) < 1e-4
    if "num_experts" in (options["model__path"] / "config.json").read_text():
        assert min(run.column("moe/load_max")) > 1
        assert 0 < max(run.column("moe/route_mismatch")) < 0.5
        assert len(run.arrays("routes", step=3)["routes"])


def test_a_killed_run_with_carried_samples_resumes_bit_for_bit(carrying, train, fork, tmp_path):
    options, unbroken = carrying
    gates = tmp_path / "gates"
    gates.mkdir()
    trained = {sample["sample_index"] for sample in unbroken.samples}
    step, index = max(
        (step, index)
        for step in unbroken.saved_steps
        for index in trained.intersection(half_sampled(unbroken, step))
    )
    (gates / str(index)).touch()  # The reward of this sample never comes.
    arguments = "train", f"--workdir={tmp_path / 'run'}", *flags(**options)
    process = fork(*arguments, env={"GATES": str(gates)})
    for file in (gates / "reached", tmp_path / f"run/checkpoints/{step}"):
        helpers.wait_for(file.exists, process)
    process.kill()
    finish(process, -signal.SIGKILL)
    run = Folder(tmp_path / "run")
    assert half_sampled(run, run.saved_steps[-1])
    assert_identical(train(**options), unbroken)


@pytest.mark.pod
@pytest.mark.slow
def test_two_processes_go_on_from_one_processs_checkpoint(carrying, fork_hosts, tmp_path):
    options, unbroken = carrying
    run = cut_back(unbroken, tmp_path / "run", 2)
    arguments = "train", f"--workdir={run.path}", *flags(**options)
    helpers.finish_all(fork_hosts(2, *arguments, devices=2))
    assert_same_to_rounding(run, unbroken)


def episode_options(folder, template):
    return options_for(folder, template) | tiny.save_config(BOTH, folder)


@pytest.mark.parametrize("template", [REWRITING, *slow(PLAIN)], ids=["rewriting", "plain"])
def test_episodes_agree_with_the_trainer_with_a_resume_and_with_eager_turns(
    train, tmp_path, template
):
    options = episode_options(tmp_path / "model", template) | CARRYING
    options |= {"rollout__prompts_in_flight": 5, "rollout__max_staleness_updates": 7}
    options |= {"checkpoint__every_steps": 1, "checkpoint__keep": None}
    unbroken = helpers.train(tmp_path / "unbroken", **options)
    assert max(len(sample["turns"]) for sample in unbroken.samples) == 3
    assert max(unbroken.column("train/logprob_gap_max")) < 1e-4
    step = max(step for step in (1, 2, 3) if half_sampled(unbroken, step))
    cut_back(unbroken, tmp_path / "run", step)
    assert_identical(train(**options), unbroken)
    assert_same_to_rounding(train("eager", **options | EAGER), unbroken)


@pytest.mark.slow
def test_a_lora_run_with_a_kl_penalty_is_served(train, tmp_path):
    options = episode_options(tmp_path / "model", PLAIN)
    run = train(**options, model__lora_rank=2, algorithm__kl_weight=0.1)
    first, second = run.column("train/kl")
    assert first < 1e-9 < second
    model = jaxrl.load_model(run.path)
    process = helpers.start("serve", f"--workdir={run.path}", "--port=0")
    try:
        with openai.OpenAI(**json.loads(process.stdout.readline()), max_retries=0) as client:
            reply = client.chat.completions.create(model="any", messages=[user("1")], temperature=0)
    finally:
        process.terminate()
        assert "Traceback" not in finish(process)[1]
    prompt = model.encode([user("1")])
    (tokens,) = model.tokenizer.encode([reply.choices[0].message.content])
    logprobs, _ = tiny.plain_logprobs(model.network, model.starting_params(), prompt + tokens)
    assert tokens
    assert np.argmax(logprobs, -1)[len(prompt) - 1 : -1].tolist() == tokens
