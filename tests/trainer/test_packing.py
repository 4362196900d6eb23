"""From a step's groups to the micro-batches that the devices take."""

import random
from dataclasses import replace

import numpy as np
import pytest

from jaxrl.algorithms.minibatch import split_minibatches
from jaxrl.algorithms.policy_gradient import PolicyLoss
from jaxrl.algorithms.sequences import train_sequences
from jaxrl.trainer.forest import Forest
from jaxrl.trainer.sequence import TrainSequence, field_types
from jaxrl.types import Turn
from tests import forests
from tests.helpers import group, resolved, trajectory


def batches(groups, width=16, shards=1, rows=1, aggregation="token_mean", **settings):
    changes = {f"algorithm__{name}": value for name, value in settings.items()}
    config = resolved(algorithm__aggregation=aggregation, **changes)
    loss = PolicyLoss(settings=config.algorithm, user_surrogate=None)
    (minibatch,) = split_minibatches(groups, config, version=0, keep_all=loss.has_other_terms)
    types = field_types(forests.checked(minibatch.sequences))
    return [batch for batch, _ in forests.packed(minibatch.sequences, width, shards, rows, types)]


def targets(batch):
    return batch.predictions.targets[batch.predictions.segment > 0]


def field(batch, name):
    return batch.predictions.fields[name][batch.predictions.segment > 0]


def loss_weights(batch):
    return field(batch, "loss_weight")


def test_a_prompt_stands_once_and_every_sampled_id_is_a_target_whatever_its_value():
    responses = [trajectory(tokens=t, advantage=1.0) for t in ([5, 0, 6, 2], [2], [7, 2])]
    (batch,) = batches([group(responses, prompt=[1, 2, 9])], width=8)
    assert batch.tokens.tolist() == [[1, 2, 9, 5, 0, 6, 7, 0]]
    assert batch.mask.positions.tolist() == [[0, 1, 2, 3, 4, 5, 3, 0]]
    assert batch.mask.subtree_end.tolist() == [[7, 7, 7, 6, 6, 6, 7, 0]]
    assert targets(batch).tolist() == [2, 5, 0, 6, 2, 7, 2]
    assert batch.predictions.source[0, :7].tolist() == [2, 2, 3, 4, 5, 2, 6]


@pytest.mark.parametrize("seed", range(20))
def test_in_a_random_forest_each_prediction_sees_its_own_past_and_no_prefix_is_twice_in_a_row(seed):
    random = np.random.default_rng(seed)
    sequences = forests.random_sequences(random, count=40, longest=24, ids=range(3))
    width = int(random.choice([24, 40, 100, 1000]))
    expected = [
        (index, [*x.prompt_tokens, *x.tokens[: place + 1]])
        for index, x in enumerate(sequences)
        for place in np.flatnonzero(x.loss_mask)
    ]
    found = []
    positions = 0
    for batch, places in forests.packed(sequences, width, shards=2, rows_per_shard=2):
        for index, shard, span in places:
            sources = batch.predictions.source[shard, span] + shard * 2 * width
            for source, target in zip(sources, batch.predictions.targets[shard, span], strict=True):
                row, column = divmod(source, width)
                seen = np.flatnonzero(batch.mask.subtree_end[row, : column + 1] > column)
                assert seen.tolist() == forests.path_to(batch, row, column).tolist()
                assert batch.mask.positions[row, seen].tolist() == list(range(len(seen)))
                found.append((index, [*batch.tokens[row, seen], target]))
        tokens = np.argwhere(batch.mask.subtree_end > 0)
        prefixes = {(row, *batch.tokens[row, forests.path_to(batch, row, i)]) for row, i in tokens}
        assert len(prefixes) == len(tokens)
        positions += len(tokens)
    assert sorted(found) == sorted(expected)
    distinct = {tuple(text[:end]) for _, text in expected for end in range(1, len(text))}
    assert Forest(forests.checked(sequences)).positions == len(distinct) <= positions
    assert positions == len(distinct) or width < 1000


def test_an_episode_of_any_length_needs_few_states_and_no_deep_recursion():
    turns = [TrainSequence([1] * turn, [2, 3]) for turn in range(1200, 0, -1)]
    ((batch, _),) = forests.packed(turns, width=2400)
    assert batch.ancestry.level.max() == 1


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
    assert sorted(np.concatenate([targets(b) for b in result])) == list(range(count))
    assert sum(loss_weights(b).sum() for b in result) == pytest.approx(1)


def test_rows_of_like_cost_run_together_and_the_shards_get_like_shares():
    # All rows are full. Attention costs the more, the longer a row's sequences are.
    lengths = [7, 12, 9, 10, 8, 11]
    sequences = [
        TrainSequence([2 * row + part], [0] * size)
        for row, length in enumerate(lengths)
        for part, size in enumerate([length, 13 - length])
    ]

    def longest(**layout):
        packed = forests.packed(sequences, width=13, shards=2, **layout)
        return [(batch.mask.positions.max(axis=1) + 1).tolist() for batch, _ in packed]

    assert longest(rows_per_shard=1) == [[12, 11], [10, 9], [8, 7]]
    assert longest(rows_per_shard=2) == [[12, 9, 11, 10], [8, 1, 7, 1]]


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
    assert batch.tokens.tolist() == [[1, 3, 4, 2, 5, 6, 9, 5, 7, 8, 0, 0]]
    assert batch.predictions.source[0, :6].tolist() == [1, 2, 4, 5, 8, 9]
    assert targets(batch).tolist() == [4, 2, 6, 2, 8, 2]
    assert field(batch, "sampled_logprobs").tolist() == [0, 1, 2, 3, 4, 5]
    assert loss_weights(batch).sum() == pytest.approx(1)


def test_an_episodes_prompts_become_arrays_once_however_its_history_changes():
    prompts = [[1, 3], [1, 3, 9, 5], [1, 3, 9], [7, 3, 9, 5], [7, 3, 9, 5]]
    turns = tuple(Turn(prompt, [2]) for prompt in prompts)
    sequences = train_sequences(prompts[0], replace(trajectory(tokens=[2] * 5), turns=turns), {})
    assert [sequence.prompt_tokens.tolist() for sequence in sequences] == prompts
    assert all(sequence.prompt_tokens.dtype == np.int32 for sequence in sequences)
