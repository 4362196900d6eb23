"""The convolution and the gated delta rule on packed rows, in which each prefix stands once.

A row is cut into chunks wherever they fall, so short branches cost no padding. Within a chunk, the
mask says which tokens are in a token's past. Between chunks, states pass in *slots*, one for each
level of the forest. A slot holds the state after the latest token of its level. A fork's earlier
branches are a level further out than the fork, so its state is still there when each of its
branches begins, and their gradients add in that slot.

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

from jaxrl.kernels.attention import TreeMask
from jaxrl.kernels.costly import costly
from jaxrl.kernels.delta import DeltaInputs, split_convolved
from jaxrl.kernels.xla.delta import decays_between, invert_unit_lower

USUAL_SLOTS = 4
"""Enough for a system prompt, a group's prompt, an episode's history and a dropped reply."""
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


class Ancestry(NamedTuple):
    """What a recurrence needs to know of a forest beside its mask, by row and token."""

    parent: Any
    """The index of the token before this one in its sequence, or -1 if there is none."""
    level: Any
    """At how many forks the way to the token takes another branch than the last."""


class _Links(NamedTuple):
    """How the tokens of some chunks depend on each other and on the slots."""

    subtree_end: Int[Array, "chunks tokens"]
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
    inputs: DeltaInputs,
    mask: TreeMask,
    ancestry: Ancestry,
    *,
    key_dim: int,
    slots: int,
    chunking: Chunking,
) -> Float[Array, "rows tokens key_heads group value_dim"]:
    """Each token's output, as if its sequence stood alone. Every level must be below `slots`."""
    by_row = DeltaInputs(mixed=0, conv=None, log_decay=0, strength=0)  # type: ignore[arg-type]
    chunking = chunking._replace(block_chunks=max(1, chunking.block_chunks // len(inputs.mixed)))
    run_row = functools.partial(_run_row, key_dim=key_dim, slots=slots, chunking=chunking)
    return jax.vmap(run_row, in_axes=(by_row, 0, 0))(inputs, mask.subtree_end, ancestry)


def _run_row(
    inputs: DeltaInputs,
    subtree_end: Array,
    ancestry: Ancestry,
    *,
    key_dim: int,
    slots: int,
    chunking: Chunking,
) -> Array:
    tokens, key_heads, group = inputs.strength.shape
    value_dim = (inputs.mixed.shape[-1] - 2 * key_dim) // group
    size = chunking.chunk_tokens
    blocks = math.ceil(tokens / (size * chunking.block_chunks))
    chunks = math.ceil(tokens / (size * blocks))

    def padded(x: Array, value: int = 0) -> Array:
        widths = [(0, blocks * chunks * size - tokens), *[(0, 0)] * (x.ndim - 1)]
        return jnp.pad(x, widths, constant_values=value)

    def by_block(x: Array) -> Array:
        return x.reshape(blocks, -1, *x.shape[1:])

    previous = padded(ancestry.parent, _NONE)
    slot_tokens, links = _link_chunks(padded(subtree_end), padded(ancestry.level), slots, size)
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
    zeros = [jnp.zeros((key_heads * group, value_dim, key_dim), jnp.float32)] * slots
    _, outputs = jax.lax.scan(functools.partial(_run_block_twice, conv), zeros, every_block)
    return costly(outputs).reshape(-1, key_heads, group, value_dim)[:tokens]


def _link_chunks(
    subtree_end: Int[Array, " row"], level: Int[Array, " row"], slots: int, chunk_tokens: int
) -> tuple[Int[Array, "chunks slots"], _Links]:
    """The tokens whose states the slots hold at each chunk's start, and the links."""
    index = jnp.arange(len(level)).reshape(-1, 1, chunk_tokens)
    has_level = level.reshape(index.shape) == jnp.arange(slots)[:, None]
    at_ends = jax.lax.cummax(jnp.where(has_level, index, _NONE).max(axis=-1), axis=0)
    at_starts = jnp.pad(at_ends[:-1], [(1, 0), (0, 0)], constant_values=_NONE)
    held = at_starts[..., None]
    is_ancestor = (held != _NONE) & (index < subtree_end[held])
    nearest = jnp.where(is_ancestor, held, _NONE).max(axis=1, keepdims=True)
    links = _Links(
        subtree_end=subtree_end.reshape(-1, chunk_tokens) - index[:, 0, :1],
        reads=is_ancestor & (held == nearest),
        writes=at_ends[..., None] == index,
    )
    return at_starts, links


def _is_past(subtree_end: Int[Array, "chunks tokens"]) -> Bool[Array, "chunks tokens tokens"]:
    """Whether the second token is the first, or comes before it in its sequence."""
    index = jnp.arange(subtree_end.shape[-1])
    return (index <= index[:, None]) & (index[:, None] < subtree_end[:, None])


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
    is_past = _is_past(links.subtree_end)
    total = _exact_einsum("cij,chj->chi", is_past, by_head(block.log_decay, heads)[..., 0])
    between = decays_between(total, is_past[:, None])
    inverse = invert_unit_lower(strength * between * by_value_head(_dots(k, k)))
    scores = between * by_value_head(_dots(q, k))

    # At the chunk's end, a slot holds a share of one slot's state, and of each token's change.
    sources = (links.writes[:, :, None] & links.reads[:, None]).any(axis=-1)
    sources |= jnp.eye(len(states), dtype=bool) & ~links.writes.any(axis=-1, keepdims=True)
    kept = []
    written = []
    for writes in links.writes.swapaxes(0, 1):
        at_end = (writes[:, None] * total).sum(axis=-1, keepdims=True)
        is_written = (writes[..., None] & is_past).any(axis=-2)
        kept.append(jnp.exp(at_end))
        written.append(jnp.exp(jnp.where(is_written[:, None], at_end - total, -jnp.inf)))

    def step(states: States, chunk: Any) -> Any:
        q, k, v, strength, inverse, left, reads, sources, kept, written = chunk
        readers = jnp.concatenate([q, k], axis=1)
        read = _choose(jnp.tile(reads, 2)[..., None], [_dots(readers, state) for state in states])
        from_q, from_k = jnp.split(read, 2, axis=1)
        changes = inverse @ (strength * (v - left * from_k))
        after = [
            share[..., None] * _choose(source, states)
            + jnp.einsum("htv,htk->hvk", weights[..., None] * changes, k)
            for source, share, weights in zip(sources, kept, written, strict=True)
        ]
        return after, (left * from_q, changes)

    left = jnp.exp(total)[..., None]  # what is left at each token of the state that it reads
    vectors = (by_value_head(q), by_value_head(k), by_head(v, heads))
    by_chunk = (*vectors, strength, inverse, left, links.reads, sources, kept, written)
    states, (from_states, changes) = jax.lax.scan(step, states, by_chunk)
    outputs = from_states + scores @ changes
    return states, outputs.swapaxes(1, 2).astype(block.mixed.dtype)


def _dots(a: Array, b: Array) -> Array:
    """`a @ b.mT`, for which XLA:CPU would copy `b`."""
    return jnp.einsum("...ik,...jk->...ij", a, b)


def _choose(is_chosen: Bool[Array, "slots ..."], by_slot: list[Array]) -> Array:
    """The chosen slot's values, or zeros where none is chosen."""
    parts = [jnp.where(flag, x, 0) for flag, x in zip(is_chosen, by_slot, strict=True)]
    return functools.reduce(jnp.add, parts)


# This does what `jax.checkpoint` does, which the policy of an outer checkpoint would overrule.
_run_block_twice = jax.custom_vjp(_run_block)
_run_block_twice.defvjp(
    lambda conv, states, block: (_run_block(conv, states, block), (conv, costly(states), block)),
    lambda inputs, cotangents: jax.vjp(_run_block, *inputs)[1](cotangents),
)
