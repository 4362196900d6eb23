import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from jaxrl.checkpoint.carried_arrays import CarriedArrays
from jaxrl.checkpoint.format_v1 import decode_collector, encode_collector
from jaxrl.config.consistency import check_training
from jaxrl.data.prompt_source import PromptSource
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError, RunError
from jaxrl.rollout.collector import Collector
from jaxrl.rollout.filters import load_filter
from jaxrl.run.resume import reopened
from jaxrl.types import NOT_YET_SCORED, Prompt
from tests.helpers import own, resolved
from tests.rollout.made_up import MadeUpRollout, Rows, random_rows


class Subject:
    """A row is a dict, or the list of rewards that its group will get."""

    def __init__(self, rows, epochs=1, passes=1, shuffle=False, **rollout):
        settings = {f"rollout__{name}": value for name, value in rollout.items()}
        self.config = resolved(optimizer__passes_per_step=passes, **settings)
        rows = [row if isinstance(row, dict) else {"rewards": row} for row in rows]
        prompts = Rows(Prompt("", None, row, [1]) for row in rows)
        self.source = PromptSource({"": prompts}, seed=0, shuffle=shuffle, epochs=epochs)
        keep = load_filter(self.config.rollout.group_filter, HostGroup())
        self.collector = Collector(self.source, self.config, keep)
        self.version = 0

    def collect(self):
        self.rollout = MadeUpRollout(self.version)
        self.last = self.collector.collect(self.rollout, self.version, step=1)
        self.version += self.config.updates_per_step
        return [group.draw.index for group in self.last.accepted]

    def ledger(self, *names):
        return [self.collector.metrics()[f"data/{name}"] for name in names]


def of_lengths(*lengths):
    return [{"lengths": [1, length], "rewards": [0, 1]} for length in lengths]


def test_a_group_without_a_baseline_fails_and_is_replaced():
    subject = Subject([[0, 1, 1], [1, None, None], [1, 1, None], [0, 1, 1]], prompts_per_step=2)
    assert subject.collect() == [0, 2]
    assert [g.draw.index for g in subject.last.failed] == [1]
    assert subject.ledger("drawn", "trained", "failed") == [3, 2, 1]


@pytest.mark.parametrize(("second", "end"), [([None, None], "failed"), ([1, 1], "filtered")])
def test_accepted_groups_are_kept_when_the_refill_runs_out_of_data(second, end):
    subject = Subject([[0, 1], second, [1, 0]], prompts_per_step=3, drop_uniform_groups=True)
    assert subject.collect() == [0, 2]
    assert (subject.ledger("drawn", "trained", end), subject.collector.remaining) == ([3, 2, 1], 0)


@pytest.mark.parametrize(("rewards", "end"), [([None, None], "failed"), ([0, 0], "filtered")])
def test_refills_are_bounded(rewards, end):
    subject = Subject([rewards], None, prompts_per_step=2, max_refills=3, drop_uniform_groups=True)
    assert not subject.collect()
    assert (subject.ledger("drawn", "trained", end), len(subject.rollout.calls)) == ([8, 0, 8], 4)


def test_a_refill_may_take_more_than_the_data_holds_and_fills_the_step():
    subject = Subject([[0, 0], [0, 0], [0, 1]], None, prompts_per_step=5, drop_uniform_groups=True)
    assert subject.collect() == [2, 5, 8, 11, 14]
    assert subject.ledger("drawn", "pending") == [15, 0]


def test_a_filter_keeps_or_drops_whole_groups():
    subject = Subject([[1, 0, 0, 0]], prompts_per_step=1, drop_uniform_groups=True)
    subject.collect()
    assert [group.rewards for group in subject.last.accepted] == [[1, 0, 0, 0]]


def test_a_users_filter_that_fails_is_named_and_cannot_change_the_row():
    subject = Subject([row := {"rewards": [0, 1]}], group_filter=own("forgets_to_return"))
    with pytest.raises(RunError, match=r"(?s)rollout.group_filter failed.*True or False, not None"):
        subject.collect()
    assert row == {"rewards": [0, 1]}


def test_the_first_to_finish_are_trained_and_a_long_answer_holds_up_no_step():
    rows = of_lengths(9, 2, 1, 1, 1, 1, 3, 3)
    subject = Subject(rows, prompts_per_step=2, prompts_in_flight=4, round_tokens=1)
    assert (subject.collect(), subject.rollout.calls) == ([2, 3], [[0, 1, 2, 3]])
    assert (subject.collect(), subject.rollout.calls) == ([1, 4], [[0, 1, 4, 5]])
    assert subject.collect() == [5, 6]  # the surplus comes first
    assert subject.collect() == [0, 7]
    versions = subject.last.accepted[0].trajectories[1].fields["policy_versions"]
    assert versions.tolist() == [0, 1, 2, 2, 2, 3, 3, 3, 3]


@pytest.mark.parametrize(("rows", "refill", "last"), [(6, [4, 5], [4, 5]), (5, [4], [4])])
def test_an_exact_or_partial_last_refill_leaves_a_step_of_carry_over_only(rows, refill, last):
    subject = Subject(of_lengths(*[1] * 2, *[2] * (rows - 2)), **ASYNCHRONOUS)
    assert subject.collect() == [0, 1]
    assert (subject.collect(), subject.rollout.calls) == ([2, 3], [[2, 3, *refill]])
    assert (subject.collect(), subject.rollout.calls) == (last, [refill])
    assert (subject.collect(), subject.rollout.calls) == ([], [])
    assert subject.ledger("drawn", "trained", "pending") == [rows, rows, 0]


ASYNCHRONOUS = {"prompts_per_step": 2, "prompts_in_flight": 4, "round_tokens": 1}


def test_surplus_groups_make_a_step_without_a_round():
    subject = Subject(of_lengths(*[1] * 9), **ASYNCHRONOUS)
    assert subject.collect() == [0, 1]
    assert (subject.collect(), subject.rollout.calls) == ([2, 3], [])


@pytest.mark.parametrize(("limit", "step"), [(1, 2), (2, 3), (3, 4)])
def test_a_group_at_the_staleness_limit_is_finished_first(limit, step):
    subject = Subject(of_lengths(50, *[1] * 20), max_staleness_updates=limit, **ASYNCHRONOUS)
    assert [0 in subject.collect() for _ in range(step)] == [False] * (step - 1) + [True]


def test_a_limit_that_updates_within_a_step_would_pass_is_refused():
    for limit, in_flight, needed in ((1, 4, 3), (6, 8, 7)):
        settings = {
            "rollout__max_staleness_updates": limit,
            "rollout__prompts_in_flight": in_flight,
        }
        config = resolved(
            rollout__prompts_per_step=4, optimizer__minibatches_per_step=4, **settings
        )
        with pytest.raises(InputError, match=f"updates={limit} must be at least {needed}"):
            check_training(config)


@pytest.mark.parametrize(("limit", "lengths", "reasons"), [(2, 2, "length"), (9, 3, None)])
def test_another_length_limit_cuts_or_reopens_what_was_carried(limit, lengths, reasons):
    subject = Subject(of_lengths(3, 3, 3, 8), **ASYNCHRONOUS)
    subject.collect()
    state = reopened(subject.collector.state, limit)
    assert ([g.draw.index for g in state.running], state.ready) == ([2, 3], ())
    long = state.running[1].trajectories[1]
    assert ({len(x) for x in [long.tokens, *long.fields.values()]}, long.stop_reason) == (
        {lengths},
        reasons,
    )
    assert {r.score for g in state.running for r in g.trajectories} == {NOT_YET_SCORED}


@pytest.mark.parametrize("seed", range(300))
def test_any_run_ends_balanced_within_its_limits_and_a_restored_one_is_the_same(seed):
    generator = random.Random(seed)
    pick, per_step, passes = generator.randint, generator.randint(1, 5), generator.randint(1, 3)
    in_flight, epochs = per_step + generator.choice([0, pick(1, 12)]), pick(1, 4)
    tightest = -(-in_flight // per_step) * passes - 1
    rows = random_rows(generator, pick(1, 15), size=3)
    settings = {
        "prompts_per_step": per_step,
        "prompts_in_flight": in_flight,
        "round_tokens": pick(1, 8),
        "max_staleness_updates": tightest + generator.choice([0, 1, 7]),
        "drop_uniform_groups": generator.random() < 0.5,
        "group_filter": generator.choice([None, own("keep_marked")]),
        "max_refills": 99,
    }
    shuffle = seed % 20 == 0  # The rows are random already, and Grain is slow to shuffle so few.
    subject = Subject(rows, epochs, passes, shuffle, **settings)
    left = []
    sizes = []
    while subject.collector.remaining:
        restored = Subject(rows, epochs, passes, shuffle, **settings)
        saved = json.loads(json.dumps(encode_collector(subject.collector.state, CarriedArrays())))
        restored.collector.restore(
            decode_collector(
                SimpleNamespace(collector=saved, carried_arrays={}, step=0), restored.source.get
            )
        )
        restored.version = subject.version
        assert restored.collect() == subject.collect()
        assert encode_collector(restored.collector.state, CarriedArrays()) == encode_collector(
            subject.collector.state, CarriedArrays()
        )

        sizes.append(len(subject.last.accepted))
        left += subject.last.accepted + subject.last.rejected
        drawn, pending = subject.ledger("drawn", "pending")
        assert drawn == len(left) + pending <= len(rows) * epochs
        assert max(map(len, subject.rollout.calls), default=0) <= in_flight
        assert pending <= in_flight - sizes[-1]
        for group in subject.last.accepted:
            oldest = min(r.fields["policy_versions"].min() for r in group.trajectories)
            assert subject.version - 1 - oldest <= settings["max_staleness_updates"]
    assert set(sizes[:-1]) <= {per_step}
    assert subject.ledger("pending", "trained") == [0, sum(sizes)]
    wanted = Counter((epoch, row) for epoch in range(epochs) for row in range(len(rows)))
    assert Counter((g.draw.epoch, g.draw.row_index) for g in left) == wanted
