"""The convolution and the gated delta rule on packed rows, in which a prompt stands once.

A row is cut into chunks wherever they fall, so short responses cost no padding. Within a chunk, a
mask says which tokens are in a token's past. Two states pass from chunk to chunk, each in a *slot*:
the state after the last token, and the state after the last token of a prompt. A response that
begins in a later chunk than its prompt reads the second, so the responses' gradients add there.
Only `_describe_row` and `_is_past` know that a row has two levels. A deeper tree of prefixes needs
a slot for each branching point that is still open.

Chunks run a block at a time. The backward pass keeps the states between blocks, and computes the
rest again.

XLA:CPU is very slow to sum over an axis that is not the last, which is also the gradient of a
broadcast. So slots are Python lists, and such sums are written as matrix products.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.attention import PrefixMask, Spans
from jaxrl.kernels.delta import DeltaInputs, split_convolved
from jaxrl.kernels.xla.delta import decays_between, invert_unit_lower

SLOTS = 2
_NONE = -1
"""The index of no token."""

States = list[Float[Array, "value_heads value_dim key_dim"]]
"""The slots. Their matrices are transposed, which spares a CPU the transposing of the keys."""

_exact_einsum = functools.partial(jnp.einsum, precision="highest")


class Chunking(NamedTuple):
    """How a row is cut up."""

    chunk_tokens: int
    block_chunks: int
    """The most chunks that run together, over all rows. A block has at least one of each row."""

    @staticmethod
    def on(platform: str) -> "Chunking":
        """A CPU wants its work in its cache. An accelerator wants few turns of large products."""
        if platform == "cpu":
            return Chunking(chunk_tokens=32, block_chunks=1)
        return Chunking(chunk_tokens=128, block_chunks=16)


class _Links(NamedTuple):
    """How the tokens of some chunks depend on each other and on the slots."""

    spans: Spans
    """Counted from the start of each token's chunk."""
    reads: Bool[Array, "chunks slots tokens"]
    """Whether the slot holds the token's past before its chunk. None does if it has none."""
    writes: Bool[Array, "chunks slots tokens"]
    """Whether the slot takes the state after the token. If it takes none, it keeps its own."""


class _Block(NamedTuple):
    """The inputs of some consecutive chunks."""

    mixed: Float[Array, "tokens key_heads channels"]
    recent: Float[Array, "recent key_heads channels"]
    """The `mixed` of the earlier tokens that the block's convolution can reach."""
    taps: Int[Array, "tokens width_less_one"]
    """The tokens before each, as indices into `mixed` and then `recent`, or just past if none."""
    log_decay: Float[Array, "tokens key_heads group"]
    strength: Float[Array, "tokens key_heads group"]
    links: _Links


def packed_delta(
    inputs: DeltaInputs, mask: PrefixMask, key_dim: int, chunking: Chunking
) -> Float[Array, "rows tokens key_heads group value_dim"]:
    """Each token's output, as if its response stood alone behind its prompt."""
    by_row = DeltaInputs(mixed=0, conv=None, log_decay=0, strength=0)  # type: ignore[arg-type]
    chunking = chunking._replace(block_chunks=max(1, chunking.block_chunks // len(inputs.mixed)))
    run_row = functools.partial(_run_row, key_dim=key_dim, chunking=chunking)
    return jax.vmap(run_row, in_axes=(by_row, 0))(inputs, mask)


def _run_row(inputs: DeltaInputs, mask: PrefixMask, key_dim: int, chunking: Chunking) -> Array:
    tokens, key_heads, group = inputs.strength.shape
    value_dim = (inputs.mixed.shape[-1] - 2 * key_dim) // group
    size = chunking.chunk_tokens
    blocks = math.ceil(tokens / (size * chunking.block_chunks))
    chunks = math.ceil(tokens / (size * blocks))

    def padded(x: Array) -> Array:
        return jnp.pad(x, [(0, blocks * chunks * size - tokens), *[(0, 0)] * (x.ndim - 1)])

    def by_block(x: Array) -> Array:
        return x.reshape(blocks, -1, *x.shape[1:])

    previous, slot_tokens, links = _describe_row(jax.tree.map(padded, mask), size)
    recent, taps = _find_taps(previous, slot_tokens[::chunks], len(inputs.conv))
    every_block = _Block(
        mixed=by_block(padded(inputs.mixed)),
        recent=inputs.mixed.at[recent].get(mode="clip"),
        taps=taps,
        log_decay=by_block(padded(inputs.log_decay)),
        strength=by_block(padded(inputs.strength)),
        links=jax.tree.map(by_block, links),
    )
    conv = inputs.conv.astype(jnp.float32)
    zeros = [jnp.zeros((key_heads * group, value_dim, key_dim), jnp.float32)] * SLOTS
    _, outputs = jax.lax.scan(functools.partial(_run_block_twice, conv), zeros, every_block)
    return outputs.reshape(-1, key_heads, group, value_dim)[:tokens]


def _describe_row(
    mask: PrefixMask, chunk_tokens: int
) -> tuple[Int[Array, " tokens"], Int[Array, "chunks slots"], _Links]:
    """The token before each in its sequence, the slots' tokens at each chunk's start, and links."""
    spans = mask.spans()
    index = jnp.arange(len(mask.segment))
    prompt_end = jnp.where(spans.prefix_end > spans.prefix_start, spans.prefix_end - 1, _NONE)
    previous = jnp.where(index > spans.start, index - 1, prompt_end)

    last_of_prompts = jax.lax.cummax(jnp.where(mask.segment == mask.parent, index, _NONE))
    at_ends = jnp.stack([index, last_of_prompts], axis=-1)[chunk_tokens - 1 :: chunk_tokens]
    at_starts = jnp.pad(at_ends[:-1], [(1, 0), (0, 0)], constant_values=_NONE)
    index = index.reshape(-1, chunk_tokens)
    spans = jax.tree.map(lambda ends: ends.reshape(index.shape) - index[:, :1], spans)
    continues = spans.start < 0
    has_earlier_prompt = spans.prefix_start < jnp.minimum(spans.prefix_end, 0)
    links = _Links(
        spans=spans,
        reads=jnp.stack([continues, has_earlier_prompt & ~continues], axis=1),
        writes=at_ends[..., None] == index[:, None],
    )
    return previous, at_starts, links


def _is_past(spans: Spans) -> Bool[Array, "chunks tokens tokens"]:
    """Whether the second token is the first, or comes before it in its sequence."""
    index = jnp.arange(spans.start.shape[-1])
    in_segment = index >= spans.start[..., None]
    in_prefix = (index >= spans.prefix_start[..., None]) & (index < spans.prefix_end[..., None])
    return (in_segment | in_prefix) & jnp.tri(len(index), dtype=bool)


def _find_taps(
    previous: Int[Array, " row"], slot_tokens: Int[Array, "blocks slots"], width: int
) -> tuple[Int[Array, "blocks recent"], Int[Array, "blocks tokens width_less_one"]]:
    """For each block, the row's tokens that are its `recent`, and its `taps`."""

    def going_back(tokens: Array) -> Array:
        chain = [tokens]
        for _ in range(width - 2):
            chain.append(jnp.where(chain[-1] == _NONE, _NONE, previous[chain[-1]]))
        return jnp.stack(chain, axis=-1)

    blocks = len(slot_tokens)
    size = len(previous) // blocks
    recent = going_back(slot_tokens).reshape(blocks, -1)
    in_row = going_back(previous.reshape(blocks, size))
    in_block = in_row - size * jnp.arange(blocks)[:, None, None]
    in_recent = (in_row[..., None] == recent[:, None, None]).argmax(axis=-1)
    taps = jnp.where(in_block >= 0, in_block, size + in_recent)
    return recent, jnp.where(in_row == _NONE, size + recent.shape[1], taps)


def _convolve(conv: Array, block: _Block) -> Float[Array, "tokens key_heads channels"]:
    mixed = block.mixed.astype(jnp.float32)
    reachable = jnp.concatenate([mixed, block.recent, jnp.zeros_like(mixed[:1])], dtype=jnp.float32)
    earlier = [reachable.at[tap].get(mode="promise_in_bounds") for tap in block.taps.T]
    weights = [_for_each_token(weight, len(mixed)) for weight in conv[::-1]]
    return functools.reduce(jnp.add, map(jnp.multiply, weights, [mixed, *earlier]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _for_each_token(weight: Array, tokens: int) -> Array:
    """A broadcast whose gradient is a matrix product."""
    return jnp.broadcast_to(weight, (tokens, *weight.shape))


_for_each_token.defvjp(
    lambda weight, tokens: (_for_each_token(weight, tokens), None),
    lambda tokens, _, cotangent: (_exact_einsum("t,t...->...", jnp.ones(tokens), cotangent),),
)


def _run_block(
    conv: Array, states: States, block: _Block
) -> tuple[States, Float[Array, "chunks tokens value_heads value_dim"]]:
    """The states after a block, and its outputs."""
    links = block.links
    chunks, _, tokens = links.reads.shape
    heads, _, key_dim = states[0].shape
    group = block.strength.shape[-1]

    def by_head(x: Array, heads: int) -> Float[Array, "chunks heads tokens dim"]:
        return x.reshape(chunks, tokens, heads, -1).swapaxes(1, 2)

    def by_value_head(x: Array) -> Array:
        return jnp.stack([x] * group, axis=2).reshape(chunks, heads, *x.shape[2:])

    q, k, v = split_convolved(_convolve(conv, block), key_dim, group)
    q = by_head(q, heads // group)
    k = by_head(k, heads // group)
    strength = by_head(block.strength, heads)
    is_past = _is_past(links.spans)
    total = _exact_einsum("cij,chj->chi", is_past, by_head(block.log_decay, heads)[..., 0])
    between = decays_between(total, is_past[:, None])
    inverse = invert_unit_lower(strength * between * by_value_head(k @ k.mT))
    scores = between * by_value_head(q @ k.mT)

    # What is left of each slot's state at each token. Then, for each slot at the chunk's end, what
    # it holds of each slot's state and of each token's change.
    left = [jnp.exp(total) * reads[:, None] for reads in links.reads.swapaxes(0, 1)]
    kept = []
    written = []
    for slot, writes in enumerate(links.writes.swapaxes(0, 1)):
        shares = [(writes[:, None] * share).sum(axis=-1) for share in left]
        shares[slot] += ~writes.any(axis=-1, keepdims=True)
        kept.append(shares)
        to_end = (writes[:, None] * total).sum(axis=-1, keepdims=True) - total
        is_written = (writes[..., None] & is_past).any(axis=-2)
        written.append(jnp.exp(jnp.where(is_written[:, None], to_end, -jnp.inf)))

    def read(x: Array, left: list[Array], states: States) -> Array:
        parts = [
            share[..., None] * (x @ state.mT) for share, state in zip(left, states, strict=True)
        ]
        return functools.reduce(jnp.add, parts)

    def step(states: States, chunk: Any) -> Any:
        k, v, strength, inverse, left, kept, written = chunk
        changes = inverse @ (strength * (v - read(k, left, states)))
        after = []
        for shares, weights in zip(kept, written, strict=True):
            old = (
                share[:, None, None] * state for share, state in zip(shares, states, strict=True)
            )
            after.append(sum(old, (weights[..., None] * changes).mT @ k))
        return after, (states, changes)

    by_chunk = (by_value_head(k), by_head(v, heads), strength, inverse, left, kept, written)
    states, (starts, changes) = jax.lax.scan(step, states, by_chunk)
    outputs = read(by_value_head(q), left, starts) + scores @ changes
    return states, outputs.swapaxes(1, 2).astype(block.mixed.dtype)


# This does what `jax.checkpoint` does, which the policy of an outer checkpoint would overrule.
_run_block_twice = jax.custom_vjp(_run_block)
_run_block_twice.defvjp(
    lambda *inputs: (_run_block(*inputs), inputs),
    lambda inputs, cotangents: jax.vjp(_run_block, *inputs)[1](cotangents),
)
