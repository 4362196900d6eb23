"""Products with weights that are stored as (out, in).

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
    weight, (outputs, inputs) = weight.astype(x.dtype), weight.shape
    if math.prod(x.shape[:-1]) <= _FEW_ROWS:
        on_cpu = _weight_first
    elif inputs < outputs <= 8 * inputs:  # a whole vocabulary's gradient is too slow to turn
        on_cpu = _widening
    else:
        return _plain(dtype, x, weight)
    cpu, default = (functools.partial(product, dtype) for product in (on_cpu, _plain))
    return jax.lax.platform_dependent(x, weight, cpu=cpu, default=default)


def _plain(dtype: DTypeLike, x: Array, weight: Array) -> Array:
    return jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=dtype)


def _weight_first(dtype: DTypeLike, x: Array, weight: Array) -> Array:
    """XLA:CPU repacks the right operand, which had better be the small one."""
    product = jnp.einsum("oi,...i->o...", weight, x, preferred_element_type=dtype)
    return jnp.moveaxis(jax.lax.optimization_barrier(product), 0, -1)


def _backward(_: DTypeLike, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """For the weight's gradient XLA:CPU transposes the left operand: let that be the narrow `x`."""
    x, weight = saved
    turned = jax.lax.optimization_barrier(jnp.einsum("...i,...o->io", x, dy))
    return (dy @ weight).astype(x.dtype), turned.T.astype(x.dtype)


_widening = jax.custom_vjp(_plain, nondiff_argnums=(0,))
_widening.defvjp(lambda dtype, *operands: (_plain(dtype, *operands), operands), _backward)
