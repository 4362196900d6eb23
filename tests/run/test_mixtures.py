"""Whole runs on mixtures, with a curriculum, and on data that changes."""

import contextlib
import signal
from collections import Counter

import optax
import pytest

from jaxrl.config.parse import parse
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError, Interrupted, RunError
from jaxrl.metrics.progress import Progress
from jaxrl.run.prepare import prepare
from tests import fakes, helpers
from tests.fakes import SignalledHost
from tests.helpers import Folder, assert_identical, own, reward, write_rows

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

LEDGER = ("trained", "filtered", "failed", "pending")
CURRICULUM = {"data__skip_solved_above": 0.75, "reward__functions": reward("by_row_and_step")}
CARRYING = {"rollout__prompts_in_flight": 4, "rollout__round_tokens": 2}


def rows(count, **columns):
    """A column is a value, or a function of the row's number."""
    return [
        {"prompt": f"{i}=", "answer": str(i)}
        | {name: value(i) if callable(value) else value for name, value in columns.items()}
        for i in range(count)
    ]


@pytest.fixture
def mixed(tmp_path):
    sources = {
        "many": write_rows(tmp_path / "many.jsonl", rows(50, right=lambda i: i % 5)),
        "few": write_rows(tmp_path / "few.jsonl", rows(3, right=lambda i: 4 * (i > 0))),
    }
    return {"data__train": sources, "data__weights": {"few": 3, "many": 1}}


def groups(run):
    by_draw = {sample["draw_index"]: sample for sample in run.samples}
    return [by_draw[index] for index in sorted(by_draw)]


def assert_balanced(run):
    for step in [*run.metrics, run.summary]:
        assert step["data/drawn"] == sum(step[f"data/{name}"] for name in LEDGER)
    summary = run.summary
    sampled = summary["data/drawn"] - summary.get("data/skipped", 0) - summary["data/pending"]
    assert len(groups(run)) == sampled


def test_each_source_has_its_share_its_rewards_and_its_metrics(fake_train, mixed):
    run = fake_train(
        **mixed,
        data__shuffle=False,
        rollout__prompts_per_step=4,
        reward__by_source={"few": reward("odd", "constant")},
        reward__weights={"constant": 10},
    )
    few = [(g["epoch"], g["row_index"]) for g in groups(run) if g["source"] == "few"]
    assert few == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2)]
    for sample in run.samples:
        if sample["source"] == "few":
            assert sample["reward"] == sample["sample_index"] % 2 + 3
        else:
            assert (
                sample["reward"] == sum(sample["tokens"]) % 3 / 2 + sample["sample_index"] % 4 / 100
            )
    expected = {
        "source/few/drawn": 6,
        "source/few/epoch": 1,
        "source/few/reward_mean": 3.5,
        "source/few/accuracy": 0.5,
        "source/few/reward/odd/mean": 0.5,
        "source/many/drawn": 2,
        "source/many/epoch": 0,
        "reward/constant/mean": 0.3,
        "reward/varied/mean": run.metrics[1]["source/many/reward_mean"],
    }
    assert {name: run.metrics[1][name] for name in expected} == expected
    assert "source/few/reward/varied/mean" not in run.metrics[1]


def test_named_sources_without_weights_make_one_epoch_by_default(fake_train, mixed):
    run = fake_train(
        **mixed | {"data__weights": None}, run__max_steps=None, rollout__prompts_per_step=20
    )
    expected = [("few", i) for i in range(3)] + [("many", i) for i in range(50)]
    assert sorted((g["source"], g["row_index"]) for g in groups(run)) == expected
    assert run.summary["end_reason"] == "max_epochs"


def test_weights_follow_a_function_of_the_step(fake_train, mixed):
    changes = {"data__weights": own("shifting_weights"), "run__max_steps": 6}
    run = fake_train(**mixed | changes, rollout__prompts_per_step=4)
    assert run.column("source/few/drawn") == [3, 6, 9, 12, 12, 12]
    assert run.column("source/many/drawn") == [1, 2, 3, 4, 8, 12]


def test_a_weight_may_come_from_an_optax_schedule(fake_train, mixed):
    ramp = optax.linear_schedule(0.0, 1.0, transition_steps=1, transition_begin=1)
    run = fake_train(**mixed | {"data__weights": lambda step: {"few": 1, "many": ramp(step)}})
    assert run.column("source/many/drawn") == [0, 1]


def test_a_function_of_the_step_that_goes_wrong_stops_the_run_after_a_save(
    fake_train, mixed, tmp_path
):
    with pytest.raises(RunError, match=r"data\.weights at step 3: many must be a number from 0 up"):
        fake_train(**mixed | {"data__weights": own("weights_that_fail_late")}, run__max_steps=4)
    assert Folder(tmp_path / "run").saved_steps == [2]


def test_only_a_source_whose_rewards_read_answers_needs_them(fake_train, mixed, tmp_path):
    mixed["data__train"]["few"] = write_rows(tmp_path / "bare.jsonl", [{"prompt": "1="}])
    fake_train(**mixed, reward__by_source={"many": ["exact"]})
    with pytest.raises(InputError, match=r"bare\.jsonl"):
        fake_train("other", **mixed, reward__by_source={"few": ["exact"]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run__max_steps": None}, r"Set run\.max_steps"),
        ({"run__max_epochs": 1}, r"leave run\.max_epochs unset"),
        ({"data__train": "example:reverse/eval.jsonl"}, "needs named sources"),
        ({"data__weights": {"few": 1}}, "lacks the source many"),
        ({"data__weights": {"few": 1, "manny": 1}}, r"manny is none .* Did you mean many"),
        ({"data__weights": {"few": 0, "many": 0}}, "all weights are 0"),
        ({"data__weights": {"few": -1, "many": 2}}, "few must be a number from 0 up"),
        ({"data__weights": lambda step: [3, 1]}, "at step 1 must be a map"),
        ({"data__weights": lambda step: {"few": "3", "many": 1}}, "few must be a number"),
        ({"data__weights": lambda step: 1 / 0}, "ZeroDivisionError"),
        ({"data__train": {"a/b": "x"}}, "may hold only letters"),
        ({"data__train": {"few": []}}, "few names no file"),
        ({"reward__by_source": {"fwe": ["exact"]}}, r"reward\.by_source: fwe is none"),
        ({"reward__by_source": {"few": []}}, "few must name one or more"),
        ({"reward__by_source": {"few": ["exakt"]}}, "Did you mean exact"),
        ({"reward__weights": {"vareid": 2}}, r"reward\.weights: .* Did you mean varied"),
    ],
)
def test_a_wrong_mixture_is_refused_before_anything_is_written(
    fake_train, mixed, tmp_path, changes, message
):
    with pytest.raises(InputError, match=message):
        fake_train(**mixed | changes)
    assert not (tmp_path / "run").exists()


def test_an_empty_source_is_refused_by_its_file(fake_train, mixed, tmp_path):
    write_rows(tmp_path / "few.jsonl", [])
    with pytest.raises(InputError, match=r"no rows in .*few\.jsonl"):
        fake_train(**mixed)


@pytest.mark.parametrize("drops", [False, True])
def test_a_curriculum_skips_solved_rows_and_the_ledger_balances(fake_train, tmp_path, drops):
    data = write_rows(tmp_path / "rows.jsonl", rows(5, right=lambda i: i))
    limits = {"run__max_steps": None, "run__max_epochs": 3, "rollout__prompts_per_step": 1}
    options = CURRICULUM | limits | {"data__train": data, "data__shuffle": False}
    run = fake_train(**options, rollout__drop_uniform_groups=drops)
    assert Counter(g["row_index"] for g in groups(run)) == {0: 3, 1: 3, 2: 3, 3: 1, 4: 1}
    assert (run.summary["data/drawn"], run.summary["data/skipped"]) == (15, 4)
    assert_balanced(run)
    before = run.contents()
    assert fake_train(**options, rollout__drop_uniform_groups=drops).contents() == before


@pytest.mark.parametrize("drops", [False, True])
def test_a_run_ends_when_all_is_solved_and_goes_on_without_the_curriculum(
    fake_train, tmp_path, capsys, drops
):
    sources = {
        "easy": write_rows(tmp_path / "easy.jsonl", rows(2, right=4)),
        "hard": write_rows(tmp_path / "hard.jsonl", rows(2, right=4, from_step=4)),
    }
    options = CURRICULUM | {
        "data__train": sources,
        "data__weights": {"easy": 1, "hard": 1},
        "rollout__drop_uniform_groups": drops,
        "run__max_steps": 6,
    }
    run = fake_train(**options)
    assert (run.summary["end_reason"], run.summary["step"]) == ("solved", 3 if drops else 4)
    assert_balanced(run)
    err = capsys.readouterr().err
    assert [err.count(f"every row of data.train {name} is solved") for name in sources] == [1, 1]
    before = run.contents()
    assert fake_train(**options).contents() == before
    assert "every row is solved, so change" in capsys.readouterr().err
    without = {"data__skip_solved_above": None, "rollout__drop_uniform_groups": False}
    assert fake_train(**options | without).summary["step"] == 6


def test_a_step_whose_sources_are_solved_on_the_way_blames_the_weights(fake_train, mixed, tmp_path):
    mixed["data__train"]["few"] = write_rows(tmp_path / "easy.jsonl", rows(4, right=4))
    options = mixed | CURRICULUM | {"rollout__drop_uniform_groups": True}
    options["data__weights"] = lambda step: {"many": step < 2, "few": step >= 2}
    with pytest.raises(RunError, match=r"Step 2 .* only few, where every row is solved"):
        fake_train(**options)
    assert Folder(tmp_path / "run").saved_steps == [1]


@pytest.mark.parametrize("weights", [None, {"few": 3, "many": 1}, own("shifting_weights")])
def test_a_run_that_is_stopped_again_and_again_is_the_same_run(
    fake_train, mixed, tmp_path, weights
):
    mixed["data__train"]["many"] = write_rows(tmp_path / "six.jsonl", rows(6, right=lambda i: i))
    options = mixed | CURRICULUM | CARRYING | {"data__weights": weights, "run__max_steps": 9}
    counter = SignalledHost()
    whole = fake_train("whole", hosts=counter, **options)
    assert whole.summary["data/skipped"] > 0
    assert_balanced(whole)
    for _ in range(3):
        with contextlib.suppress(Interrupted):
            fake_train(hosts=SignalledHost(counter.looks // 4), **options)
    assert 2 < Folder(tmp_path / "run").saved_steps[-1] < 9
    assert_identical(fake_train(**options), whole)


def test_a_killed_run_resumes_bit_for_bit(train, fork, mixed, tmp_path):
    options = mixed | CURRICULUM | CARRYING
    options |= {"reward__functions": reward("by_row_and_step", "gated"), "run__max_steps": 8}
    options |= {"checkpoint__every_steps": 2}
    whole = train("whole", **options)
    assert whole.metrics[3]["data/skipped"] > 0
    gates = tmp_path / "gates"
    gates.mkdir()
    (gates / str(4 * (whole.metrics[4]["data/drawn"] - whole.metrics[4]["data/skipped"]))).touch()
    workdir = tmp_path / "run"
    process = fork(
        "train", f"--workdir={workdir}", *helpers.flags(**options), env={"GATES": str(gates)}
    )
    helpers.wait_for(
        lambda: (gates / "reached").exists() and (workdir / "checkpoints/4").exists(), process
    )
    process.kill()
    helpers.finish(process, -signal.SIGKILL)
    assert_identical(train(**options), whole)


def test_hosts_draw_the_same_as_one_host(mixed):
    options = (
        mixed
        | CURRICULUM
        | CARRYING
        | {"data__weights": own("shifting_weights"), "run__max_steps": 5}
    )
    config = parse({}, helpers.settings(**options))

    def collect(hosts):
        with contextlib.ExitStack() as stack:
            parts = prepare(config, None, hosts, Progress(enabled=False), stack)
            taken = []
            for step in range(1, 6):
                parts.rollout.set_params({}, step - 1)
                batch = parts.collector.collect(parts.rollout, step - 1, step)
                taken += [(group.draw, group.rewards) for group in batch.accepted]
            return taken, parts.collector.metrics()

    with fakes.fake_engine():
        alone = collect(HostGroup())
        assert fakes.on_hosts(3, collect) == [alone] * 3
    assert alone[1]["data/skipped"] > 0


@pytest.mark.pod
@pytest.mark.slow
def test_two_processes_draw_the_same_as_one(train, fork_hosts, mixed, tmp_path):
    options = mixed | CURRICULUM | CARRYING | {"run__max_steps": 6}
    options["data__weights"] = own("shifting_weights")
    helpers.finish_all(
        fork_hosts(2, "train", f"--workdir={tmp_path}/two", *helpers.flags(**options))
    )
    alone = train(**options)
    assert alone.summary["data/skipped"] > 0
    helpers.assert_same_to_rounding(Folder(tmp_path / "two"), alone)


@pytest.mark.parametrize(
    "carrying",
    [{}, CARRYING | {"rollout__prompts_in_flight": 5}],
    ids=["synchronous", "asynchronous"],
)
def test_a_run_goes_on_with_other_data_only_when_told_to(fake_train, tmp_path, carrying, capsys):
    old = {"data__train": write_rows(tmp_path / "old.jsonl", 9), "data__shuffle": False}
    new = old | {"data__train": {"new": write_rows(tmp_path / "new.jsonl", rows(3))}}
    before = fake_train(**old | carrying).summary
    options = new | carrying | {"run__max_steps": None}
    with pytest.raises(InputError, match=r"data\.train: other .* data\.allow_change"):
        fake_train(**options)
    run = fake_train(**options, data__allow_change=True)
    added = [g for g in groups(run) if g["source"] == "new"]
    first = before["data/drawn"]
    assert [(g["draw_index"], g["epoch"], g["row_index"]) for g in added] == [
        (first + i, 0, i) for i in range(3)
    ]
    counts = [run.summary[f"data/{name}"] for name in ("drawn", *LEDGER)]
    assert counts == [first + 3, 7, before["data/pending"], 0, 0]
    assert bool(before["data/pending"]) == bool(carrying)
    assert "which are drawn from their start" in capsys.readouterr().err
    finished = run.contents()
    assert fake_train(**options, data__allow_change=True).contents() == finished


def test_a_run_that_has_used_up_its_epoch_goes_on_with_other_data(fake_train, tmp_path):
    options = {"run__max_steps": None, "data__allow_change": True}
    fake_train(**options, data__train=write_rows(tmp_path / "old.jsonl", 4))
    run = fake_train(**options, data__train=write_rows(tmp_path / "new.jsonl", 3))
    assert run.column("data/trained") == [2, 4, 6, 7]
    assert run.column("data/offset") == [2, 4, 2, 3]


def test_a_list_of_weights_that_no_source_uses_is_warned_of(fake_train, mixed, capsys):
    options = mixed | {"reward__weights": [0.5], "run__max_steps": 1}
    fake_train("one", **options, reward__by_source={"few": reward("varied")})
    assert "no effect" not in capsys.readouterr().err
    fake_train("all", **options, reward__by_source=dict.fromkeys(["few", "many"], reward("varied")))
    assert "no effect: reward.functions, reward.weights" in capsys.readouterr().err
