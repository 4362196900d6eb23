"""Packed attention for TPUs: splash attention over each sequence of the forest."""

import functools
import math
from typing import Any

import jax
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks
from jaxtyping import Array, Float

from jaxrl.kernels.attention import AttentionOptions, TreeMask
from jaxrl.kernels.gpu.by_sequence import attention_by_sequence

_BLOCK_TOKENS = 512
_WIDE_HEAD = 256
"""Wider heads take blocks of half the tokens, so that their buffers are no larger than its."""


def splash_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: TreeMask,
    options: AttentionOptions,
    *,
    block: int = _BLOCK_TOKENS,
) -> Float[Array, "rows tokens heads dim"]:
    """The packed kernel for TPUs. `block` is the most tokens in a block of queries or keys."""
    if q.shape[-1] > _WIDE_HEAD:
        block = min(block, _BLOCK_TOKENS // 2)
    return attention_by_sequence(functools.partial(_windowed, options, block), q, k, v, mask)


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
    mask = masks.LocalMask((tokens, tokens), ((options.window or tokens) - 1, 0), offset=0)
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(
            masks.MultiHeadMask([mask] * heads),
            block_sizes=_block_sizes(math.gcd(tokens, block)),
            attn_logits_soft_cap=options.soft_cap,
        )
    output: Any = jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q * dim**-0.5, k, v)))
    return output.swapaxes(1, 2)
