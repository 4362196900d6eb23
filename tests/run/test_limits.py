from unittest import mock

import pytest

from jaxrl.errors import InputError, Interrupted, RunError
from jaxrl.kernels.backends import Kernels, PagedKernel
from jaxrl.kernels.paged import reference_attention
from jaxrl.learning.learner import Learner
from jaxrl.learning.optimizer import learning_rate
from jaxrl.run.checkpoints import CheckpointWriter
from jaxrl.run.run import Run
from tests.helpers import (
    Folder,
    assert_identical,
    assert_same_to_rounding,
    read_lines,
    reward,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("shared_programs")


@pytest.mark.parametrize(
    ("rows", "batch", "max_steps", "max_epochs", "steps", "drawn", "reason"),
    [
        (4, 2, 10, 1, 2, 4, "max_epochs"),
        (5, 2, 10, 1, 3, 5, "max_epochs"),
        (5, 2, 2, 1, 2, 4, "max_steps"),
        (3, 4, None, None, 1, 3, "max_epochs"),
    ],
)
def test_the_first_limit_ends_the_run_with_one_last_evaluation_and_save(
    train, tmp_path, rows, batch, max_steps, max_epochs, steps, drawn, reason
):
    data = write_rows(tmp_path / "d", rows)
    save = mock.patch.object(
        CheckpointWriter, "save", autospec=True, side_effect=CheckpointWriter.save
    )
    with save as saves:
        run = train(
            data__train=data,
            data__eval=data,
            rollout__prompts_per_step=batch,
            run__max_steps=max_steps,
            run__max_epochs=max_epochs,
            eval__every_steps=2,
            checkpoint__every_steps=2,
        )
    assert run.column("train/updates") == run.column("step") == list(range(1, steps + 1))
    assert len(run.rows_drawn()) == len(set(run.rows_drawn())) == drawn
    due = sorted({*range(2, steps, 2), steps})
    assert [call.args[1].step for call in saves.call_args_list] == run.saved_steps == due
    assert [(e["step"], e["eval/prompts"]) for e in run.evaluations] == [
        (s, rows) for s in [0, *due]
    ]
    assert (run.summary["end_reason"], run.summary["data/trained"]) == (reason, drawn)


def test_a_step_with_fewer_rows_than_devices_loses_none(train, tmp_path):
    run = train(devices=4, data__train=write_rows(tmp_path / "d", 8), run__max_steps=None)
    assert (run.column("data/trained"), sorted(run.rows_drawn())) == ([2, 4, 6, 8], [*range(8)])


def test_a_step_larger_than_the_data_wraps_epochs(train, tmp_path):
    data = write_rows(tmp_path / "d", 3)
    run = train(
        data__train=data, data__shuffle=False, rollout__prompts_per_step=8, run__max_steps=1
    )
    assert run.rows_drawn() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert (run.column("data/epoch"), run.column("data/offset")) == ([2], [2])


def test_the_schedule_counts_updates_and_keeps_its_first_length(train):
    options = {"optimizer__decay": "linear", "optimizer__passes_per_step": 2}
    options |= {"optimizer__minibatches_per_step": 2}
    with mock.patch("jaxrl.learning.learner.learning_rate", side_effect=learning_rate) as asked:
        assert train(run__max_steps=4, **options).summary["train/updates"] == 16
    used = {call.args[1]: learning_rate(*call.args) for call in asked.call_args_list}
    assert used == pytest.approx({update: 1e-3 * (1 - update / 16) for update in range(16)})
    rates = train(run__max_steps=5, **options).column("train/learning_rate")
    assert rates == pytest.approx([1e-3, 0.75e-3, 0.5e-3, 0.25e-3, 0])


def test_failed_groups_after_the_last_step_are_on_record(train, tmp_path):
    rows = [{"prompt": "1", "bad": bad} for bad in (False, True, False, True)]
    options = {
        "data__train": write_rows(tmp_path / "d", rows),
        "data__shuffle": False,
        "reward__functions": reward("unless_bad_row"),
        "run__max_steps": None,
    }
    run = train(**options)
    assert [s["status"] for s in run.samples[::4]] == ["trained", "unscored"] * 2
    assert [s["reward"] for s in run.samples[4::8]] == [None, None]
    assert (run.path / "samples" / "final.jsonl").exists()
    assert [run.summary[k] for k in ("step", "data/drawn", "data/failed")] == [1, 4, 2]
    before = run.contents()
    assert train(**options).contents() == before


def test_a_reward_that_always_raises_ends_the_run_with_its_traceback(train, tmp_path):
    train(run__max_steps=1)
    with pytest.raises(RunError, match=r"(?s)Step 2 has nothing.*Traceback.*the missing key"):
        train(reward__functions=reward("always_raises"))
    assert not (tmp_path / "run" / "summary.json").exists()
    assert Folder(tmp_path / "run").saved_steps == [1]


def test_a_run_without_a_step_is_not_a_success(train, tmp_path):
    with pytest.raises(RunError, match="Step 1 has nothing"):
        train(
            data__train=write_rows(tmp_path / "d", 1),
            run__max_epochs=1,
            reward__functions=reward("always_raises"),
        )


def test_steps_without_a_gradient_are_counted_and_reported(train, capsys):
    run = train(reward__functions=reward("constant"))
    assert (run.column("train/skipped_updates"), run.column("train/loss")) == ([1, 2], [0, 0])
    assert {s["status"] for s in run.samples} == {"trained"}
    assert "the weights have not changed" in capsys.readouterr().err


def test_checkpoints_are_saved_by_the_time_since_the_last(train, monkeypatch):
    minutes = []
    monkeypatch.setattr("jaxrl.run.run.time", mock.Mock(monotonic=lambda: 60 * len(minutes)))
    monkeypatch.setattr(Run, "log_samples", lambda *_: minutes.append("a step"))
    run = train(run__max_steps=7, checkpoint__every_seconds=150, checkpoint__keep=None)
    assert run.saved_steps == [3, 6, 7]


@pytest.mark.parametrize("pauses", [0, 3])
def test_a_stop_between_micro_batches_saves_the_step_before(train, monkeypatch, pauses):
    options = {
        "optimizer__micro_batch_tokens_per_shard": 12,
        "optimizer__passes_per_step": 2,
        "algorithm__kl_weight": 0.1 * (pauses == 0),
    }
    unbroken, update = train("unbroken", **options), Learner.update

    def interrupted(self, policy, groups, pause):
        if policy.updates:
            pause = mock.Mock(side_effect=[None] * pauses + [Interrupted])
        return update(self, policy, groups, pause)

    with mock.patch.object(Learner, "update", interrupted), pytest.raises(Interrupted):
        train(**options)
    assert_identical(resumed := train(**options), unbroken)
    assert resumed.saved_steps == [1, 2]


@pytest.mark.parametrize("bad", [[1, 1, 1, 1], [1, 1, 1, 0, 0]])
def test_a_high_share_of_unscored_samples_stops_the_run_unless_allowed(train, tmp_path, bad):
    rows = [{"prompt": "1", "bad": x} for x in (0, 0, *bad)]
    options = {"data__train": write_rows(tmp_path / "d", rows), "data__shuffle": False}
    options |= {"reward__functions": reward("unless_bad_row"), "run__max_steps": None}
    with pytest.raises(
        RunError, match=r"Step 2 has \d+ unscored .*max_unscored_share.*returned None"
    ):
        train(**options)
    assert Folder(tmp_path / "run").saved_steps == [1]
    assert train(reward__max_unscored_share=1, **options).summary["data/failed"] == sum(bad)


def test_an_evaluation_that_scores_nothing_is_an_error(train, tmp_path):
    data = write_rows(tmp_path / "d", [{"prompt": "1", "bad": True}])
    with pytest.raises(RunError, match="The evaluation scored no sample"):
        train(data__eval=data, reward__functions=reward("unless_bad_row"))


def test_a_wrong_kernel_shows_as_a_warning(train, monkeypatch, capsys):
    train("right")
    assert "warning" not in capsys.readouterr().err
    wrong = Kernels(paged=PagedKernel(decode=lambda q, *rest: reference_attention(q * 9, *rest)))
    monkeypatch.setattr("jaxrl.run.layout.choose_kernels", lambda *_: wrong)
    train("wrong")
    assert capsys.readouterr().err.count("the sampler and the trainer differ") == 1


def test_a_pool_for_one_longest_sequence_gives_the_same_run(train):
    options = {"rollout__max_new_tokens": 120, "rollout__samples_per_prompt": 16}
    large = train("large", **options)
    small = train("small", **options, rollout__cache_tokens_per_replica=128)
    assert_same_to_rounding(small, large)
    preemptions = [step["perf/preemptions"] for step in read_lines(small.path / "metrics.jsonl")]
    assert min(preemptions) > 0
    with pytest.raises(InputError, match=r"cache_tokens_per_replica=120 cannot hold the longest"):
        train("refused", **options, rollout__cache_tokens_per_replica=120)


def test_a_run_warns_if_paused_samples_keep_losing_their_pages(train, capsys):
    options = {
        "rollout__max_new_tokens": 120,
        "rollout__prompts_in_flight": 4,
        "rollout__round_tokens": 4,
    }
    train("large", **options)
    assert "the KV cache is so full" not in capsys.readouterr().err
    train("small", **options, rollout__cache_tokens_per_replica=128)
    assert capsys.readouterr().err.count("the KV cache is so full") == 1
