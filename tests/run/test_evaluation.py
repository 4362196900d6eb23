"""Evaluation sets with their own settings, their samples, and the best checkpoint."""

import contextlib
import json
import shutil
import statistics

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrl.cli import main
from jaxrl.errors import InputError, Interrupted
from tests import fakes, helpers
from tests.fakes import SignalledHost
from tests.helpers import Folder, agent, assert_identical, read_lines, reward, write_rows
from tests.run.test_episodes import options_for

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")


@pytest.fixture
def sets(tmp_path):
    large = write_rows(tmp_path / "large.jsonl", 10)
    return {"data__eval": {"large": large, "small": write_rows(tmp_path / "small.jsonl", 2)}}


def best_at(step):
    return {
        "reward__functions": reward("peaks_at_step"),
        "reward__arguments": {"peaks_at_step": {"step": step}},
        "eval__every_steps": 1,
        "checkpoint__keep_best": "eval/reward_mean",
        "checkpoint__keep": 1,
    }


def command(*arguments):
    with helpers.only_devices(1):
        return main.run(list(map(str, arguments)))


def test_each_set_has_its_own_settings_and_rewards_and_each_row_counts_once(fake_train, sets):
    run = fake_train(
        **sets,
        eval__max_new_tokens=3,
        eval__by_set={"small": {"samples_per_prompt": 4, "max_new_tokens": 20}},
        reward__by_source={"small": reward("odd", "constant")},
    )
    samples = run.eval_samples[2]
    large = [sample for sample in samples if sample["source"] == "large"]
    small = [sample for sample in samples if sample["source"] == "small"]
    assert [sample["row_index"] for sample in samples] == [*range(10), 0, 0, 0, 0, 1, 1, 1, 1]
    assert max(len(sample["tokens"]) for sample in large) == 3
    assert max(len(sample["tokens"]) for sample in small) > 8
    assert [sample["reward"] for sample in small] == [0.3, 1.3] * 4
    assert [sample["correct"] for sample in small] == [False, True] * 4
    assert {(sample["status"], sample["advantage"]) for sample in samples} == {("evaluated", None)}

    accuracies = [sample["correct"] for sample in large] + [0.5, 0.5]
    rewards = [sample["reward"] for sample in large] + [0.8, 0.8]
    expected = {
        "eval/prompts": 12,
        "eval/accuracy": statistics.fmean(accuracies),
        "eval/pass@1": statistics.fmean(accuracies),
        "eval/accuracy_stderr": np.std(accuracies, ddof=1) / 12**0.5,
        "eval/reward_mean": statistics.fmean(rewards),
        "eval/reward_stderr": np.std(rewards, ddof=1) / 12**0.5,
        "eval/large/reward/varied/mean": statistics.fmean(rewards[:10]),
        "eval/large/truncated": statistics.fmean(s["stop_reason"] == "length" for s in large),
        "eval/small/accuracy_stderr": 0,
        "eval/small/pass@4": 1,
        "eval/small/reward/odd/mean": 0.5,
        "eval/small/reward/constant/mean": 0.3,
    }
    last = run.evaluations[-1]
    assert {name: last[name] for name in expected} == pytest.approx(expected)
    assert not {"eval/pass@2", "eval/large/reward/odd/mean"} & last.keys()


def test_without_log_samples_the_same_few_rows_of_each_set_are_written(fake_train, sets):
    run = fake_train(**sets, log__samples=False, eval__every_steps=1)
    rows = [("large", index) for index in range(8)] + [("small", 0), ("small", 1)]
    for step in range(3):
        assert [(s["source"], s["row_index"]) for s in run.eval_samples[step]] == rows


def test_the_real_sampler_takes_a_longer_limit_and_a_top_k_and_training_is_unchanged(train, sets):
    by_set = {"small": {"temperature": 1, "top_k": 1, "max_new_tokens": 40}}
    same_rows = {"data__eval": dict.fromkeys(["large", "small"], sets["data__eval"]["small"])}
    run = train(**same_rows, eval__by_set=by_set)
    greedy, _, top_one, _ = (sample["tokens"] for sample in run.eval_samples[0])
    assert top_one[:8] == greedy
    assert len(top_one) > 8
    assert [s["tokens"] for s in run.samples] == [s["tokens"] for s in train("plain").samples]


@pytest.mark.parametrize("ending", ["planned", "lowered"])
def test_a_set_has_its_own_interval_and_the_last_step_has_all_sets(
    fake_train, sets, tmp_path, ending
):
    options = sets | {"eval__every_steps": 1, "eval__by_set": {"large": {"every_steps": 2}}}
    if ending == "lowered":
        fake_train(**options, run__max_steps=4, checkpoint__every_steps=3)
        shutil.rmtree(tmp_path / "run/checkpoints/4")
    run = fake_train(**options, run__max_steps=3)
    assert [e["step"] for e in run.evaluations] == [0, 1, 2, 3]
    assert [e.get("eval/prompts") for e in run.evaluations] == [12, None, 12, 12]
    assert [e["eval/small/prompts"] for e in run.evaluations] == [2] * 4
    assert {step: len(own) for step, own in run.eval_samples.items()} == {0: 12, 1: 2, 2: 12, 3: 12}


@pytest.mark.parametrize("with_agent", [False, True])
def test_rewards_and_agents_know_the_step_and_the_source_and_report_metrics(
    fake_train, sets, tmp_path, with_agent
):
    options = sets | {
        "data__train": {"main": "example:reverse/eval.jsonl"},
        "reward__functions": reward("reports"),
        "reward__by_source": {"small": reward("constant")},
    }
    if with_agent:
        options |= options_for(tmp_path / "model") | agent("reports")
    run = fake_train(**options)
    assert run.column("reward/reports/step") == [1, 2]
    assert run.column("reward/reports/is_eval") == [0, 0]
    assert run.column("source/main/reward/reports/in_main") == [1, 1]
    assert run.column("reward/reports/length")[0] > 0
    told = ("step", "is_eval", "in_large")
    found = [[e[f"eval/large/reward/reports/{key}"] for key in told] for e in run.evaluations]
    assert found == [[0, 1, 1], [2, 1, 1]]
    assert run.evaluations[0]["eval/small/reward_mean"] == 0.3


def test_a_carried_sample_keeps_the_step_of_its_draw_through_a_resume(fake_train):
    options = {
        "reward__functions": reward("reports"),
        "rollout__prompts_in_flight": 6,
        "rollout__round_tokens": 1,
    }
    fake_train(**options, run__max_steps=2)
    run = fake_train(**options, run__max_steps=5)
    drawn = run.column("data/drawn")
    for sample in run.samples:
        assert sample["metrics"]["reports/step"] == 1 + sum(
            sample["draw_index"] >= n for n in drawn
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval__by_set": {"smal": {}}}, r"eval\.by_set: smal is none .* Did you mean small"),
        ({"eval__by_set": {"small": 3}}, "small must be a map"),
        ({"eval__by_set": {"small": {"temprature": 1}}}, r"Did you mean eval\.temperature"),
        ({"eval__by_set": {"small": {"top_p": 2}}}, r"small: eval\.top_p must be at most 1"),
        ({"eval__max_new_tokens": 10**6}, r"eval\.max_new_tokens=1000000 and a prompt"),
        ({"checkpoint__keep_best": "accuracy"}, "Did you mean eval/accuracy"),
        ({"checkpoint__keep_best": "eval/smal/accuracy"}, "Did you mean eval/small/accuracy"),
        ({"checkpoint__keep_best": "eval/pass@4"}, "is no metric of this run"),
        ({"checkpoint__keep_best": "eval/accuracy", "data__eval": None}, "needs evaluations"),
    ],
)
def test_wrong_settings_are_refused_before_anything_is_written(
    fake_train, sets, tmp_path, changes, message
):
    with pytest.raises(InputError, match=message):
        fake_train(**sets | changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        (best_at(0), [0, 4]),
        (best_at(3), [3, 4]),
        (best_at(4), [4]),
        (best_at(1.5), [1, 4]),
        (best_at(3) | {"checkpoint__keep_best": "-eval/small/reward_mean"}, [0, 4]),
        (best_at(1) | {"checkpoint__keep": 2, "checkpoint__every_steps": 1}, [1, 3, 4]),
    ],
)
def test_the_best_step_is_kept_beside_the_newest(fake_train, sets, changes, kept):
    assert fake_train(**sets | changes, run__max_steps=4).saved_steps == kept


def test_the_best_step_and_the_samples_are_the_same_wherever_a_run_stops(fake_train, sets):
    options = sets | best_at(2) | {"run__max_steps": 3}
    counter = SignalledHost()
    whole = fake_train("whole", hosts=counter, **options)
    for look in range(1, counter.looks, 4):
        with contextlib.suppress(Interrupted):
            fake_train(f"at{look}", hosts=SignalledHost(look), **options)
        run = fake_train(f"at{look}", **options)
        assert_identical(run, whole)
        assert run.saved_steps == [2, 3]
        assert run.arrays(step=2) == whole.arrays(step=2)


def test_the_best_step_outlives_the_loss_of_the_evaluations(fake_train, sets):
    run = fake_train(**sets | best_at(1), run__max_steps=3)
    (run.path / "eval.jsonl").unlink()
    assert fake_train(**sets | best_at(1), run__max_steps=5).saved_steps == [1, 5]


def test_a_resume_that_adds_keep_best_keeps_the_best_step_that_it_can(fake_train, sets, capsys):
    options = sets | best_at(1)
    fake_train(**options | {"checkpoint__keep_best": None}, run__max_steps=3)
    run = fake_train(**options, run__max_steps=5)
    assert run.saved_steps == [3, 5]
    assert command("export", f"--workdir={run.path}", "--step=best", "--output=unused") == 2
    err = capsys.readouterr().err
    assert "was best at step 1, which was not kept" in err
    assert "are 3, 5. Of those, 3 is the best." in err


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A real run whose best step lies before a resume."""
    folder = tmp_path_factory.mktemp("resumed")
    options = best_at(2) | {"data__eval": write_rows(folder / "rows.jsonl", 3)}
    helpers.train(folder / "run", **options, run__max_steps=3)
    return helpers.train(folder / "run", **options, run__max_steps=5)


@pytest.mark.parametrize("step", ["best", "2"])
def test_an_export_of_the_best_step_has_its_weights(resumed, train, tmp_path, step):
    assert resumed.saved_steps == [2, 5]
    output = tmp_path / "out"
    assert (
        command("export", f"--workdir={resumed.path}", f"--step={step}", f"--output={output}") == 0
    )
    (file,) = output.glob("*.safetensors")
    np.testing.assert_equal(load_file(file), train(run__max_steps=2).arrays())


def test_eval_repeats_the_evaluation_of_a_step_and_writes_its_samples(resumed, tmp_path, capsys):
    file = tmp_path / "new" / "samples.jsonl"
    flags = [f"--workdir={resumed.path}", "--step=best", f"--samples={file}"]
    assert command("eval", *flags) == 0
    assert json.loads(capsys.readouterr().out) == resumed.evaluations[2]
    assert [s["tokens"] for s in read_lines(file)] == [s["tokens"] for s in resumed.eval_samples[2]]
    assert command("eval", *flags) == 2
    assert "does not exist yet" in capsys.readouterr().err


def test_an_evaluation_that_is_newer_than_any_checkpoint_is_not_yet_the_best(
    resumed, tmp_path, capsys
):
    copy = Folder(shutil.copytree(resumed.path, tmp_path / "copy"))
    with (copy.path / "eval.jsonl").open("a") as file:
        file.write('{"step": 6, "eval/reward_mean": 9}\n{"step": 7, "eval/re')
    assert (
        command("export", f"--workdir={copy.path}", "--step=best", f"--output={tmp_path}/out") == 0
    )
    assert "exported step 2" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["eval", "sample", "export", "serve"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step=3"], "are 2, 5"),
        (["--step=-1"], "a step's number or best"),
        (["--step=best", "--config.checkpoint.keep_best=None"], "needs a metric"),
        (
            ["--step=best", "--config.checkpoint.keep_best=eval/acuracy"],
            "Did you mean eval/accuracy",
        ),
        (["--step=2", "--config.model.path=WORKDIR/checkpoints/5"], "give only one"),
    ],
)
def test_a_wrong_step_is_refused(resumed, tmp_path, capsys, name, flags, message):
    needed = {"sample": ["--prompt=1"], "export": [f"--output={tmp_path}/out"]}.get(name, [])
    flags = [flag.replace("WORKDIR", str(resumed.path)) for flag in flags]
    assert command(name, f"--workdir={resumed.path}", *flags, *needed) == 2
    assert message in capsys.readouterr().err


def test_the_best_step_and_the_samples_are_kept_in_a_bucket(storage, sets):
    options = sets | best_at(1) | {"run__max_steps": 3}
    fakes.train("gs://bucket/run", **options)
    names = [name.removeprefix("run/") for name in storage.objects]
    assert {name.split("/")[1] for name in names if name.startswith("checkpoints/")} - {""} == {
        "1",
        "3",
    }
    assert [name for name in sorted(names) if name.startswith("eval_samples/")] == [
        f"eval_samples/00000{step}.jsonl" for step in range(4)
    ]


def test_an_evaluation_that_is_made_again_replaces_its_samples(fake_train, sets):
    run = fake_train(**sets)
    (run.path / "eval.jsonl").unlink()
    fake_train(**sets, run__max_steps=3)
    assert {step: len(own) for step, own in run.eval_samples.items()} == {0: 12, 2: 12, 3: 12}


def test_a_set_that_cannot_be_scored_is_named_and_stops_no_run_when_it_alone_is_due(
    fake_train, sets, capsys
):
    run = fake_train(
        **sets,
        reward__by_source={"small": [lambda sample: None]},
        eval__by_set={"small": {"every_steps": 1}},
    )
    assert [e["eval/small/unscored"] for e in run.evaluations] == [2, 2, 2]
    err = capsys.readouterr().err
    for step in range(3):
        assert f"data.eval small has no scored sample at step {step}," in err
    assert "data.eval large has no" not in err


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_samples_are_refused_where_an_evaluation_has_none(sets, tmp_path, capsys, name):
    flags = helpers.flags(**sets, algorithm__name=name)
    assert command("eval", *flags, f"--samples={tmp_path}/samples.jsonl") == 2
    assert f"{name} is evaluated by its loss" in capsys.readouterr().err


def test_a_resume_says_when_a_longer_limit_drops_rows_of_a_set(fake_train, sets, capsys):
    options = sets | {"data__long_prompts": "drop"}
    fake_train(**options)
    context = helpers.model(helpers.config()).spec.max_position_embeddings
    capsys.readouterr()
    run = fake_train(**options, run__max_steps=3, eval__max_new_tokens=context - 5)
    dropped = 10 - run.evaluations[-1]["eval/large/prompts"]
    assert dropped > 0
    assert f"data.eval large: dropped {dropped} overlong" in capsys.readouterr().err
