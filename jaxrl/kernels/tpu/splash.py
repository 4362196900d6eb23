"""Packed attention for TPUs: splash attention, with a mask that the kernel computes itself.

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
_WIDE_HEAD = 256
"""Wider heads take blocks of half the tokens, so that their buffers are no larger than its."""


def splash_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: PrefixMask,
    options: AttentionOptions,
    *,
    block: int = _BLOCK_TOKENS,
) -> Float[Array, "rows tokens heads dim"]:
    """The packed kernel for TPUs. `block` is the most tokens in a block of queries or keys."""
    if q.shape[-1] > _WIDE_HEAD:
        block = min(block, _BLOCK_TOKENS // 2)
    if options.window:  # The mask function's integer has no room for a third index.
        return attention_by_sequence(functools.partial(_windowed, options, block), q, k, v, mask)
    tokens = q.shape[1]
    if tokens > _MAX_TOKENS:
        raise InputError(
            f"Splash attention takes rows of {_MAX_TOKENS} tokens, and this run needs {tokens}. "
            "Lower optimizer.micro_batch_tokens_per_shard, or set model.kernels to xla."
        )
    block = min(block, -(-tokens // 128) * 128)

    def padded(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, -tokens % block)] + [(0, 0)] * (x.ndim - 2))

    inputs = jax.tree.map(padded, (q * q.shape[-1] ** -0.5, k, v, mask))
    return jax.vmap(functools.partial(_one_row, options, block))(*inputs)[:, :tokens]


def _block_sizes(block: int) -> splash.BlockSizes:
    """One size for every block of the forward and the backward kernels."""
    return splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=block,
        block_q_dq=block,
        block_kv_dq=block,
    )


def _windowed(options: AttentionOptions, block: int, q: Array, k: Array, v: Array) -> Array:
    """Splash attention over plain causal rows, in which each token sees only its window."""
    _, tokens, heads, dim = q.shape
    assert options.window is not None
    mask = masks.LocalMask((tokens, tokens), (options.window - 1, 0), offset=0)
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(
            masks.MultiHeadMask([mask] * heads),
            block_sizes=_block_sizes(math.gcd(tokens, block)),
            attn_logits_soft_cap=options.soft_cap,
        )
    output: Any = jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q * dim**-0.5, k, v)))
    return output.swapaxes(1, 2)


def _one_row(
    options: AttentionOptions, block: int, q: Array, k: Array, v: Array, mask: PrefixMask
) -> Array:
    tokens = len(q)
    spans = mask.spans()
    index = jnp.arange(tokens)
    start = jnp.where(mask.segment == 0, index, spans.start)  # Padding sees only itself.

    def touched(first: Array, end: Array) -> Bool[Array, "query_blocks key_blocks"]:
        """Which blocks of keys each block of queries needs, for keys from `first` to `end`."""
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
    by_key = schedule(_next_active(active.T).T)
    kernel = splash.SplashAttentionKernel(
        fwd_mask_info=by_query,
        dq_mask_info=by_query,
        dkv_mask_info=by_key,
        block_sizes=_block_sizes(block),
        is_mqa=False,
        save_residuals=False,
        mask_value=splash.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=options.soft_cap,
        residual_checkpoint_name=None,
        mask_function=functools.partial(_visible, tokens),
        interpret=False,
    )
    prompts_only = jnp.where((mask.segment == mask.parent) & (mask.segment > 0), mask.parent, -1)
    groups = splash.SegmentIds(q=mask.parent, kv=jnp.concatenate([prompts_only, mask.parent]))
    k = jnp.concatenate([k, k]).swapaxes(0, 1)
    v = jnp.concatenate([v, v]).swapaxes(0, 1)
    output: Array = kernel(q.swapaxes(0, 1), k, v, groups)  # type: ignore[assignment]
    return output.swapaxes(0, 1)


def _visible(tokens: int, query: Array, key: Array) -> Array:
    """The mask function. `key` counts through both copies of the keys, of `tokens` each."""
    index = jax.lax.shift_right_logical(query, _INDEX_BITS)
    start = query & (_MAX_TOKENS - 1)
    return (key < start) | ((key >= tokens + start) & (key <= tokens + index))


def _next_active(active: Bool[Array, "outer inner"]) -> Int[Array, "outer inner"]:
    """The block that each grid step fetches.

    A step that is skipped fetches the next active block, or the last one if none follows.
    """
    index = jnp.arange(active.shape[1])
    following = jax.lax.cummin(jnp.where(active, index, len(index)), axis=1, reverse=True)
    return jnp.minimum(following, jnp.where(active, index, 0).max(1, keepdims=True))
