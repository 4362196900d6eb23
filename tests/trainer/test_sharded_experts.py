"""The experts over a mesh of 8 devices, against the definition on one."""

import functools

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.schema import MeshConfig
from jaxrl.distributed.mesh import training_mesh
from jaxrl.kernels.cpu.experts import cpu_experts
from jaxrl.trainer.experts import sharded_experts
from tests.kernels.test_experts import assert_matches_the_definition
from tests.models import tiny
from tests.trainer import support

ROWS = 8


def on_mesh(mesh, inputs):
    def in_rows(array):
        return array.reshape(ROWS, -1, array.shape[-1])

    rows = inputs._replace(
        x=in_rows(inputs.x), routes=in_rows(inputs.routes), weights=in_rows(inputs.weights)
    )
    return sharded_experts(mesh, cpu_experts, rows).reshape(inputs.x.shape)


@pytest.mark.parametrize(
    ("axes", "experts"),
    [
        ({"expert": 8}, 16),
        ({"fsdp": 2, "expert": 2, "tensor": 2}, 8),
        ({"data": 2, "fsdp": 2, "tensor": 2}, 6),  # fsdp splits the embedding.
        ({"expert": 2, "tensor": 4}, 6),  # The tensor axis splits only the tokens.
        ({"fsdp": 8}, 8),
    ],
)
def test_values_and_gradients_with_even_and_skewed_routes(axes, experts):
    kernel = functools.partial(on_mesh, training_mesh(MeshConfig(**axes), jax.devices()))
    assert_matches_the_definition(kernel, "float32", ROWS * 13, experts, 8, 4, active=3)


@pytest.mark.parametrize(
    ("name", "lora_rank"), [pytest.param("gemma4_moe", 0, marks=pytest.mark.slow), ("glm4_moe", 2)]
)
def test_a_models_gradient_with_an_expert_axis_is_that_of_its_definition(tmp_path, name, lora_rank):
    tiny.save_config(name, tmp_path)
    model = jaxrl.load_model(
        tmp_path, random_weights=True, lora_rank=lora_rank, remat=True, expert=2, tensor=2
    )
    params = tiny.noisy_params(model)
    model.load_params = lambda names: {name: model.place(params)[name] for name in names}
    tokens = np.random.default_rng(0).integers(3, 14, (6, 12))

    def plain_loss(trained):
        def one(row):
            logprobs, _ = tiny.plain_logprobs(model.network, params | trained, row)
            return -logprobs[np.arange(3, 11), row[4:]].sum()

        return jax.vmap(one)(tokens).sum()

    loss, expected = jax.jit(jax.value_and_grad(plain_loss))(model.network.only_trained(params))
    trainer = jaxrl.Trainer(model)
    sequences = [jaxrl.TrainSequence(prompt_tokens=row[:4], tokens=row[4:]) for row in tokens]
    metrics = trainer.forward_backward(sequences, lambda outputs, _: -outputs.logprobs)
    assert metrics["loss"] == pytest.approx(float(loss), rel=1e-5)
    found = support.on_host(support.waiting_gradient(trainer))
    for key in model.network.trained:
        if model.network.param_specs[key].is_buffer:
            assert not found.pop(key).any()
            del expected[key]
    support.assert_same_gradient(found, support.on_host(expected))
