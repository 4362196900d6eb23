"""Choose the next token. Top-p and top-k act here and nowhere else."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from jaxrl.kernels.attention import MASKED


@dataclass(frozen=True)
class Choice:
    temperature: float
    top_p: float | None = None
    top_k: int | None = None
    per_slot: bool = False
    """Whether each slot has a further temperature and top-p of its own."""

    def __call__(
        self,
        logprobs: Float[Array, "slots vocab"],
        key: UInt32[Array, " 2"],
        sample_index: Int[Array, " slots"],
        position: Int[Array, " slots"],
        settings: Float[Array, "slots 2"] | None = None,
    ) -> Int[Array, " slots"]:
        """A token depends on the key, the sample and the position in it, not on the slot."""
        if self.temperature == 0:
            return logprobs.argmax(-1)
        if self.top_k and self.top_k < logprobs.shape[-1]:
            lowest = jax.lax.top_k(logprobs, self.top_k)[0][:, -1:]
            logprobs = jnp.where(logprobs >= lowest, logprobs, MASKED)
        if self.top_p is not None and self.top_p < 1:
            logprobs = jnp.where(_nucleus(jax.nn.softmax(logprobs), self.top_p), logprobs, MASKED)
        if self.per_slot and settings is not None:
            logprobs = _as_asked(logprobs, settings[:, :1], settings[:, 1:])

        def draw(row: Array, index: Array, position: Array) -> Array:
            return _categorical(jax.random.fold_in(jax.random.fold_in(key, index), position), row)

        return jax.vmap(draw)(logprobs, sample_index, position)


def _as_asked(logprobs: Float[Array, "slots vocab"], temperature: Array, top_p: Array) -> Array:
    best = jnp.arange(logprobs.shape[-1]) == logprobs.argmax(-1, keepdims=True)
    is_greedy = (temperature < 1e-5) | (top_p == 0)
    scaled = jnp.maximum(logprobs / jnp.where(is_greedy, 1, temperature), MASKED)
    logprobs = jax.nn.log_softmax(jnp.where(is_greedy & ~best, MASKED, scaled))

    def cut(x: Array) -> Array:
        return jnp.where((top_p >= 1) | is_greedy | _nucleus(jnp.exp(x), top_p), x, MASKED)

    return jax.lax.cond((top_p < 1).any(), cut, lambda x: x, logprobs)


def _categorical(key: Array, logprobs: Float[Array, " vocab"]) -> Array:
    """Draw a block of the vocabulary, then a token in it: exact, with 2 sqrt(V) random numbers.

    Inverting the cumulative sum would need only one, but there rounding flips far more tokens.
    """
    width = 1 << math.isqrt(len(logprobs)).bit_length()
    blocks = jnp.pad(logprobs, (0, -len(logprobs) % width), constant_values=MASKED).reshape(
        -1, width
    )
    # The default mode's noise is bounded, and would never reach the rarest tokens.
    noise = jax.random.gumbel(key, (len(blocks) + width,), jnp.float32, mode="high")
    block = (jnp.log(jnp.exp(blocks).sum(-1)) + noise[width:]).argmax()
    return block * width + (blocks[block] + noise[:width]).argmax()


def _nucleus(probabilities: Float[Array, "slots vocab"], top_p: float | Array) -> Array:
    """Mark the fewest likeliest tokens that hold `top_p`, and ties with the last of them.

    Positive floats order as their bits do, so the threshold is found bit by bit, with no sort.
    """
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def refine(step: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (29 - step))
        mass = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where(mass >= top_p, higher, threshold)

    return bits >= jax.lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[:, :1]))
