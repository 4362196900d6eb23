import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.config.schema import OptimizerConfig
from jaxrl.trainer.optimizer import Optimizer, scheduled_rate
from tests import helpers
from tests.models import tiny
from tests.trainer import support


def optimizer_for(model, **settings):
    return Optimizer(OptimizerConfig(**settings), model.network, model.mesh)


def after_100_small_updates(model, **settings):
    """The final norm's weight, which starts at 1, after gradients of 1 at a rate of 1e-5."""
    optimizer = optimizer_for(model, **settings)
    params = model.starting_params()
    state = optimizer.init(params)
    for _ in range(100):
        ones = jax.tree.map(jnp.ones_like, params)  # An update uses up its gradient.
        params, state = optimizer.apply(ones, state, params, 1.0, 1e-5)
    return params["model.norm.weight"]


def test_the_rate_warms_up_and_then_decays_to_its_floor():
    settings = OptimizerConfig(
        learning_rate=1.0,
        warmup_updates=2,
        decay="cosine",
        decay_updates=2,
        final_rate_fraction=0.2,
    )
    rates = [scheduled_rate(settings, update) for update in range(6)]
    assert rates == pytest.approx([0.5, 1, 1, 0.6, 0.2, 0.2])


def test_updates_are_those_of_optax_adamw_after_clipping():
    model = support.load()
    ours = optimizer_for(
        model, beta1=0.5, beta2=0.8, epsilon=0.01, weight_decay=0.3, max_grad_norm=2
    )
    params = model.starting_params()
    expected = model.starting_params()
    matrices = {name: param.ndim == 2 for name, param in params.items()}
    theirs = optax.chain(
        optax.clip_by_global_norm(2),
        optax.adamw(0.1, 0.5, 0.8, 0.01, weight_decay=0.3, mask=matrices),
    )
    state = ours.init(params)
    their_state = theirs.init(expected)
    for seed in (1, 2):
        gradients = support.random_params(model, seed)
        updates, their_state = jax.jit(theirs.update)(gradients, their_state, expected)
        expected = optax.apply_updates(expected, updates)
        params, state = ours.apply(gradients, state, params, ours.norm(gradients), 0.1)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), params, expected)


def test_small_updates_add_up_when_compute_is_bfloat16():
    weight = after_100_small_updates(support.load(dtype="bfloat16"))
    np.testing.assert_allclose(weight, 0.999, atol=1e-5)


@pytest.mark.parametrize("function", [None, "optax:lion"])
def test_parameters_and_moments_really_are_sharded(function):
    model = support.load(devices=8, data=2, fsdp=2, tensor=2)
    optimizer = optimizer_for(model, function=function)
    params = model.starting_params()

    def check(*trees):
        for array in jax.tree.leaves(trees):
            if array.ndim == 2:
                assert {shard.data.size for shard in array.addressable_shards} == {array.size // 4}

    state = optimizer.init(params)
    check(params, state)
    check(*optimizer.apply(model.starting_params(), state, params, 1.0, 0.1))


def test_a_users_optimizer_gets_the_scheduled_rate_or_is_refused_at_once():
    model = support.load()
    weight = after_100_small_updates(model, function="optax:sgd")
    np.testing.assert_allclose(weight, 0.999, atol=1e-5)
    with pytest.raises(jaxrl.InputError, match="no Optax optimizer that works with a traced rate"):
        jaxrl.Trainer(model, function=helpers.own("branches_on_the_rate"))
    with pytest.raises(jaxrl.InputError, match="keeps the rate in its state"):
        jaxrl.Trainer(model, function=helpers.own("stores_the_rate"))


@pytest.mark.parametrize(
    ("name", "buffer"), [("gemma4_moe", "layer_scalar"), ("glm4_moe", "e_score_correction_bias")]
)
def test_not_even_an_optimizer_that_decays_everything_moves_a_buffer(tmp_path, name, buffer):
    model = helpers.model(helpers.config(**tiny.save_config(name, tmp_path)))
    optimizer = optimizer_for(model, function="optax:adamw")
    before = tiny.noisy_params(model)
    params = model.place(before)
    zeros = model.place({name: np.zeros_like(param) for name, param in before.items()})
    after, _ = optimizer.apply(zeros, optimizer.init(params), params, 1.0, 1.0)
    unmoved = {name for name in before if np.array_equal(before[name], after[name])}
    assert unmoved == {name for name in before if name.endswith(buffer)} != set()


def test_an_update_writes_into_the_gradient_and_the_moments_and_copies_nothing():
    model = support.load()
    optimizer = optimizer_for(model)
    trained = model.abstract_trained
    compiled = optimizer.apply.lower(trained, optimizer.abstract_state, trained, 1.0, 1.0).compile()
    memory = compiled.memory_analysis()
    param_bytes = 4 * model.network.size
    assert memory.alias_size_in_bytes >= 3 * param_bytes
    assert memory.temp_size_in_bytes < param_bytes / 10
