"""The updates of a step, from groups to gradients."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import helpers
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs")

RANDOM = np.random.default_rng(0)
GROUPS = [
    helpers.group(
        [
            helpers.trajectory(tokens=RANDOM.integers(14, size=RANDOM.integers(1, 9)), reward=r)
            for r in rewards
        ],
        prompt=RANDOM.integers(14, size=length).tolist(),
    )
    for length, rewards in [
        (5, [1.0, -0.5, 0.0, -0.5]),
        (1, [0.7, None, -0.7, 0.0]),
        (8, [2.0, -1.0, -3.0, 2.0]),
    ]
]
PLAIN = {"rollout__temperature": 0.8}
EVERYTHING = PLAIN | {
    "algorithm__aggregation": "token_mean",
    "algorithm__kl_weight": 0.3,
    "algorithm__entropy_weight": 0.2,
}


def make(**settings):
    """A trainer, and an algorithm that takes each reward as the advantage."""
    trainer, algorithm = support.engine(algorithm__advantage=helpers.own("unchanged"), **settings)
    if "reference" in algorithm.frozen_models:
        reference = algorithm.frozen_models["reference"]
        reference.load().params = support.random_params(trainer.model, seed=1)
    return trainer, algorithm


@functools.cache
def one_row_per_sample(everything):
    """The gradient and the loss by the textbook formula, on the independent model."""
    model = support.load()
    samples = [(g.draw.prompt.tokens, r) for g in GROUPS for r in g.scored]
    rows, mask = np.zeros((2, len(samples), 16), int)
    for i, (prompt, r) in enumerate(samples):
        rows[i, : len(prompt) + len(r.tokens)] = [*prompt, *r.tokens]
        mask[i, len(prompt) :][: len(r.tokens)] = 1
    mask = mask[:, 1:]
    advantages = np.array([[r.score.reward] for _, r in samples])

    def forward(weights):
        of_row = functools.partial(helpers.plain_logprobs, model.spec, weights)
        every = jax.vmap(lambda row: of_row(row, 0.8))(rows)[:, :-1]
        picked = jnp.take_along_axis(every, rows[:, 1:, None], -1)[..., 0]
        return picked, -(jnp.exp(every) * every).sum(-1)

    def loss(weights, reference):
        logprobs, entropy = forward(weights)
        losses = -advantages * jnp.exp(logprobs - jax.lax.stop_gradient(logprobs))
        if not everything:
            return ((losses * mask).sum(1) / mask.sum(1)).mean()
        gap = forward(reference)[0] - logprobs
        return ((losses + 0.3 * (jnp.exp(gap) - gap - 1) - 0.2 * entropy) * mask).sum() / mask.sum()

    reference = support.random_params(model, seed=1)
    return jax.jit(jax.value_and_grad(loss))(model.starting_params(), reference)


@pytest.mark.parametrize(
    "settings",
    [
        PLAIN,
        PLAIN | {"optimizer__micro_batch_tokens_per_shard": 15},
        PLAIN | {"devices": 8, "mesh__tensor": 4},  # more than the key-value heads
        EVERYTHING,
        EVERYTHING | {"optimizer__micro_batch_tokens_per_shard": 33, "model__remat": True},
        EVERYTHING | {"devices": 8, "mesh__data": 8, "optimizer__micro_batch_tokens_per_shard": 15},
        EVERYTHING | {"devices": 8, "mesh__fsdp": 8, "optimizer__micro_batch_tokens_per_shard": 24},
        EVERYTHING | {"devices": 8, "mesh__data": 2, "mesh__fsdp": 2, "mesh__tensor": 2},
    ],
    ids=lambda settings: " ".join(f"{k.split('__')[-1]}={v}" for k, v in settings.items()),
)
def test_the_gradient_is_that_of_one_row_per_sample_on_any_layout(settings):
    trainer, algorithm = make(**settings)
    with support.watching_updates(trainer) as updates:
        _, metrics = algorithm.update(trainer, GROUPS)
    (update,) = updates
    loss, expected = one_row_per_sample("algorithm__kl_weight" in settings)
    assert metrics["train/loss"] == pytest.approx(float(loss), abs=1e-6)
    support.assert_same_gradient(update.gradient, expected)
    for name, param in trainer.params.items():
        assert update.shardings[name].is_equivalent_to(param.sharding, param.ndim)


def test_the_first_ratio_is_exactly_one_even_in_bfloat16():
    trainer, algorithm = make(
        model__dtype="bfloat16", algorithm__clip_low=0, algorithm__clip_high=0
    )
    _, metrics = algorithm.update(trainer, GROUPS)
    assert metrics["train/clip_fraction"] == 0
    assert metrics["train/logprob_gap_max"] > 1  # these groups' sampled log-probabilities are 0


def test_a_second_pass_is_clipped_against_the_first():
    trainer, algorithm = make(optimizer__passes_per_step=2, optimizer__learning_rate=0.01, **PLAIN)
    _, metrics = algorithm.update(trainer, GROUPS)
    assert 0 < metrics["train/clip_fraction"] < 0.5
    assert trainer.version == 2


@pytest.mark.parametrize("advantage", [0.0, float("inf")])
def test_an_update_with_no_gradient_or_a_bad_one_moves_nothing(advantage, monkeypatch):
    trainer, algorithm = make(optimizer__weight_decay=0.1, **PLAIN)
    algorithm.update(trainer, GROUPS)
    before = jax.tree.map(np.array, (trainer.params, trainer.load().optimizer_state))
    monkeypatch.setattr(algorithm, "assign_advantages", lambda groups: groups)
    groups = [helpers.group([helpers.trajectory(advantage=advantage)])]
    _, metrics = algorithm.update(trainer, groups)
    after = (trainer.params, trainer.load().optimizer_state)
    jax.tree.map(np.testing.assert_array_equal, before, after)
    assert (metrics["train/updates"], metrics["train/skipped_updates"]) == (1, 1)


def test_each_minibatch_has_its_own_divisor_and_the_old_policy_of_the_steps_start():
    trainer, algorithm = make(
        optimizer__minibatches_per_step=3, optimizer__learning_rate=0.01, **PLAIN
    )
    start = trainer.params
    groups = [helpers.group(g.trajectories, g.draw.prompt.tokens, i) for i, g in enumerate(GROUPS)]
    with support.watching_updates(trainer) as updates:
        _, metrics = algorithm.update(trainer, groups)
    weights = []
    for update in updates:
        weights.append(sum(x.fields["loss_weight"] * len(x.tokens) for x in update.sequences))
        expected = trainer.forward(update.sequences, params=start)
        for sequence, logprobs in zip(update.sequences, expected, strict=True):
            np.testing.assert_allclose(sequence.fields["old_logprobs"], logprobs, atol=1e-5)
    assert sorted(weights) == pytest.approx([2 / 3, 3 / 4, 1])
    assert (trainer.version, metrics["train/clip_fraction"] > 0) == (3, True)


def test_a_batch_one_update_old_in_four_updates_has_the_lags_one_to_four():
    trainer, algorithm = make(
        optimizer__minibatches_per_step=2, optimizer__passes_per_step=2, **PLAIN
    )
    trainer.load().updates = 1
    _, metrics = algorithm.update(trainer, [GROUPS[0]] * 2)
    assert (metrics["train/staleness_max"], metrics["train/staleness_mean"]) == (4, 2.5)
    assert metrics["train/logprob_gap_max"] == 0  # it is over fresh tokens, and there are none


def test_a_step_whose_samples_are_all_masked_has_no_loss_and_moves_nothing():
    trainer, algorithm = make(algorithm__mask_truncated=True, algorithm__aggregation="token_mean")
    cut = dataclasses.replace(helpers.trajectory(reward=1.0), stop_reason="length")
    _, metrics = algorithm.update(trainer, [helpers.group([cut] * 4)])
    assert [metrics[f"train/{x}"] for x in ("loss", "updates", "skipped_updates")] == [0, 0, 1]
    assert np.isfinite(list(metrics.values())).all()
    assert int(trainer.load().optimizer_state.count) == 0
