"""What the sampler runs on the devices: filling caches, and many decoding steps in one dispatch.

Each function is written for one device. The prompt cache holds a prompt but for its last token; a
slot starts by reading that token, so that a sample's first token is made like all the others.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.attention import Sight, Tree
from jaxrl.kernels.backends import Kernels
from jaxrl.kernels.decode_attention import (
    KV,
    Sharing,
    Stretches,
    decode_attention,
    stretch_attention,
    with_paired_heads,
)
from jaxrl.kernels.logprobs import Distribution, entropy
from jaxrl.kernels.matmul import project
from jaxrl.models.model import Model, Weights
from jaxrl.parallel.mesh import replicated, sharding, true_precision
from jaxrl.sampling.choice import Choice
from jaxrl.sampling.sizes import SamplerSizes

DISPATCH_TOKENS = 64
"""The most tokens that a slot gains in one dispatch."""

Cache = list[KV]


class PrefillRow(NamedTuple):
    tokens: Int[Array, "1 tokens"]
    positions: Int[Array, "1 tokens"]
    entry: Int[Array, "1 tokens"]
    """Where in the prompt cache each token belongs; -1 for padding."""


class RebuildRow(NamedTuple):
    """Tokens that half-sampled responses have read already, for their slots' caches."""

    tokens: Int[Array, "stretches tokens"]
    at: Stretches


class Slots(NamedTuple):
    sample_index: Int[Array, " slots"]
    token: Int[Array, " slots"]
    """The token to read next."""
    length: Int[Array, " slots"]
    """Tokens sampled so far."""
    budget: Int[Array, " slots"]
    """Tokens to sample in this dispatch; 0 for an empty slot."""
    key_offset: Int[Array, " slots"]
    """With `length`, the position that a token's random key depends on."""
    settings: Float[Array, "slots 2"]
    """Temperature and top-p, read only by a `Choice` that is `per_slot`."""
    sharing: Sharing


class Status(NamedTuple):
    """What the scheduler needs; every host gets all of it."""

    token: Int[Array, " slots"]
    gained: Int[Array, " slots"]
    stopped: Bool[Array, " slots"]


class Chunk(NamedTuple):
    """The tokens of one dispatch, which stay with their replica."""

    tokens: Int[Array, "slots steps"]
    logprobs: Float[Array, "slots steps"]
    entropies: Float[Array, "slots steps"]


class Programs:
    def __init__(
        self,
        model: Model,
        held: dict[str, jax.ShapeDtypeStruct],
        mesh: Mesh,
        dtype: str,
        kernels: Kernels,
        sizes: SamplerSizes,
        distribution: Distribution,
        choice: Choice,
        stop_ids: tuple[int, ...],
    ) -> None:
        """`held` describes the weights as training holds them."""
        self._model, self.mesh, self._dtype, self.sizes = model, mesh, dtype, sizes
        self._distribution, self._choice, self._stop_ids = distribution, choice, stop_ids
        self._kernels = kernels
        prompts = self._cache_shape(sizes.prompts, sizes.prompt_capacity)
        own = self._cache_shape(sizes.slots, sizes.own_capacity)
        layers = range(model.architecture.num_hidden_layers)

        def empty_caches() -> list[Cache]:
            return [[KV(*[jnp.zeros(x.shape, dtype)] * 2) for _ in layers] for x in (prompts, own)]

        def cast_weights(weights: Weights) -> Weights:
            return model.for_sampling(weights, mesh, dtype)

        cast = jax.eval_shape(cast_weights, held)
        by_weight = {
            n: sharding(mesh, cast[n].shape, d.axes) for n, d in model.declarations.items()
        }
        by_head, by_slot = prompts.sharding, sharding(mesh, [mesh.size], ("batch",))
        whole = replicated(mesh)
        # Weights that have the right type and place already are used as they are.
        self.moved = [
            name
            for name, weight in held.items()
            if (weight.shape, weight.dtype) != (cast[name].shape, cast[name].dtype)
            or not weight.sharding.is_equivalent_to(by_weight[name], weight.ndim)
        ]
        targets = {name: by_weight[name] for name in self.moved}
        self.cast_weights = jax.jit(cast_weights, out_shardings=targets)
        self.empty_caches = jax.jit(empty_caches, out_shardings=by_head)
        self.prefill = jax.jit(
            self._per_device(self._prefill, (by_weight, by_head, by_slot), by_head),
            out_shardings=by_head,
            donate_argnums=1,
        )
        self.rebuild = jax.jit(
            self._per_device(self._rebuild, (by_weight, by_head, by_head, by_slot), by_head),
            out_shardings=by_head,
            donate_argnums=2,
        )
        inputs = by_weight, whole, by_head, by_head, by_slot

        def decoding(function: Callable[..., Any]) -> Any:
            mapped = self._per_device(function, inputs, (by_head, by_slot, by_slot))
            return jax.jit(mapped, out_shardings=(by_head, whole, by_slot), donate_argnums=3)

        self.decode = decoding(self._decode)
        self.narrower = {width: decoding(self._narrowed(width)) for width in sizes.narrower}
        """Like `decode`, for when no replica has more slots with a budget than this."""

    def _cache_shape(self, entries: int, capacity: int) -> jax.ShapeDtypeStruct:
        a, (replicas, tensor) = self._model.architecture, self.mesh.devices.shape
        side = 2 if self._kernels.pairs_heads else 1
        shape = replicas * entries, a.split_kv_heads(tensor) // side, capacity, side * a.head_dim
        target = sharding(self.mesh, shape, ("batch", "kv_heads", None, None))
        return jax.ShapeDtypeStruct(shape, self._dtype, sharding=target)

    def _per_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        inputs, outputs = jax.tree.map(lambda target: target.spec, (inputs, outputs))
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

        @functools.wraps(function)
        def precise(*arguments: Any) -> Any:
            with true_precision(self.mesh, self._dtype):
                return mapped(*arguments)

        return precise

    def _prefill(self, weights: Weights, prompts: Cache, row: PrefillRow) -> Cache:
        tree = Tree(row.entry + 1, row.entry + 1)
        entry = jnp.where(row.entry < 0, self.sizes.prompts, row.entry)[0]

        def attend(q: Array, k: Array, v: Array, cache: KV, sight: Sight) -> tuple[Array, KV]:
            cache = _write(cache, entry, row.positions[0], k[0], v[0])
            return self._kernels.rows(
                q, k, v, tree, sight.within(self.sizes.prompt_capacity)
            ), cache

        decoder = self._model.bind(weights)
        return decoder(row.tokens, row.positions, attend, prompts, dtype=self._dtype)[1]

    def _rebuild(self, weights: Weights, prompts: Cache, own: Cache, row: RebuildRow) -> Cache:
        at, step = row.at, jnp.arange(row.tokens.shape[1])
        places = at.start[:, None] + step
        slots = jnp.where(step < at.length[:, None], at.slot[:, None], self.sizes.slots)

        def attend(
            q: Array, k: Array, v: Array, caches: tuple[KV, KV], sight: Sight
        ) -> tuple[Array, KV]:
            k, v = (x.reshape(-1, *x.shape[2:]) for x in (k, v))
            cache = _write(caches[1], slots.ravel(), places.ravel(), k, v)
            output = with_paired_heads(
                lambda q: stretch_attention(q, caches[0], cache, at, sight), q, cache
            )
            return output, cache

        decoder, caches = self._model.bind(weights), list(zip(prompts, own, strict=True))
        positions = at.prompt_length[:, None] + places
        return decoder(row.tokens, positions, attend, caches, dtype=self._dtype)[1]

    def _narrowed(self, width: int) -> Callable[..., tuple[Cache, Status, Chunk]]:
        def decode_fewer(
            weights: Weights, key: Array, prompts: Cache, own: Cache, slots: Slots
        ) -> tuple[Cache, Status, Chunk]:
            """No cache moves: the busy slots are read and written where they are."""
            order = jnp.argsort(slots.budget == 0)
            places, rank = order[:width], jnp.minimum(jnp.argsort(order), width - 1)
            entry, seat, seated, lengths = slots.sharing
            sharing = Sharing(entry[places], seat[places], rank[seated], lengths)
            fewer = Slots._make([*(x[places] for x in slots[:-1]), sharing])
            own, status, chunk = self._decode(weights, key, prompts, own, fewer, places)
            status = jax.tree.map(lambda x, y: x.at[places].set(y), _at_start(slots), status)
            return own, status, jax.tree.map(lambda x: x[rank], chunk)

        return decode_fewer

    def _decode(
        self,
        weights: Weights,
        key: Array,
        prompts: Cache,
        own: Cache,
        slots: Slots,
        places: Array | None = None,
    ) -> tuple[Cache, Status, Chunk]:
        decoder, sharing = self._model.bind(weights), slots.sharing
        count = len(slots.token)
        State = tuple[Array, Cache, Status, Chunk]

        def running(status: Status) -> Array:
            return (status.gained < slots.budget) & ~status.stopped

        def go_on(state: State) -> Array:
            here = running(state[2]).any()
            # A loop that holds collectives must make the same number of turns on every device.
            return here if self.mesh.shape["tensor"] == 1 else jax.lax.pmax(here, "replica")

        def step(state: State) -> State:
            index, own, status, chunk = state
            live, length = running(status), slots.length + status.gained

            def attend(
                q: Array, k: Array, v: Array, caches: tuple[KV, KV], sight: Sight
            ) -> tuple[Array, KV]:
                at = jnp.arange(count) if places is None else places
                cache = _write(caches[1], at, length, k, v)
                read, filled = self._kernels.read_cache, jnp.where(live, length + 1, 0)
                sight = sight.within(self.sizes.prompt_capacity + self.sizes.max_new_tokens)
                rest = caches[0], cache, filled, sharing, sight, places
                output = with_paired_heads(lambda q: decode_attention(read, q, *rest), q, cache)
                return output, cache

            positions = sharing.prompt_lengths[sharing.entry] + length
            caches = list(zip(prompts, own, strict=True))
            hidden, own = decoder(status.token, positions, attend, caches, dtype=self._dtype)
            logits = project(hidden, decoder.head, jnp.float32)
            by_slot = slots.sample_index, slots.key_offset + length, slots.settings
            token, *_ = columns = self._choose(logits, key, *by_slot)
            chunk = Chunk(*(x.at[:, index].set(y) for x, y in zip(chunk, columns, strict=True)))
            stops = jnp.isin(token, jnp.array(self._stop_ids, jnp.int32))
            status = Status(
                jnp.where(live, token, status.token),
                status.gained + live,
                status.stopped | (live & stops),
            )
            return index + 1, own, status, chunk

        shape = count, min(DISPATCH_TOKENS, self.sizes.max_new_tokens)
        chunk = Chunk(*(jnp.zeros(shape, kind) for kind in (jnp.int32, jnp.float32, jnp.float32)))
        start = jnp.int32(0), own, _at_start(slots), chunk
        return jax.lax.while_loop(go_on, step, start)[1:]

    def _choose(self, logits: Array, key: Array, *by_slot: Array) -> Chunk:
        """One token for each slot."""

        def choose(logits: Array, *by_slot: Array) -> Chunk:
            logprobs = self._distribution.normalise(logits)
            token = self._choice(logprobs, key, *by_slot).astype(jnp.int32)
            return Chunk(token, logprobs[jnp.arange(len(token)), token], entropy(logprobs))

        count, vocabulary = logits.shape
        if vocabulary == self._model.architecture.vocab_size:
            return choose(logits, *by_slot)

        # Trade a part of the vocabulary for all slots against all of it for a part of the slots.
        def dealt(x: Array) -> Array:
            x = jnp.pad(x, [(0, -count % devices)] + [(0, 0)] * (x.ndim - 1))
            return x.reshape(devices, -1, *x.shape[1:])

        devices, here = self.mesh.shape["tensor"], jax.lax.axis_index("tensor")
        logits = jax.lax.all_to_all(dealt(logits), "tensor", 0, 1)
        logits = logits.reshape(len(logits), -1)
        chosen = choose(logits, *(dealt(x)[here] for x in by_slot))
        return Chunk(*(x[:count] for x in jax.lax.all_gather(chosen, "tensor", tiled=True)))


def _at_start(slots: Slots) -> Status:
    return Status(slots.token, jnp.zeros_like(slots.token), jnp.zeros(len(slots.token), bool))


def _write(cache: KV, entry: Array, position: Array, k: Array, v: Array) -> KV:
    """Store one token per index; an index outside the cache stores nothing."""
    k, v = (x.reshape(len(x), -1, cache.keys.shape[-1]) for x in (k, v))
    # Indexing the heads too, where a slice would do, spares the compiler a transposed copy.
    at = entry[:, None], jnp.arange(k.shape[1]), position[:, None]
    return KV(cache.keys.at[at].set(k, mode="drop"), cache.values.at[at].set(v, mode="drop"))
