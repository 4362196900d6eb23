"""From hidden states to log-probabilities, for the sampler, the policy and the reference alike."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.attention import MASKED, soft_cap
from jaxrl.kernels.matmul import project


@dataclass(frozen=True)
class Distribution:
    """The policy's distribution: scaled by the temperature, never cut by top-p or top-k."""

    vocabulary: int
    """The tokenizer's ids. Rows of the output head beyond them get no probability."""
    temperature: float
    """0 means greedy sampling, whose log-probabilities are taken at temperature 1."""
    soft_cap: float | None = None

    def logprobs(
        self, hidden: Float[Array, "*batch embed"], head: Float[Array, "vocab embed"]
    ) -> Float[Array, "*batch vocab"]:
        logits = project(hidden, head, jnp.float32)
        return jax.nn.log_softmax(self.scale(logits, self.temperature or 1.0))

    def scale(
        self, logits: Float[Array, "*batch vocab"], temperature: float | Array
    ) -> Float[Array, "*batch vocab"]:
        """The logits whose softmax is the distribution. In the sampler the temperature is data."""
        logits = soft_cap(logits, self.soft_cap) / temperature
        if self.vocabulary < logits.shape[-1]:
            logits = jnp.where(jnp.arange(logits.shape[-1]) < self.vocabulary, logits, MASKED)
        return logits


def entropy(logprobs: Float[Array, "*batch vocab"]) -> Float[Array, "*batch"]:
    return -(jnp.exp(logprobs) * logprobs).sum(-1)


def pick(
    logprobs: Float[Array, "*batch vocab"], ids: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """As a masked sum, which needs no gather across vocabulary shards and no scatter backward."""
    return jnp.where(jnp.arange(logprobs.shape[-1]) == ids[..., None], logprobs, 0).sum(-1)


def target_logprobs(
    distribution: Distribution,
    hidden: Float[Array, "shards tokens embed"],
    head: Float[Array, "shards vocab embed"],
    targets: Int[Array, "shards tokens"],
    wanted: Bool[Array, "shards tokens"],
    *,
    chunk_tokens: int,
    with_entropy: bool,
) -> tuple[Float[Array, "shards tokens"], Float[Array, "shards tokens"]]:
    """Each wanted target's log-probability and entropy; 0 elsewhere, or if not asked for.

    The wanted positions are moved to the front, and the chunks after them never run. The backward
    pass makes each chunk's logits again; but of few chunks, the first one's are kept for it.
    """
    tokens = targets.shape[1]
    chunk_tokens = min(chunk_tokens, tokens)
    count, before = wanted.sum(1, keepdims=True), jnp.cumsum(wanted, axis=1) - wanted
    index = jnp.broadcast_to(jnp.arange(tokens), wanted.shape)
    place = jnp.where(wanted, before, count + index - before)
    order = jnp.put_along_axis(index, place, index, axis=1, inplace=False)
    padded = jnp.pad(order, ((0, 0), (0, -tokens % chunk_tokens)))
    results = _chunked(
        (distribution, chunk_tokens, with_entropy),
        jnp.take_along_axis(hidden, padded[..., None], axis=1),
        head,
        jnp.take_along_axis(targets, padded, axis=1),
        -(-count.max() // chunk_tokens),
    )
    results = jnp.take_along_axis(results, place[..., None], axis=1)
    results = jnp.where(wanted[..., None], results, 0)
    return results[..., 0], results[..., 1]


_Options = tuple[Distribution, int, bool]
_FEW_CHUNKS = 4


def _one_chunk(options: _Options, targets: Array, hidden: Array, head: Array) -> Array:
    distribution, _, with_entropy = options
    logprobs = jax.vmap(distribution.logprobs)(hidden, head)
    picked = pick(logprobs, targets)
    return jnp.stack([picked, entropy(logprobs) if with_entropy else jnp.zeros_like(picked)], -1)


def _take(array: Array, index: Any, size: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(array, index * size, size, axis=1)


def _put(array: Array, index: Any, chunk: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(array, chunk, index * chunk.shape[1], axis=1)


def _linearised(options: _Options, i: Any, hidden: Array, head: Array, targets: Array) -> Any:
    function = functools.partial(_one_chunk, options, _take(targets, i, options[1]))
    return jax.vjp(function, _take(hidden, i, options[1]), head)


# JAX cannot differentiate a loop whose length is data, so the backward loop is written out.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(options: _Options, hidden: Array, head: Array, targets: Array, chunks: Array) -> Array:
    return _forward(options, hidden, head, targets, chunks)[0]


def _forward(options: _Options, *inputs: Array) -> tuple[Array, Any]:
    (hidden, head, targets, chunks), size = inputs, options[1]

    def step(i: Array, results: Array) -> Array:
        chunk = _one_chunk(options, _take(targets, i, size), _take(hidden, i, size), head)
        return _put(results, i, chunk)

    results, kept = jnp.zeros((*targets.shape, 2), jnp.float32), None
    if targets.shape[1] <= _FEW_CHUNKS * size:
        first, kept = _linearised(options, 0, hidden, head, targets)
        results = _put(results, 0, first)
    if targets.shape[1] > size:
        results = jax.lax.fori_loop(int(kept is not None), chunks, step, results)
    return results, (kept, inputs)


def _backward(options: _Options, saved: Any, cotangent: Array) -> tuple[Array, Array, None, None]:
    (kept, (hidden, head, targets, chunks)), size = saved, options[1]

    def step(i: Any, gradients: tuple[Array, Array], pull_back: Any = None) -> tuple[Array, Array]:
        pull_back = pull_back or _linearised(options, i, hidden, head, targets)[1]
        d_hidden, d_head = pull_back(_take(cotangent, i, size))
        return _put(gradients[0], i, d_hidden), gradients[1] + d_head

    gradients = jnp.zeros_like(hidden), jnp.zeros_like(head, jnp.float32)
    if kept is not None:
        gradients = step(0, gradients, kept)
    if targets.shape[1] > size:
        gradients = jax.lax.fori_loop(int(kept is not None), chunks, step, gradients)
    return gradients[0], gradients[1].astype(head.dtype), None, None


_chunked.defvjp(_forward, _backward)
