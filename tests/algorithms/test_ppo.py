"""PPO against its formulas, written out token by token for an independent model."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.algorithms.ppo import gae
from jaxrl.run import builder
from jaxrl.types import Turn
from tests import fakes, helpers
from tests.models import tiny
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs")

PPO = {"algorithm__name": "ppo", "rollout__samples_per_prompt": 1}
GAMMA = 0.9
LAMBDA = 0.7
WIDTH = 20
PROMPT = [1, 5, 9]


def plain_gae(reward, values, gamma, gae_lambda):
    """The paper's sum of discounted errors, term by term."""
    rewards = [0.0] * (len(values) - 1) + [reward]
    following = [*values[1:], 0.0]
    errors = [r + gamma * b - a for r, a, b in zip(rewards, values, following, strict=True)]
    return [
        sum((gamma * gae_lambda) ** ahead * error for ahead, error in enumerate(errors[start:]))
        for start in range(len(values))
    ]


def test_gae_of_a_case_worked_by_hand():
    """The errors are 0, -0.125 and 0.75, and each counts a quarter of the one before."""
    assert gae(1.0, np.array([0.125, 0.25, 0.25]), 0.5, 0.5).tolist() == [0.015625, 0.0625, 0.75]


@pytest.mark.parametrize("length", [1, 2, 3, 8, 9, 100])
@pytest.mark.parametrize(("gamma", "gae_lambda"), [(1, 1), (0.99, 0.95), (1, 0), (0, 1)])
def test_gae_is_the_papers_sum(length, gamma, gae_lambda):
    values = np.random.default_rng(0).normal(size=length).astype(np.float32)
    expected = plain_gae(0.7, values.tolist(), gamma, gae_lambda)
    np.testing.assert_allclose(gae(0.7, values, gamma, gae_lambda), expected, atol=1e-12)


def response(tokens, reward, **changes):
    return dataclasses.replace(helpers.trajectory(tokens=tokens, reward=reward), **changes)


def episode(reward, *turns):
    tokens = [token for turn in turns for token in turn.tokens]
    return response(tokens, reward, turns=turns, is_episode=True)


def carried(sample):
    """An older policy sampled the first two tokens, and found them likelier."""
    sample.fields["policy_versions"][:2] = -1
    sample.fields["sampled_logprobs"][:] = -2.0
    return sample


TRUNCATED = response([3, 3, 8, 6, 4, 4, 7, 5], 0.25, stop_reason="length")
UNSCORED = response([8, 2], None)
NO_TURN = episode(0.5)
SAMPLES = [
    response([4, 7, 13, 2], 1.0),
    UNSCORED,
    response([2], 0.0),
    TRUNCATED,
    NO_TURN,
    carried(response([4, 7, 6, 6, 2], -1.0)),
    # The second turn follows a tool's result. Before the third, the history is rewritten.
    episode(
        2.0,
        Turn(PROMPT, [6, 2]),
        Turn([*PROMPT, 6, 2, 11, 12], [7, 8, 2]),
        Turn([*PROMPT, 11, 12, 10], [3, 2]),
    ),
]
COUNTED = [sample for sample in SAMPLES if sample is not UNSCORED and sample is not NO_TURN]


def make_groups():
    return [helpers.group(SAMPLES[:3], PROMPT), helpers.group(SAMPLES[3:], PROMPT, index=1)]


def by_sample(model, pick):
    """For each sample, what `pick` takes of the model's outputs, with a row for each turn."""
    samples = [sample.turns or [Turn(PROMPT, sample.tokens.tolist())] for sample in COUNTED]
    rows = [np.pad(x.sequence, (0, WIDTH - len(x.sequence))) for turns in samples for x in turns]
    every = iter(jax.vmap(model)(np.array(rows)))

    def of_turn(turn):
        before = next(every)[len(turn.prompt_tokens) - 1 + np.arange(len(turn.tokens))]
        return pick(before, np.array(turn.tokens))

    return [jnp.concatenate([of_turn(turn) for turn in turns]) for turns in samples]


def plain_logprobs(spec, params):
    model = functools.partial(helpers.plain_logprobs, spec, params)
    return jnp.concatenate(by_sample(model, lambda x, tokens: x[np.arange(len(tokens)), tokens]))


def plain_values(spec, params):
    """Beside a logit of 0, a logit is the difference of two log-probabilities."""
    head = jnp.concatenate([params["score.weight"], 0 * params["score.weight"]])
    model = functools.partial(helpers.plain_logprobs, spec, params | {"lm_head.weight": head})
    return by_sample(model, lambda x, _: x[:, 0] - x[:, 1] + params["score.bias"])


def per_token(of_sample):
    return np.concatenate([np.broadcast_to(of_sample(x), x.tokens.shape) for x in COUNTED])


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_advantages_losses_and_gradients_are_those_of_a_plain_reference(devices):
    trainer, algorithm = support.engine(
        devices=devices,
        **PPO,
        algorithm__gamma=GAMMA,
        algorithm__gae_lambda=LAMBDA,
        algorithm__mask_truncated=True,
        algorithm__overlong_tokens=2,
        optimizer__passes_per_step=2,
        optimizer__learning_rate=0.003,
        optimizer__micro_batch_tokens_per_shard=15,
    )
    critic = algorithm.critic.trainer
    critic.load().params = critic.model.place(tiny.noisy_params(critic.model))
    values_of = jax.jit(functools.partial(plain_values, trainer.model.spec))
    logprobs_of = jax.jit(functools.partial(plain_logprobs, trainer.model.spec))
    values = [x.tolist() for x in values_of(support.on_host(critic.params))]
    old = logprobs_of(support.on_host(trainer.params))
    rewards = [sample.score.reward - (sample is TRUNCATED) for sample in COUNTED]
    raw = np.concatenate([plain_gae(*x, GAMMA, LAMBDA) for x in zip(rewards, values, strict=True)])
    values = np.concatenate(values)
    returns = values + raw
    advantages = (raw - raw.mean()) / raw.std()
    has_loss = per_token(lambda sample: sample is not TRUNCATED)
    is_stale = per_token(lambda sample: sample.fields["policy_versions"] < 0)
    correction = np.where(is_stale, np.exp(old + 2.0), 1)

    def value_loss(params):
        return ((jnp.concatenate(values_of(params)) - returns) ** 2).mean() / 2

    def policy_loss(params):
        ratio = jnp.exp(logprobs_of(params) - old)
        objective = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
        return -(correction * objective)[has_loss].mean()

    with (
        support.watching_updates(trainer) as of_policy,
        support.watching_updates(critic) as of_critic,
    ):
        groups, metrics = algorithm.update(trainer, make_groups())

    samples = [sample for group in groups for sample in group.trajectories]
    assert (samples[1].advantage, "values" in samples[1].fields) == (None, False)
    assert samples[4].advantage == 0
    counted = [sample for sample in samples if sample.advantage]
    for name, expected in {"values": values, "returns": returns, "advantages": advantages}.items():
        found = np.concatenate([sample.fields[name] for sample in counted])
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=name)
    assert samples[-1].advantage == pytest.approx(advantages[-7:].mean(), abs=1e-4)
    for name, loss, updates in (
        ("train/loss", policy_loss, of_policy),
        ("critic/loss", value_loss, of_critic),
    ):
        differentiate = jax.jit(jax.value_and_grad(loss))
        first, second = (differentiate(support.on_host(update.params)) for update in updates)
        assert metrics[name] == pytest.approx(float(first[0] + second[0]) / 2, rel=1e-4, abs=1e-5)
        support.assert_same_gradient(updates[0].gradient, first[1])
        support.assert_same_gradient(updates[1].gradient, second[1])
        assert devices > 1 or len(updates[0].batch_shapes) > 1
    assert metrics["train/clip_fraction"] > 0
    expected = {
        "critic/value_mean": values.mean(),
        "critic/return_mean": returns.mean(),
        "critic/advantage_std": raw.std(),
        "critic/explained_variance": 1 - (returns - values).var() / returns.var(),
        "critic/learning_rate": 0.006,
        "critic/updates": 2,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_a_lone_sample_keeps_its_reward_in_its_advantage():
    _, algorithm = support.engine(**PPO)
    with mock.patch.object(
        algorithm.critic.trainer, "forward", return_value=[np.array([0.5, 0.25])]
    ):
        (group,), _ = algorithm.assign_advantages([helpers.group([response([4, 2], 1.0)])])
    assert group.trajectories[0].fields["advantages"].tolist() == [0.5, 0.75]


def test_a_sample_whose_advantages_cancel_is_still_trained_on():
    with fakes.fake_engine():
        trainer, algorithm = support.engine(**PPO)
    groups = [helpers.group([response([4, 2], 0.5)])]
    with (
        mock.patch.object(algorithm.critic.trainer, "forward", return_value=[np.array([0.0, 1.0])]),
        mock.patch.object(algorithm.critic.trainer, "forward_backward", return_value={"loss": 0}),
    ):
        (group,), metrics = algorithm.update(trainer, groups)
    assert group.trajectories[0].advantage == 0
    assert metrics["train/loss"] == (4 * 0.5 - 2 * 0.5) / 2


def test_a_step_without_a_token_moves_nothing():
    trainer, algorithm = support.engine(**PPO)
    _, metrics = algorithm.update(trainer, [helpers.group([NO_TURN])])
    assert (metrics["train/skipped_updates"], metrics["critic/skipped_updates"]) == (1, 1)
    assert "critic/explained_variance" not in metrics


@pytest.mark.slow
def test_a_critic_uses_its_own_routers_beside_a_reference_and_a_teacher(tmp_path):
    settings = tiny.save_config("qwen3_moe", tmp_path) | {"algorithm__teacher_path": tmp_path}
    config = helpers.config(**PPO, **settings, algorithm__kl_weight=0.1)
    model = helpers.model(config)
    with mock.patch.object(builder.engine, "training_sampler"):
        engine = builder.build_engine(config, model, model, np.array([8]), [])
    routes = np.tile(np.uint8([6, 1]), (6, 2, 1))
    samples = [
        response([4, 7, 13, 6], 1.0, routes=routes),
        response([8, 8, 3, 2], 0, routes=routes),
    ]
    _, metrics = engine.algorithm.update(engine.trainer, [helpers.group(samples, PROMPT)])
    assert metrics["moe/load_max"] == 4
    assert metrics["critic/moe/load_max"] < 4
    assert "critic/moe/route_mismatch" not in metrics
    assert {"train/kl", "train/teacher_kl"} <= metrics.keys()
