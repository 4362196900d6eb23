"""Reward functions that are given as values, in the pool's processes."""

import functools
import os
import sys
import threading
import types

import pytest

from jaxrl import InputError
from jaxrl.config.callables import wrap_functions
from tests.rewards import foreign_rewards
from tests.rewards.scoring import pool, score


def test_any_callable_scores_and_those_for_trl_and_verl_are_recognised():
    notes = {}

    def writes(sample, scale):
        notes["length"] = scale * len(sample.completion)
        return 0

    class Reads:
        async def __call__(self, sample):
            return notes["length"]

    functions = [
        "exact",
        functools.partial(writes, scale=3),
        Reads(),
        lambda completions, **columns: [float(text) for text in completions],
        foreign_rewards.verl_answer,
    ]
    with pool(wrap_functions(functions)) as rewards:
        (result,) = score(rewards, ["42"], answer="42")
    assert result.parts == (1, 0, 6, 42, 1), result.failure


def test_a_process_that_replaces_a_dead_one_gets_the_function_as_it_was():
    values = [1]
    with pool(wrap_functions([lambda s: values[0] if s.completion else os._exit(1)])) as rewards:
        values[0] = 2
        assert [s.reward for s in score(rewards, ["a", "", "a"])] == [1, None, 1]


def test_a_function_that_cannot_be_pickled_is_named():
    lock = threading.Lock()

    def locked(sample):
        return lock.locked()

    with pytest.raises(InputError, match=r":locked cannot be pickled.*lock.*file\.py:function"):
        pool(wrap_functions([lambda sample: 0, locked]))


def test_a_function_that_a_process_cannot_import_is_named(monkeypatch):
    module = types.ModuleType("only_in_memory")
    exec("def reward(sample): return 0", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(InputError, match=r"cannot load .*:reward.*only_in_memory"):
        pool(wrap_functions([module.reward]))


def test_a_function_must_take_one_sample():
    with pytest.raises(InputError, match="lambda must take one sample"):
        pool(wrap_functions([lambda sample, other: 0]))
