import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels.matmul import project


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize("outputs", [8, 40, 200])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2e-2)])
def test_every_order_of_operands_gives_the_product_and_its_gradients(
    rows, outputs, dtype, tolerance
):
    rng = np.random.default_rng(0)
    shapes = (2, rows, 16), (outputs, 16), (2, rows, outputs)
    x, weight, dy = (rng.standard_normal(shape, np.float32) for shape in shapes)

    @jax.jit
    def run(x, weight):
        y, backward = jax.vjp(lambda x, w: project(x.astype(dtype), w, jnp.float32), x, weight)
        return y, *backward(dy)

    expected = x @ weight.T, dy @ weight, np.einsum("bto,bti->oi", dy, x)
    for got, wanted in zip(run(x, weight), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=tolerance * np.abs(wanted).max())
