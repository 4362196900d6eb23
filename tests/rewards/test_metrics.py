"""The numbers that reward functions give beside their rewards, and rewards by source."""

import asyncio
import math

import pytest

from jaxrl import Sample
from jaxrl.config.parse import parse
from jaxrl.errors import InputError
from jaxrl.rewards.pool import RewardPool
from jaxrl.types import Submission
from tests.rewards.scoring import inline, score


def scores_of(function, completions=("a", "bbb"), **options):
    functions = parse({}, {"reward.functions": [function]}).reward.functions
    with inline(functions) as rewards:
        return score(rewards, completions, **options)


def plain(sample):
    return {"reward": 1, "size": len(sample.completion), "note": "text", "lost": math.nan}


def grouped(samples):
    return [{"reward": 1, "size": len(sample.completion)} for sample in samples]


def verls(solution_str):
    return {"score": 1, "size": len(solution_str), "pred": "7"}


def verls_batch(solution_strs):
    return [verls(text) for text in solution_strs]


@pytest.mark.parametrize("function", [plain, grouped, verls, verls_batch])
def test_a_dict_gives_the_reward_and_its_other_numbers_are_metrics(function):
    name = f"{function.__name__}/size"
    found = [(each.reward, each.metrics) for each in scores_of(function)]
    assert found == [(1, {name: 1}), (1, {name: 3})]


@pytest.mark.parametrize(
    ("returned", "failure"),
    [({"calls": 2}, "lacks the key 'reward'"), ({"reward": None, "calls": 2}, "returned None")],
)
def test_a_dict_without_a_reward_leaves_the_sample_unscored_and_keeps_its_metrics(
    returned, failure
):
    first, _ = scores_of(lambda sample: returned)
    assert (first.reward, first.metrics) == (None, {"lambda/calls": 2})
    assert failure in first.failure


def test_what_goes_to_log_metric_stays_with_the_group_that_it_was_about():
    async def trls(completions, log_metric, **others):
        await asyncio.sleep(0.02 if completions[0] == "a" else 0)
        for text in completions:
            log_metric("size", len(text))
        log_metric("note", "text")
        return [1] * len(completions)

    scores = scores_of(trls, ["a", "bbb", "cccccc", "dddddddd"], group_size=2)
    assert [each.metrics for each in scores] == [{"trls/size": size} for size in (2, 2, 7, 7)]


def test_verls_data_source_is_the_sources_name_unless_the_row_has_one():
    def judge(data_source, solution_str):
        return len(data_source)

    assert scores_of(judge, source="abc")[0].reward == 3
    assert scores_of(judge, source="abc", row={"data_source": "a"})[0].reward == 1


def test_one_pool_gives_each_source_its_own_functions_in_its_own_order():
    def shared(samples):
        return [len(samples)] * len(samples)

    settings = {
        "reward.functions": [shared, lambda sample: 10],
        "reward.weights": [1, 2],
        "reward.by_source": {"a": [lambda sample: 0, shared], "b": [lambda sample: 100]},
        "reward.workers_per_host": 1,
    }
    submissions = [
        Submission.of(Sample(sample_index=index, source=source), group=index // 2)
        for index, source in enumerate(["a", "a", "b", "b", "c", "c"])
    ]
    pool = RewardPool(parse({}, settings).reward)
    try:
        scores = {i: s for future in pool.submit(submissions) for i, s in future.result().items()}
    finally:
        pool.close()
    found = [(scores[i].reward, scores[i].parts, scores[i].correct) for i in (0, 2, 4)]
    assert found == [(2, (0, 2), False), (100, (100,), True), (22, (2, 10), True)]


@pytest.mark.parametrize(
    "spec", ["<function from Python>:of_a_stored_run", "missing.py:judge", "exakt", "math:pow"]
)
def test_an_error_names_the_setting_that_lists_the_function(spec):
    settings = {"reward.by_source": {"a": [spec]}, "reward.workers_per_host": 1}
    with pytest.raises(InputError, match=r"^reward\.by_source: "):
        RewardPool(parse({}, settings).reward)
