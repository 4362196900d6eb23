"""Products with a weight matrix that is stored as (outputs, inputs).

On CPU the order of the operands matters. Barriers stop the compiler from swapping them back.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

_FEW_ROWS = 64


def project(
    x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike
) -> Float[Array, "*batch outputs"]:
    """`x @ weight.T`, multiplied in the type of `x` and returned in `dtype`."""
    outputs, inputs = weight.shape
    weight = weight.astype(x.dtype)
    if math.prod(x.shape[:-1]) <= _FEW_ROWS:
        on_cpu = _weight_first
    elif inputs < outputs <= 8 * inputs:  # A vocabulary's gradient is too slow to transpose.
        on_cpu = _widening
    else:
        return _plain(dtype, x, weight)
    return jax.lax.platform_dependent(
        x, weight, cpu=functools.partial(on_cpu, dtype), default=functools.partial(_plain, dtype)
    )


def _plain(dtype: DTypeLike, x: Array, weight: Array) -> Array:
    return jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=dtype)


def _weight_first(dtype: DTypeLike, x: Array, weight: Array) -> Array:
    """The product for few rows. XLA:CPU repacks the right operand, so that is the small `x`."""
    product = jnp.einsum("oi,...i->o...", weight, x, preferred_element_type=dtype)
    return jnp.moveaxis(jax.lax.optimization_barrier(product), 0, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _widening(dtype: DTypeLike, x: Array, weight: Array) -> Array:
    """The product for a weight with more outputs than inputs. Only its backward pass is special."""
    return _plain(dtype, x, weight)


def _forward(dtype: DTypeLike, x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return _plain(dtype, x, weight), (x, weight)


def _backward(_: DTypeLike, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, weight = saved
    # For the weight's gradient XLA:CPU transposes the left operand, so that is the narrow `x`.
    d_weight_transposed = jax.lax.optimization_barrier(jnp.einsum("...i,...o->io", x, dy))
    return (dy @ weight).astype(x.dtype), d_weight_transposed.T.astype(x.dtype)


_widening.defvjp(_forward, _backward)
