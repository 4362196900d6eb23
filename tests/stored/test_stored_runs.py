"""Runs that earlier code made: today's code resumes them and repeats them, to rounding."""

import base64
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.checkpoint.format_v1 import FORMAT_VERSION
from tests.helpers import Folder, assert_same_to_rounding, only_devices

pytestmark = pytest.mark.usefixtures("shared_programs")

STORED = Path(__file__).parent
ADDED_EVAL_METRICS = r"eval/(\w+/)?(accuracy_stderr|reward_stderr|truncated|reward/\w+/mean)"
ADDED_METRICS = f"train/(correction_clip_fraction|staleness_(max|mean))|{ADDED_EVAL_METRICS}"
MIDDLE_STEP = 2
LONG_TOKENS = 40
PRESETS = ["grpo", "dr_grpo", "dapo", "gspo", "rloo", "cispo", "reinforce_pp", "sft", "distill"]


@pytest.fixture
def work_in_a_copy(tmp_path, monkeypatch):
    """Copy a stored folder and enter it, because the paths in its files are relative to it."""

    def work_in_a_copy(name):
        monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / "copy"))

    return work_in_a_copy


def train_from(folder):
    """Train `folder/config.gin` in the workdir `folder/run`."""
    with only_devices(1):
        summary = jaxrl.train(jaxrl.load_config(f"{folder}/config.gin"), f"{folder}/run")
    run = Folder(Path(folder, "run").absolute())
    assert summary == run.summary
    return run


def resume_from_the_middle(folder, capsys):
    cut = Folder(Path(folder, "run"))
    (cut.path / "summary.json").unlink()
    shutil.rmtree(cut.path / "checkpoints" / str(cut.saved_steps[-1]))
    resumed = train_from(folder)
    # A run that started over would reach the same end.
    assert f"resuming: loading the checkpoint of step {MIDDLE_STEP}" in capsys.readouterr().err
    return resumed


def assert_same_end(resumed, stored, added_metrics=ADDED_EVAL_METRICS):
    assert resumed.summary == stored.summary
    assert_same_to_rounding(resumed, stored, added_metrics)
    for item in ("weights", "optimizer"):
        pairs = (jax.tree.leaves(run.arrays(item)) for run in (resumed, stored))
        for ours, theirs in zip(*pairs, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_resumes_to_its_stored_end(work_in_a_copy, capsys, version):
    work_in_a_copy(f"format{version}")
    resumed = resume_from_the_middle(".", capsys)
    assert_same_end(resumed, Folder(STORED / f"format{version}" / "run"), ADDED_METRICS)


def middle_state(run):
    return json.loads((run.path / f"checkpoints/{MIDDLE_STEP}/state/metadata").read_text())


def unfinished_responses(run):
    groups = middle_state(run)["collector"]["running"]
    responses = [response for group in groups for response in group["responses"]]
    return [response for response in responses if response["stop_reason"] is None]


def count_tokens(encoded):
    return len(np.frombuffer(base64.b64decode(encoded), "<i4"))


def assert_holds_carried_groups(run):
    """A long, half-sampled response with a long prompt is finished after the checkpoint."""
    sampled = {r["sample_index"]: count_tokens(r["tokens"]) for r in unfinished_responses(run)}
    carried = [sample for sample in run.samples if sample["sample_index"] in sampled]
    assert any(
        len(sample["prompt_tokens"]) > LONG_TOKENS
        and len(sample["tokens"]) > LONG_TOKENS
        and 0 < sampled[sample["sample_index"]] < len(sample["tokens"])
        for sample in carried
    )


def assert_holds_an_unfinished_episode(run):
    """An episode that is past its first turn is finished after the checkpoint."""
    episodes = unfinished_responses(run)
    past_first_turn = {episode["sample_index"] for episode in episodes if len(episode["turns"]) > 1}
    assert past_first_turn & {sample["sample_index"] for sample in run.samples}


def assert_holds_only_an_adapter(run):
    weights = run.arrays("weights", MIDDLE_STEP)
    assert {name.split(".")[-2] for name in weights} == {"lora_A", "lora_B"}
    # lora_B starts at zero, so this adapter has been trained.
    assert all(weight.any() for weight in weights.values())


def assert_holds_a_custom_optimizer(run):
    assert middle_state(run)["optimizer"].startswith("custom_optimizer.py:momentum ")
    state = run.arrays("optimizer", MIDDLE_STEP)
    assert len(state) == 1 + 2 * len(run.arrays("weights", MIDDLE_STEP))
    assert all(array.any() for array in state.values())


def assert_holds_supervised_training(run):
    state = middle_state(run)
    assert state["config"]["algorithm"]["name"] == "sft"
    assert state["updates"] == MIDDLE_STEP


CHECKS = {
    "carried_groups": assert_holds_carried_groups,
    "unfinished_episode": assert_holds_an_unfinished_episode,
    "lora": assert_holds_only_an_adapter,
    "custom_optimizer": assert_holds_a_custom_optimizer,
    "sft": assert_holds_supervised_training,
}


def with_corrections(stored, corrections, path):
    """A copy of a stored run, with the files and checkpoint items that a correction has changed."""
    if not corrections.exists():
        return stored
    shutil.copytree(stored.path, path)
    for item in corrections.glob("checkpoints/*/*"):
        shutil.rmtree(path / item.relative_to(corrections))
    return Folder(shutil.copytree(corrections, path, dirs_exist_ok=True))


@pytest.mark.parametrize("name", CHECKS)
def test_each_kind_of_checkpoint_resumes_to_its_stored_end(work_in_a_copy, capsys, tmp_path, name):
    stored = Folder(STORED / "fe2d285" / "resumed" / name / "run")
    CHECKS[name](stored)
    stored = with_corrections(stored, STORED / "corrected" / name, tmp_path / "expected")
    work_in_a_copy("fe2d285")
    assert_same_end(resume_from_the_middle(f"resumed/{name}", capsys), stored)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_gives_its_stored_samples_and_metrics(work_in_a_copy, name):
    stored = Folder(STORED / "fe2d285" / "presets" / name / "run")
    work_in_a_copy("fe2d285")
    shutil.rmtree(f"presets/{name}/run")
    run = train_from(f"presets/{name}")
    assert run.summary == stored.summary
    assert_same_to_rounding(run, stored, ADDED_EVAL_METRICS)


@pytest.mark.parametrize("name", ["grpo", "dr_grpo"])
def test_the_stored_samples_include_long_answers_to_long_prompts(name):
    samples = Folder(STORED / "fe2d285" / "presets" / name / "run").samples
    assert any(min(len(s["prompt_tokens"]), len(s["tokens"])) > LONG_TOKENS for s in samples)
