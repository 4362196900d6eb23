import json
import random

import pytest

from jaxrl.data.prompt_source import PromptSource
from jaxrl.errors import InputError
from tests.rollout.made_up import Rows


def source(rows, shuffle=False, epochs=None, seed=0):
    return PromptSource({"": Rows(range(rows))}, seed=seed, shuffle=shuffle, epochs=epochs)


def rows_of(draws):
    return [draw.row_index for draw in draws]


def test_a_request_wraps_as_many_epochs_as_it_needs():
    prompts = source(3)
    draws = prompts.take(8)
    assert rows_of(draws) == [0, 1, 2, 0, 1, 2, 0, 1]
    assert [draw.epoch for draw in draws] == [0, 0, 0, 1, 1, 1, 2, 2]
    assert prompts.cursor == (2, 2)


def test_the_cursor_stays_in_an_epoch_until_the_next_draw():
    prompts = source(3)
    assert prompts.cursor == (0, 0)
    prompts.take(3)
    assert prompts.cursor == (0, 3)


@pytest.mark.parametrize("epochs", [None, 3])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("rows", [1, 3, 7])
def test_any_requests_with_restores_anywhere_equal_single_draws(rows, shuffle, epochs):
    """Grain takes milliseconds to shuffle one of so few rows, so a shuffle gets fewer tries."""
    requests = 8
    most_draws = 11
    single = source(rows, shuffle, epochs)
    draws = []
    cursors = [single.cursor]
    for _ in range(min(requests * most_draws, single.remaining)):
        draws += single.take(1)
        cursors.append(single.cursor)

    for generator in map(random.Random, range(3 if shuffle else 15)):
        prompts = source(rows, shuffle, epochs)
        taken = 0
        for _ in range(requests):
            if generator.random() < 0.5:
                state = json.loads(json.dumps(prompts.get_state()))
                prompts = source(rows, shuffle, epochs)
                prompts.set_state(state)
            count = generator.randint(0, most_draws)
            expected = draws[taken : taken + count]
            taken += len(expected)
            assert prompts.take(count) == expected
            assert prompts.cursor == cursors[taken]


def test_each_epoch_and_seed_has_its_own_order_of_all_rows():
    orders = [rows_of(p.take(12)) for p in (source(12, True, seed=s) for s in (0, 1)) for _ in "ab"]
    assert all(sorted(order) == list(range(12)) for order in orders)
    assert len(set(map(tuple, orders))) == 4


def test_the_epoch_limit_gives_what_is_left_and_then_nothing():
    prompts = source(5, epochs=1)
    assert [rows_of(prompts.take(4)) for _ in range(3)] == [[0, 1, 2, 3], [4], []]


def test_no_rows_is_an_error():
    with pytest.raises(InputError, match="no rows"):
        source(0)
