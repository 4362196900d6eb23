import math
import re
import weakref

import pytest

from jaxrl.config.parse import flatten, parse
from jaxrl.metrics.diagnosis import COLLAPSED, CONSTANT, SOLVED, TRUNCATED, UNIFORM, Diagnosis

HEALTHY = {
    "reward/mean": 0.4,
    "reward/std": 0.5,
    "reward/pass@1": 0.4,
    "reward/uniform_groups": 0.3,
    "length/truncated": 0.1,
    "train/entropy": 1.0,
    "train/logprob_gap_max": 1e-5,
}
ALL_UNIFORM = {"reward/uniform_groups": 1.0}
ALL_WRONG = ALL_UNIFORM | {"reward/mean": 0, "reward/std": 0, "reward/pass@1": 0}
CUT_OFF = {"length/truncated": 0.9}
CERTAIN = {"train/entropy": 0.03}


def first_steps(changes, dtype="float32", advantage="group_std"):
    """Each message, with the step at which it first comes."""
    diagnosis, found = Diagnosis(dtype, advantage), {}
    for step, change in enumerate(changes, start=1):
        for message in diagnosis.observe(HEALTHY | change):
            found.setdefault(message, step)
    return found


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, {}),
        (ALL_UNIFORM, {UNIFORM: 15}),
        (CUT_OFF, {TRUNCATED: 32}),
        (ALL_WRONG | CUT_OFF, {UNIFORM: 15, TRUNCATED: 15}),
        (CERTAIN, {COLLAPSED: 15}),
        (ALL_UNIFORM | CUT_OFF | CERTAIN | {"reward/pass@1": 1.0}, {SOLVED: 15}),
    ],
)
def test_a_lasting_change_gets_its_message(change, expected):
    assert first_steps([{}] * 10 + [change] * 40) == expected


def test_a_few_bad_steps_are_no_alarm():
    assert first_steps(([ALL_WRONG | CUT_OFF | CERTAIN] * 4 + [{}] * 4) * 10) == {}


def test_a_model_that_is_learning_to_stop_is_no_alarm():
    """As in the quickstart: nine answers in ten are cut off for 80 steps."""
    rising = [{"reward/mean": 0.05 + 0.004 * step, "reward/std": 0.2} for step in range(80)]
    assert first_steps([CUT_OFF | step for step in rising]) == {}
    assert list(first_steps([CUT_OFF | step for step in rising[::-1]])) == [TRUNCATED]


def test_a_low_entropy_has_collapsed_only_if_it_fell_or_is_nearly_gone():
    assert first_steps([CERTAIN] * 20) == {}
    assert first_steps([{"train/entropy": 0.001}] * 20) == {COLLAPSED: 5}


def test_uniform_groups_matter_only_where_they_give_no_gradient():
    assert first_steps([ALL_UNIFORM] * 9, advantage="batch_std") == {}
    assert first_steps([ALL_WRONG] * 9, advantage="batch_std") == {UNIFORM: 5}
    assert first_steps([ALL_WRONG | CUT_OFF] * 30, advantage="zero") == {}


def test_groups_of_one_are_judged_by_the_rewards_of_whole_steps():
    alone = {"reward/uniform_groups": math.nan}  # as if it were absent
    wrong = ALL_WRONG | alone
    right = wrong | {"reward/mean": 1, "reward/pass@1": 1}
    assert first_steps([alone] * 9, advantage="gae") == {}
    assert first_steps([wrong] * 9, advantage="gae") == {CONSTANT: 5}
    assert first_steps([right] * 9, advantage="gae") == {SOLVED: 5}
    assert first_steps([wrong, right] * 9, advantage="gae") == {}  # one sample in each step


def test_no_reward_is_expected_to_rise_while_a_critic_warms_up():
    warming_up = [CUT_OFF | {"critic/warming_up": 1}] * 30
    assert first_steps(warming_up + [CUT_OFF] * 30, advantage="gae") == {TRUNCATED: 50}


def test_absent_metrics_are_no_alarm():
    diagnosis = Diagnosis("float32", "group_std")
    assert not any(diagnosis.observe({"train/loss": 1.0}) for _ in range(30))


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 0.02), ("bfloat16", 2.0)])
def test_one_gap_over_the_limit_is_enough(dtype, limit):
    gaps = [{"train/logprob_gap_max": gap} for gap in (limit, limit * 1.1, limit * 9)]
    ((message, step),) = first_steps(gaps, dtype).items()
    assert step == 2
    assert f"differ by over {limit}" in message
    assert first_steps([{"train/logprob_gap_max": math.nan}], dtype, "zero") == {message: 1}


def test_every_message_names_real_settings():
    for message in (
        SOLVED,
        UNIFORM,
        CONSTANT,
        TRUNCATED,
        COLLAPSED,
        *first_steps([{"train/logprob_gap_max": 1}]),
    ):
        names = set(re.findall(r"[a-z]+\.[a-z_]+", message))
        assert names
        assert names <= flatten(parse({})).keys()


def test_old_steps_are_forgotten():
    class Step(dict):
        """A plain dict takes no weak reference."""

    diagnosis, references = Diagnosis("float32", "group_std"), []
    for _ in range(100):
        diagnosis.observe(step := Step(HEALTHY))
        references.append(weakref.ref(step))
    assert sum(reference() is not None for reference in references) <= 5
