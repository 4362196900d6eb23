"""From a step's groups to the micro-batches that the devices take."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl.algorithms.minibatch import split_minibatches
from jaxrl.algorithms.policy_gradient import PolicyLoss
from jaxrl.trainer.batch import micro_batches, pack
from jaxrl.trainer.sequence import check_sequences, field_types
from jaxrl.trainer.sizes import BatchShape
from jaxrl.types import Turn
from tests.helpers import group, resolved, trajectory


class AnyTokens:
    """Stands in for a model, so that each token of a test can have an id of its own."""

    spec = SimpleNamespace(max_position_embeddings=256)

    def check_tokens(self, tokens, name, is_prompt=False):
        return np.array(tokens, np.int32)


def batches(groups, width=16, shards=1, rows=1, aggregation="token_mean", **settings):
    changes = {f"algorithm__{name}": value for name, value in settings.items()}
    config = resolved(algorithm__aggregation=aggregation, **changes)
    loss = PolicyLoss(settings=config.algorithm, user_surrogate=None)
    (minibatch,) = split_minibatches(groups, config, version=0, keep_all=loss.has_other_terms)
    sequences = check_sequences(AnyTokens(), minibatch.sequences)
    shape = BatchShape(
        row_tokens=width,
        rows_per_shard=rows,
        longest_sample=width,
        head_chunk_tokens=128,
        scan_layers=False,
    )
    packed = micro_batches(sequences, pack(sequences, width), shape, shards, field_types(sequences))
    return [batch for batch, _ in packed]


def loss_weights(batch):
    return batch.fields["loss_weight"][batch.loss_mask]


def test_a_prompt_stands_once_and_every_sampled_id_is_a_target_whatever_its_value():
    responses = [trajectory(tokens=t, advantage=1.0) for t in ([5, 0, 6, 2], [2])]
    (batch,) = batches([group(responses, prompt=[1, 2, 9])], width=8)
    assert batch.tokens.tolist() == [[1, 2, 9, 5, 0, 6, 9, 0]]
    assert batch.positions.tolist() == [[0, 1, 2, 3, 4, 5, 2, 0]]
    assert batch.targets[batch.loss_mask].tolist() == [5, 0, 6, 2, 2]


def test_a_sample_without_loss_is_skipped_but_counts_in_the_mean():
    responses = [
        trajectory(tokens=[3] * n, advantage=a) for n, a in ((1, 4.0), (3, 0.0), (5, None))
    ]
    (batch,) = batches([group(responses)])
    assert loss_weights(batch).tolist() == [0.25]
    (batch,) = batches([group(responses)], aggregation="sequence_mean")
    assert loss_weights(batch).tolist() == [0.5]
    (batch,) = batches([group(responses)], kl_weight=1)
    assert loss_weights(batch).tolist() == [0.25] * 4


@pytest.mark.parametrize("seed", range(20))
def test_any_packing_holds_each_token_once_with_weights_that_sum_to_one(seed):
    pick = random.Random(seed).randint
    groups, count = [], 0
    for _ in range(pick(1, 9)):
        responses = []
        for length in (pick(1, 9) for _ in range(pick(1, 6))):
            responses.append(trajectory(tokens=range(count, count + length), advantage=1.0))
            count += length
        groups.append(group(responses, prompt=[1] * pick(1, 8)))
    result = batches(groups, width=pick(16, 60), shards=pick(1, 4), rows=pick(1, 3))
    assert sorted(np.concatenate([b.targets[b.loss_mask] for b in result])) == list(range(count))
    assert sum(loss_weights(b).sum() for b in result) == pytest.approx(1)


def test_rows_are_spread_over_the_shards():
    groups = [group([trajectory(tokens=[3] * 15, advantage=1.0)])] * 2
    (batch,) = batches(groups, shards=2, rows=2)
    assert batch.loss_mask.any(1).tolist() == [True, False, True, False]


def test_a_masked_sample_leaves_the_divisor_too():
    whole = trajectory(tokens=[3, 2], advantage=1.0)
    cut = replace(trajectory(tokens=[4] * 5, advantage=-1.0), stop_reason="length")
    (batch,) = batches([group([whole, cut])], mask_truncated=True)
    assert loss_weights(batch).tolist() == [0.5, 0.5]


def test_turns_share_a_sequence_until_one_rewrites_the_past_and_only_they_have_a_loss():
    turns = Turn([1, 3], [4, 2]), Turn([1, 3, 4, 2, 5], [6, 2]), Turn([1, 3, 9, 5, 7], [8, 2])
    talk = replace(trajectory(tokens=[4, 2, 6, 2, 8, 2], advantage=1.0), turns=turns)
    talk.fields["sampled_logprobs"][:] = range(6)
    (batch,) = batches([group([talk])], width=12)
    assert batch.tokens.tolist() == [[1, 3, 4, 2, 5, 6, 1, 3, 9, 5, 7, 8]]
    assert np.flatnonzero(batch.loss_mask).tolist() == [1, 2, 4, 5, 10, 11]
    assert batch.targets[batch.loss_mask].tolist() == [4, 2, 6, 2, 8, 2]
    assert batch.fields["sampled_logprobs"][batch.loss_mask].tolist() == [0, 1, 2, 3, 4, 5]
    assert loss_weights(batch).sum() == pytest.approx(1)
