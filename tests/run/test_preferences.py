"""Whole runs of DPO."""

import json
import math
import re
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from jaxrl.algorithms.dpo import PAIR_METRICS
from jaxrl.cli import main
from jaxrl.config.consistency import unused_settings
from jaxrl.config.parse import parse
from jaxrl.errors import InputError
from jaxrl.storage.paths import locate
from tests import helpers
from tests.helpers import assert_identical, write_rows
from tests.metrics.made_up import words
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

PAIRS = [("1234567=", "76", "12"), ("345=", "543", "5"), ("98=", "89", "8977")]
ROWS = [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in PAIRS]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    model = shutil.copytree(locate("example:reverse"), folder / "model")
    save_file(support.on_host(support.load().starting_params()), model / "model.safetensors")
    data = write_rows(folder / "pairs.jsonl", ROWS)
    return {
        "algorithm__name": "dpo",
        "model__path": model,
        "model__random_weights": False,
        "data__train": data,
        "data__eval": {"all": data, "first": write_rows(folder / "first.jsonl", ROWS[:1])},
        "rollout__prompts_per_step": 4,
        "optimizer__minibatches_per_step": 2,
        "optimizer__passes_per_step": 2,
        "run__max_steps": 2,
        "eval__every_steps": 1,
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, options):
    return helpers.train(tmp_path_factory.mktemp("unbroken"), **options)


def evaluate(run, capsys, *flags, status=0):
    capsys.readouterr()
    with helpers.only_devices(1):
        assert main.run(["eval", f"--workdir={run.path}", *flags]) == status
    printed = capsys.readouterr()
    return printed.err if status else json.loads(printed.out)


def test_it_starts_at_a_tie_and_learns_the_pairs(unbroken):
    first, second, last = unbroken.evaluations
    assert (first["eval/margin"], first["eval/accuracy"]) == (0, 0)
    assert first["eval/loss"] == pytest.approx(math.log(2))
    assert first["eval/loss"] > second["eval/loss"] > last["eval/loss"]
    assert last["eval/accuracy"] == 1
    assert [last[f"eval/{name}prompts"] for name in ("", "all/", "first/")] == [4, 3, 1]
    both = (3 * last["eval/all/margin"] + last["eval/first/margin"]) / 4
    assert last["eval/margin"] == pytest.approx(both)
    assert unbroken.column("train/updates") == [4, 8]


def test_a_pair_is_recorded_as_a_group_of_two(unbroken):
    samples = unbroken.samples
    assert [sample["sample_index"] for sample in samples] == list(range(16))
    for chosen, rejected in zip(samples[::2], samples[1::2], strict=True):
        shown = (chosen["prompt"], chosen["completion"], rejected["completion"])
        assert shown == PAIRS[chosen["row_index"]]
        assert (chosen["advantage"], rejected["advantage"]) == (1, -1)


def test_the_report_shows_the_metrics_and_the_sides(unbroken, tmp_path):
    page = tmp_path / "report.html"
    assert main.run(["report", f"--workdir={unbroken.path}", f"--output={page}"]) == 0
    curves, _, others = page.read_text().partition("other metrics</summary>")
    drawn = set(re.findall('data-name="(.*?)"', curves))
    assert drawn >= {f"{part}/{name}" for part in ("train", "eval") for name in PAIR_METRICS}
    assert 'data-name="eval/first/margin"' in others.partition('id="evaluation"')[2]
    text = words(page).partition("All settings")[0]
    assert "Margin Rows Step 0 Step 2 all 3 0 " in text
    assert "345= chosen trained · 4 tokens 543 rejected trained · 2 tokens 5 " in text
    assert not re.findall("advantage [+-]|waiting for rewards", text)


def test_a_long_prompt_is_computed_once_for_its_pair(options, tmp_path):
    rows = [{"prompt": "7" * 150, "chosen": "1" * 60, "rejected": "2" * 50}]
    changes = {"data__train": write_rows(tmp_path / "d.jsonl", rows), "data__eval": ()}
    changes |= {"rollout__prompts_per_step": 1, "optimizer__minibatches_per_step": 1}
    run = helpers.train(tmp_path / "run", **options | changes | {"run__max_steps": 1})
    (metrics,) = helpers.read_lines(run.path / "metrics.jsonl")
    assert metrics["perf/train_tokens"] == len(run.samples[0]["prompt_tokens"]) + 60 + 50


def test_a_resume_is_the_unbroken_run(train, options, unbroken):
    train(**options | {"run__max_steps": 1})
    assert_identical(train(**options), unbroken)


def test_an_evaluation_in_parts_is_the_same(unbroken, capsys, monkeypatch):
    assert evaluate(unbroken, capsys) == unbroken.evaluations[-1]
    monkeypatch.setattr("jaxrl.run.pair_evaluator._PAIRS_AT_A_TIME", 2)
    assert evaluate(unbroken, capsys) == pytest.approx(unbroken.evaluations[-1], rel=1e-4)


def test_eval_refuses_another_reference(train, options, tmp_path, capsys):
    model = shutil.copytree(options["model__path"], tmp_path / "model")
    run = train(**options | {"model__path": model, "run__max_steps": 1})
    weights = load_file(model / "model.safetensors")
    save_file({name: 2 * x for name, x in weights.items()}, model / "model.safetensors")
    assert "other starting weights" in evaluate(run, capsys, status=2)
    (model / "model.safetensors").unlink()
    assert "started from, as its reference" in evaluate(run, capsys, status=2)
    moved = f"--config.model.path={options['model__path']}"
    assert evaluate(run, capsys, moved) == run.evaluations[-1]


def test_the_export_has_the_log_probabilities_that_were_evaluated(unbroken, tmp_path):
    pytest.importorskip("transformers")
    assert main.run(["export", f"--workdir={unbroken.path}", f"--output={tmp_path}/out"]) == 0
    model = support.load_pytorch_model(tmp_path / "out")
    sample = next(sample for sample in unbroken.samples if sample["row_index"] == 0)
    tokens = sample["tokens"]
    every = support.pytorch_logprobs(model, sample["prompt_tokens"], tokens)
    expected = every[range(len(tokens)), tokens].sum().item()
    assert unbroken.evaluations[-1]["eval/first/chosen_logprob"] == pytest.approx(
        expected, abs=1e-4
    )


def test_the_plan_counts_what_the_run_does(options, unbroken, capsys):
    assert main.run(["plan", "--json", *helpers.flags(**options)]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["samples"] == len(unbroken.samples)
    assert planned["updates"] == unbroken.summary["train/updates"]


def test_a_workdir_cannot_change_between_dpo_and_sft(train, options, unbroken, tmp_path):
    shutil.copytree(unbroken.path, tmp_path / "run")
    with pytest.raises(InputError, match=r"give this workdir as a new run's model\.path"):
        train(**options | {"algorithm__name": "sft", "data__answer_key": "chosen"})


def test_settings_that_dpo_does_not_read_are_named(train, options):
    unread = {
        "data.answer_key": "x",
        "rollout.samples_per_prompt": 4,
        "rollout.temperature": 0.5,
        "algorithm.surrogate": "clipped",
        "algorithm.aggregation": "token_mean",
        "algorithm.kl_weight": 0.1,
        "algorithm.entropy_weight": 0.1,
    }
    beta = {"algorithm.dpo_beta": 0.5}
    assert unused_settings(parse({}, unread | beta | {"algorithm.name": "dpo"})) == list(unread)
    assert unused_settings(parse({}, beta)) == list(beta)
    with pytest.raises(InputError, match="needs sampled responses, which dpo has not"):
        train(**options, algorithm__teacher_path="x")


def test_the_reference_shares_the_base_under_an_adapter(options):
    trainer, algorithm = support.engine(**options | {"model__lora_rank": 2})
    reference = algorithm.frozen_models["reference"].params
    assert all(reference[name] is trainer.params[name] for name in trainer.model.network.frozen)


@pytest.mark.slow
def test_the_reference_of_a_trained_adapter_is_that_adapter(train, options, tmp_path, capsys):
    options = options | {"model__lora_rank": 2, "optimizer__learning_rate": 0.01}
    first = train("first", **options)
    assert evaluate(first, capsys) == first.evaluations[-1]
    assert (
        main.run(["export", "--adapter", f"--workdir={first.path}", f"--output={tmp_path}/a"]) == 0
    )
    options |= {"model__lora_path": tmp_path / "a"}
    second = train("second", **options)
    start = second.evaluations[0]
    assert start["eval/margin"] == 0
    assert start["eval/chosen_logprob"] == first.evaluations[-1]["eval/chosen_logprob"]
    assert evaluate(second, capsys) == second.evaluations[-1]
    train("resumed", **options | {"run__max_steps": 1})
    assert_identical(train("resumed", **options), second)


@pytest.mark.slow
def test_sets_that_a_resume_adds_are_evaluated_against_the_start(train, options, unbroken):
    train(**options | {"run__max_steps": 1, "data__eval": ()})
    assert train(**options).evaluations == unbroken.evaluations


@pytest.mark.slow
def test_a_mesh_gives_the_same_run(train, options, unbroken):
    run = train(devices=8, mesh__tensor=2, optimizer__micro_batch_tokens_per_shard=12, **options)
    helpers.assert_same_to_rounding(run, unbroken)


@pytest.mark.pod
@pytest.mark.slow
def test_two_processes_give_the_same_run(fork_hosts, options, unbroken, tmp_path):
    helpers.finish_all(fork_hosts(2, "train", f"--workdir={tmp_path}", *helpers.flags(**options)))
    helpers.assert_same_to_rounding(helpers.Folder(tmp_path), unbroken)
    outputs = helpers.finish_all(fork_hosts(2, "eval", f"--workdir={tmp_path}"))
    printed = next(line for line in outputs[0][0].splitlines() if line.startswith("{"))
    assert json.loads(printed) == helpers.Folder(tmp_path).evaluations[-1]
