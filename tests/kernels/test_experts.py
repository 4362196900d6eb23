"""Every expert kernel against the definition, which runs all experts on all tokens."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jaxrl.kernels.cpu.experts import cpu_experts
from jaxrl.kernels.experts import ExpertInputs, dense_experts
from jaxrl.kernels.gpu.experts import hopper_experts
from jaxrl.kernels.tpu.experts import megablox_experts
from jaxrl.kernels.xla.experts import xla_experts


def make_arrays(tokens, experts, embed, size, active=2):
    """The inputs that have gradients, and a cotangent. bfloat16 holds each number exactly."""
    rng = np.random.default_rng(tokens)
    stds_and_shapes = [
        (1, (tokens, embed)),
        (1, (tokens, active)),
        (embed**-0.5, (experts, 2 * size, embed)),
        (size**-0.5, (experts, embed, size)),
        (1, (tokens, embed)),
    ]
    return [
        rng.normal(0, std, shape).astype(jnp.bfloat16).astype(np.float32)
        for std, shape in stds_and_shapes
    ]


def all_routes(tokens, experts, active=2):
    rng = np.random.default_rng(0)
    shape = (tokens, active)
    routes = {
        "even": np.arange(tokens * active).reshape(shape) % experts,
        "skewed": np.minimum(rng.geometric(0.3, shape), experts - 1),
        "some elsewhere": rng.integers(-2, experts + 2, shape),
        "all to the last": np.full(shape, experts - 1),
        "all elsewhere": np.full(shape, -1),
    }
    return {name: numbers.astype(np.int32) for name, numbers in routes.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def output_and_gradients(kernel, dtype, routes, arrays):
    def run(x, weights, gate_up, down):
        return kernel(ExpertInputs(x.astype(dtype), routes, weights, gate_up, down, jax.nn.silu))

    *inputs, cotangent = arrays
    output, pull_back = jax.vjp(run, *inputs)
    return output, *pull_back(cotangent.astype(dtype))


def assert_matches_the_definition(kernel, dtype, tokens, experts, embed, size, active=2):
    arrays = make_arrays(tokens, experts, embed, size, active)
    for name, routes in all_routes(tokens, experts, active).items():
        found = jax.device_get(output_and_gradients(kernel, dtype, routes, arrays))
        expected = jax.device_get(output_and_gradients(dense_experts, "float32", routes, arrays))
        for array, reference in zip(found, expected, strict=True):
            tolerance = (1e-5 if dtype == "float32" else 0.02) * np.abs(reference).max()
            np.testing.assert_allclose(np.float32(array), reference, 0, tolerance, err_msg=name)


@pytest.mark.parametrize("kernel", [xla_experts, cpu_experts], ids=["xla", "cpu"])
@pytest.mark.parametrize(
    ("dtype", "tokens", "experts", "embed", "size"),
    [("bfloat16", 9, 40, 128, 64), ("float32", 150, 8, 128, 64), ("float32", 1, 3, 8, 4)],
)
def test_the_xla_kernels(kernel, dtype, tokens, experts, embed, size):
    assert_matches_the_definition(kernel, dtype, tokens, experts, embed, size)


def test_megablox_in_interpret_mode():
    """The blocks overhang an embedding of this size, and the rows do not fill theirs."""
    with pltpu.force_tpu_interpret_mode(True):
        assert_matches_the_definition(megablox_experts, "float32", 150, 4, 1100, 16)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="its interpreter needs jax 0.11")
@pytest.mark.parametrize(
    ("tokens", "experts", "embed", "size"), [(9, 3, 256, 64), (512, 2, 128, 64)]
)
def test_the_hopper_kernel_in_interpret_mode(tokens, experts, embed, size):
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    kernel = hopper_experts(InterpretGPUParams())
    assert_matches_the_definition(kernel, "bfloat16", tokens, experts, embed, size)


@pytest.mark.parametrize("kernel", [xla_experts, cpu_experts], ids=["xla", "cpu"])
def test_nothing_is_added_by_a_scatter(kernel):
    routes = all_routes(9, 4)["even"]
    lowered = output_and_gradients.lower(kernel, "float32", routes, make_arrays(9, 4, 8, 4))
    assert "stablehlo.scatter" not in lowered.as_text()


def test_a_cpu_multiplies_only_the_rows_that_come_to_its_experts(monkeypatch):
    heights = []

    def counted(rows, matrix, dtype):
        jax.debug.callback(lambda: heights.append(len(rows)))
        return rows @ matrix.T

    monkeypatch.setattr("jaxrl.kernels.cpu.experts.project", counted)
    x, weights, gate_up, down, _ = make_arrays(1024, 64, 128, 64, active=4)
    run = jax.jit(
        lambda routes: cpu_experts(ExpertInputs(x, routes, weights, gate_up, down, jax.nn.silu))
    )
    for count in (64, 256):
        heights.clear()
        routes = np.random.default_rng(0).integers(0, count, weights.shape, np.int32)
        run(routes).block_until_ready()
        jax.effects_barrier()
        needed = 2 * (routes < 64).sum()
        assert len(heights) == 2 * 64
        assert needed <= sum(heights) < needed + 2 * 64 * 20


def test_a_cpu_decodes_without_a_copy_of_an_expert_for_each_row():
    """The matrices have several blocks and spans, and an expert gets two rows on average."""
    *arrays, _ = make_arrays(tokens=8, experts=8, embed=1024, size=256)
    _, _, gate_up, _ = arrays

    def run(kernel, routes, x, weights, gate_up, down):
        return kernel(ExpertInputs(x, routes, weights, gate_up, down, jax.nn.silu))

    cases = all_routes(8, 8)
    program = jax.jit(run, static_argnums=0).lower(cpu_experts, cases["even"], *arrays).compile()
    assert program.memory_analysis().temp_size_in_bytes < gate_up.nbytes / 4
    for name, routes in cases.items():
        expected = run(dense_experts, routes, *arrays)
        np.testing.assert_allclose(program(routes, *arrays), expected, atol=2e-5, err_msg=name)
