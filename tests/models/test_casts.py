"""A float32 weight that is used in bfloat16 gets a gradient that was never rounded to it."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.models.casts import cast_and_broadcast, cast_and_project

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 100, 8)).astype(jnp.bfloat16)
DY = RANDOM.normal(size=(3, 100, 5)).astype(jnp.bfloat16)
WEIGHT = RANDOM.normal(size=(5, 8)).astype(np.float32)


def exact(array):
    return np.asarray(array).astype(jnp.bfloat16).astype(np.float64)


def test_a_product():
    y, pull_back = jax.vjp(lambda x, weight: cast_and_project(x, weight, x.dtype), X, WEIGHT)
    dx, d_weight = pull_back(DY)
    np.testing.assert_allclose(exact(y), exact(X) @ exact(WEIGHT).T, rtol=2**-8)
    np.testing.assert_allclose(exact(dx), exact(DY) @ exact(WEIGHT), rtol=2**-8)
    np.testing.assert_allclose(d_weight, np.einsum("rto,rti->oi", exact(DY), exact(X)), atol=1e-4)


def test_a_vector():
    vector = WEIGHT[:, 0]
    y, pull_back = jax.vjp(lambda x: cast_and_broadcast(x, jnp.bfloat16, (3, 100)), vector)
    assert y.dtype == jnp.bfloat16
    assert (exact(y) == exact(vector)).all()
    np.testing.assert_allclose(pull_back(DY)[0], exact(DY).sum(axis=(0, 1)), atol=1e-4)
