"""An update's shape follows the samples that it has, and not `rollout.max_new_tokens`."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

from jaxrl.learning.learner import Frozen, Learner
from jaxrl.learning.optimizer import Optimizer
from jaxrl.storage.paths import locate
from jaxrl.types import Turn
from tests import helpers

PROMPT = [1, 2, 3, 4, 5, 6, 7, 8]


@pytest.fixture
def make(tmp_path):
    """A learner and its weights, for the tiny model with a long context."""
    model = shutil.copytree(locate("example:reverse"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 32768}

    def make(cap, architecture=None, **settings):
        (model / "config.json").write_text(json.dumps(config | (architecture or {})))
        setup = helpers.setup(model__path=model, rollout__max_new_tokens=cap, **settings)
        optimizer = Optimizer(setup.config.optimizer, setup.model, setup.mesh)
        programs = setup.gradients(np.array([len(PROMPT)]))
        reference = None
        if setup.config.algorithm.kl_weight:
            reference = Frozen(programs, setup.model.random_weights(setup.abstract_weights, 1))
        learner = Learner(programs, optimizer, setup.config.optimizer, reference)
        return learner, setup.starting_weights()

    return make


def answer(length, advantage=1.0):
    tokens = np.random.default_rng(length).integers(14, size=length)
    return helpers.response(tokens=tokens, advantage=advantage)


def shape_of(learner, *responses):
    minibatch = learner.prepare([helpers.group(responses, PROMPT)])
    (shape,) = {micro.batch.tokens.shape for micro in minibatch.micro_batches}
    return shape


@pytest.mark.parametrize(
    ("length", "limit"), [(3, 256), (256, 256), (257, 1024), (1025, 4096), (4097, 16384)]
)
def test_a_large_cap_gives_the_shape_of_the_smallest_limit_that_holds_the_answers(
    make, length, limit
):
    sizes = make(limit)[0].gradients.sizes
    shape = shape_of(make(16384)[0], answer(2), answer(length))
    assert shape == (sizes.rows_per_shard, sizes.row_tokens)


def test_a_long_answer_that_is_not_trained_on_widens_nothing(make):
    learner, _ = make(16384)
    assert shape_of(learner, answer(2), answer(5000, advantage=0.0)) == (1, 1024)


@pytest.mark.parametrize(("observed", "row_tokens"), [(10, 1024), (2000, 4096)])
def test_an_episodes_shape_counts_what_the_model_read_too(make, observed, row_tokens):
    learner, _ = make(8, rollout__max_context_tokens=16384, **helpers.agent("lonely"))
    turns = Turn(PROMPT, [3]), Turn([*PROMPT, 3, *[5] * observed], [4])
    episode = dataclasses.replace(helpers.response(tokens=[3, 4], advantage=1.0), turns=turns)
    assert shape_of(learner, episode) == (1, row_tokens)


def test_no_shape_has_more_tokens_than_the_largest(make):
    learner, _ = make(
        2000, optimizer__micro_batch_tokens_per_shard=4000, rollout__prompts_per_step=64
    )
    sizes = learner.gradients.sizes
    assert (sizes.rows_per_shard, sizes.row_tokens) == (1, 2048)
    assert shape_of(learner, answer(3)) == (2, 1024)  # the budget alone would hold three rows


def test_the_gradient_is_the_same_in_a_small_shape_and_in_the_largest(make):
    architecture = {"model_type": "mistral", "sliding_window": 100}  # it cuts the first answer
    learner, weights = make(1200, architecture, algorithm__kl_weight=0.3)
    groups = [helpers.group([answer(200), answer(30, advantage=-1.0)], PROMPT)]
    small = learner.prepare(groups)
    learner.gradients.sizes = dataclasses.replace(learner.gradients.sizes, smaller=())
    large = learner.prepare(groups)
    assert [m.micro_batches[0].batch.tokens.shape[1] for m in (small, large)] == [1024, 1216]
    found, _ = learner.gradient(weights, small)
    expected, _ = learner.gradient(weights, large)
    for name, gradient in expected.items():
        scale = np.abs(gradient).max()
        np.testing.assert_allclose(found[name], gradient, atol=1e-4 * scale, err_msg=name)


def test_the_shape_that_is_compiled_ahead_is_that_of_short_answers(make, caplog):
    learner, weights = make(16384)
    minibatch = learner.prepare([helpers.group([answer(3)], PROMPT)])
    with jax.log_compiles():
        learner.compiler(weights)()
        assert "compilation of jit(_accumulate)" in caplog.text
        caplog.clear()
        learner.gradient(weights, minibatch)
    assert "compilation of jit(_accumulate)" not in caplog.text
