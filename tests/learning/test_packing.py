import random
from dataclasses import replace

import numpy as np
import pytest

from jaxrl.config.schema import AlgorithmConfig
from jaxrl.learning.packing import micro_batches, pack
from jaxrl.types import Turn
from tests.helpers import group, response

TOKEN_MEAN = AlgorithmConfig(aggregation="token_mean")


def batches(groups, algorithm=TOKEN_MEAN, width=16, shards=1, rows=1):
    return list(micro_batches(pack(groups, algorithm, width), shards, rows, width))


def test_a_prompt_stands_once_and_every_sampled_id_is_a_target_whatever_its_value():
    responses = [response(tokens=t, advantage=1.0) for t in ([5, 0, 6, 2], [2])]
    (batch,) = batches([group(responses, prompt=[1, 2, 9])], width=8)
    assert batch.tokens.tolist() == [[1, 2, 9, 5, 0, 6, 9, 0]]
    assert batch.positions.tolist() == [[0, 1, 2, 3, 4, 5, 2, 0]]
    assert batch.targets[batch.weights > 0].tolist() == [5, 0, 6, 2, 2]


def test_a_sample_without_loss_is_skipped_but_counts_in_the_mean():
    responses = [response(tokens=[3] * n, advantage=a) for n, a in ((1, 4.0), (3, 0.0), (5, None))]
    (batch,) = batches([group(responses)])
    assert batch.weights[batch.weights > 0].tolist() == [0.25]
    (batch,) = batches([group(responses)], AlgorithmConfig(aggregation="sequence_mean"))
    assert batch.weights[batch.weights > 0].tolist() == [0.5]
    (batch,) = batches([group(responses)], AlgorithmConfig(aggregation="token_mean", kl_weight=1))
    assert batch.weights[batch.weights > 0].tolist() == [0.25] * 4


@pytest.mark.parametrize("seed", range(20))
def test_any_packing_holds_each_token_once_with_weights_that_sum_to_one(seed):
    pick = random.Random(seed).randint
    groups, count = [], 0
    for _ in range(pick(1, 9)):
        responses = []
        for length in (pick(1, 9) for _ in range(pick(1, 6))):
            responses.append(response(tokens=range(count, count + length), advantage=1.0))
            count += length
        groups.append(group(responses, prompt=[1] * pick(1, 8)))
    result = batches(groups, width=pick(16, 60), shards=pick(1, 4), rows=pick(1, 3))
    assert sorted(np.concatenate([b.targets[b.weights > 0] for b in result])) == list(range(count))
    assert sum(b.weights.sum() for b in result) == pytest.approx(1)


def test_rows_are_spread_over_the_shards():
    groups = [group([response(tokens=[3] * 15, advantage=1.0)])] * 2
    (batch,) = batches(groups, shards=2, rows=2)
    assert batch.weights.any(1).tolist() == [True, False, True, False]


def test_a_masked_sample_leaves_the_divisor_too():
    whole = response(tokens=[3, 2], advantage=1.0)
    cut = replace(response(tokens=[4] * 5, advantage=-1.0), stop_reason="length")
    (batch,) = batches([group([whole, cut])], replace(TOKEN_MEAN, mask_truncated=True))
    assert batch.weights[batch.weights > 0].tolist() == [0.5, 0.5]


def test_turns_share_a_sequence_until_one_rewrites_the_past_and_only_they_have_a_loss():
    turns = Turn([1, 3], [4, 2]), Turn([1, 3, 4, 2, 5], [6, 2]), Turn([1, 3, 9, 5, 7], [8, 2])
    talk = replace(response(tokens=[4, 2, 6, 2, 8, 2], advantage=1.0), turns=turns)
    talk.logprobs[:] = range(6)
    (batch,) = batches([group([talk])], width=12)
    assert batch.tokens.tolist() == [[1, 3, 4, 2, 5, 6, 1, 3, 9, 5, 7, 8]]
    assert np.flatnonzero(batch.weights).tolist() == [1, 2, 4, 5, 10, 11]
    assert batch.targets[batch.weights > 0].tolist() == [4, 2, 6, 2, 8, 2]
    assert batch.sampled_logprobs[batch.weights > 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert batch.weights.sum() == pytest.approx(1)
