"""The GPU's ordering by counting, and that of other devices, against NumPy."""

import jax
import numpy as np
import pytest

from jaxrl.kernels.ranking import largest, largest_by_counting, place_by_counting, place_by_sorting


@pytest.mark.parametrize("find", [largest, largest_by_counting])
def test_the_largest_scores_come_in_order_and_ties_go_to_the_earlier(find):
    scores = np.random.default_rng(0).choice(np.float32([-np.inf, -1, 0, 0.5, 2]), (3, 20, 9))
    expected = np.argsort(-scores, kind="stable")[..., :8]
    np.testing.assert_array_equal(jax.jit(find, static_argnums=1)(scores, 8), expected)


def test_scores_that_are_not_numbers_still_give_indices_in_range():
    indices = np.asarray(largest_by_counting(np.full(5, np.nan, np.float32), 3))
    assert ((indices >= 0) & (indices < 5)).all()


@pytest.mark.parametrize("place", [place_by_counting, place_by_sorting])
@pytest.mark.parametrize("multiple", [1, 8])
def test_items_are_placed_in_padded_groups_in_their_own_order(place, multiple):
    groups = 5
    keys = np.random.default_rng(0).choice(np.int32([0, 2, 2, 3, groups]), 50)
    sizes = np.bincount(keys)[:groups]
    expected = []
    for key in range(groups):
        expected += [*np.flatnonzero(keys == key), *[len(keys)] * (-sizes[key] % multiple)]
    rows = len(keys) + groups * (multiple - 1)
    placed = jax.jit(place, static_argnums=(2, 3))(keys, sizes, multiple, rows)
    item_of_row, row_of_item = jax.device_get(placed)
    np.testing.assert_array_equal(np.minimum(item_of_row[: len(expected)], len(keys)), expected)
    grouped = np.flatnonzero(keys < groups)
    np.testing.assert_array_equal(item_of_row[row_of_item[grouped]], grouped)
