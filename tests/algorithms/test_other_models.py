"""Training a mixture of experts, beside a reference and a teacher with their own routers."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

from jaxrl.run import builder
from tests import helpers
from tests.models import tiny
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs")

PROMPT = [1, 5, 9]
RESPONSES = [[4, 7, 13, 6], [8, 8, 3, 2]]
ROUTES = np.tile(np.uint8([6, 1]), (6, 2, 1))
"""Every position takes the same two of the eight experts, in both layers."""


def make_group(routes):
    samples = [
        dataclasses.replace(helpers.trajectory(index, tokens, reward=float(index)), routes=routes)
        for index, tokens in enumerate(RESPONSES)
    ]
    return helpers.group(samples, PROMPT)


def make_engine(tmp_path, teacher_name=None, **settings):
    settings |= tiny.save_config("qwen3_moe", tmp_path / "policy")
    teacher = None
    if teacher_name:
        settings["algorithm__teacher_path"] = tmp_path / "teacher"
        teacher = helpers.model(
            helpers.config(**tiny.save_config(teacher_name, tmp_path / "teacher"))
        )
    config = helpers.config(algorithm__kl_weight=0.1, **settings)
    with mock.patch.object(builder.engine, "training_sampler"):
        engine = builder.build_engine(config, helpers.model(config), teacher, np.array([8]), [])
    for trainer in (engine.trainer, *engine.algorithm.frozen_models.values()):
        trainer.load().params = trainer.model.place(tiny.noisy_params(trainer.model))
    return engine


def with_own_routers(trainer):
    """The responses' log-probabilities, by the definition."""

    def of_response(params, tokens):
        every, _ = tiny.plain_logprobs(trainer.model.network, params, tokens[:-1])
        return every[np.arange(2, 6), tokens[3:]]

    tokens = np.array([PROMPT + response for response in RESPONSES])
    return np.array(jax.jit(jax.vmap(of_response, (None, 0)))(trainer.params, tokens))


@pytest.mark.parametrize(
    "teacher", ["glm4_moe", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)]
)
def test_only_the_policy_replays_the_samplers_routes(tmp_path, teacher):
    engine = make_engine(tmp_path, teacher)
    with support.watching_updates(engine.trainer) as updates:
        _, metrics = engine.algorithm.update(engine.trainer, [make_group(ROUTES)])
    (update,) = updates
    for role, field in (("reference", "ref_logprobs"), ("teacher", "teacher_logprobs")):
        expected = with_own_routers(engine.algorithm.frozen_models[role])
        np.testing.assert_allclose([x.fields[field] for x in update.sequences], expected, atol=1e-4)
    assert metrics["train/kl"] > 1e-4  # The reference has the policy's weights, but other routes.
    assert metrics["moe/load_max"] == 4
    assert 0 < metrics["moe/route_mismatch"] < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"algorithm__name": "sft"}, {"model__replay_routing": False}],
    ids=["sft", "no replay"],
)
def test_without_routes_the_routers_own_load_is_logged(tmp_path, settings):
    engine = make_engine(tmp_path, **settings)
    _, metrics = engine.algorithm.update(engine.trainer, [make_group(None)])
    assert metrics["train/kl"] == pytest.approx(0, abs=1e-6)
    assert 1 < metrics["moe/load_max"] <= 4
    assert "moe/route_mismatch" not in metrics
