"""The interface of the kernels for the gated delta rule, and its step for one token.

Each value head has a state S, a float32 matrix from keys to values. A token decays S, moves S's
value for its key towards its own value, and reads S with its query. Before that, a short causal
convolution mixes each channel of the queries, keys and values with those of the tokens before.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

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


def split_convolved(
    convolved: Float[Array, "*batch key_heads channels"], key_dim: int, group: int
) -> tuple[Array, Array, Array]:
    """The queries and keys [..., key_dim] and the values [..., group, value_dim], in float32."""
    activated = jax.nn.silu(convolved.astype(jnp.float32))
    q, k, v = jnp.split(activated, [key_dim, 2 * key_dim], axis=-1)
    return _unit(q) * key_dim**-0.5, _unit(k), v.reshape(*v.shape[:-1], group, -1)


def delta_step(
    inputs: DeltaInputs, state: DeltaState
) -> tuple[Float[Array, "batch key_heads group value_dim"], DeltaState]:
    """One token of each sequence of a batch: its output, and the state after it."""
    _, _, group, key_dim, _ = state.matrix.shape
    window = jnp.concatenate([state.recent, inputs.mixed[:, None]], axis=1)
    convolved = (window.astype(jnp.float32) * inputs.conv.astype(jnp.float32)).sum(axis=1)
    q, k, v = split_convolved(convolved, key_dim, group)
    keys = k[:, :, None, :, None]
    decayed = state.matrix * jnp.exp(inputs.log_decay)[..., None, None]
    change = inputs.strength[..., None] * (v - (decayed * keys).sum(axis=-2))
    matrix = decayed + keys * change[..., None, :]
    output = (matrix * q[:, :, None, :, None]).sum(axis=-2)
    return output.astype(inputs.mixed.dtype), DeltaState(recent=window[:, 1:], matrix=matrix)


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _NORM_EPSILON)
