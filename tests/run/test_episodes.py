"""Whole runs with an agent."""

import functools
import itertools
import json
import shutil
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest

from jaxrl.cli import main
from jaxrl.errors import InputError, RunError
from jaxrl.sampler.sizes import Sizer
from jaxrl.trainer import passes
from tests import helpers
from tests.helpers import Folder, agent, finish, finish_all, flags

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

PLAIN = (
    "{% for m in messages %}{{ m.content }}"
    "{{ '</s>' if m.role == 'assistant' else '=' }}{% endfor %}"
)
# Only the last reply stays, and the prompt for the first has a tail that no later prompt has.
REWRITING = PLAIN.replace("m.content", "m.content if m.role == 'user' or loop.revindex < 3")
TAILED = PLAIN + "{{ '00' if messages | length == 1 }}"
CARRYING = {"rollout__prompts_in_flight": 4, "rollout__round_tokens": 3, "run__max_steps": 4}
EAGER = {"rollout__eager_turns": True}


def with_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)


def options_for(folder, template=PLAIN):
    shutil.copytree(helpers.ROOT / "jaxrl/examples/reverse", folder, dirs_exist_ok=True)
    with_template(folder, template)
    limits = {"rollout__max_context_tokens": 96, "rollout__max_turns": 4}
    return {"model__path": str(folder), **agent("talk"), **limits}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return options_for(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, options):
    return helpers.train(tmp_path_factory.mktemp("baseline"), **options)


@pytest.fixture(scope="module")
def carrying(tmp_path_factory, options):
    return helpers.train(tmp_path_factory.mktemp("carrying"), **options | CARRYING)


def save_model(kind, folder):
    """Save a tiny random model of transformers, and return it."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=6,
        vocab_size=14,
        max_position_embeddings=256,
        **({"sliding_window": 5} if kind == "mistral" else {"tie_word_embeddings": True}),
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    shutil.copy(helpers.ROOT / "jaxrl/examples/reverse/tokenizer.model", folder)
    return model.eval()


def turns_of(samples):
    return [turn for sample in samples for turn in sample["turns"]]


@pytest.mark.parametrize(
    ("template", "name", "continuing"),
    [
        (PLAIN, "talk", {1, 2}),
        (REWRITING, "talk", {1}),
        (TAILED, "talk", {2}),
        (PLAIN, "apart", {1, 2}),
    ],
    ids=["plain", "rewriting", "tailed", "apart"],
)
def test_logprobs_are_transformers_on_the_joined_tokens_and_only_replies_have_a_loss(
    train, options, tmp_path, template, name, continuing
):
    torch = pytest.importorskip("torch")
    folder = tmp_path / "model"
    theirs = save_model("mistral" if name == "apart" else "qwen3", folder)
    model = {"model__path": folder, "model__random_weights": False}
    with_template(folder, template)
    changes = model | agent(name) | {"run__max_steps": 1, "algorithm__entropy_weight": 0.1}
    with mock.patch.object(passes, "put_batch", wraps=passes.put_batch) as put_batch:
        run = train(**options | changes)
    samples = run.samples
    for turn in turns_of(samples):
        tokens = turn["tokens"]
        with torch.no_grad():
            logits = theirs(torch.tensor([turn["prompt_tokens"] + tokens])).logits
        expected = logits[0, -len(tokens) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens]
        np.testing.assert_allclose(turn["logprobs"], expected, atol=1e-4)
    assert run.metrics[0]["train/logprob_gap_max"] < 1e-4
    numbered = (pair for sample in samples for pair in enumerate(sample["turns"]))
    assert {number for number, turn in numbered if turn["continues"]} == continuing

    # Each episode has the same weight in all, spread evenly over its own tokens.
    found = []
    for call in put_batch.call_args_list:
        predictions = call.args[1].predictions
        has_loss = predictions.segment > 0
        weights = predictions.fields["loss_weight"]
        found += zip(predictions.targets[has_loss], weights[has_loss], strict=True)
    wanted = [(t, np.float32(1 / len(s["tokens"]) / 8)) for s in samples for t in s["tokens"]]
    assert sorted(found) == sorted(wanted)

    texts = [turn["prompt_tokens"] + turn["tokens"] for turn in turns_of(samples)]
    distinct = len({tuple(text[:end]) for text in texts for end in range(1, len(text))})
    [step] = helpers.read_lines(run.path / "metrics.jsonl")
    assert distinct <= step["perf/train_tokens"] <= 1.3 * distinct


def test_the_records_and_metrics_tell_of_each_turn(baseline):
    for sample in baseline.samples:
        turns = sample["turns"]
        assert len(turns) == 1 + sample["sample_index"] % 3
        assert sample["prompt_tokens"] == turns[0]["prompt_tokens"]
        assert sample["completion"] == turns[-1]["completion"]
        assert turns[0]["observation"] == f"{sample['prompt']}="
        for name in ("tokens", "logprobs"):
            assert sample[name] == [x for turn in turns for x in turn[name]]
        assert (sample["stop_reason"] == "stop") == all(t["tokens"][-1] == 2 for t in turns)
    first = baseline.metrics[0]
    assert (first["episode/turns_mean"], first["episode/sequences_mean"]) == (15 / 8, 1)
    assert first["reward/talk/mean"] == first["reward/mean"]
    assert main.run(["report", f"--workdir={baseline.path}"]) == 0
    assert "Turn 3: read" in (baseline.path / "report.html").read_text()


def test_a_turn_that_continues_reads_only_its_observation(train, options):
    run = train(**options, run__max_steps=1)
    samples = run.samples
    pairs = (pair for sample in samples for pair in itertools.pairwise(sample["turns"]))
    new = sum(len(b["prompt_tokens"]) - len(a["prompt_tokens"] + a["tokens"]) for a, b in pairs)
    prompts = sum(len(sample["prompt_tokens"]) - 1 for sample in samples[::4])
    (metrics,) = helpers.read_lines(run.path / "metrics.jsonl")
    assert metrics["perf/prefill_tokens"] == prompts + new


def test_the_official_client_gives_the_same_tokens_whatever_temperature_it_asks_for(
    train, options, baseline
):
    run = train(**options | agent("talk_by_openai"), rollout__endpoint=True)
    assert run.samples == baseline.samples
    jax.tree.map(np.testing.assert_array_equal, run.arrays(), baseline.arrays())


def test_fewer_slots_give_the_same_run(train, options, baseline):
    run = train(**options, rollout__slots_per_replica=3)
    helpers.assert_same_to_rounding(run, baseline)


def test_eager_turns_give_the_run_of_lockstep(train, options, baseline):
    helpers.assert_same_to_rounding(train(**options | EAGER), baseline)


def test_eager_turns_carry_over_and_resume_as_in_lockstep(train, options, carrying, monkeypatch):
    """The sampler plans a dispatch ahead, as on an accelerator."""
    choose_sizes = Sizer.choose_sizes
    monkeypatch.setattr(
        Sizer, "choose_sizes", lambda *arguments: replace(choose_sizes(*arguments), lookahead=True)
    )
    train(**options | CARRYING | EAGER | {"run__max_steps": 2})
    helpers.assert_same_to_rounding(train(**options | CARRYING | EAGER), carrying)


def test_one_turn_is_a_single_answer_and_each_further_call_has_its_own_keys(train, options):
    single = train("single", model__path=options["model__path"], run__max_steps=1).samples
    once = train("once", **options | agent("once"), run__max_steps=1).samples
    assert [s["tokens"] for s in once] == [s["tokens"] for s in single]
    twice = train("twice", **options | agent("twice_the_same"), run__max_steps=1)
    assert twice.metrics[0]["reward/mean"] < 0.5


def test_a_stop_string_ends_a_turn_only_from_within_it(train, options):
    strings = ["=", "1", "23"]  # every prompt ends with the first
    turns = turns_of(train(**options, rollout__stop_strings=strings).samples)
    for turn in turns:
        text = turn["completion"]
        assert not any(string in text[:-1] for string in strings)
        has_ended = text.endswith(tuple(strings)) or turn["tokens"][-1] == 2
        assert has_ended == (turn["stop_reason"] == "stop")
    assert any(turn["completion"].endswith("1") and turn["continues"] for turn in turns)


def test_256_episodes_run_at_once_and_those_that_fail_stop_no_other(fake_train, options, tmp_path):
    rows = helpers.write_rows(tmp_path / "rows", [{"prompt": "1"}] * 64)
    sizes = {"rollout__prompts_per_step": 64, "rollout__slots_per_replica": 8, "run__max_steps": 1}
    run = fake_train(**options | agent("crowd") | sizes, data__train=rows)
    for sample in run.samples:
        kind = sample["sample_index"] % 64
        assert sample["status"] == ("unscored" if kind < 2 else "trained")
        if kind == 0:
            assert ("before any turn" in sample["failure"], sample["turns"]) == (True, [])
        if kind == 1:
            assert "rollout.max_context_tokens=96" in sample["failure"]
        if kind == 2:
            assert (len(sample["turns"]), sample["stop_reason"]) == (4, "length")
    assert (len(run.samples), run.metrics[0]["reward/unscored"]) == (256, 8)


def test_an_episode_that_blocks_for_ever_is_the_only_one_lost(fake_train, options):
    options = options | {"run__max_steps": 1}
    run = fake_train(**options | agent("one_hangs"), rollout__agent_timeout_seconds=2)
    rewards = [sample["reward"] for sample in fake_train("whole", **options).samples]
    assert [sample["reward"] for sample in run.samples] == [rewards[0], None, *rewards[2:]]


def test_a_turn_is_cut_at_the_end_of_the_context(fake_train, options):
    run = fake_train(
        **options | agent("once") | {"rollout__max_context_tokens": 8}, run__max_steps=1
    )
    assert max(len(s["prompt_tokens"] + s["tokens"]) for s in run.samples) == 8


def test_an_agent_that_always_fails_ends_the_run_with_its_traceback(fake_train, options, baseline):
    distill = {"algorithm__name": "distill", "algorithm__teacher_path": str(baseline.path)}
    for name, changes in {"grpo": {}, "distill": distill}.items():
        with pytest.raises(RunError, match="the environment is down"):
            fake_train(name, **options | agent("broken") | changes)


def test_evaluation_runs_no_more_episodes_at_once_than_training(fake_train, options, tmp_path):
    rows = helpers.write_rows(tmp_path / "rows", [{"level": level} for level in range(20)])
    sizes = {"rollout__prompts_per_step": 1, "rollout__samples_per_prompt": 2, "run__max_steps": 1}
    run = fake_train(**options | agent("lonely") | sizes, data__eval=rows)
    assert [e["eval/accuracy"] for e in run.evaluations] == [1, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (agent("nothing"), "rollout.agent: .* has no function nothing"),
        ({"model__path": "example:reverse"}, "no chat template"),
        ({"rollout__max_context_tokens": 257}, "exceeds the model's context"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(
    fake_train, options, tmp_path, changes, message
):
    with pytest.raises(InputError, match=message):
        fake_train(**options | changes)
    assert not (tmp_path / "run").exists()


def test_rows_need_no_prompt_and_evaluation_counts_each_once(train, options, tmp_path):
    rows = helpers.write_rows(tmp_path / "rows", [{"level": level} for level in range(5)])
    data = {"data__train": rows, "data__eval": rows, "rollout__slots_per_replica": 3}
    run = train(**options | agent("twice_the_same") | data, run__max_steps=1)
    assert [(e["eval/prompts"], e["eval/accuracy"]) for e in run.evaluations] == [(5, 1), (5, 1)]


def test_episodes_carry_over_and_a_resume_at_every_step_is_the_same_run(train, options, carrying):
    assert any(len(set(sample["policy_versions"])) > 1 for sample in carrying.samples)
    unfinished_turns = set()
    for step in range(1, 5):
        run = train(**options | CARRYING | {"run__max_steps": step})
        state = json.loads((run.path / f"checkpoints/{step}/state/metadata").read_text())
        episodes = (r for group in state["collector"]["running"] for r in group["responses"])
        unfinished_turns |= {len(r["turns"]) for r in episodes if not r["stop_reason"]}
    assert max(unfinished_turns) > 1
    helpers.assert_identical(run, carrying)


@pytest.mark.parametrize(
    "changes", [agent("apart"), {"rollout__agent": None}, {"rollout__max_new_tokens": 2}]
)
def test_a_resume_with_another_agent_or_limit_loses_no_prompt(train, options, changes):
    train(**options | CARRYING | {"run__max_steps": 1})
    run = train(**options | CARRYING | changes)
    draws = sorted(sample["draw_index"] for sample in run.samples[::4])
    assert len(set(draws)) == len(draws) == run.summary["data/trained"] == 8
    assert max(run.column("train/logprob_gap_max")) < 1e-4
    for sample in run.samples[8:]:
        assert ("turns" in sample) == (
            "rollout__max_new_tokens" in changes or bool(changes["rollout__agent"])
        )
        longest = max(len(turn["tokens"]) for turn in sample.get("turns", [sample]))
        assert longest <= changes.get("rollout__max_new_tokens", 8)


def kill_and_resume(start, options, unbroken, tmp_path, monkeypatch):
    """Kill a run in the tool of its last episode, and start it again. `start` gives processes."""
    monkeypatch.setenv("GATES", str(tmp_path))
    (gate := tmp_path / str(unbroken.samples[-1]["sample_index"])).touch()
    arguments = "train", f"--workdir={tmp_path / 'run'}", "--heartbeat_seconds=6"
    arguments += (*flags(**options, checkpoint__every_steps=1),)
    processes = start(*arguments)
    saved = tmp_path / "run" / "checkpoints" / "1"
    helpers.wait_for(lambda: (tmp_path / "reached").exists() and saved.exists(), processes[0])
    for process in processes:
        process.kill()
        finish(process, -9)
    gate.unlink()
    assert "resuming" in finish_all(start(*arguments))[0][1]
    return Folder(tmp_path / "run")


def test_a_killed_run_in_lockstep_resumes_bit_for_bit(
    fork, options, carrying, tmp_path, monkeypatch
):
    def start(*arguments):
        return [fork(*arguments)]

    run = kill_and_resume(start, options | CARRYING, carrying, tmp_path, monkeypatch)
    helpers.assert_identical(run, carrying)


@pytest.mark.pod
@pytest.mark.parametrize(
    ("changes", "unbroken"),
    [
        pytest.param(CARRYING, "carrying", id="lockstep", marks=pytest.mark.slow),
        pytest.param(CARRYING | EAGER, "carrying", id="eager"),
        pytest.param(EAGER, "baseline", id="eager and synchronous", marks=pytest.mark.slow),
    ],
)
def test_two_processes_give_the_same_run_across_a_kill(
    fork_hosts, options, changes, unbroken, request, tmp_path, monkeypatch
):
    expected = request.getfixturevalue(unbroken)
    start = functools.partial(fork_hosts, 2)
    run = kill_and_resume(start, options | changes, expected, tmp_path, monkeypatch)
    helpers.assert_same_to_rounding(run, expected)
