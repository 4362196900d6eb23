"""Updates on episodes whose history is rewritten in every turn."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.algorithms.minibatch import split_minibatches
from jaxrl.algorithms.split_samples import sum_other_sequences
from jaxrl.types import Turn
from tests import helpers
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs")

WIDTH = 24


def episode(random, turn_count, reward):
    """Each turn reads the earlier results, but none of the earlier replies."""
    history = [1, 5, 9]
    turns = []
    for _ in range(turn_count):
        turns.append(Turn(history, random.integers(7, size=random.integers(1, 5)).tolist()))
        history = history + random.integers(7, 14, size=3).tolist()
    tokens = [token for turn in turns for token in turn.tokens]
    trajectory = helpers.trajectory(tokens=tokens, reward=reward)
    trajectory.fields["sampled_logprobs"][:] = random.uniform(-2.9, -2.4, len(tokens))
    trajectory.fields["policy_versions"][: len(tokens) // 2] = -1
    return dataclasses.replace(trajectory, turns=tuple(turns))


RANDOM = np.random.default_rng(0)
EPISODES = [episode(RANDOM, turns, reward) for turns, reward in [(5, 1.0), (1, -0.5), (4, -2.0)]]


def episode_logprobs(spec, params):
    """For each episode, the log-probabilities of all its replies, by one row for each turn."""
    turns = [turn for episode in EPISODES for turn in episode.turns]
    rows = np.array([np.pad(turn.sequence, (0, WIDTH - len(turn.sequence))) for turn in turns])
    every = iter(jax.vmap(functools.partial(helpers.plain_logprobs, spec, params))(rows))

    def of_turn(turn):
        return next(every)[len(turn.prompt_tokens) - 1 + np.arange(len(turn.tokens)), turn.tokens]

    return [jnp.concatenate([of_turn(turn) for turn in episode.turns]) for episode in EPISODES]


@pytest.mark.parametrize(("budget", "correction"), [(18, "truncate"), (None, "truncate_carried")])
def test_the_ratio_and_the_correction_are_those_of_the_whole_episode(budget, correction):
    trainer, algorithm = support.engine(
        algorithm__advantage=helpers.own("unchanged"),
        algorithm__surrogate="sequence_clipped",
        algorithm__clip_low=0.99,
        algorithm__clip_high=100.0,
        algorithm__correction=correction,
        algorithm__correction_level="sequence",
        algorithm__correction_high=1000.0,
        optimizer__passes_per_step=2,
        optimizer__learning_rate=0.01,
        optimizer__micro_batch_tokens_per_shard=budget,
    )
    logprobs = functools.partial(episode_logprobs, trainer.model.spec)

    @jax.jit
    @jax.grad
    def gradient(params, old_params):
        total = 0
        for episode, new, old in zip(EPISODES, logprobs(params), logprobs(old_params), strict=True):
            counts = (episode.fields["policy_versions"] < 0) | (correction == "truncate")
            weight = jnp.exp(((old - episode.fields["sampled_logprobs"]) * counts).sum())
            total -= weight * episode.score.reward * jnp.exp((new - old).mean()) / len(EPISODES)
        return total

    start = trainer.params
    with support.watching_updates(trainer) as updates:
        algorithm.update(trainer, [helpers.group(EPISODES)])
    assert len(updates) == 2
    for update in updates:
        assert len(update.batch_shapes) == (3 if budget else 1)
        support.assert_same_gradient(update.gradient, gradient(update.params, start))


def test_a_correction_of_carried_tokens_takes_no_forward_pass_if_there_are_none():
    config = helpers.config(
        algorithm__correction="truncate_carried", algorithm__correction_level="sequence"
    )
    groups = [helpers.group([dataclasses.replace(x, advantage=1.0) for x in EPISODES])]
    (minibatch,) = split_minibatches(groups, config, version=-1, keep_all=True)
    assert len(minibatch.split_samples) == 2
    trainer = mock.Mock()
    sum_other_sequences(minibatch.split_samples, trainer, config.algorithm)
    trainer.forward.assert_not_called()
    assert {sequence.fields["other_gap"] for sequence in minibatch.sequences} == {0}
