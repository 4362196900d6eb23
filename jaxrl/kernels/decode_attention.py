"""Attention for a slot's new tokens, over a shared prompt cache and the slot's own."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.attention import MASKED, Sight, soft_cap

BLOCK_TOKENS = 128
"""A cache longer than this must be a multiple of it."""
_ALL = slice(None)


class KV(NamedTuple):
    keys: Float[Array, "entries kv_heads capacity dim"]
    values: Float[Array, "entries kv_heads capacity dim"]


class Sharing(NamedTuple):
    """Which prompt each slot reads. Slots of one prompt have different seats."""

    entry: Int[Array, " slots"]
    seat: Int[Array, " slots"]
    seated: Int[Array, "prompts seats"]
    """The slot in each seat; any slot for an empty one."""
    prompt_lengths: Int[Array, " prompts"]


class Stretches(NamedTuple):
    """Runs of known tokens, each of which goes on from a place in one slot's cache."""

    slot: Int[Array, " stretches"]
    start: Int[Array, " stretches"]
    length: Int[Array, " stretches"]
    entry: Int[Array, " stretches"]
    prompt_length: Int[Array, " stretches"]


class Partial(NamedTuple):
    """A softmax over some of the keys, not yet normalised."""

    output: Float[Array, "*batch dim"]
    peak: Float[Array, "*batch 1"]
    total: Float[Array, "*batch 1"]

    @staticmethod
    def empty(shape: tuple[int, ...]) -> "Partial":
        zeros = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return Partial(jnp.zeros(shape, jnp.float32), zeros + MASKED, zeros + 1)

    def merge(self, other: "Partial") -> "Partial":
        """A part that saw no key has the peak `MASKED`, and so gets the weight 0."""
        peak = jnp.maximum(self.peak, other.peak)
        x, y = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return Partial(x * self.output + y * other.output, peak, x * self.total + y * other.total)


class Span(NamedTuple):
    """The keys of a cache that each query sees."""

    first: Int[Array, "entries 1 n 1"] | None
    """None without a window."""
    lengths: Int[Array, " entries"]

    def blocks(self, size: int) -> tuple[Array, Array]:
        """For each entry, the first block that any query needs, and the one after the last."""
        end = -(-self.lengths // size)
        if self.first is None:
            return jnp.zeros_like(end), end
        return jnp.clip(self.first.min((1, 2, 3)) // size, 0, end), end


ReadCache = Callable[[Array, KV, Span, float | None], Partial]
"""Attend with each entry's queries to their span of its keys, with a soft cap or without."""


def with_paired_heads(attend: Callable[[Array], Array], q: Array, cache: KV) -> Array:
    """Attend to a cache that may hold two heads side by side, as one of twice the size.

    A query is 0 in the other head's half, and ignores that half of its output.
    """
    heads, dim = q.shape[-2:]
    if cache.keys.shape[-1] == dim:
        return attend(q)
    is_first = (jnp.arange(heads) * 2 * cache.keys.shape[1] // heads % 2 == 0)[:, None]
    q = (q.astype(jnp.float32) * 2**0.5).astype(q.dtype)  # scores are divided by the size's root
    output = attend(jnp.concatenate([jnp.where(is_first, q, 0), jnp.where(is_first, 0, q)], -1))
    return jnp.where(is_first, output[..., :dim], output[..., dim:])


def decode_attention(
    read: ReadCache,
    q: Float[Array, "slots heads dim"],
    prompts: KV,
    own: KV,
    own_lengths: Int[Array, " slots"],
    sharing: Sharing,
    sight: Sight,
    places: Int[Array, " slots"] | None = None,
) -> Float[Array, "slots heads dim"]:
    """The queries of a group travel to their prompt, so that its keys are read once.

    With `places`, these are only some of the slots of `own`.
    """
    slots, _, dim = q.shape
    kv_heads = own.keys.shape[1]
    queries = q.reshape(slots, kv_heads, -1, dim)
    by_prompt = queries[sharing.seated].swapaxes(1, 2)
    own_span, prompt_span = Span(None, own_lengths), Span(None, sharing.prompt_lengths)
    if sight.window:
        first = jnp.repeat(own_lengths[:, None] - sight.window, queries.shape[2], axis=1)
        own_span = own_span._replace(first=first[:, None, :, None])
        first = first[sharing.seated] + sharing.prompt_lengths[:, None, None]
        prompt_span = prompt_span._replace(first=first.reshape(len(first), 1, -1, 1))
    together = by_prompt.reshape(*by_prompt.shape[:2], -1, dim)
    shared = read(together, prompts, prompt_span, sight.soft_cap)
    by_slot = (x.reshape(*by_prompt.shape[:-1], -1)[sharing.entry, :, sharing.seat] for x in shared)
    if places is not None:
        read = functools.partial(read, entries=places)  # type: ignore[call-arg]
    whole = Partial(*by_slot).merge(read(queries, own, own_span, sight.soft_cap))
    return (whole.output / whole.total).astype(q.dtype).reshape(q.shape)


def stretch_attention(
    q: Float[Array, "stretches tokens heads dim"], prompts: KV, own: KV, at: Stretches, sight: Sight
) -> Float[Array, "stretches tokens heads dim"]:
    """The tokens' keys must be in `own` already, so stretches of one slot see each other."""
    count, tokens, heads, dim = q.shape
    kv_heads = own.keys.shape[1]
    by_head = q.reshape(count, tokens, kv_heads, -1, dim).swapaxes(1, 2)
    queries = by_head.reshape(count, kv_heads, -1, dim)
    ends = at.start[:, None] + 1 + jnp.repeat(jnp.arange(tokens), heads // kv_heads)
    ends = ends[:, None, :, None]
    own_span, prompt_span = Span(None, at.start + at.length), Span(None, at.prompt_length)
    if sight.window:
        own_span = own_span._replace(first=(first := ends - sight.window))
        prompt_span = prompt_span._replace(first=first + at.prompt_length[:, None, None, None])
    whole = read_to_longest(queries, prompts, prompt_span, sight.soft_cap, at.entry).merge(
        read_to_longest(queries, own, own_span, sight.soft_cap, at.slot, ends)
    )
    output = (whole.output / whole.total).astype(q.dtype)
    return output.reshape(by_head.shape).swapaxes(1, 2).reshape(q.shape)


def read_to_longest(
    q: Float[Array, "entries kv_heads n dim"],
    cache: KV,
    span: Span,
    cap: float | None,
    entries: Array | slice = _ALL,
    ends: Int[Array, "entries 1 n 1"] | None = None,
    block_tokens: int = BLOCK_TOKENS,
) -> Partial:
    """Read the cache a block at a time, and only the blocks that some entry needs."""
    capacity = cache.keys.shape[2]
    size = capacity if capacity <= BLOCK_TOKENS else block_tokens
    ends = span.lengths[:, None, None, None] if ends is None else ends

    def block(index: int | Array) -> Partial:
        blocks = (x.reshape(*x.shape[:2], -1, size, x.shape[3]) for x in cache)
        keys, values = (x[entries, :, index] for x in blocks)
        return attend_block(q, keys, values, index * size, span.first, ends, cap)

    if size == capacity:
        return block(0)
    first, end = span.blocks(size)
    return jax.lax.fori_loop(
        jnp.where(first < end, first, capacity).min(),
        end.max(),
        lambda index, so_far: so_far.merge(block(index)),
        Partial.empty(q.shape),
    )


def read_on_cpu(q: Array, cache: KV, span: Span, cap: float | None, **options: Any) -> Partial:
    """A block is copied before it is multiplied. For few queries that copy is the cost, and it had
    better stay in the processor's cache. For many, each turn of the loop is."""
    sizes = (n for n in range(1024, 0, -BLOCK_TOKENS) if cache.keys.shape[2] % n == 0)
    small = 32 if len(q) > 32 else 64
    tokens = small if q.shape[2] <= 8 else next(sizes, BLOCK_TOKENS)
    return read_to_longest(q, cache, span, cap, block_tokens=tokens, **options)


def attend_block(
    q: Array,
    keys: Array,
    values: Array,
    start: int | Array,
    first: Any,
    end: Array,
    cap: float | None,
) -> Partial:
    """Of a block that begins at `start`, over the keys from `first` to before `end`."""
    scores = jnp.einsum("...qd,...kd->...qk", q, keys, preferred_element_type=jnp.float32)
    place = start + jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)
    seen = place < end if first is None else (place < end) & (place >= first)
    scores = jnp.where(seen, soft_cap(scores * q.shape[-1] ** -0.5, cap), MASKED)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    output = jnp.einsum(
        "...qk,...kd->...qd", weights.astype(q.dtype), values, preferred_element_type=jnp.float32
    )
    return Partial(output, peak, weights.sum(-1, keepdims=True))
