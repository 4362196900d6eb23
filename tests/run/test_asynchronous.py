"""Asynchronous collection with the real sampler, and its bookkeeping with a fake one."""

import json
import shutil
import signal
from dataclasses import replace

import pytest

from jaxrl.sampler import sizes
from tests import fakes, helpers
from tests.helpers import Folder, assert_identical, assert_same_to_rounding, finish, flags

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

OPTIONS = {
    "rollout__prompts_per_step": 2,
    "rollout__prompts_in_flight": 5,
    "rollout__max_new_tokens": 40,
    "rollout__round_tokens": 4,
    "rollout__max_staleness_updates": 7,
    "rollout__group_filter": helpers.own("keep_most_draws"),
    "reward__functions": helpers.reward("gated"),
    "optimizer__minibatches_per_step": 2,
    "run__max_steps": 6,
    "checkpoint__every_steps": 1,
    "checkpoint__keep": None,
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return helpers.train(tmp_path_factory.mktemp("unbroken"), **OPTIONS)


@pytest.fixture(scope="module")
def fake_unbroken(tmp_path_factory):
    return fakes.train(tmp_path_factory.mktemp("fake"), **OPTIONS)


def half_sampled(run, step):
    state = json.loads((run.path / f"checkpoints/{step}/state/metadata").read_text())
    responses = [r for group in state["collector"]["running"] for r in group["responses"]]
    return [r["sample_index"] for r in responses if r["stop_reason"] is None]


def cut_back(unbroken, path, step):
    run = Folder(shutil.copytree(unbroken.path, path))
    (path / "summary.json").unlink()
    for later in run.saved_steps[step:]:
        shutil.rmtree(path / "checkpoints" / str(later))
    return run


def test_carried_samples_span_versions_within_the_limit(unbroken):
    versions = [s["policy_versions"] for s in unbroken.samples]
    assert all(v == sorted(v) for v in versions)
    assert any(len(set(v)) > 2 for v in versions)
    for v in versions:  # weights change between rounds only
        assert all(len(set(v[i : i + 4])) == 1 for i in range(0, len(v), 4))
    assert 3 < max(unbroken.column("train/staleness_max")) <= 7
    assert max(unbroken.column("train/logprob_gap_max")) < 1e-5
    assert unbroken.summary["data/filtered"] > 0
    assert unbroken.rows_drawn() != sorted(unbroken.rows_drawn())


def test_a_run_killed_with_half_sampled_groups_resumes_bit_for_bit(train, fork, unbroken, tmp_path):
    (gates := tmp_path / "gates").mkdir()
    last_step = {s["sample_index"] for s in unbroken.samples[-8:]}
    (gates / str(max(last_step.intersection(half_sampled(unbroken, 5))))).touch()
    arguments = "train", f"--workdir={tmp_path / 'run'}", *flags(**OPTIONS)
    process = fork(*arguments, env={"GATES": str(gates)})
    for file in (gates / "reached", tmp_path / "run/checkpoints/5"):
        helpers.wait_for(file.exists, process)
    process.kill()
    finish(process, -signal.SIGKILL)
    run = Folder(tmp_path / "run")
    assert half_sampled(run, run.saved_steps[-1])
    assert_identical(train(**OPTIONS), unbroken)


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_a_resume_from_any_step_is_the_unbroken_run(fake_train, fake_unbroken, tmp_path, step):
    assert half_sampled(cut_back(fake_unbroken, tmp_path / "run", step), step)
    assert_identical(fake_train(**OPTIONS), fake_unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_a_real_model_resumes_from_any_step(train, unbroken, tmp_path, step):
    assert half_sampled(cut_back(unbroken, tmp_path / "run", step), step)
    assert_identical(train(**OPTIONS), unbroken)


@pytest.mark.slow
def test_four_devices_with_few_slots_give_the_same_groups(train, unbroken, monkeypatch):
    choose = sizes.Sizer.choose_sizes  # and a batch that shrinks, as a large model's does
    monkeypatch.setattr(
        sizes.Sizer, "choose_sizes", lambda *a: replace(choose(*a), decode_widths=(2, 3))
    )
    run = train(devices=4, mesh__tensor=2, rollout__slots_per_replica=3, **OPTIONS)
    assert_same_to_rounding(run, unbroken)


@pytest.mark.pod
@pytest.mark.parametrize("step", [2, pytest.param(0, marks=pytest.mark.slow)])
def test_two_processes_give_the_same_groups_also_from_one_processs_checkpoint(
    fork_hosts, unbroken, tmp_path, step
):
    run = cut_back(unbroken, tmp_path / "run", step) if step else Folder(tmp_path / "run")
    arguments = "train", f"--workdir={run.path}", *flags(**OPTIONS)
    helpers.finish_all(fork_hosts(2, *arguments, devices=2))
    assert_same_to_rounding(run, unbroken)


def test_a_resume_with_other_rewards_and_limits_loses_no_carried_group(
    fake_train, fake_unbroken, tmp_path, capsys
):
    cut_back(fake_unbroken, tmp_path / "run", 2)
    changes = {
        "reward__functions": helpers.reward("odd", "constant"),
        "rollout__max_new_tokens": 8,
        "rollout__prompts_in_flight": None,
        "rollout__max_staleness_updates": 1,
    }
    run = fake_train(**OPTIONS | changes)
    later = run.samples[4 * (run.metrics[1]["data/drawn"] - run.metrics[1]["data/pending"]) :]
    assert {s["reward"] for s in later} == {0.3, 1.3}
    assert max(len(s["tokens"]) for s in later) == 8
    drawn = sorted(s["draw_index"] for s in run.samples[::4])
    assert drawn == list(range(run.summary["data/drawn"]))
    assert "older than rollout.max_staleness_updates" in capsys.readouterr().err


def test_an_edited_reward_scores_the_carried_groups_anew(fake_train, fake_unbroken, tmp_path):
    cut_back(fake_unbroken, tmp_path / "run", 5)
    (file := tmp_path / "rewards_for_tests.py").write_text("def gated(sample):\n    return 7\n")
    run = fake_train(**OPTIONS | {"reward__functions": f"{file}:gated"})
    assert {s["reward"] for s in helpers.read_lines(run.path / "samples/000006.jsonl")} == {7}
