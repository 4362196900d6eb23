"""The gated delta rule for many tokens at once, a chunk at a time, in plain XLA.

Within a chunk all is matrix products. A token's change to the state depends on the changes of the
tokens before it, which is a triangular system. Only the state passes from chunk to chunk.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

_SMALL_SIDE = 8
"""Matrices up to this size are multiplied element by element, which the compiler fuses."""

Square = Float[Array, "*heads tokens tokens"]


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
    total = jnp.moveaxis(log_decay, -3, -1).cumsum(axis=-1)
    between = decays_between(total, jnp.tri(total.shape[-1], dtype=bool))
    total = total[..., None]
    inverse = invert_unit_lower(strength * between * (k @ k.mT)) * strength.mT
    return Chunk(
        values=inverse @ v,
        readers=inverse @ (jnp.exp(total) * k),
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


def decays_between(
    total: Float[Array, "*heads tokens"], is_past: Bool[Array, "... tokens tokens"]
) -> Square:
    """The decay from each token in a token's past to that token, given the summed log decays."""
    return jnp.exp(jnp.where(is_past, total[..., :, None] - total[..., None, :], -jnp.inf))


@jax.custom_jvp
def invert_unit_lower(matrix: Square) -> Square:
    """The inverse of the matrix that has ones on its diagonal, and this one's entries below it.

    It is made of the inverses of the two halves, in a few batched products on any device. A power
    series would be shorter, but its terms grow to 1e18 where 64 tokens have the same key.
    """
    size = matrix.shape[-1]
    if size == 1:
        return jnp.ones_like(matrix)
    half = (size + 1) // 2
    even = jnp.pad(matrix, [(0, 0)] * (matrix.ndim - 2) + [(0, size % 2)] * 2)
    first, second = invert_unit_lower(jnp.stack([even[..., :half, :half], even[..., half:, half:]]))
    corner = -_exact_product(_exact_product(second, even[..., half:, :half]), first)
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])[..., :size, :size]


@invert_unit_lower.defjvp
def _invert_jvp(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    inverse = invert_unit_lower(*primals)
    return inverse, -inverse @ jnp.tril(*tangents, -1) @ inverse


def _exact_product(a: Square, b: Square) -> Square:
    if a.shape[-1] <= _SMALL_SIDE:
        return (a[..., None] * b[..., None, :, :]).sum(axis=-2)
    return jnp.matmul(a, b, precision="highest")
