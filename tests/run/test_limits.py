import signal
from unittest import mock

import pytest

from jaxrl.checkpoint.manager import CheckpointManager
from jaxrl.errors import InputError, Interrupted, RunError
from jaxrl.kernels.backends import Kernels, PagedKernel
from jaxrl.kernels.xla.paged import reference_attention
from jaxrl.run.monitor import Monitor
from jaxrl.trainer.optimizer import scheduled_rate
from jaxrl.trainer.passes import PackedSequences
from tests.fakes import FakeTrainer
from tests.helpers import (
    Folder,
    assert_identical,
    assert_same_to_rounding,
    read_lines,
    reward,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")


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
    fake_train, tmp_path, rows, batch, max_steps, max_epochs, steps, drawn, reason
):
    data = write_rows(tmp_path / "d", rows)
    save = mock.patch.object(
        CheckpointManager, "save", autospec=True, side_effect=CheckpointManager.save
    )
    with save as saves:
        run = fake_train(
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
    assert [call.args[1] for call in saves.call_args_list] == run.saved_steps == due
    assert [(e["step"], e["eval/prompts"]) for e in run.evaluations] == [
        (s, rows) for s in [0, *due]
    ]
    assert (run.summary["end_reason"], run.summary["data/trained"]) == (reason, drawn)


def test_a_step_with_fewer_rows_than_devices_loses_none(train, tmp_path):
    run = train(devices=4, data__train=write_rows(tmp_path / "d", 8), run__max_steps=None)
    assert (run.column("data/trained"), sorted(run.rows_drawn())) == ([2, 4, 6, 8], [*range(8)])


def test_a_step_larger_than_the_data_wraps_epochs(fake_train, tmp_path):
    data = write_rows(tmp_path / "d", 3)
    run = fake_train(
        data__train=data, data__shuffle=False, rollout__prompts_per_step=8, run__max_steps=1
    )
    assert run.rows_drawn() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert (run.column("data/epoch"), run.column("data/offset")) == ([2], [2])


def test_the_schedule_counts_updates_and_keeps_its_first_length(fake_train):
    options = {"optimizer__decay": "linear", "optimizer__passes_per_step": 2}
    options |= {"optimizer__minibatches_per_step": 2}
    with mock.patch("tests.fakes.scheduled_rate", side_effect=scheduled_rate) as asked:
        assert fake_train(run__max_steps=4, **options).summary["train/updates"] == 16
    used = {call.args[1]: scheduled_rate(*call.args) for call in asked.call_args_list}
    assert used == pytest.approx({update: 1e-3 * (1 - update / 16) for update in range(16)})
    rates = fake_train(run__max_steps=5, **options).column("train/learning_rate")
    assert rates == pytest.approx([1e-3, 0.75e-3, 0.5e-3, 0.25e-3, 0])


def test_failed_groups_after_the_last_step_are_on_record(fake_train, tmp_path):
    rows = [{"prompt": "1", "bad": bad} for bad in (False, True, False, True)]
    options = {
        "data__train": write_rows(tmp_path / "d", rows),
        "data__shuffle": False,
        "reward__functions": reward("unless_bad_row"),
        "run__max_steps": None,
    }
    run = fake_train(**options)
    assert [s["status"] for s in run.samples[::4]] == ["trained", "unscored"] * 2
    assert [s["reward"] for s in run.samples[4::8]] == [None, None]
    assert (run.path / "samples" / "final.jsonl").exists()
    assert [run.summary[k] for k in ("step", "data/drawn", "data/failed")] == [1, 4, 2]
    before = run.contents()
    assert fake_train(**options).contents() == before


def test_a_reward_that_always_raises_ends_the_run_with_its_traceback(fake_train, tmp_path):
    fake_train(run__max_steps=1)
    with pytest.raises(RunError, match=r"(?s)Step 2 has nothing.*Traceback.*the missing key"):
        fake_train(reward__functions=reward("always_raises"))
    assert not (tmp_path / "run" / "summary.json").exists()
    assert Folder(tmp_path / "run").saved_steps == [1]


def test_a_run_without_a_step_is_not_a_success(fake_train, tmp_path):
    with pytest.raises(RunError, match="Step 1 has nothing"):
        fake_train(
            data__train=write_rows(tmp_path / "d", 1),
            run__max_epochs=1,
            reward__functions=reward("always_raises"),
        )


def test_steps_without_a_gradient_are_counted_and_reported(train, capsys):
    run = train(reward__functions=reward("constant"))
    assert (run.column("train/skipped_updates"), run.column("train/loss")) == ([1, 2], [0, 0])
    assert {s["status"] for s in run.samples} == {"trained"}
    assert "the weights have not changed" in capsys.readouterr().err


def test_checkpoints_are_saved_by_the_time_since_the_last(fake_train, monkeypatch):
    minutes = []
    monkeypatch.setattr("jaxrl.run.saving.time", mock.Mock(monotonic=lambda: 60 * len(minutes)))
    monkeypatch.setattr(Monitor, "log_step", lambda *_: minutes.append("a step"))
    run = fake_train(run__max_steps=7, checkpoint__every_seconds=150, checkpoint__keep=None)
    assert run.saved_steps == [3, 6, 7]


@pytest.mark.parametrize("micro_batches", [0, 3])
def test_a_signal_between_micro_batches_saves_the_step_before(train, micro_batches):
    """The signal comes in the reference's pass, or after some micro-batches of the gradient."""
    options = {
        "optimizer__micro_batch_tokens_per_shard": 12,
        "optimizer__passes_per_step": 2,
        "algorithm__kl_weight": 0.1 * (micro_batches == 0),
    }
    unbroken = train("unbroken", **options)
    run_passes = PackedSequences.run
    sent = []

    def run_with_a_signal(self, one_pass, types):
        def counted_pass(batch):
            if len(sent) == micro_batches:
                signal.raise_signal(signal.SIGTERM)
            sent.append(batch)
            return one_pass(batch)

        is_second_step = (unbroken.path.parent / "run/samples/000001.jsonl").exists()
        return run_passes(self, counted_pass if is_second_step else one_pass, types)

    with mock.patch.object(PackedSequences, "run", run_with_a_signal), pytest.raises(Interrupted):
        train(**options)
    assert len(sent) == micro_batches + 1
    resumed = train(**options)
    assert_identical(resumed, unbroken)
    assert resumed.saved_steps == [1, 2]


@pytest.mark.parametrize(("version", "saved_step"), [(3, 1), (4, 2), (5, 2)])
def test_a_signal_after_a_steps_first_update_waits_for_the_steps_end(
    fake_train, tmp_path, version, saved_step
):
    """Step 2 makes its updates from the versions 3, 4 and 5."""
    options = {"optimizer__passes_per_step": 3, "run__max_steps": 3}
    forward_backward = FakeTrainer.forward_backward

    def with_a_signal(self, *arguments, **keywords):
        if self.version == version:
            signal.raise_signal(signal.SIGTERM)
        return forward_backward(self, *arguments, **keywords)

    signalling = mock.patch.object(FakeTrainer, "forward_backward", with_a_signal)
    with signalling, pytest.raises(Interrupted):
        fake_train(**options)
    stopped = Folder(tmp_path / "run")
    assert stopped.saved_steps == [saved_step]
    assert stopped.column("train/updates")[-1] == 3 * saved_step
    assert_identical(fake_train(**options), fake_train("unbroken", **options))


@pytest.mark.parametrize("bad", [[1, 1, 1, 1], [1, 1, 1, 0, 0]])
def test_a_high_share_of_unscored_samples_stops_the_run_unless_allowed(fake_train, tmp_path, bad):
    rows = [{"prompt": "1", "bad": x} for x in (0, 0, *bad)]
    options = {"data__train": write_rows(tmp_path / "d", rows), "data__shuffle": False}
    options |= {"reward__functions": reward("unless_bad_row"), "run__max_steps": None}
    with pytest.raises(
        RunError, match=r"Step 2 has \d+ unscored .*max_unscored_share.*returned None"
    ):
        fake_train(**options)
    assert Folder(tmp_path / "run").saved_steps == [1]
    assert fake_train(reward__max_unscored_share=1, **options).summary["data/failed"] == sum(bad)


def test_an_evaluation_that_scores_nothing_is_an_error(fake_train, tmp_path):
    data = write_rows(tmp_path / "d", [{"prompt": "1", "bad": True}])
    with pytest.raises(RunError, match="The evaluation scored no sample"):
        fake_train(data__eval=data, reward__functions=reward("unless_bad_row"))


def test_a_wrong_kernel_shows_as_a_warning(train, monkeypatch, capsys):
    train("right")
    assert "warning" not in capsys.readouterr().err
    wrong = Kernels(paged=PagedKernel(decode=lambda q, *rest: reference_attention(q * 9, *rest)))
    monkeypatch.setattr("jaxrl.models.model.choose_kernels", lambda *_: wrong)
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
