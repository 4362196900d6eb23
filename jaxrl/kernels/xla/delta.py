"""The gated delta rule for many tokens at once, a chunk at a time, in plain XLA.

Within a chunk all is matrix products. A token's change to the state depends on the changes of the
tokens before it, which is a triangular system. Only the state passes from chunk to chunk.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class Chunk(NamedTuple):
    """All of a chunk that does not depend on the state that it starts from."""

    values: Float[Array, "*heads tokens value_dim"]
    """The changes to the state's values, if the state were zero."""
    readers: Float[Array, "*heads tokens key_dim"]
    """Times the state, what is to be taken from those changes."""
    queries: Float[Array, "*heads tokens key_dim"]
    """Decayed from the chunk's start."""
    scores: Float[Array, "*heads tokens tokens"]
    """How much of each change a token's output takes."""
    keys: Float[Array, "*heads tokens key_dim"]
    """Decayed to the chunk's end."""
    decay: Float[Array, "*heads"]


def prepare_chunks(
    q: Float[Array, "*chunks tokens key_heads key_dim"],
    k: Float[Array, "*chunks tokens key_heads key_dim"],
    v: Float[Array, "*chunks tokens key_heads group value_dim"],
    log_decay: Float[Array, "*chunks tokens key_heads group"],
    strength: Float[Array, "*chunks tokens key_heads group"],
) -> Chunk:
    """Chunks with the leading axes [*chunks, key_heads, group].

    Each chunk is of one sequence. A token whose `log_decay` and `strength` are 0 is padding.
    """
    q = jnp.moveaxis(q, -3, -2)[..., None, :, :]
    k = jnp.moveaxis(k, -3, -2)[..., None, :, :]
    v = jnp.moveaxis(v, -4, -2)
    strength = jnp.moveaxis(strength, -3, -1)[..., None]
    total = jnp.moveaxis(log_decay, -3, -1).cumsum(axis=-1)[..., None]
    tokens = total.shape[-2]
    is_past = jnp.tri(tokens, dtype=bool)
    between = jnp.exp(jnp.where(is_past, total - total.mT, -jnp.inf))
    interference = jnp.tril(strength * between * (k @ k.mT), -1)
    wanted = jnp.concatenate([strength * v, strength * jnp.exp(total) * k], axis=-1)
    solved = jax.lax.linalg.triangular_solve(
        interference, wanted, left_side=True, lower=True, unit_diagonal=True
    )
    values, readers = jnp.split(solved, [v.shape[-1]], axis=-1)
    return Chunk(
        values=values,
        readers=readers,
        queries=q * jnp.exp(total),
        scores=between * (q @ k.mT),
        keys=k * jnp.exp(total[..., -1:, :] - total),
        decay=jnp.exp(total[..., -1, 0]),
    )


def advance(
    matrix: Float[Array, "*heads key_dim value_dim"], chunk: Chunk
) -> tuple[Float[Array, "*heads key_dim value_dim"], Float[Array, "*heads tokens value_dim"]]:
    """The state after a chunk, and its tokens' outputs."""
    changes = chunk.values - chunk.readers @ matrix
    outputs = chunk.queries @ matrix + chunk.scores @ changes
    return chunk.decay[..., None, None] * matrix + chunk.keys.mT @ changes, outputs
