import datetime
import subprocess
import sys
import time
from decimal import Decimal

import pytest

from jaxrl import InputError, Sample
from jaxrl.rewards.functions import metric_names
from jaxrl.types import Submission
from tests.helpers import reward
from tests.rewards.scoring import pool, score


def test_whatever_is_not_a_finite_number_is_unscored_and_never_zero():
    bad = ["None", "float('nan')", "float('inf')", "1 / 0", "'1'", "[1]", "exit()"]
    with pool(reward("obeys"), workers_per_host=2) as rewards:
        scores = score(rewards, ["True", "0", *bad])
    assert [s.reward for s in scores] == [1, 0] + [None] * len(bad)
    assert [s.correct for s in scores] == [True] + [False] * (len(bad) + 1)
    assert "ZeroDivisionError" in scores[5].failure


@pytest.mark.parametrize(("trouble", "reason"), [("hang", "timeout_seconds"), ("crash", "died")])
def test_a_hang_or_a_crash_costs_one_sample(trouble, reason):
    with pool(reward("obeys"), timeout_seconds=1) as rewards:
        scores = score(rewards, ["1", trouble, "1"]) + score(rewards, ["1"])
    assert [s.reward for s in scores] == [1, None, 1, 1]
    assert reason in scores[1].failure


def test_rewards_are_summed_with_weights_and_the_first_decides_correctness():
    with pool(reward("obeys", "asynchronous", "uses_an_alarm"), weights=(0.1, 4, 2)) as rewards:
        right, wrong = score(rewards, ["1", "0.5"])
    assert (right.reward, right.parts, right.correct) == (3.1, (1, 0.25, 1), True)
    assert (wrong.reward, wrong.correct) == (3.05, False)


def test_each_call_has_its_own_copy_of_the_row():
    with pool(reward("mutates", "mutates")) as rewards:
        assert [s.parts for s in score(rewards, "ab", row={"seen": []})] == [(1, 1)] * 2


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("exatc", "Did you mean exact"),
        ("missing.py:f", "cannot import missing.py"),
        ("no_such_module:f", "cannot import no_such_module"),
        (*reward("varid"), "Did you mean varied"),
        (*reward("takes_two"), "must take one sample"),
    ],
)
def test_a_wrong_function_is_reported_at_the_start(spec, message):
    with pytest.raises(InputError, match=message):
        pool([spec])


def test_functions_of_one_name_get_different_metrics():
    assert metric_names(["exact", "a.py:f", "b:f"]) == ["exact", "f_1", "f_2"]


def test_a_worker_imports_nothing_that_is_slow_to_import():
    slow = {"jax", "sympy", "pydantic"}
    check = f"import sys, jaxrl.rewards.pool; assert not {slow} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_row_keeps_its_types_and_one_that_cannot_be_sent_is_unscored():
    row = {"day": datetime.date(2020, 1, 2), "price": Decimal("1.50"), "raw": b"\xff"}
    with pool(reward("obeys")) as rewards:
        (unsent,) = score(rewards, ["1"], row={"f": lambda: 0})
        (sent,) = score(rewards, [f"repr(sample.row) == {repr(row)!r}"], row=row)
    assert (unsent.reward, sent.reward) == (None, 1)
    assert "cannot be sent" in unsent.failure


def test_async_samples_are_awaited_together_on_one_lasting_loop():
    with pool(reward("obeys_later", "runs_its_own_loop"), timeout_seconds=5) as rewards:
        score(rewards, ["1"])
        assert [s.parts for s in score(rewards, ["meet 40"] * 40)] == [(1, 0.25)] * 40
        assert score(rewards, ["len(_loops)"])[0].parts[0] == 1


def test_samples_that_arrive_one_by_one_are_still_awaited_together():
    with pool(reward("obeys_later"), timeout_seconds=5) as rewards:
        score(rewards, ["1"])
        (busy,) = rewards.submit([Submission.of(Sample(completion="time.sleep(0.5)"))])
        while not (busy.running() or busy.done()):
            time.sleep(0.001)
        samples = [Sample(completion="meet 3", sample_index=i) for i in (1, 2, 3)]
        futures = [rewards.submit([Submission.of(sample)])[0] for sample in samples]
        assert [future.result()[i].reward for i, future in enumerate(futures, 1)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [("wait", "timeout"), ("hang", "timeout"), ("crash", "died"), ("exit()", "SystemExit")],
)
def test_trouble_in_an_async_reward_costs_one_sample(trouble, reason):
    with pool(reward("obeys_later"), timeout_seconds=1) as rewards:
        scores = score(rewards, ["1", trouble, "1"]) + score(rewards, ["1"])
    assert [s.reward for s in scores] == [1, None, 1, 1]
    assert reason in scores[1].failure


def test_async_samples_that_block_do_not_use_up_each_others_time():
    with pool(reward("obeys_later"), timeout_seconds=1) as rewards:
        assert [s.reward for s in score(rewards, ["time.sleep(0.3) or 1"] * 5)] == [1] * 5
