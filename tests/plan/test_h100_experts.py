"""An expert layer of Qwen3-30B-A3B for H100s. It is compiled, and not run."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.config.schema import MeshConfig
from jaxrl.distributed.mesh import batch_shards, sharding, training_mesh
from jaxrl.kernels.experts import ExpertInputs
from jaxrl.kernels.gpu.experts import SIZE_MULTIPLE, hopper_experts
from jaxrl.kernels.xla.experts import xla_experts
from jaxrl.plan.collectives import find_collectives
from jaxrl.plan.topology import pod_devices
from jaxrl.plan.traffic import conditionals, open_loops
from jaxrl.trainer.experts import sharded_experts

EMBED = 2048
EXPERTS = 128
SIZE = 768
ACTIVE = 8
EXPERT_NUMBERS = 3 * EMBED * SIZE
GIB = 2**30


def layer(mesh, kernel, x, weights, gate_up, down, routes):
    inputs = ExpertInputs(x, routes, weights, gate_up, down, jax.nn.silu)
    return sharded_experts(mesh, kernel, inputs)


def with_gradients(function, trained=4):
    """The output, and the gradients of the first `trained` arguments."""

    def run(*arguments):
        output, pull_back = jax.vjp(
            lambda *first: function(*first, *arguments[trained:]), *arguments[:trained]
        )
        return output, pull_back(output)

    return run


def abstract_inputs(mesh, tokens, dtype="float32"):
    def array(shape, dtype, *axes):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, shape, axes))

    batch = (batch_shards(mesh), tokens)
    return (
        array((*batch, EMBED), "bfloat16", "batch", None, None),
        array((*batch, ACTIVE), "float32", "batch", None, None),
        array((EXPERTS, 2 * SIZE, EMBED), dtype, "experts", None, "embed"),
        array((EXPERTS, EMBED, SIZE), dtype, "experts", "embed", None),
        array((*batch, ACTIVE), "int32", "batch", None, None),
    )


def compile_layer(tokens, *, gpus=1, kernel=None, trained=0, **axes):
    mesh = training_mesh(MeshConfig(**axes), pod_devices(f"h100-{gpus}", 1))

    def function(*inputs):
        return layer(mesh, kernel or hopper_experts(), *inputs)

    inputs = abstract_inputs(mesh, tokens, "float32" if trained == 4 else "bfloat16")
    program = jax.jit(with_gradients(function, trained) if trained else function)
    return program.lower(*inputs).compile()


def skewed_routes(tokens):
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 0.8, EXPERTS) + rng.gumbel(size=(tokens, EXPERTS))
    routes = np.argpartition(-scores, ACTIVE)[:, :ACTIVE]
    assert np.bincount(routes.ravel()).max() > 3 * routes.size / EXPERTS
    return routes


def kernel_calls(text):
    """The launches of the grouped kernel, in a program that must have no other product."""
    assert not re.search(r" (dot|ragged-dot|convolution)\(|__cublas|__triton_\w*gemm", text)
    return len(re.findall(r'custom_call_target="mosaic_gpu', text))


@pytest.mark.parametrize("tokens", [2048, 8192, 16384])
def test_the_kernels_multiply_at_most_1_3_times_the_active_flops(monkeypatch, tokens):
    """Each launch is replaced by a count of what its thread blocks give the tensor cores."""
    flops = []

    def count(product, left, *_):
        block = product.multiplied_rows * product.block_columns
        per_step = 2 * SIZE_MULTIPLE * block * product.blocks_per_unit
        jax.debug.callback(lambda steps: flops.append(per_step * int(steps.sum())), product.steps)
        return jnp.zeros(product.result_shape, left.dtype)

    monkeypatch.setattr("jaxrl.kernels.gpu.experts._launch", count)
    routes = skewed_routes(tokens)[None]

    @jax.jit
    def run(routes):
        mesh = training_mesh(MeshConfig(), jax.devices()[:1])
        *arrays, _ = (jnp.zeros(x.shape, x.dtype) for x in abstract_inputs(mesh, tokens))
        with_gradients(lambda *inputs: layer(mesh, hopper_experts(), *inputs))(*arrays, routes)

    run(routes)
    jax.effects_barrier()
    assert len(flops) == 6
    assert 1 <= sum(flops) / (3 * 2 * routes.size * EXPERT_NUMBERS) <= 1.3


@pytest.mark.slow
def test_over_an_expert_axis_the_flops_are_at_most_1_3_times_the_active_ones(monkeypatch):
    """These are the rows of the shipped configs. No width of a matrix affects the ratio."""
    flops = []

    def count(product, left, *_):
        block = product.multiplied_rows * product.block_columns
        per_step = 2 * SIZE_MULTIPLE * block * product.blocks_per_unit

        def record(steps, _):
            flops.append(per_step * int(steps.sum()))
            return np.zeros((), left.dtype)

        # Like a kernel, this needs its operand, and is dropped if its result is unused.
        scalar = jax.ShapeDtypeStruct((), left.dtype)
        zero = jax.pure_callback(record, scalar, product.steps, left[0, 0])
        return jnp.full(product.result_shape, zero)

    monkeypatch.setattr("jaxrl.kernels.gpu.experts._launch", count)
    mesh = training_mesh(MeshConfig(expert=8), jax.devices())
    routes = skewed_routes(8 * 16896).reshape(8, -1, ACTIVE)
    width = SIZE_MULTIPLE
    arrays = (
        np.zeros((*routes.shape[:2], width), jnp.bfloat16),
        np.zeros(routes.shape, np.float32),
        np.zeros((EXPERTS, 2 * width, width), np.float32),
        np.zeros((EXPERTS, width, width), np.float32),
    )
    run = jax.jit(with_gradients(lambda *inputs: layer(mesh, hopper_experts(), *inputs)))
    jax.block_until_ready(run(*arrays, routes))
    ratio = sum(flops) / (3 * 2 * routes.size * 3 * width**2)
    print(f"FLOPs over the active ones: {ratio:.3f}")
    assert 11 / 9 <= ratio <= 1.3  # The backward pass repeats the first product.


@pytest.mark.usefixtures("gpu_compiler")
@pytest.mark.parametrize(
    ("trained", "calls"),
    [(4, 6), pytest.param(2, 4, marks=pytest.mark.slow)],
    ids=["all weights", "frozen"],
)
def test_those_kernels_are_all_the_products_of_a_compiled_layer(trained, calls):
    text = compile_layer(16384, trained=trained).as_text()
    assert kernel_calls(text) == calls
    assert " sort(" not in text
    # A scatter that wrote to one place twice would do so in no fixed order.
    assert all("unique_indices=true" in line for line in re.findall(r" scatter\(.*", text))


@pytest.mark.usefixtures("gpu_compiler")
@pytest.mark.parametrize("kernel", [hopper_experts(), xla_experts], ids=["hopper", "xla"])
def test_decoding_never_waits_for_the_host(kernel):
    compiled = compile_layer(64, kernel=kernel)
    assert open_loops(compiled.as_text()) == 0
    assert conditionals(compiled.as_text()) == 0
    assert compiled.memory_analysis().temp_size_in_bytes < EXPERTS * EXPERT_NUMBERS


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
def test_tokens_travel_in_memory_that_follows_the_usual_load_and_weights_are_gathered_cast():
    compiled = compile_layer(16384, gpus=16, trained=4, expert=8)
    text = compiled.as_text()
    assert kernel_calls(text) == 7  # The backward pass repeats the first product.
    # If all 8 devices sent all their routes to one, their rows alone would take 4 GiB.
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * GIB
    collectives = find_collectives(text, open_loop_turns=1)
    gathered = sum(x.result_bytes for x in collectives if x.kind == "all-gather")
    assert gathered == 2 * EXPERT_NUMBERS * EXPERTS // 8
