"""The model runner: the sampler's programs on the devices.

`extend` computes the keys and values of known tokens, and `decode` samples new ones. A sequence's
last known token is left to `decode`, so its first new token is made like any other and `extend`
needs no output head. Each program is written for one device, under `shard_map`.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, UInt16

from jaxrl.distributed.mesh import platform, put_batch, replicated, sharding, true_precision
from jaxrl.distributed.program import Program
from jaxrl.kernels.backends import Kernels
from jaxrl.kernels.delta import DeltaState
from jaxrl.kernels.logprobs import Distribution
from jaxrl.kernels.matmul import project
from jaxrl.kernels.paged import PagedAttention
from jaxrl.models.network import Network, Params
from jaxrl.sampler import batches, kv_cache
from jaxrl.sampler.attention import PagedLayers
from jaxrl.sampler.batches import CopyBatch, DecodeBatch, Dispatch, ExtendBatch
from jaxrl.sampler.kv_cache import CacheSpec, KVCache
from jaxrl.sampler.mask_reader import MaskReader, PendingMasks
from jaxrl.sampler.operations import SamplerCaches, SamplerOperations
from jaxrl.sampler.params import Abstract, copied_params, sampler_params
from jaxrl.sampler.recurrence import DecodingLayer, ExtendingLayer, finish_in_turn
from jaxrl.sampler.sampling import RowParams, Truncation, choose_tokens
from jaxrl.sampler.sizes import SamplerSizes
from jaxrl.sampling_masks import MASKS_FIELD

_FIELDS = ("sampled_logprobs", "entropies")
"""What `choose_tokens` gives for each token, beside its sampling mask."""


class DeviceState(NamedTuple):
    """What stays on the devices from one dispatch to the next."""

    cache: KVCache
    states: list[DeltaState]
    """The pool of each linear layer."""
    last_tokens: Int[Array, " slots"]
    """Of each row of the last decode batch; -1 if it has stopped."""


class Sampled(NamedTuple):
    """The tokens of one dispatch. Every host gets those of all replicas."""

    tokens: Int[Array, "batch steps"]
    counts: Int[Array, " batch"]
    stopped: Bool[Array, " batch"]
    fields: dict[str, Array]
    """By row and step, like `tokens`."""
    routes: Int[Array, "batch steps routes"] | None
    """The routers' choices for the token that each step read. None if no routes are kept."""
    masks: UInt16[Array, "batch steps words"] | None = None
    """The bitmaps of the sampling masks, if any. They alone stay on the device that made them."""


class Results(NamedTuple):
    """What the programs of one dispatch give."""

    extended: list[Int[Array, "batch routes"] | None]
    """The routers' choices in each `ExtendBatch`. None if no routes are kept."""
    sampled: Sampled
    masks: PendingMasks | None = None
    """None if no row of the dispatch keeps its mask."""


class _Pass(NamedTuple):
    """What one forward pass gives."""

    hidden: Array
    cache: KVCache
    linear: list[Any]
    routes: Int[Array, "batch routes"] | None


class ModelRunner:
    """Compiles and launches the programs. It holds no parameters and no cache."""

    def __init__(
        self,
        network: Network,
        held: Abstract,
        mesh: Mesh,
        dtype: str,
        kernels: Kernels,
        sizes: SamplerSizes,
        distribution: Distribution,
        truncation: Truncation,
        stop_ids: tuple[int, ...],
    ) -> None:
        """`held` describes the parameters as training holds them."""
        self.mesh = mesh
        self.sizes = sizes
        self.truncation = truncation
        self.cache_spec = CacheSpec.of(network.spec, mesh.shape["tensor"], dtype)
        self._network = network
        self._dtype = dtype
        self._kernels = kernels
        self._distribution = distribution
        self._stop_ids = stop_ids
        self._compiled: dict[Any, Any] = {}
        self.mask_reader = None
        if truncation.keeps_masks:
            self.mask_reader = MaskReader(mesh, network.spec.vocab_size, sizes.dispatch_steps)

        def cast_params(params: Params) -> Params:
            return network.for_sampling(params, mesh, dtype)

        self._params = sampler_params(network, held, mesh, dtype)
        self.copied_params = copied_params(network, self._params, held, mesh)
        self._moved = {name: held[name] for name in self.copied_params}
        self._cast = jax.jit(cast_params, out_shardings=_shardings(self.copied_params))

        self._by_replica = sharding(mesh, [mesh.size], ("batch",))
        slots = mesh.shape["replica"] * sizes.decode_widths[-1]
        cache: Any = self.cache_spec.abstract(mesh, sizes.pages, sizes.page_tokens)
        last_tokens: Any = jax.ShapeDtypeStruct((slots,), jnp.int32, sharding=self._by_replica)
        state_slots = sizes.states.slots if sizes.states else 0
        states = kv_cache.abstract_states(network.spec, mesh, state_slots, dtype)
        self.abstract_state: Any = DeviceState(cache=cache, states=states, last_tokens=last_tokens)
        self._functions = {
            ExtendBatch: self._jit(self._extend, results=replicated(mesh)),
            CopyBatch: self._jit(self._copy_pages, results=None),
            DecodeBatch: self._jit(self._decode, results=replicated(mesh)),
        }

    def programs(self) -> dict[str, Program]:
        """Every program by name, with its bucket, such as `decode_256`."""
        programs = {name: self._program(batch) for name, batch in self._empty_batches().items()}
        if self.mask_reader:
            for width in self.sizes.decode_widths:
                programs[f"read_masks_{width}"] = self.mask_reader.program(width)
        if self._moved:
            programs["cast"] = Program(self._cast, (self._moved,))
        return programs

    def compile(self) -> None:
        """Compile every bucket now: a GPU's compiler needs memory that the pool will take."""
        if self._compiled:
            return
        lowered = {_bucket(batch): self._lower(batch) for batch in self._empty_batches().values()}
        # Processes on CPUs must compile in one order.
        with ThreadPoolExecutor(1 if platform(self.mesh) == "cpu" else 8) as pool:
            compiled = pool.map(lambda program: program.compile(), lowered.values())
            self._compiled = dict(zip(lowered, compiled, strict=True))
        if self.mask_reader:
            self.mask_reader.compile(self.sizes.decode_widths)

    def cast(self, params: Params) -> Params:
        """The parameters in the compute type and the sampler's layout."""
        moved = {name: params[name] for name in self._moved}
        return params | jax.block_until_ready(self._cast(moved)) if moved else params

    def new_state(self) -> DeviceState:
        cache, states, last_tokens = self.abstract_state
        unwritten = self._kernels.paged.takes_unwritten_pool
        return DeviceState(
            cache=[kv_cache.allocate(self.mesh, like, unwritten) for like in cache],
            states=jax.tree.map(lambda like: kv_cache.allocate(self.mesh, like, unwritten), states),
            last_tokens=put_batch(self.mesh, np.zeros(last_tokens.shape, np.int32)),
        )

    def launch(
        self, params: Params, state: DeviceState, dispatch: Dispatch
    ) -> tuple[DeviceState, Results]:
        """Start the programs of a dispatch, and return without waiting for them."""
        extended = []
        with jax.profiler.TraceAnnotation("prefill"):
            for chunk in dispatch.extends:
                state, routes = self._run(params, state, chunk)
                extended.append(routes)
            for copies in dispatch.copies:
                state, _ = self._run(params, state, copies)
        state, sampled = self._run(params, state, self._as_taken(dispatch.decode))
        masks = None
        if self.mask_reader and np.any(dispatch.decode.params.keeps_mask):
            masks = self.mask_reader.launch(sampled.masks)
        return state, Results(extended=extended, sampled=sampled._replace(masks=None), masks=masks)

    def _as_taken(self, batch: DecodeBatch) -> DecodeBatch:
        """A program that keeps no masks is not sent the rows that ask for one."""
        if self.mask_reader:
            return batch
        return batch._replace(params=batch.params._replace(keeps_mask=None))

    def _empty_batches(self) -> dict[str, Any]:
        sizes = self.sizes
        nothing: list[list[Any]] = [[]] * self.mesh.shape["replica"]
        decodes = {n: batches.decode_batch(nothing, sizes, n) for n in sizes.decode_widths}
        return {
            **{f"extend_{n}": batches.extend_batch(nothing, sizes, n) for n in sizes.extend_widths},
            "copy_pages": batches.copy_batch(nothing, sizes),
            **{f"decode_{n}": self._as_taken(batch) for n, batch in decodes.items()},
        }

    def _program(self, batch: Any) -> Program:
        abstract = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._by_replica), batch
        )
        return Program(self._functions[type(batch)], (self._params, self.abstract_state, abstract))

    def _lower(self, batch: Any) -> Any:
        return self._program(batch).lower()

    def _run(self, params: Params, state: DeviceState, batch: Any) -> Any:
        bucket = _bucket(batch)
        if bucket not in self._compiled:  # Its list of pages is longer than any before.
            self._compiled[bucket] = self._lower(batch).compile()
        return self._compiled[bucket](params, state, put_batch(self.mesh, batch))

    def _jit(self, function: Callable[..., Any], results: Any) -> Any:
        """Run `function(params, state, batch)` on each device. It returns a state and results."""
        state = _shardings(self.abstract_state)
        inputs = _shardings(self._params), state, self._by_replica
        made: Any = self._by_replica
        if self.mask_reader and function == self._decode:
            by_device: Any = self.mask_reader.by_device
            made = Sampled(**dict.fromkeys(Sampled._fields, made) | {"masks": by_device})
            results = Sampled(**dict.fromkeys(Sampled._fields, results) | {"masks": by_device})
        per_device = jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=jax.tree.map(lambda target: target.spec, inputs),
            out_specs=jax.tree.map(lambda target: target.spec, (state, made)),
            check_vma=False,
        )

        @functools.wraps(function)
        def precise(*arguments: Any) -> Any:
            with true_precision(self.mesh, self._dtype):
                return per_device(*arguments)

        options: dict[str, Any] = {}
        on_gpu = platform(self.mesh) == "gpu"
        if on_gpu and self._network.lora:
            # To merge a matrix's product with its adapter's, XLA would copy both in every step.
            options["xla_gpu_dot_merger_threshold_mb"] = 0
        if on_gpu and function == self._decode:
            # The pool fills the memory on purpose. XLA would repeat work to free some, in vain.
            options["xla_disable_hlo_passes"] = "rematerialization"
        return jax.jit(
            precise, out_shardings=(state, results), donate_argnums=1, compiler_options=options
        )

    def _forward(
        self,
        kernel: PagedAttention,
        params: Params,
        cache: KVCache,
        linear: list[Any],
        batch: ExtendBatch | DecodeBatch,
        tokens: Array,
        positions: Array,
    ) -> _Pass:
        """`linear` has the cache of each linear layer."""
        spec = self._network.spec
        layers = SamplerCaches(
            paged=PagedLayers(self.cache_spec, cache, batch.access, batch.positions, positions),
            linear=dict(zip(spec.linear_layers, linear, strict=True)),
        )
        transformer = self._network.bind(params)
        operations = SamplerOperations(
            spec=spec,
            attention=kernel,
            experts=self._kernels.experts,
            tensor_shards=self.mesh.shape["tensor"],
            is_live=positions >= 0,
        )
        sizes = self.sizes.routes
        given = None
        if sizes and batch.replay:
            is_given = batch.replay.is_given & (positions == batch.positions)
            given = jnp.where(is_given[:, None], batch.replay.routes.astype(jnp.int32), -1)
            given = given.reshape(-1, sizes.layers, sizes.active)
        output = transformer(tokens, positions, operations, layers, dtype=self._dtype, routes=given)
        routes = None
        if sizes and output.routes is not None:
            routes = output.routes.reshape(-1, sizes.width).astype(sizes.dtype)
        return _Pass(
            hidden=output.hidden,
            cache=layers.paged.cache,
            linear=list(layers.linear.values()),
            routes=routes,
        )

    def _extend(
        self, params: Params, state: DeviceState, batch: ExtendBatch
    ) -> tuple[DeviceState, Array | None]:
        kernel = self._kernels.paged.extend
        linear = [ExtendingLayer(pool=pool, blocks=batch.states) for pool in state.states]
        result = self._forward(
            kernel, params, state.cache, linear, batch, batch.tokens, batch.positions
        )
        states = [layer.pool for layer in result.linear]
        return state._replace(cache=result.cache, states=states), result.routes

    def _copy_pages(
        self, params: Params, state: DeviceState, batch: CopyBatch
    ) -> tuple[DeviceState, None]:
        cache = [x.at[batch.targets].set(x[batch.sources], mode="drop") for x in state.cache]
        return state._replace(cache=cache), None

    def _decode(
        self, params: Params, state: DeviceState, batch: DecodeBatch
    ) -> tuple[DeviceState, Sampled]:
        Carry = tuple[Array, tuple[KVCache, list[DecodingLayer]], Array, Sampled]
        kernel = self._kernels.paged.decode
        head = self._network.bind(params).head

        def is_running(index: Array, tokens: Array) -> Array:
            return (index < batch.steps) & (tokens >= 0)

        def step(carry: Carry) -> Carry:
            index, caches, tokens, sampled = carry
            running = is_running(index, tokens)
            positions = jnp.where(running, batch.positions + index, -1)
            result = self._forward(
                kernel, params, *caches, batch, jnp.maximum(tokens, 0), positions
            )
            choice = batch.params._replace(key_position=batch.params.key_position + index)
            if choice.keeps_mask is not None:
                choice = choice._replace(keeps_mask=choice.keeps_mask & running)
            chosen, fields = self._choose(project(result.hidden, head, jnp.float32), choice)
            stops = running & jnp.isin(chosen, jnp.array(self._stop_ids, jnp.int32))
            routes = sampled.routes
            masks = sampled.masks
            if masks is not None:
                masks = masks.at[:, index].set(fields.pop(MASKS_FIELD))
            sampled = Sampled(
                tokens=sampled.tokens.at[:, index].set(chosen),
                counts=sampled.counts + running,
                stopped=sampled.stopped | stops,
                fields={n: sampled.fields[n].at[:, index].set(x) for n, x in fields.items()},
                routes=None if routes is None else routes.at[:, index].set(result.routes),
                masks=masks,
            )
            return (
                index + 1,
                (result.cache, result.linear),
                jnp.where(stops, -1, jnp.where(running, chosen, tokens)),
                sampled,
            )

        steps = self.sizes.dispatch_steps
        width = len(batch.tokens)
        routes = self.sizes.routes
        empty = Sampled(
            tokens=jnp.zeros((width, steps), jnp.int32),
            counts=jnp.zeros(width, jnp.int32),
            stopped=jnp.zeros(width, bool),
            fields={n: jnp.zeros((width, steps), jnp.float32) for n in _FIELDS},
            routes=jnp.zeros((width, steps, routes.width), routes.dtype) if routes else None,
            masks=self.mask_reader.empty_bitmaps(width) if self.mask_reader else None,
        )
        carried = state.last_tokens[batch.previous_rows]
        tokens = jnp.where(batch.previous_rows >= 0, carried, batch.tokens)
        on_cpu = platform(self.mesh) == "cpu"
        linear = [DecodingLayer.start(pool, batch.states, steps, on_cpu) for pool in state.states]
        start = jnp.int32(0), (state.cache, linear), tokens, empty
        # On a GPU the host would drive a loop that can end early. And where a loop has
        # collectives, all devices must make the same turns.
        if on_cpu and self.mesh.shape["tensor"] == 1:
            end = jax.lax.while_loop(lambda c: is_running(c[0], c[2]).any(), step, start)
        else:
            end = jax.lax.fori_loop(0, steps, lambda _, carry: step(carry), start)
        _, (cache, linear), tokens, sampled = end
        state = DeviceState(
            cache=cache,
            states=finish_in_turn(linear),
            last_tokens=state.last_tokens.at[:width].set(tokens),
        )
        return state, sampled

    def _choose(self, logits: Array, params: RowParams) -> tuple[Array, dict[str, Array]]:
        """Choose tokens from logits of which this device may have only a part.

        It gets the tokens and fields of all rows, but the masks only of its own part of the rows.
        """
        width, vocabulary = logits.shape
        devices = self.mesh.shape["tensor"]

        def by_device(array: Array) -> Array:
            array = jnp.pad(array, [(0, -width % devices)] + [(0, 0)] * (array.ndim - 1))
            return array.reshape(devices, -1, *array.shape[1:])

        def own_rows(array: Array) -> Array:
            return by_device(array)[jax.lax.axis_index("tensor")]

        if vocabulary == self._network.spec.vocab_size:
            tokens, fields = choose_tokens(logits, params, self._distribution, self.truncation)
            if MASKS_FIELD in fields:
                fields[MASKS_FIELD] = own_rows(fields[MASKS_FIELD])
            return tokens, fields

        # Trade a part of the vocabulary for all rows against all of it for a part of the rows.
        logits = jax.lax.all_to_all(by_device(logits), "tensor", 0, 1)
        own_params = jax.tree.map(own_rows, params)
        tokens, fields = choose_tokens(
            logits.reshape(len(logits), -1), own_params, self._distribution, self.truncation
        )
        own_masks = {MASKS_FIELD: fields.pop(MASKS_FIELD)} if MASKS_FIELD in fields else {}
        gathered = jax.lax.all_gather((tokens, fields), "tensor", tiled=True)
        tokens, fields = jax.tree.map(lambda x: x[:width], gathered)
        return tokens, fields | own_masks


def _bucket(batch: Any) -> Any:
    return type(batch), *(array.shape for array in jax.tree.leaves(batch))


def _shardings(tree: Any) -> Any:
    return jax.tree.map(lambda abstract: abstract.sharding, tree)
