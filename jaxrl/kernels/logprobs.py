"""The policy's distribution, which the sampler shares, and the trainer's log-probabilities."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Bool, Float, Int, UInt16

from jaxrl.kernels.attention import MASKED, soft_cap
from jaxrl.kernels.bitmaps import from_bitmaps
from jaxrl.kernels.matmul import project

T = TypeVar("T")
_Gradients = tuple[Array, Array | None]
"""Of hidden states and of the head, unless that is frozen."""


@dataclass(frozen=True)
class Distribution:
    """The policy's distribution: scaled by the temperature, and cut only by a sampling mask."""

    vocabulary: int
    """The number of the tokenizer's ids. Rows of the output head beyond them get no probability."""
    temperature: float
    """The sampling temperature. At 0, which is greedy, log-probabilities are taken at 1."""
    soft_cap: float | None = None

    def scale(
        self, logits: Float[Array, "*batch vocab"], temperature: float | Array
    ) -> Float[Array, "*batch vocab"]:
        """The logits whose softmax is the distribution. In the sampler the temperature is data."""
        logits = self.temper(logits, temperature)
        if self.vocabulary < logits.shape[-1]:
            logits = jnp.where(jnp.arange(logits.shape[-1]) < self.vocabulary, logits, MASKED)
        return logits

    def temper(self, logits: Array, temperature: float | Array) -> Array:
        """The part of `scale` that is the same for every token."""
        return soft_cap(logits, self.soft_cap) / temperature


def target_logprobs(
    distribution: Distribution,
    hidden: Float[Array, "shards tokens embed"],
    head: Float[Array, "shards vocab embed"],
    targets: Int[Array, "shards tokens"],
    wanted: Bool[Array, "shards tokens"],
    *,
    chunk_tokens: int,
    with_entropy: bool,
    block_ids: int | None = None,
    masks: UInt16[Array, "shards padded_tokens words"] | None = None,
) -> tuple[Float[Array, "shards tokens"], Float[Array, "shards tokens"]]:
    """The log-probability and the entropy at each wanted target, and 0 elsewhere.

    Without `with_entropy`, all entropies are 0. The logits are never all in memory. They are made
    for a *chunk* of `chunk_tokens` positions and a *block* of `block_ids` token ids at a time. By
    default a block is the whole vocabulary. The wanted targets must come first in their shard, and
    the chunks after them never run. The sampling `masks` are too large to copy, and so must be
    padded to whole chunks already.
    """
    tokens = targets.shape[1]
    vocab = head.shape[1]
    options = _Options(
        distribution=distribution,
        chunk_tokens=min(chunk_tokens, tokens),
        block_ids=min(block_ids or vocab, vocab),
        with_entropy=with_entropy,
    )
    padding = (0, -tokens % options.chunk_tokens)
    positions = _Positions(
        hidden=jnp.pad(hidden, [(0, 0), padding, (0, 0)]),
        targets=jnp.pad(targets, [(0, 0), padding]),
        masks=masks,
    )
    chunk_count = -(-wanted.sum(axis=1).max() // options.chunk_tokens)
    logprobs, entropies = _chunked(options, positions, head, chunk_count)
    return jnp.where(wanted, logprobs[:, :tokens], 0), jnp.where(wanted, entropies[:, :tokens], 0)


class _Options(NamedTuple):
    """The static arguments of `_chunked`."""

    distribution: Distribution
    chunk_tokens: int
    block_ids: int
    with_entropy: bool


class _Positions(NamedTuple):
    """The tokens to predict, and the bitmaps of those that they were chosen among."""

    hidden: Float[Array, "shards tokens embed"]
    targets: Int[Array, "shards tokens"]
    masks: UInt16[Array, "shards tokens words"] | None


class _Softmax(NamedTuple):
    """For each position, what the logits so far add up to."""

    peak: Array
    total: Array
    """The sum of `exp(logit - peak)`."""
    moment: Array
    """The same sum, with each term weighted by its exponent. Only the entropy needs it."""
    target_logit: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "_Softmax":
        """The total is that of one masked logit, so that a chunk that never runs gives no NaN."""
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(peak=zeros + MASKED, total=zeros + 1, moment=zeros, target_logit=zeros)

    def add(self, logits: Array, is_target: Array, with_entropy: bool) -> "_Softmax":
        peak = jnp.maximum(self.peak, logits.max(-1))
        fall = self.peak - peak
        shrink = jnp.exp(fall)
        shifted = logits - peak[..., None]
        terms = jnp.exp(shifted)
        moment = self.moment
        if with_entropy:
            moment = shrink * moment + shrink * fall * self.total + (terms * shifted).sum(-1)
        # A masked sum needs no gather across the vocabulary's shards.
        target_logit = self.target_logit + jnp.where(is_target, logits, 0).sum(-1)
        total = shrink * self.total + terms.sum(-1)
        return _Softmax(peak=peak, total=total, moment=moment, target_logit=target_logit)

    def logprobs(self, logits: Array) -> Array:
        return logits - self.peak - jnp.log(self.total)

    @property
    def entropy(self) -> Array:
        return jnp.log(self.total) - self.moment / self.total

    def results(self, with_entropy: bool) -> tuple[Array, Array]:
        logprobs = self.logprobs(self.target_logit)
        return logprobs, self.entropy if with_entropy else jnp.zeros_like(logprobs)


class _Block(NamedTuple):
    """A chunk's logits for one block of ids."""

    first_id: Array
    logits: Float[Array, "shards chunk_tokens block_ids"]
    is_target: Bool[Array, "shards chunk_tokens block_ids"]
    pull_back: Callable[[Array], tuple[Array, Array]]
    """From the logits' cotangent to those of the hidden states and the block's rows of the head."""


def _take(arrays: T, start: Any, size: int) -> T:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, axis=1), arrays)


def _put(arrays: T, start: Any, parts: T) -> T:
    update = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=1)
    return jax.tree.map(update, arrays, parts)


def _fold_blocks(
    options: _Options, chunk: _Positions, head: Array, step: Callable[[_Block, T], T], carry: T
) -> T:
    """Fold `step` over the blocks. The last may repeat ids, which are then masked."""
    distribution = options.distribution
    vocab = head.shape[1]
    size = options.block_ids
    is_kept = None if chunk.masks is None else from_bitmaps(chunk.masks, vocab)

    def turn(index: Array, carry: T) -> T:
        first_id = jnp.minimum(index * size, vocab - size)
        ids = first_id + jnp.arange(size)
        is_new = ids >= index * size
        is_allowed = is_new & (ids < distribution.vocabulary)
        if is_kept is not None:
            is_allowed &= jax.lax.dynamic_slice_in_dim(is_kept, first_id, size, axis=2)

        def make_logits(hidden: Array, rows: Array) -> Array:
            products = jax.vmap(functools.partial(project, dtype=jnp.float32))(hidden, rows)
            logits = distribution.temper(products, distribution.temperature or 1.0)
            return jnp.where(is_allowed, logits, MASKED)

        logits, pull_back = jax.vjp(make_logits, chunk.hidden, _take(head, first_id, size))
        is_target = is_new & (ids == chunk.targets[..., None])
        block = _Block(first_id=first_id, logits=logits, is_target=is_target, pull_back=pull_back)
        return step(block, carry)

    # A single block needs no loop, and so an accelerator's compiler sees plain products.
    return jax.lax.fori_loop(0, -(-vocab // size), turn, carry, unroll=size == vocab)


# JAX cannot differentiate a loop whose length is data, so the backward loop is written out.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(
    options: _Options, positions: _Positions, head: Array, chunk_count: Array
) -> tuple[Array, Array]:
    """The log-probabilities and entropies of the first `chunk_count` chunks."""
    return _sum_chunks(options, positions, head, chunk_count).results(options.with_entropy)


def _sum_chunks(
    options: _Options, positions: _Positions, head: Array, chunk_count: Array
) -> _Softmax:
    size = options.chunk_tokens

    def add_block(block: _Block, softmax: _Softmax) -> _Softmax:
        return softmax.add(block.logits, block.is_target, options.with_entropy)

    def add_chunk(index: Array, softmax: _Softmax) -> _Softmax:
        start = index * size
        chunk = _take(positions, start, size)
        summed = _fold_blocks(options, chunk, head, add_block, _take(softmax, start, size))
        return _put(softmax, start, summed)

    return jax.lax.fori_loop(0, chunk_count, add_chunk, _Softmax.empty(positions.targets.shape))


def _forward(options: _Options, *primals: Any) -> tuple[tuple[Array, Array], Any]:
    positions, head, chunk_count = custom_vjp_primal_tree_values(primals)
    # XLA would not drop a frozen head's gradient from the nested loops.
    trained_head = head if primals[1].perturbed else None
    softmax = _sum_chunks(options, positions, head, chunk_count)
    saved = (positions, head, trained_head, chunk_count, softmax)
    return softmax.results(options.with_entropy), saved


def _backward(
    options: _Options, saved: Any, cotangents: tuple[Any, Any]
) -> tuple[_Positions, Array | None, None]:
    """Make the logits again. With the saved `_Softmax`, their cotangent needs no sum of its own."""
    positions, head, trained_head, chunk_count, every_softmax = saved
    size = options.chunk_tokens
    filled = [jnp.zeros(x.shape) if isinstance(x, SymbolicZero) else x for x in cotangents]
    by_position = jax.tree.map(lambda x: x[..., None], (every_softmax, *filled))

    def add_chunk(index: Array, sums: _Gradients) -> _Gradients:
        start = index * size
        chunk = _take(positions, start, size)
        softmax, d_logprob, d_entropy = _take(by_position, start, size)

        def add_block(block: _Block, sums: _Gradients) -> _Gradients:
            # By a logit of probability p, the target's log-probability has the derivative
            # is_target - p, and the entropy has -p * (log(p) + entropy).
            logprobs = softmax.logprobs(block.logits)
            factor = d_logprob
            if options.with_entropy:
                factor += d_entropy * (logprobs + softmax.entropy)
            d_logits = jnp.where(block.is_target, d_logprob, 0) - jnp.exp(logprobs) * factor
            added_d_chunk, d_rows = block.pull_back(d_logits)
            d_chunk, d_head = sums
            if d_head is not None:
                d_rows += _take(d_head, block.first_id, options.block_ids)
                d_head = _put(d_head, block.first_id, d_rows)
            return d_chunk + added_d_chunk, d_head

        d_hidden, d_head = sums
        zeros: _Gradients = (jnp.zeros_like(chunk.hidden, jnp.float32), d_head)
        d_chunk, d_head = _fold_blocks(options, chunk, head, add_block, zeros)
        return _put(d_hidden, start, d_chunk.astype(d_hidden.dtype)), d_head

    d_head = None if trained_head is None else jnp.zeros_like(head, jnp.float32)
    zeros = (jnp.zeros_like(positions.hidden), d_head)
    d_hidden, d_head = jax.lax.fori_loop(0, chunk_count, add_chunk, zeros)
    d_positions = _Positions(hidden=d_hidden, targets=None, masks=None)  # type: ignore[arg-type]
    return d_positions, None if d_head is None else d_head.astype(head.dtype), None


_chunked.defvjp(_forward, _backward, symbolic_zeros=True)
