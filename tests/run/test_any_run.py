"""The real loop, records and checkpoints, around a fake sampler and trainer."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from jaxrl.checkpoint.manager import CheckpointManager
from jaxrl.errors import Interrupted, RunError
from jaxrl.run.evaluate import Evaluation
from tests.fakes import STOP_TOKEN, FakeSampler, SignalledHost
from tests.helpers import Folder, own, read_lines, reward, write_rows
from tests.rollout.made_up import random_rows

pytestmark = pytest.mark.usefixtures("shared_programs")

LEDGER = ("trained", "filtered", "failed", "pending")


@pytest.fixture
def seen(monkeypatch):
    """The steps that were saved and evaluated. A prompt's digits are its samples' lengths."""
    seen = SimpleNamespace(saves=[], evaluations=[])
    real_save = CheckpointManager.save
    real_evaluate = Evaluation._evaluate

    def whole_reply(self, request):
        lengths = [int(x) for x in self._model.decode(request.prompt) if x.isdecimal()]
        length = lengths[request.sample_index % len(lengths)]
        return [3 + request.sample_index % 11] * (length - 1) + [STOP_TOKEN]

    def evaluate(self, evaluator, step, *arguments):
        real_evaluate(self, evaluator, step, *arguments)
        seen.evaluations.append(step)

    def save(self, step, *arguments):
        seen.saves.append(step)
        real_save(self, step, *arguments)

    monkeypatch.setattr(FakeSampler, "whole_reply", whole_reply)
    monkeypatch.setattr(Evaluation, "_evaluate", evaluate)
    monkeypatch.setattr(CheckpointManager, "save", save)
    return seen


def options(tmp_path, rows, **changes):
    rows = [row | {"prompt": "".join(map(str, row["lengths"]))} for row in rows]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    return {
        "data__train": data,
        "data__eval": data,
        "data__shuffle": False,
        "rollout__samples_per_prompt": len(rows[0]["rewards"]),
        "reward__functions": reward("from_the_row"),
        "run__max_steps": None,
    } | changes


def rows_of(*rewards, lengths=None):
    longest = lengths or [1] * len(rewards)
    pairs = zip(rewards, longest, strict=True)
    return [{"rewards": pair, "lengths": [1, n]} for pair, n in pairs]


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=[pytest.mark.slow] * (s >= 12)) for s in range(150)]
)
def test_any_run_keeps_its_limits_and_its_books_wherever_it_stops(fake_train, tmp_path, seen, seed):
    generator = random.Random(seed)
    pick, choice = generator.randint, generator.choice
    rows, per_step = random_rows(generator, pick(1, 9), size=3), pick(1, 4)
    rows[0] |= {"rewards": [0, 1, 1], "keep": True}
    epochs, max_steps = pick(1, 3), choice([None, pick(1, 6)])
    settings = options(
        tmp_path,
        rows,
        data__shuffle=True,
        run__max_epochs=epochs,
        run__max_steps=max_steps,
        rollout__prompts_per_step=per_step,
        rollout__prompts_in_flight=per_step + choice([0, pick(1, 3), pick(4, 9)]),
        rollout__round_tokens=pick(1, 4),
        rollout__drop_uniform_groups=choice([False, True]),
        rollout__group_filter=choice([None, own("keep_marked")]),
        rollout__max_refills=99,
        reward__max_unscored_share=1,
        eval__every_steps=choice([None, 1, 2]),
        checkpoint__every_steps=choice([None, 3]),
    )
    host = SignalledHost()
    run = fake_train("unbroken", hosts=host, **settings)
    summary, last, total = run.summary, run.summary["step"], len(rows) * epochs
    assert run.column("step") == list(range(1, last + 1))
    for record in [*run.metrics, summary]:
        assert record["data/drawn"] == sum(record[f"data/{name}"] for name in LEDGER) <= total
    drawn = Counter((s["epoch"], s["row_index"]) for s in run.samples[::3])
    assert (set(drawn.values()), len(drawn)) == (
        {1},
        summary["data/drawn"] - summary["data/pending"],
    )
    assert summary["end_reason"] == ("max_steps" if last == max_steps else "max_epochs")
    if last != max_steps:
        assert summary["data/pending"] == 0
        assert set(drawn) == set(itertools.product(range(epochs), range(len(rows))))
    for steps in (seen.saves, seen.evaluations):
        assert (steps[-1], len(steps)) == (last, len(set(steps)))

    evaluated, seen.saves, seen.evaluations = seen.evaluations, [], []
    with pytest.raises(Interrupted):
        fake_train(hosts=SignalledHost(generator.randrange(host.looks)), **settings)
    resumed = fake_train(**settings)
    for name in ("metrics", "samples", "evaluations", "summary"):
        assert getattr(resumed, name) == getattr(run, name)
    assert (seen.saves[-1], len(seen.saves)) == (last, len(set(seen.saves)))
    assert seen.evaluations in (evaluated, [0, *evaluated])  # a stop before step 1 keeps nothing
    before = resumed.contents()
    assert fake_train(**settings).contents() == before


ASYNCHRONOUS = {
    "rollout__prompts_in_flight": 4,
    "rollout__round_tokens": 1,
    "rollout__drop_uniform_groups": True,
}


def test_a_skipped_last_collection_is_no_step_and_repeats_no_evaluation(fake_train, tmp_path, seen):
    rows = rows_of([0, 1], [0, 1], [1, 1], [0, 0], lengths=[1, 1, 5, 5])
    settings = options(tmp_path, rows, eval__every_steps=1, checkpoint__every_steps=1)
    run = fake_train(**settings, **ASYNCHRONOUS)
    assert (seen.saves, seen.evaluations, run.column("data/pending")) == ([1], [0, 1], [2])
    assert [run.summary[f"data/{name}"] for name in LEDGER] == [2, 2, 0, 0]
    assert {s["status"] for s in read_lines(run.path / "samples/final.jsonl")} == {"filtered"}


def test_the_step_limit_wins_and_what_is_pending_is_trained_once_it_is_raised(
    fake_train, tmp_path, seen
):
    settings = options(tmp_path, rows_of(*[[0, 1]] * 5, lengths=[5, 1, 1, 5, 1])) | ASYNCHRONOUS
    run = fake_train(**settings | {"run__max_steps": 1, "run__max_epochs": 1})
    assert (run.summary["end_reason"], run.summary["data/pending"]) == ("max_steps", 2)
    assert fake_train(**settings).rows_drawn() == [1, 2, 0, 4, 3]


def test_when_nothing_passes_the_run_stops_resumably_and_says_the_rewards(
    fake_train, tmp_path, seen
):
    settings = options(tmp_path, rows_of([0, 0]), run__max_steps=2, rollout__max_refills=3)
    with pytest.raises(RunError, match=r"dropped all 16 groups.*refills=3.*All groups scored 0\."):
        fake_train(**settings, **ASYNCHRONOUS)
    run = Folder(tmp_path / "run")
    assert (run.saved_steps, len(run.samples)) == ([0], 32)
    assert not (run.path / "summary.json").exists()
    run = fake_train(**settings, **ASYNCHRONOUS | {"rollout__drop_uniform_groups": False})
    assert (run.summary["step"], run.rows_drawn(), seen.evaluations) == (2, [0] * 4, [0, 2])


def test_a_step_that_the_refills_leave_short_is_announced(fake_train, tmp_path, seen, capsys):
    rows = rows_of([0, 1], [0, 0], [0, 0], [0, 1])
    settings = {"rollout__drop_uniform_groups": True, "rollout__max_refills": 0}
    run = fake_train(**options(tmp_path, rows), **settings)
    assert run.column("data/trained") == [1, 2]
    assert "rollout.max_refills ran out" in capsys.readouterr().err
