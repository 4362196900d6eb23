"""Choose the next token from the logits. Top-p and top-k act here and nowhere else."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxrl.kernels.attention import MASKED
from jaxrl.kernels.bitmaps import to_bitmaps
from jaxrl.kernels.logprobs import Distribution
from jaxrl.sampler.sequence import SamplingParams
from jaxrl.sampling_masks import MASKS_FIELD


@dataclass(frozen=True)
class Truncation:
    """The truncation that a program can apply. It costs time also for rows that do without."""

    top_p: bool = False
    max_top_k: int = 0
    keeps_masks: bool = False

    def covering(self, wanted: Iterable[SamplingParams]) -> "Truncation":
        """This truncation, widened to what some requests ask for."""
        distinct = set(wanted)
        return Truncation(
            top_p=self.top_p or any(params.top_p < 1 for params in distinct),
            max_top_k=max([self.max_top_k, *(params.top_k for params in distinct)]),
            keeps_masks=self.keeps_masks or any(params.keeps_mask for params in distinct),
        )


class RowParams(NamedTuple):
    """Each row's `SamplingParams`. They are data, so one program serves training and evaluation."""

    key: UInt32[Array, "rows 2"]
    sample_index: Int[Array, " rows"]
    key_position: Int[Array, " rows"]
    temperature: Float[Array, " rows"]
    top_p: Float[Array, " rows"]
    top_k: Int[Array, " rows"]
    keeps_mask: Bool[Array, " rows"] | None = None
    """None in a program that keeps no masks."""


def choose_tokens(
    logits: Float[Array, "rows vocab"],
    params: RowParams,
    distribution: Distribution,
    truncation: Truncation,
) -> tuple[Int[Array, " rows"], dict[str, Array]]:
    """A token for each row, with its log-probability and the entropy, both before truncation.

    A row that keeps its mask also gets the bitmap of the tokens that were left to choose from, and
    its log-probability is that among them. The other rows' bitmaps are empty.

    The vocabulary is cut into blocks. First a block is drawn, and then a token in it. That is exact
    and needs 2 sqrt(V) random numbers, and the sums of the blocks also give the softmax. Inverting
    the cumulative sum would need only one random number, but there rounding flips far more tokens.
    """
    is_greedy = params.temperature[:, None] == 0
    logits = distribution.scale(logits, jnp.where(is_greedy, 1, params.temperature[:, None]))
    width = 1 << math.isqrt(logits.shape[-1]).bit_length()
    peaks, masses, moments = _block_sums(logits, width)
    # Everything is relative to the largest logit, so that large logits lose no precision.
    largest = peaks.max(axis=-1, keepdims=True)
    peaks -= largest
    log_total = jnp.log((jnp.exp(peaks) * masses).sum(axis=-1, keepdims=True))
    peak_logprobs = peaks - log_total
    entropies = -(jnp.exp(peak_logprobs) * (moments + masses * peak_logprobs)).sum(axis=-1)

    fields = {"entropies": entropies}
    if truncation != Truncation():
        logits = _truncate(logits, params, truncation)
        if truncation.keeps_masks:
            # Computed again, the token at the threshold might be in the draw and not in the mask.
            logits = jax.lax.optimization_barrier(logits)
        peaks, masses, _ = _block_sums(logits, width)
        peaks -= largest
    if params.keeps_mask is not None:
        keeps_mask = params.keeps_mask[:, None]
        fields[MASKS_FIELD] = to_bitmaps((logits > MASKED) & keeps_mask)
        log_kept = jnp.log((jnp.exp(peaks) * masses).sum(axis=-1, keepdims=True))
        log_total = jnp.where(keeps_mask, log_kept, log_total)
    rows, block_count = peaks.shape
    noise = jax.vmap(lambda row: _gumbel_noise(row, width + block_count))(params)
    noise = jnp.where(is_greedy, 0, noise)
    block = (peaks + jnp.where(is_greedy, 0, jnp.log(masses)) + noise[:, width:]).argmax(axis=-1)
    ids = block[:, None] * width + jnp.arange(width)
    candidates = jnp.take_along_axis(logits, ids, -1, mode="fill", fill_value=MASKED) - largest
    choice = (candidates + noise[:, :width]).argmax(axis=-1)
    logprobs = candidates[jnp.arange(rows), choice] - log_total[:, 0]
    tokens = (block * width + choice).astype(jnp.int32)
    return tokens, {"sampled_logprobs": logprobs, **fields}


def _block_sums(logits: Float[Array, "rows vocab"], width: int) -> tuple[Array, Array, Array]:
    """Each block's largest logit, and with x measured from it, the sums of e^x and of x e^x."""
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[-1] % width)), constant_values=MASKED)
    blocks = padded.reshape(len(logits), -1, width)
    # Without the barrier, the largest of the peaks would be found by another pass over the logits.
    peaks = jax.lax.optimization_barrier(blocks.max(axis=-1))
    shifted = blocks - peaks[..., None]
    weights = jnp.exp(shifted)
    return peaks, weights.sum(axis=-1), (weights * shifted).sum(axis=-1)


def _gumbel_noise(row: RowParams, count: int) -> Array:
    key = jax.random.fold_in(jax.random.fold_in(row.key, row.sample_index), row.key_position)
    # The default mode's noise is bounded, and would never reach the rarest tokens.
    return jax.random.gumbel(key, (count,), jnp.float32, mode="high")


def _truncate(
    logits: Float[Array, "rows vocab"], params: RowParams, truncation: Truncation
) -> Array:
    if truncation.max_top_k:
        best, _ = jax.lax.top_k(logits, min(truncation.max_top_k, logits.shape[-1]))
        lowest = jnp.take_along_axis(best, params.top_k[:, None] - 1, axis=-1, mode="clip")
        logits = jnp.where((logits >= lowest) | (params.top_k[:, None] == 0), logits, MASKED)
    if truncation.top_p:
        # A tiny top-p rounds to 0 in float32, which would leave no token.
        top_p = jnp.maximum(params.top_p[:, None], jnp.finfo(jnp.float32).tiny)
        logits = jnp.where(_nucleus(jax.nn.softmax(logits), top_p) | (top_p >= 1), logits, MASKED)
    return logits


def _nucleus(probabilities: Float[Array, "rows vocab"], top_p: Float[Array, "rows 1"]) -> Array:
    """Mark the fewest likeliest tokens that hold `top_p`, and ties with the last of them.

    Positive floats order as their bits do, so the threshold is found bit by bit, with no sort.
    """
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def refine(step: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (29 - step))
        mass = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where(mass >= top_p, higher, threshold)

    return bits >= jax.lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[:, :1]))
