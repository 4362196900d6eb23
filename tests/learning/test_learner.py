import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.learning.learner import Frozen, Learner, Policy
from jaxrl.learning.optimizer import Optimizer
from tests import helpers

pytestmark = pytest.mark.usefixtures("shared_programs")

RANDOM = np.random.default_rng(0)
GROUPS = [
    helpers.group(
        [
            helpers.response(tokens=RANDOM.integers(14, size=RANDOM.integers(1, 9)), advantage=a)
            for a in advantages
        ],
        prompt=RANDOM.integers(14, size=length).tolist(),
    )
    for length, advantages in [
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
    setup = helpers.setup(**settings)
    optimizer = Optimizer(setup.config.optimizer, setup.model, setup.mesh)
    programs, reference = setup.gradients(np.array([8])), None
    if setup.config.algorithm.kl_weight:
        reference = Frozen(programs, setup.model.random_weights(setup.abstract_weights, 1))
    weights = setup.starting_weights()
    learner = Learner(programs, optimizer, setup.config.optimizer, reference)
    return learner, Policy(weights, optimizer.init(weights))


@functools.cache
def one_row_per_sample(everything):
    """The gradient and the loss by the textbook formula, on the independent model."""
    setup = helpers.setup()
    samples = [
        (g.draw.prompt.tokens, r) for g in GROUPS for r in g.trajectories if r.advantage is not None
    ]
    rows, mask = np.zeros((2, len(samples), 16), int)
    for i, (prompt, r) in enumerate(samples):
        rows[i, : len(prompt) + len(r.tokens)] = [*prompt, *r.tokens]
        mask[i, len(prompt) :][: len(r.tokens)] = 1
    mask, advantages = mask[:, 1:], np.array([[r.advantage] for _, r in samples])

    def forward(weights):
        model = functools.partial(helpers.plain_logprobs, setup.model.spec, weights)
        every = jax.vmap(lambda row: model(row, 0.8))(rows)[:, :-1]
        picked = jnp.take_along_axis(every, rows[:, 1:, None], -1)[..., 0]
        return picked, -(jnp.exp(every) * every).sum(-1)

    def loss(weights, reference):
        logprobs, entropy = forward(weights)
        losses = -advantages * jnp.exp(logprobs - jax.lax.stop_gradient(logprobs))
        if not everything:
            return ((losses * mask).sum(1) / mask.sum(1)).mean()
        gap = forward(reference)[0] - logprobs
        return ((losses + 0.3 * (jnp.exp(gap) - gap - 1) - 0.2 * entropy) * mask).sum() / mask.sum()

    reference = setup.model.random_weights(setup.abstract_weights, 1)
    return jax.jit(jax.value_and_grad(loss))(setup.starting_weights(), reference)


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
    learner, policy = make(**settings)
    gradients, totals = learner.gradient(policy.weights, learner.prepare(GROUPS))
    loss, expected = one_row_per_sample("algorithm__kl_weight" in settings)
    assert totals.loss == pytest.approx(float(loss), abs=1e-6)
    for name, gradient in expected.items():
        scale = np.abs(gradient).max()
        np.testing.assert_allclose(gradients[name], gradient, atol=1e-4 * scale, err_msg=name)
        assert gradients[name].sharding.is_equivalent_to(
            policy.weights[name].sharding, gradient.ndim
        )


def test_the_first_ratio_is_exactly_one_even_in_bfloat16():
    learner, policy = make(model__dtype="bfloat16", algorithm__clip_low=0, algorithm__clip_high=0)
    metrics, _ = learner.update(policy, GROUPS)
    assert metrics["train/clip_fraction"] == 0
    assert metrics["train/logprob_gap_max"] > 1  # these groups' sampled log-probabilities are 0


def test_a_second_pass_is_clipped_against_the_first():
    learner, policy = make(optimizer__passes_per_step=2, optimizer__learning_rate=0.01)
    metrics, _ = learner.update(policy, GROUPS)
    assert 0 < metrics["train/clip_fraction"] < 0.5
    assert policy.updates == 2


@pytest.mark.parametrize("advantage", [0.0, float("inf")])
def test_an_update_with_no_gradient_or_a_bad_one_moves_nothing(advantage):
    learner, policy = make(optimizer__weight_decay=0.1)
    learner.update(policy, GROUPS)
    before = jax.tree.map(np.array, (policy.weights, policy.optimizer_state))
    metrics, _ = learner.update(policy, [helpers.group([helpers.response(advantage=advantage)])])
    jax.tree.map(np.testing.assert_array_equal, before, (policy.weights, policy.optimizer_state))
    assert (metrics["train/updates"], metrics["train/skipped_updates"]) == (1, 1)


def test_each_minibatch_has_its_own_divisor_and_the_old_policy_of_the_steps_start():
    learner, policy = make(optimizer__minibatches_per_step=3, optimizer__learning_rate=0.01)
    start, seen, gradient = jax.tree.map(jnp.copy, policy.weights), [], Learner.gradient

    def spy(self, weights, minibatch, pause):
        result = gradient(self, weights, minibatch, pause)
        seen.extend(minibatch.micro_batches)
        return result

    groups = [helpers.group(g.trajectories, g.draw.prompt.tokens, i) for i, g in enumerate(GROUPS)]
    with mock.patch.object(Learner, "gradient", spy):
        metrics, _ = learner.update(policy, groups)
    assert sorted(float(m.batch.weights.sum()) for m in seen) == pytest.approx([2 / 3, 3 / 4, 1])
    for micro in seen:
        expected = learner.gradients.logprobs(start, micro.batch)
        np.testing.assert_allclose(micro.others.old, expected, atol=1e-5)
    assert (policy.updates, metrics["train/clip_fraction"] > 0) == (3, True)


def test_a_batch_one_update_old_in_four_updates_has_the_lags_one_to_four():
    learner, policy = make(optimizer__minibatches_per_step=2, optimizer__passes_per_step=2)
    policy.updates = 1
    metrics, _ = learner.update(policy, [GROUPS[0]] * 2)
    assert (metrics["train/staleness_max"], metrics["train/staleness_mean"]) == (4, 2.5)
    assert metrics["train/logprob_gap_max"] == 0  # it is over fresh tokens, and there are none


def test_a_step_whose_samples_are_all_masked_has_no_loss_and_moves_nothing():
    learner, policy = make(algorithm__mask_truncated=True, algorithm__aggregation="token_mean")
    cut = dataclasses.replace(helpers.response(advantage=1.0), stop_reason="length")
    metrics, _ = learner.update(policy, [helpers.group([cut] * 4)])
    assert [metrics[f"train/{x}"] for x in ("loss", "updates", "skipped_updates")] == [0, 0, 1]
    assert np.isfinite(list(metrics.values())).all()
    assert int(policy.optimizer_state.count) == 0
