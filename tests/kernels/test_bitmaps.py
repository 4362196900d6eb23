"""Sampling masks as bitmaps and as entries, at the size of a real vocabulary."""

import jax
import numpy as np
import pytest

from jaxrl.kernels.bitmaps import from_bitmaps, read_entries, to_bitmaps, write_entries
from jaxrl.sampling_masks import MOST_TOKENS, SamplingMasks, word_count

VOCABULARY = 151_669
RANDOM = np.random.default_rng(0)
IDS = [
    [0],
    [],
    [15, 16, VOCABULARY - 1],
    sorted(RANDOM.choice(VOCABULARY, 5000, replace=False).tolist()),
    list(range(VOCABULARY)),
    [7],
]
MASKS = SamplingMasks.of(np.array(ids, int) for ids in IDS)
IS_KEPT = np.array([np.isin(np.arange(VOCABULARY), ids) for ids in IDS])


def listed(masks):
    return [ids.tolist() for ids in masks]


def test_a_mask_takes_an_entry_for_each_id_or_for_each_word_whichever_is_less():
    assert listed(MASKS) == IDS
    assert MASKS.sizes.tolist() == [len({token // 16 for token in ids}) for ids in IDS]


def test_the_whole_of_the_largest_vocabulary_fits():
    (ids,) = SamplingMasks.of([np.arange(MOST_TOKENS)])
    np.testing.assert_array_equal(ids, np.arange(MOST_TOKENS))


def test_masks_are_sliced_and_joined_as_a_list_is():
    for span in (slice(2, 4), slice(-1, None), slice(0, 0), slice(4, 2), slice(5, 99)):
        assert listed(MASKS[span]) == IDS[span]
    assert listed(np.concatenate([MASKS[5:], MASKS[:3]])) == IDS[5:] + IDS[:3]
    assert listed(MASKS.selected(np.arange(6) % 2 == 0)) == IDS[::2]
    assert listed(MASKS[2:4].spread(np.array([False, True, False, True]))) == [
        [],
        IDS[2],
        [],
        IDS[3],
    ]
    with pytest.raises(IndexError, match="step"):
        MASKS[::2]


@pytest.mark.parametrize("token", [0, 7, 14, 16, VOCABULARY - 1])
def test_a_mask_allows_its_ids_and_an_empty_one_allows_all(token):
    expected = [token in ids or not ids for ids in IDS]
    assert MASKS.allows(np.full(len(IDS), token, np.int32)).tolist() == expected


def test_entries_are_read_from_bitmaps_in_pieces():
    bitmaps = jax.jit(to_bitmaps)(IS_KEPT)
    read = jax.jit(read_entries, static_argnums=2)
    pieces = [read(bitmaps, start, 3000) for start in range(0, len(MASKS.entries), 3000)]
    np.testing.assert_array_equal(np.concatenate(pieces)[: len(MASKS.entries)], MASKS.entries)


def test_entries_are_written_into_the_bitmaps_of_each_part_of_the_vocabulary():
    half = word_count(VOCABULARY) // 2
    rows = np.append(np.repeat(np.arange(len(IDS)), MASKS.sizes), -1)
    entries = np.append(MASKS.entries, np.uint32(0xFFFF))
    empty = np.zeros((len(IDS), half), np.uint16)
    parts = [jax.jit(write_entries)(empty, rows, entries, first) for first in (0, half)]
    found = jax.jit(from_bitmaps, static_argnums=1)(np.concatenate(parts, axis=1), VOCABULARY)
    np.testing.assert_array_equal(found, IS_KEPT | ~IS_KEPT.any(axis=1, keepdims=True))
