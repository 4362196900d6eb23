"""The interface of the kernels for the gated delta rule, and its step for one token.

Each value head has a state S, a float32 matrix from keys to values. A token decays S, moves S's
value for its key towards its own value, and reads S with its query. Before that, a short causal
convolution mixes each channel of the queries, keys and values with those of the tokens before.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

_NORM_EPSILON = 1e-6


class DeltaInputs(NamedTuple):
    """What a delta net's projections give, laid out by key head."""

    mixed: Float[Array, "*batch key_heads channels"]
    """A head's query, its key, and the values of its group, before the convolution."""
    conv: Float[Array, "width key_heads channels"]
    """The convolution's weights. The last are those of the token itself."""
    log_decay: Float[Array, "*batch key_heads group"]
    """In float32, like `strength`."""
    strength: Float[Array, "*batch key_heads group"]
    """How far the state's value for the key moves, from 0 to 1."""


class DeltaState(NamedTuple):
    """All that a sequence keeps of its past in one layer. It starts as zeros."""

    recent: Float[Array, "*batch width_less_one key_heads channels"]
    """The `mixed` of the last tokens, the oldest first."""
    matrix: Float[Array, "*batch key_heads group key_dim value_dim"]


class Changes(NamedTuple):
    """What a few tokens do to a state's matrix: decay it, and add an outer product each."""

    decay: Float[Array, "*batch key_heads group"]
    keys: Float[Array, "*batch steps key_heads key_dim"]
    values: Float[Array, "*batch steps key_heads group value_dim"]
    weights: Float[Array, "*batch steps key_heads group"]
    """How far each product has decayed since. It is 0 for a step that is still to come."""


class PendingState(NamedTuple):
    """The states of a decode batch, as the changes that their stored matrices still lack.

    A state is far larger than the changes of a few tokens. So a step reads each matrix once and
    writes none, and `apply_changes` writes them after the last step.
    """

    recent: Float[Array, "batch width_less_one key_heads channels"]
    changes: Changes
    step: Int[Array, ""]


def split_convolved(
    convolved: Float[Array, "*batch key_heads channels"], key_dim: int, group: int
) -> tuple[Array, Array, Array]:
    """The queries and keys [..., key_dim] and the values [..., group, value_dim], in float32."""
    activated = _silu(convolved.astype(jnp.float32))
    q, k, v = jnp.split(activated, [key_dim, 2 * key_dim], axis=-1)
    return _unit(q) * key_dim**-0.5, _unit(k), v.reshape(*v.shape[:-1], group, -1)


def nothing_pending(recent: Array, matrix_shape: tuple[int, ...], steps: int) -> PendingState:
    """The states before the first of at most `steps` tokens. `matrix_shape` is one sequence's."""
    batch = len(recent)
    heads, group, key_dim, value_dim = matrix_shape
    changes = Changes(
        decay=jnp.ones((batch, heads, group), jnp.float32),
        keys=jnp.zeros((batch, steps, heads, key_dim), jnp.float32),
        values=jnp.zeros((batch, steps, heads, group, value_dim), jnp.float32),
        weights=jnp.zeros((batch, steps, heads, group), jnp.float32),
    )
    return PendingState(recent=recent, changes=changes, step=jnp.int32(0))


def delta_step(
    inputs: DeltaInputs,
    state: PendingState,
    read: Callable[[Array, Array], tuple[Array, Array]],
    is_live: Bool[Array, " batch"],
) -> tuple[Float[Array, "batch key_heads group value_dim"], PendingState]:
    """One token of each sequence of a batch: its output, and the state after it.

    `read` multiplies the queries and the keys by the stored matrices. The state of a row that is
    not live stays as it is.
    """
    old = state.changes

    def if_live(new: Array, otherwise: Array | float) -> Array:
        return jnp.where(jnp.expand_dims(is_live, range(1, new.ndim)), new, otherwise)

    window = jnp.concatenate([state.recent, inputs.mixed[:, None]], axis=1)
    convolved = _sum_of_steps(window.astype(jnp.float32) * inputs.conv.astype(jnp.float32))
    q, k, v = split_convolved(convolved, key_dim=old.keys.shape[-1], group=old.decay.shape[-1])
    own_decay = if_live(jnp.exp(inputs.log_decay), 1)
    decay = old.decay * own_decay
    weights = old.weights * own_decay[:, None]

    def times_state(x: Array, times_stored: Array) -> Array:
        scores = weights * (old.keys * x[:, None]).sum(axis=-1, keepdims=True)
        return decay[..., None] * times_stored + _sum_of_steps(scores[..., None] * old.values)

    stored_q, stored_k = read(q, k)
    change = inputs.strength[..., None] * (v - times_state(k, stored_k))
    output = times_state(q, stored_q) + (q * k).sum(axis=-1)[..., None, None] * change

    def with_step(steps: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(steps, if_live(new, 0), state.step, axis=1)

    changes = Changes(
        decay=decay,
        keys=with_step(old.keys, k),
        values=with_step(old.values, change),
        weights=with_step(weights, jnp.ones_like(decay)),
    )
    recent = if_live(window[:, 1:], state.recent)
    state = PendingState(recent=recent, changes=changes, step=state.step + 1)
    return output.astype(inputs.mixed.dtype), state


def apply_changes(
    matrix: Float[Array, "*batch key_heads group key_dim value_dim"], changes: Changes
) -> Array:
    """The matrix after the changes."""
    keys = jnp.unstack(changes.keys, axis=-3)
    values = jnp.unstack(changes.weights[..., None] * changes.values, axis=-4)
    matrix = changes.decay[..., None, None] * matrix
    # Written out, this sum is one elementwise kernel, and in float32 on every device.
    for key, value in zip(keys, values, strict=True):
        matrix += key[..., None, :, None] * value[..., None, :]
    return matrix


def _sum_of_steps(x: Float[Array, "batch steps ..."]) -> Array:
    """Written out, the sum is one elementwise kernel. XLA:CPU's reduction is far slower."""
    first, *others = jnp.unstack(x, axis=1)
    return sum(others, start=first)


@jax.custom_jvp
def _silu(x: Array) -> Array:
    """As a quotient, which XLA:CPU keeps. A product it would repeat, convolution and all."""
    return x / (1 + jnp.exp(-x))


@_silu.defjvp
def _silu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The quotient's own derivative would be NaN where the exponential overflows."""
    _, tangent = jax.jvp(jax.nn.silu, primals, tangents)
    return _silu(*primals), tangent


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _NORM_EPSILON)
