"""Packed attention in plain XLA: the reference for the other kernels."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.kernels.attention import MASKED, AttentionOptions, TreeMask, soft_cap

DENSE_TOKENS = 1024
"""Longer rows are done a block of queries at a time, so that memory stays linear."""
_BLOCK_TOKENS = 256


def packed_attention(
    q: Float[Array, "rows tokens heads dim"],
    k: Float[Array, "rows tokens kv_heads dim"],
    v: Float[Array, "rows tokens kv_heads dim"],
    mask: TreeMask,
    options: AttentionOptions,
) -> Float[Array, "rows tokens heads dim"]:
    """Attention that scores every query against every key of its row, and then masks."""
    rows, tokens, _, dim = q.shape
    kv_heads = k.shape[2]

    def attend(start: int | Array, size: int) -> Array:
        """The output of the `size` queries from `start` on."""

        def take(array: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, start, size, axis=1)

        queries = take(q)
        index = (start + jnp.arange(size))[:, None]
        visible = (jnp.arange(tokens) <= index) & (index < mask.subtree_end[:, None])
        if options.window:
            visible &= take(mask.positions)[..., None] - mask.positions[:, None] < options.window

        queries = queries.reshape(rows, size, kv_heads, -1, dim)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", queries, k, preferred_element_type=jnp.float32)
        scores = soft_cap(scores * dim**-0.5, options.soft_cap)
        weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, MASKED))
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v)

    if tokens <= DENSE_TOKENS:
        return attend(0, tokens).reshape(q.shape)
    block_tokens = math.gcd(tokens, _BLOCK_TOKENS)
    attend_block = jax.checkpoint(lambda start: attend(start, block_tokens))
    blocks = jax.lax.map(attend_block, jnp.arange(0, tokens, block_tokens))
    return jnp.moveaxis(blocks, 0, 1).reshape(q.shape)
