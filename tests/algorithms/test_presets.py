"""Each preset against its paper's objective, written out for an independent model."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient

from jaxrl.algorithms.minibatch import split_minibatches
from jaxrl.config.presets import PRESETS
from tests import helpers
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs")

LIMIT = 10
REWARDS = np.array([[1, 0, 0.5, 0], [0, 1, 1, 0.25]])
LENGTHS = np.array([[3, 10, 1, 6], [9, 2, 5, 7]])
PROMPT = 4
SEQUENCES = np.random.default_rng(0).integers(14, size=(2, 4, PROMPT + LIMIT))
SEQUENCES[:, :, :PROMPT] = SEQUENCES[:, :1, :PROMPT]
MASK = np.arange(LIMIT) < LENGTHS[..., None]


def z_scores(rewards):
    centred = rewards - rewards.mean(1, keepdims=True)
    return (centred / rewards.std(1, keepdims=True))[..., None]


def clipped(ratio, advantage, low, high):
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - low, 1 + high) * advantage)


def per_token(values):
    return (values * MASK).sum() / MASK.sum()


SHAPED = REWARDS + np.where(LENGTHS > 8, (8 - LENGTHS) / 2, 0)


def grpo(new, old, _):
    return (
        (clipped(jnp.exp(new - old), z_scores(REWARDS), 0.2, 0.2) * MASK).sum(-1) / LENGTHS
    ).mean()


def dr_grpo(new, old, _):
    advantage = (REWARDS - REWARDS.mean(1, keepdims=True))[..., None]
    return (clipped(jnp.exp(new - old), advantage, 0.2, 0.2) * MASK).sum(-1).mean() / LIMIT


def dapo(new, old, _):
    return per_token(clipped(jnp.exp(new - old), z_scores(SHAPED), 0.2, 0.28))


def gspo(new, old, _):
    ratio = jnp.exp(((new - old) * MASK).sum(-1) / LENGTHS)
    return clipped(ratio, z_scores(REWARDS)[..., 0], 3e-4, 4e-4).mean()


def rloo(new, old, _):
    others = (REWARDS.sum(1, keepdims=True) - REWARDS) / 3
    return ((REWARDS - others) * (new * MASK).sum(-1)).mean()


def cispo(new, old, _):
    return per_token(stop_gradient(jnp.minimum(jnp.exp(new - old), 5)) * z_scores(SHAPED) * new)


def reinforce_pp(new, old, _):
    returns = np.broadcast_to(REWARDS[..., None], MASK.shape)
    advantage = (returns - returns[MASK].mean()) / returns[MASK].std()
    return per_token(clipped(jnp.exp(new - old), advantage, 0.2, 0.2))


def ppo(new, old, _):
    """A new critic's values are all 0. `test_ppo.py` has one that has learned."""
    return reinforce_pp(new, old, _)


def sft(new, old, _):
    return per_token(new)


def distill(new, old, teacher):
    return per_token(clipped(jnp.exp(new - old), teacher - old, 0.2, 0.2))


@functools.cache
def models():
    """The policy, an old one far enough off for every clip to act, and a teacher."""
    model = support.load()
    policy = model.starting_params()
    teacher = support.random_params(model, seed=1)
    old = policy | {"lm_head.weight": policy["lm_head.weight"] + 3 * teacher["lm_head.weight"]}

    def logprobs(weights):
        of_row = functools.partial(helpers.plain_logprobs, model.spec, weights)
        every = jax.vmap(jax.vmap(of_row))(SEQUENCES)[:, :, PROMPT - 1 : -1]
        return jnp.take_along_axis(every, SEQUENCES[:, :, PROMPT:, None], -1)[..., 0]

    plain = jax.jit(logprobs)
    new, pull_back = jax.vjp(plain, policy)
    return (old, teacher), (new, plain(old), plain(teacher)), pull_back


def test_the_case_reaches_past_every_clip():
    new, old, _ = models()[1]
    ratios = np.exp(new - old)[MASK]
    assert np.histogram(ratios, [0, 0.8, 1.2, 1.28, 5, np.inf])[0].all()


def scored_groups():
    groups = []
    for sequences, lengths, rewards in zip(SEQUENCES, LENGTHS, REWARDS, strict=True):
        samples = []
        for tokens, length, reward in zip(sequences[:, PROMPT:], lengths, rewards, strict=True):
            sample = helpers.trajectory(tokens=tokens[:length], reward=reward)
            samples.append(replace(sample, stop_reason="length" if length == LIMIT else "stop"))
        groups.append(helpers.group(samples, sequences[0, :PROMPT].tolist()))
    return groups


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "dpo"])  # see test_dpo.py
def test_a_presets_loss_and_gradient_are_its_papers(name, monkeypatch):
    (old, teacher), logprobs, pull_back = models()
    trainer, algorithm = support.engine(
        longest_prompt=PROMPT + LIMIT * (name == "sft"),
        algorithm__name=name,
        algorithm__teacher_path="the teacher" if name == "distill" else None,
        rollout__max_new_tokens=LIMIT,
        optimizer__micro_batch_tokens_per_shard=32,
    )
    if name == "distill":
        algorithm.frozen_models["teacher"].load().params = teacher

    def split_with_the_old_policy(*arguments, **keywords):
        (minibatch,) = split_minibatches(*arguments, **keywords)
        minibatch.keep_old_logprobs(trainer.forward(minibatch.sequences, params=old))
        return [minibatch]

    for module in ("policy_gradient", "sft"):
        target = f"jaxrl.algorithms.{module}.split_minibatches"
        monkeypatch.setattr(target, split_with_the_old_policy)
    with support.watching_updates(trainer) as updates:
        _, metrics = algorithm.update(trainer, scored_groups())
    (update,) = updates
    assert len(update.batch_shapes) > 1

    objective, by_logprobs = jax.value_and_grad(globals()[name])(*logprobs)
    assert metrics["train/loss"] == pytest.approx(-float(objective), abs=1e-5, rel=1e-4)
    support.assert_same_gradient(update.gradient, pull_back(-by_logprobs)[0])
