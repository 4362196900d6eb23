"""The prompt source with several sources, weights and a curriculum."""

import json
import random
from collections import Counter

import pytest

from jaxrl.data.prompt_source import PromptSource
from jaxrl.errors import InputError, SharedRunError
from jaxrl.types import DrawRef, Group
from tests.helpers import trajectory
from tests.rollout.made_up import Rows


def mixture(sizes, shuffle=False, epochs=None, **options):
    sources = {name: Rows(range(rows)) for name, rows in sizes.items()}
    return PromptSource(sources, seed=0, shuffle=shuffle, epochs=epochs, **options)


def places(draws):
    return [(draw.source, draw.epoch, draw.row_index) for draw in draws]


def observe(source, draws, correct):
    source.observe(Group(draw, (trajectory(reward=1),) * correct) for draw in draws)


@pytest.mark.parametrize(
    ("weights", "period"),
    [
        ((3, 1), (3, 1)),
        ((0.75, 0.25), (3, 1)),
        ((0.3, 0.1), (3, 1)),
        ((1 / 3, 2 / 3), (1, 2)),
        ((3e-300, 1e-300), (3, 1)),
        ((0.07, 0, 0.29, 0.64), (7, 0, 29, 64)),
    ],
)
def test_any_whole_period_has_exactly_the_shares(weights, period):
    names = "abcd"[: len(weights)]
    sizes = dict(zip(names, (3, 50, 7, 1), strict=False))
    draws = mixture(sizes, weights=dict(zip(names, weights, strict=True))).take(400)
    assert [draw.index for draw in draws] == list(range(400))
    for start in range(400 - sum(period)):
        counts = Counter(draw.source for draw in draws[start : start + sum(period)])
        assert tuple(counts[name] for name in names) == period


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_source_wraps_as_it_would_alone(shuffle):
    sizes = {"a": 3, "b": 50}
    source = mixture(sizes, shuffle, weights={"a": 3, "b": 1})
    draws = source.take(240)
    for name, count in (("a", 180), ("b", 60)):
        alone = mixture({"": sizes[name]}, shuffle).take(count)
        expected = [(name, draw.epoch, draw.row_index) for draw in alone]
        assert places(draw for draw in draws if draw.source == name) == expected
    assert source.metrics() == {
        "data/epoch": 4,
        "data/offset": 28,
        "source/a/drawn": 180,
        "source/a/epoch": 59,
        "source/b/drawn": 60,
        "source/b/epoch": 1,
    }


def test_without_weights_an_epoch_has_every_row_once_whatever_the_limit():
    sizes = {"a": 3, "b": 50, "c": 7}
    draws = mixture(sizes, epochs=2).take(999)
    for epoch in range(2):
        rows = [(name, epoch, row) for name in sizes for row in range(sizes[name])]
        assert sorted(places(draws[60 * epoch : 60 * (epoch + 1)])) == rows
    shorter = mixture(sizes, epochs=1)
    raised = mixture(sizes, epochs=2)
    first = shorter.take(999)
    raised.set_state(shorter.get_state())
    assert first + raised.take(999) == draws
    assert len(draws) == 120


def test_a_source_that_weights_have_put_ahead_still_keeps_the_epoch_limit():
    weighted = mixture({"a": 3, "b": 5}, weights={"a": 3, "b": 1})
    weighted.take(8)
    plain = mixture({"a": 3, "b": 5}, epochs=1)
    plain.set_state(weighted.get_state())
    assert places(plain.take(99)) == [("b", 0, 2), ("b", 0, 3), ("b", 0, 4)]


def test_weights_that_change_at_every_step_are_followed_and_the_state_stays_small():
    def weights(step):
        return {"a": 1 / step**0.5, "b": 0.1}

    source = mixture({"a": 3, "b": 50}, weights=weights)
    owed = 0
    for step in range(1, 200):
        source.start_step(step)
        draws = source.take(3)
        assert {draw.step for draw in draws} == {step}
        owed += 3 * weights(step)["a"] / sum(weights(step).values())
        assert abs(source.metrics()["source/a/drawn"] - owed) < 1
    assert len(json.dumps(source.get_state())) < 300


def test_many_sources_with_weights_that_are_no_simple_fractions_keep_their_shares():
    weights = {f"s{i}": (i + 1) ** 0.7 for i in range(40)}
    whole = mixture(dict.fromkeys(weights, 3), weights=weights)
    restored = mixture(dict.fromkeys(weights, 3), weights=weights)
    draws = whole.take(500)
    restored.set_state(whole.get_state())
    later = whole.take(500)
    assert restored.take(500) == later
    assert restored.get_state() == whole.get_state()
    counts = Counter(draw.source for draw in draws + later)
    for name, weight in weights.items():
        assert abs(counts[name] - 1000 * weight / sum(weights.values())) < 1


@pytest.mark.parametrize("seed", range(20))
def test_any_requests_with_restores_anywhere_equal_single_draws(seed):
    generator = random.Random(seed)
    sizes = {name: generator.randint(1, 9) for name in "abc"}
    varying = lambda step: {"a": step % 3, "b": 1.5, "c": 1 / step}  # noqa: E731
    weights = generator.choice([None, {"a": 3, "b": 1, "c": 0.5}, varying])
    options = {"weights": weights, "epochs": None if weights else 4, "solved_count": 2}
    single = mixture(sizes, **options)
    restored = mixture(sizes, **options)
    for step in range(1, 9):
        state = json.loads(json.dumps(restored.get_state()))
        restored = mixture(sizes, **options)
        restored.set_state(state)
        count = generator.randint(0, 7)
        single.start_step(step)
        restored.start_step(step)
        draws = restored.take(count)
        assert draws == [draw for _ in range(count) for draw in single.take(1)]
        for draw in draws:
            ref = DrawRef(index=draw.index, source=draw.source, position=draw.position, step=step)
            assert restored.get(ref) == draw
            correct = generator.choice([0, 1, 2]) if draw.row_index else 0
            observe(single, [draw], correct)
            observe(restored, [draw], correct)
        assert restored.get_state() == single.get_state()
        assert restored.drawn == sum(
            own["iterator"]["next_index"] for own in restored.get_state()["sources"].values()
        )


def test_a_row_is_skipped_by_its_last_group_and_takes_no_draw_index():
    source = mixture({"": 3}, epochs=3, solved_count=2)
    first = source.take(3)
    observe(source, first[:2], correct=2)
    observe(source, first[1:], correct=1)
    later = source.take(99)
    assert [(draw.index, draw.row_index) for draw in later] == [(3, 1), (4, 2), (5, 1), (6, 2)]
    assert (source.drawn, source.skipped, source.remaining) == (9, 2, 0)


def test_weights_are_shares_of_the_rows_that_are_not_skipped():
    source = mixture({"a": 10, "b": 10}, weights={"a": 1, "b": 1}, solved_count=1)
    observe(source, [draw for draw in source.take(20) if draw.source == "a"][1:], correct=1)
    assert Counter(draw.source for draw in source.take(10)) == {"a": 5, "b": 5}


@pytest.mark.parametrize("weights", [None, {"a": 3, "b": 1}])
def test_a_solved_source_leaves_the_draws_to_the_others_and_all_solved_is_the_end(weights):
    source = mixture({"a": 3, "b": 2}, weights=weights, solved_count=1)
    draws = source.take(20)
    observe(source, [draw for draw in draws if draw.source == "a"], correct=1)
    assert (source.solved_sources, source.is_solved) == (["a"], False)
    assert [draw.source for draw in source.take(5)] == ["b"] * 5
    observe(source, draws, correct=1)
    assert (source.take(5), source.remaining, source.is_solved) == ([], 0, True)


def test_a_schedule_that_asks_only_for_solved_rows_is_an_error():
    source = mixture({"a": 1, "b": 1}, weights=lambda step: {"a": 1, "b": 0}, solved_count=1)
    source.start_step(1)
    observe(source, source.take(1), correct=1)
    assert source.take(1) == []
    with pytest.raises(SharedRunError, match=r"Step 2 .* only a, where every row is solved"):
        source.start_step(2)


def test_a_stored_state_of_a_mixture_opens_and_another_threshold_applies_to_it():
    state = {
        "next_index": 9,
        "skipped": 1,
        "sources": {
            "a": {
                "iterator": {"next_index": 6},
                "skipped": 1,
                "credit": "-1/2",
                "correct_counts": "eAFjYWBgYAJiEAAAAEwABw==",  # 4, 2 and 0
            },
            "b": {"iterator": {"next_index": 4}, "skipped": 0, "credit": "1/2"},
        },
    }
    for solved_count, row in ((None, 0), (3, 1), (2, 2)):
        source = mixture({"a": 3, "b": 5}, weights={"a": 1, "b": 1}, solved_count=solved_count)
        source.set_state(state)
        draws = source.take(2)
        assert places(draws) == [("b", 0, 4), ("a", 2, row)]
        assert (draws[0].index, source.skipped) == (9, 1 + row)


def test_an_empty_source_is_named():
    with pytest.raises(InputError, match=r"data\.train b has no rows"):
        mixture({"a": 3, "b": 0})
