"""Use a float32 weight in a narrower compute type, and keep its gradient in float32.

A weight's gradient is a sum over tokens, which lie on many devices. Behind a plain cast, JAX takes
that sum in the compute type, so every device that adds its part rounds it again. Here the weight is
still cast before it is gathered, but the sum is in float32.
"""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxrl.kernels.matmul import project


def cast_and_project(
    x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike
) -> Float[Array, "*batch outputs"]:
    """`x @ weight.T`, multiplied in the type of `x` and returned in `dtype`."""
    if _is_narrowed(weight, x.dtype):
        return _project(dtype, x, weight)
    return project(x, weight, dtype)


def cast_and_broadcast(weight: Array, dtype: DTypeLike, batch: tuple[int, ...]) -> Array:
    """The weight in `dtype`, for use in an array of the shape `(*batch, *weight.shape)`.

    It is repeated to that shape only if its gradient needs that.
    """
    if _is_narrowed(weight, dtype):
        return _broadcast(dtype, batch, weight)
    return weight.astype(dtype)


def _is_narrowed(weight: Array, dtype: DTypeLike) -> bool:
    return weight.dtype == jnp.float32 and weight.dtype != dtype


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project(dtype: DTypeLike, x: Array, weight: Array) -> Array:
    return project(x, weight, dtype)


def _project_forward(dtype: DTypeLike, x: Array, weight: Array) -> tuple[Array, tuple[Array, ...]]:
    weight = weight.astype(x.dtype)
    return project(x, weight, dtype), (x, weight)


def _project_backward(_: DTypeLike, saved: tuple[Array, ...], dy: Array) -> tuple[Array, Array]:
    x, weight = saved
    d_weight = jnp.einsum("...o,...i->oi", dy, x, preferred_element_type=jnp.float32)
    return (dy @ weight).astype(x.dtype), d_weight


_project.defvjp(_project_forward, _project_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _broadcast(dtype: DTypeLike, batch: tuple[int, ...], weight: Array) -> Array:
    repeated, _ = _broadcast_forward(dtype, batch, weight)
    return repeated


def _broadcast_forward(
    dtype: DTypeLike, batch: tuple[int, ...], weight: Array
) -> tuple[Array, None]:
    """A checkpoint's policy sees these plain operations, and so need not keep their result."""
    return jnp.broadcast_to(weight.astype(dtype), (*batch, *weight.shape)), None


def _broadcast_backward(_: DTypeLike, batch: tuple[int, ...], __: None, dy: Array) -> tuple[Array]:
    return (dy.astype(jnp.float32).sum(axis=tuple(range(len(batch)))),)


_broadcast.defvjp(_broadcast_forward, _broadcast_backward)
