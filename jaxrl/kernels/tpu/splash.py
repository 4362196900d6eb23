"""Tree attention on TPU: splash attention, with a mask that the kernel computes itself.

Splash gives a mask function one integer per query, which has room for two indices: the query's own
and its segment's first. So the keys are passed twice. A response finds its prompt in the first
copy, where segment ids hide all else, and its own tokens in the second. No array is quadratic in
the row. This fills in `MaskInfo` by hand, so the tests must pass on each jax version.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array, Bool, Float, Int

from jaxrl.errors import InputError
from jaxrl.kernels.attention import AttentionOptions, PrefixMask
from jaxrl.kernels.gpu.by_sequence import attention_by_sequence

_INDEX_BITS = 16
_MAX_TOKENS = 1 << _INDEX_BITS
_BLOCK_TOKENS = 512


def splash_attention(
    q: Array,
    k: Array,
    v: Array,
    tree: PrefixMask,
    sight: AttentionOptions,
    *,
    block: int = _BLOCK_TOKENS,
) -> Float[Array, "rows tokens heads dim"]:
    if sight.window:  # the mask's integer has no room for a third index
        return attention_by_sequence(functools.partial(_windowed, sight, block), q, k, v, tree)
    tokens = q.shape[1]
    if tokens > _MAX_TOKENS:
        raise InputError(
            f"Splash attention takes rows of {_MAX_TOKENS} tokens, and this run needs {tokens}. "
            "Lower optimizer.micro_batch_tokens_per_shard, or set model.kernels to xla."
        )
    block = min(block, -(-tokens // 128) * 128)

    def padded(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, -tokens % block)] + [(0, 0)] * (x.ndim - 2))

    inputs = jax.tree.map(padded, (q * q.shape[-1] ** -0.5, k, v, tree))
    return jax.vmap(functools.partial(_one_row, sight, block))(*inputs)[:, :tokens]


def _windowed(sight: AttentionOptions, block: int, q: Array, k: Array, v: Array) -> Array:
    """Plain causal rows, each token seeing only its window."""
    _, tokens, heads, dim = q.shape
    assert sight.window is not None
    mask = masks.LocalMask((tokens, tokens), (sight.window - 1, 0), offset=0)
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(
            masks.MultiHeadMask([mask] * heads),
            block_sizes=splash.BlockSizes(*[math.gcd(tokens, block)] * 8),  # type: ignore[arg-type]
            attn_logits_soft_cap=sight.soft_cap,
        )
    output: Any = jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q * dim**-0.5, k, v)))
    return output.swapaxes(1, 2)


def _one_row(
    sight: AttentionOptions, block: int, q: Array, k: Array, v: Array, tree: PrefixMask
) -> Array:
    tokens, spans = len(q), tree.spans()
    index = jnp.arange(tokens)
    start = jnp.where(tree.segment == 0, index, spans.start)  # padding sees only itself

    def touched(first: Array, end: Array) -> Bool[Array, "query_blocks key_blocks"]:
        edges = jnp.arange(0, tokens, block)
        overlap = jnp.maximum(first[:, None], edges) < jnp.minimum(end[:, None], edges + block)
        return overlap.reshape(-1, block, len(edges)).any(1)

    active = jnp.hstack([touched(spans.prefix_start, spans.prefix_end), touched(start, index + 1)])

    def schedule(fetch: Array) -> MaskInfo:
        return MaskInfo(
            data_next=fetch[None].astype(jnp.int16),
            mask_next=None,
            block_mask=active[None].astype(jnp.int8),
            partial_mask_blocks=None,
            q_sequence=index << _INDEX_BITS | start,  # type: ignore[arg-type]
        )

    by_query = schedule(_next_active(active))
    kernel = splash.SplashAttentionKernel(
        by_query,
        by_query,
        schedule(_next_active(active.T).T),
        block_sizes=splash.BlockSizes(*[block] * 8),  # type: ignore[arg-type]
        is_mqa=False,
        save_residuals=False,
        mask_value=splash.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=sight.soft_cap,
        residual_checkpoint_name=None,
        mask_function=functools.partial(_visible, tokens),
        interpret=False,
    )
    prompts_only = jnp.where((tree.segment == tree.parent) & (tree.segment > 0), tree.parent, -1)
    groups = splash.SegmentIds(q=tree.parent, kv=jnp.concatenate([prompts_only, tree.parent]))
    k, v = (jnp.concatenate([x, x]).swapaxes(0, 1) for x in (k, v))
    output: Array = kernel(q.swapaxes(0, 1), k, v, groups)  # type: ignore[assignment]
    return output.swapaxes(0, 1)


def _visible(tokens: int, query: Array, key: Array) -> Array:
    index, start = jax.lax.shift_right_logical(query, _INDEX_BITS), query & (_MAX_TOKENS - 1)
    return (key < start) | ((key >= tokens + start) & (key <= tokens + index))


def _next_active(active: Bool[Array, "outer inner"]) -> Int[Array, "outer inner"]:
    """What each grid step fetches: a skipped one, the block that is needed next or was last."""
    index = jnp.arange(active.shape[1])
    following = jax.lax.cummin(jnp.where(active, index, len(index)), axis=1, reverse=True)
    return jnp.minimum(following, jnp.where(active, index, 0).max(1, keepdims=True))
