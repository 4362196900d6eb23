"""Log-probabilities from hidden states. The sampler and the trainer both compute them here."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt16

from jaxrl.kernels.attention import MASKED, soft_cap
from jaxrl.kernels.bitmaps import from_bitmaps
from jaxrl.kernels.matmul import project


@dataclass(frozen=True)
class Distribution:
    """The policy's distribution: scaled by the temperature, and cut only by a sampling mask."""

    vocabulary: int
    """The number of the tokenizer's ids. Rows of the output head beyond them get no probability."""
    temperature: float
    """The sampling temperature. At 0, which is greedy, log-probabilities are taken at 1."""
    soft_cap: float | None = None

    def logprobs(
        self,
        hidden: Float[Array, "*batch embed"],
        head: Float[Array, "vocab embed"],
        masks: UInt16[Array, "*batch words"] | None = None,
    ) -> Float[Array, "*batch vocab"]:
        """The log-probability of every token in float32, among those that `masks` keep."""
        logits = self.scale(project(hidden, head, jnp.float32), self.temperature or 1.0)
        if masks is not None:
            logits = jnp.where(from_bitmaps(masks, len(head)), logits, MASKED)
        return jax.nn.log_softmax(logits)

    def scale(
        self, logits: Float[Array, "*batch vocab"], temperature: float | Array
    ) -> Float[Array, "*batch vocab"]:
        """The logits whose softmax is the distribution. In the sampler the temperature is data."""
        logits = soft_cap(logits, self.soft_cap) / temperature
        if self.vocabulary < logits.shape[-1]:
            logits = jnp.where(jnp.arange(logits.shape[-1]) < self.vocabulary, logits, MASKED)
        return logits


def entropy(logprobs: Float[Array, "*batch vocab"]) -> Float[Array, "*batch"]:
    """The entropy of each distribution, in nats."""
    return -(jnp.exp(logprobs) * logprobs).sum(-1)


def pick(
    logprobs: Float[Array, "*batch vocab"], ids: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """The log-probability of each id.

    It is a masked sum, which needs no gather across vocabulary shards and no scatter backward.
    """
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
    masks: UInt16[Array, "shards padded_tokens words"] | None = None,
) -> tuple[Float[Array, "shards tokens"], Float[Array, "shards tokens"]]:
    """The log-probability and the entropy at each wanted target, and 0 elsewhere.

    Without `with_entropy`, all entropies are 0. The logits are made `chunk_tokens` positions at a
    time, so they are never all in memory. The wanted targets must come first in their shard, and
    the chunks after them never run. The sampling `masks` are too large to copy, and so must be
    padded to whole chunks already.
    """
    tokens = targets.shape[1]
    chunk_tokens = min(chunk_tokens, tokens)
    padding = (0, -tokens % chunk_tokens)
    results = _chunked(
        _Options(distribution=distribution, chunk_tokens=chunk_tokens, with_entropy=with_entropy),
        jnp.pad(hidden, [(0, 0), padding, (0, 0)]),
        head,
        _Targets(ids=jnp.pad(targets, [(0, 0), padding]), masks=masks),
        -(-wanted.sum(axis=1).max() // chunk_tokens),
    )
    results = jnp.where(wanted[..., None], results[:, :tokens], 0)
    return results[..., 0], results[..., 1]


_FEW_CHUNKS = 4
"""The backward pass makes logits again, but with this few chunks the first one's are kept."""


class _Options(NamedTuple):
    """The static arguments of `_chunked`."""

    distribution: Distribution
    chunk_tokens: int
    with_entropy: bool


class _Targets(NamedTuple):
    """The tokens to predict, and the bitmaps of those that they were chosen among."""

    ids: Int[Array, "shards tokens"]
    masks: UInt16[Array, "shards tokens words"] | None


def _one_chunk(
    options: _Options, targets: _Targets, hidden: Array, head: Array
) -> Float[Array, "shards chunk_tokens 2"]:
    """A chunk's log-probabilities and entropies, stacked along the last axis."""
    logprobs = jax.vmap(options.distribution.logprobs)(hidden, head, targets.masks)
    picked = pick(logprobs, targets.ids)
    entropies = entropy(logprobs) if options.with_entropy else jnp.zeros_like(picked)
    return jnp.stack([picked, entropies], -1)


def _take(arrays: Any, index: Any, size: int) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index * size, size, 1), arrays)


def _put(array: Array, index: Any, chunk: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(array, chunk, index * chunk.shape[1], axis=1)


def _chunk_vjp(options: _Options, index: Any, hidden: Array, head: Array, targets: _Targets) -> Any:
    """A chunk's results, and the function that pulls their cotangent back to `hidden`, `head`."""
    size = options.chunk_tokens
    function = functools.partial(_one_chunk, options, _take(targets, index, size))
    return jax.vjp(function, _take(hidden, index, size), head)


# JAX cannot differentiate a loop whose length is data, so the backward loop is written out.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(
    options: _Options, hidden: Array, head: Array, targets: _Targets, chunk_count: Array
) -> Float[Array, "shards tokens 2"]:
    """The results of the first `chunk_count` chunks."""
    results, _ = _forward(options, hidden, head, targets, chunk_count)
    return results


def _forward(
    options: _Options, hidden: Array, head: Array, targets: _Targets, chunk_count: Array
) -> tuple[Array, Any]:
    tokens = targets.ids.shape[1]
    size = options.chunk_tokens

    def step(index: Array, results: Array) -> Array:
        chunk = _one_chunk(options, _take(targets, index, size), _take(hidden, index, size), head)
        return _put(results, index, chunk)

    results = jnp.zeros((*targets.ids.shape, 2), jnp.float32)
    first_pull_back = None
    loop_start = 0
    if tokens <= _FEW_CHUNKS * size:
        first_chunk, first_pull_back = _chunk_vjp(options, 0, hidden, head, targets)
        results = _put(results, 0, first_chunk)
        loop_start = 1
    if tokens > size:
        results = jax.lax.fori_loop(loop_start, chunk_count, step, results)
    return results, (first_pull_back, hidden, head, targets, chunk_count)


def _backward(options: _Options, saved: Any, cotangent: Array) -> tuple[Array, Array, None, None]:
    first_pull_back, hidden, head, targets, chunk_count = saved
    tokens = targets.ids.shape[1]
    size = options.chunk_tokens

    def add_chunk(index: Any, pull_back: Any, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        d_hidden, d_head = sums
        chunk_d_hidden, chunk_d_head = pull_back(_take(cotangent, index, size))
        return _put(d_hidden, index, chunk_d_hidden), d_head + chunk_d_head

    def step(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        _, pull_back = _chunk_vjp(options, index, hidden, head, targets)
        return add_chunk(index, pull_back, sums)

    sums = (jnp.zeros_like(hidden), jnp.zeros_like(head, jnp.float32))
    loop_start = 0
    if first_pull_back is not None:
        sums = add_chunk(0, first_pull_back, sums)
        loop_start = 1
    if tokens > size:
        sums = jax.lax.fori_loop(loop_start, chunk_count, step, sums)
    d_hidden, d_head = sums
    return d_hidden, d_head.astype(head.dtype), None, None


_chunked.defvjp(_forward, _backward)
