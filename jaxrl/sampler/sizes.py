"""The sampler's pool, buckets and tensor axis, chosen once from the work and the device.

They follow a device's capacity and never its free memory, so they are equal on every host and
after a resume.
"""

import math
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl.distributed.mesh import (
    bytes_per_device,
    device_bytes,
    platform,
    round_up,
    sampling_mesh,
    slice_size,
)
from jaxrl.errors import InputError
from jaxrl.kernels.backends import PagedKernel
from jaxrl.models.model import Model
from jaxrl.sampler.kv_cache import CacheSpec, abstract_states
from jaxrl.sampler.params import copied_params, sampler_params
from jaxrl.sampler.sampling import Truncation
from jaxrl.sampling_masks import word_count

_DISPATCH_STEPS = 8
"""At most a page's tokens, so that a row writes to no more than two pages in a dispatch."""
_LOGITS_SHARE = 1 / 48
"""Of a device, for one copy of a decode batch's logits."""
_MARGIN_SHARE = 0.05
"""Of a device, for `extend`'s activations, the programs' code and fragmentation."""
_CPU_POOL_SHARE = 0.25
_LONG_RUN = 1024
"""Tokens of the pool for each slot. With fewer, runs are too short to gain from being cut."""
_POOL_OVER_WEIGHTS = 4
"""With a pool this many times the weights, a decode step spends little on reading the weights."""
_EXTEND_WIDTHS = (256, 2048)
_SEQUENCES_PER_SNAPSHOT = 15
"""Even if states are scarce, so many running sequences leave one for a snapshot."""
_MEAN_CONTEXT_SHARE = 1 / 4
"""Of the longest sequence. The memory is split between states and pages for that length."""
_MOST_STATE_SHARE = 2 / 3
"""Of that memory, so that the pages do not run short by much if the guess is too low."""


@dataclass(frozen=True, kw_only=True)
class Demand:
    """The work that a sampler is sized for, over all its replicas."""

    groups: int
    """How many are sampled at a time."""
    group_size: int
    longest_tokens: int
    """The longest prompt with its longest reply."""
    longest_name: str
    """What that is, for messages."""
    held_bytes: int
    """What stays on a device during sampling, such as the trained parameters and Adam's moments."""
    has_turns: bool = False
    """Whether the requests are turns, whose histories later ones continue or rewrite."""
    truncation: Truncation = field(default_factory=Truncation)
    must_fit: bool = True
    """Whether to refuse devices that are too small. A plan shows the memory instead."""


@dataclass(frozen=True, kw_only=True)
class StateSizes:
    """The sizes for a model's linear layers."""

    slots: int
    """The states in a replica's pool: those of running sequences, and snapshots."""
    block_tokens: int
    """The tokens of one sequence by which `extend` moves a state on at a time."""
    conv_width: int

    def max_blocks(self, width: int) -> int:
        """The blocks of a chunk of `width` tokens. A sequence's last block is seldom full."""
        return math.ceil(1.5 * width / self.block_tokens)


@dataclass(frozen=True, kw_only=True)
class RouteSizes:
    """The sizes of the routes that the sampler keeps for a mixture of experts."""

    layers: int
    active: int
    experts: int

    @property
    def width(self) -> int:
        """That of a position's routes as one flat row, which a TPU need not pad much."""
        return self.layers * self.active

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.experts - 1)

    def zeros(self, positions: int) -> np.ndarray:
        return np.zeros((positions, self.width), self.dtype)

    def as_rows(self, routes: np.ndarray | None, tokens: int, name: str) -> np.ndarray:
        """Check the routes that come with a request of so many tokens, and flatten them."""
        if routes is None or not len(routes):
            return self.zeros(0)
        if routes.shape[1:] != (self.layers, self.active) or len(routes) > tokens:
            raise InputError(
                f"The routes of {name} have the shape {routes.shape}, and must have at most "
                f"{tokens} positions, {self.layers} layer(s) and {self.active} expert(s)."
            )
        if routes.dtype.kind not in "iu" or routes.min() < 0 or routes.max() >= self.experts:
            raise InputError(f"The routes of {name} must be integers from 0 to {self.experts - 1}.")
        return routes.astype(self.dtype, copy=False).reshape(len(routes), self.width)


@dataclass(frozen=True, kw_only=True)
class SamplerSizes:
    """The sizes that a sampler's programs are compiled for. All are those of one replica."""

    slots: int
    """The most sequences that are decoded at once."""
    cache_tokens: int
    page_tokens: int
    windows: tuple[int | None, ...]
    """The sliding window of each of a sequence's page tables."""
    decode_widths: tuple[int, ...]
    """The buckets of the decode batch, in rising order. Each is a compilation."""
    extend_widths: tuple[int, ...]
    """The buckets of a chunk of known tokens, in rising order."""
    dispatch_steps: int
    lookahead: bool
    """Whether a dispatch is planned while the one before it runs."""
    shared_seats: int
    """The sequences whose queries read a shared prefix together."""
    extend_seats: int
    """The neighbouring tokens whose queries read their sequence together."""
    skips_padding: bool
    """As in `PagedKernel`."""
    spare_runs: int
    """How many more runs a decode batch may have for cutting long ones into pieces."""
    max_pieces: int = 16
    """The most pieces that one run is cut into."""
    states: StateSizes | None = None
    """None for a model without linear layers."""
    routes: RouteSizes | None = None
    """None for a dense model, and without `model.replay_routing`."""

    @property
    def pages(self) -> int:
        """The pool. It has a spare page for each table, from which a fork can copy."""
        return len(self.windows) * (math.ceil(self.cache_tokens / self.page_tokens) + 1)

    def check_holds(self, tokens: int, name: str) -> None:
        if tokens > self.cache_tokens:
            raise InputError(
                f"rollout.cache_tokens_per_replica={self.cache_tokens} cannot hold {name}, "
                f"which is {tokens} tokens."
            )


@dataclass(frozen=True, kw_only=True)
class Sizer:
    """Chooses the sizes for a model on some devices."""

    model: Model
    demand: Demand
    slots: int | None = None
    cache_tokens: int | None = None
    """This and `slots` are the user's choices, if any."""

    def choose_mesh(self) -> Mesh:
        """The sampler's mesh, with the shortest tensor axis that leaves room for a good batch.

        A longer axis has fewer copies of the weights, and so a larger pool, but it pays for two
        sums over the devices in each layer. It is never shorter than training's.
        """
        training = self.model.mesh
        usable = math.gcd(slice_size(training), *self.model.spec.tensor_divisors().values())
        shortest = training.shape["tensor"]
        sizes = [size for size in range(shortest, usable + 1) if usable % size == 0]
        meshes = [sampling_mesh(training, size) for size in sizes or [shortest]]
        if platform(training) == "cpu":
            return meshes[0]
        for mesh in meshes:
            room = self._room_tokens(mesh)
            wanted = self.cache_tokens or self._sequences(mesh) * self.demand.longest_tokens
            states = self._state_slots(mesh)
            # Copies of key-value heads take room, but make no batch larger.
            pool_bytes = room * CacheSpec.of(self.model.spec, 1, self.model.dtype).token_bytes
            pool_bytes += int(states * self._state_bytes(mesh))
            is_large = (
                not self.cache_tokens and pool_bytes >= _POOL_OVER_WEIGHTS * self._weight_bytes
            )
            holds_all = room >= wanted and states == self._wanted_states(mesh)
            if holds_all or (is_large and room >= self.demand.longest_tokens):
                return mesh
        return max(
            meshes,
            key=lambda mesh: (
                min(self._room_tokens(mesh), self.demand.longest_tokens),
                self._room_tokens(mesh) * mesh.shape["replica"],
            ),
        )

    def choose_sizes(self, mesh: Mesh) -> SamplerSizes:
        kernel = self.model.kernels.paged
        spec = self._spec(mesh)
        on_cpu = platform(mesh) == "cpu"
        slots = self._slots(mesh)
        cache_tokens = self.cache_tokens or self._default_cache_tokens(mesh, slots)
        page_tokens = kernel.page_tokens
        while len(spec.windows) * cache_tokens > page_tokens * kernel.max_pages:
            page_tokens *= 2
        # Each running sequence holds a page of its own.
        slots = min(slots, math.ceil(cache_tokens / page_tokens))
        states = self._state_sizes(mesh)
        if states:  # A few are left for the snapshots from which groups fork.
            snapshots = math.ceil(states.slots / (_SEQUENCES_PER_SNAPSHOT + 1))
            slots = min(slots, max(1, states.slots - snapshots))
        seats = kernel.max_rows // max(spec.query_groups)
        # For a small model, more buckets take longer to compile than they save.
        is_small = not self.model.is_large
        sizes = SamplerSizes(
            slots=slots,
            cache_tokens=cache_tokens,
            page_tokens=page_tokens,
            windows=spec.windows,
            decode_widths=(slots,) if is_small else _decode_widths(slots, on_cpu, kernel),
            extend_widths=(128,) if is_small or on_cpu else _EXTEND_WIDTHS,
            dispatch_steps=_DISPATCH_STEPS,
            # A CPU has no second processor to overlap with.
            lookahead=not on_cpu,
            shared_seats=max(1, min(seats, max(4, self.demand.group_size))),
            extend_seats=max(1, min(seats, 8 if is_small else 32)),
            skips_padding=kernel.skips_padding,
            spare_runs=kernel.parallel_blocks * mesh.shape["tensor"] // spec.kv_heads,
            states=states,
            routes=self._route_sizes(),
        )
        if on_cpu and kernel.skips_padding and not is_small and cache_tokens >= _LONG_RUN * slots:
            # A CPU reads 16 runs in lockstep, so the last few long ones are cut up to fill those.
            sizes = replace(sizes, spare_runs=32, max_pieces=3)
        sizes.check_holds(self.demand.longest_tokens, self.demand.longest_name)
        return sizes

    def check_memory(self, mesh: Mesh) -> None:
        """Refuse an accelerator that has no room for one longest sequence, unless told it has."""
        room = max(0, self._room_tokens(mesh))
        if platform(mesh) != "cpu" and not self.cache_tokens and room < self.demand.longest_tokens:
            raise InputError(
                f"The devices leave room for rollout.cache_tokens_per_replica={room}, which cannot "
                f"hold {self.demand.longest_name}, {self.demand.longest_tokens} tokens. "
                "Lower that, raise mesh.sampler_tensor, or use more devices."
            )

    @property
    def _weight_bytes(self) -> int:
        return self.model.network.size * jnp.dtype(self.model.dtype).itemsize

    def _spec(self, mesh: Mesh) -> CacheSpec:
        return CacheSpec.of(self.model.spec, mesh.shape["tensor"], self.model.dtype)

    def _row_bytes(self, mesh: Mesh) -> int:
        """The logits of one row on a device, or in a tiny model its widest activation."""
        numbers = max(self.model.spec.vocab_size, 2 * self.model.spec.intermediate_size)
        return 4 * numbers // mesh.shape["tensor"]

    def _sequences(self, mesh: Mesh) -> int:
        return math.ceil(self.demand.groups / mesh.shape["replica"]) * self.demand.group_size

    def _slots(self, mesh: Mesh) -> int:
        affordable = max(1, int(_LOGITS_SHARE * device_bytes(mesh) / self._row_bytes(mesh)))
        # A power of two is a whole bucket, and as good a bound as any.
        return min(self._sequences(mesh), self.slots or 1 << affordable.bit_length() - 1)

    def _free_bytes(self, mesh: Mesh) -> float:
        """The memory that sampling leaves on a replica for pages and states."""
        tensor = mesh.shape["tensor"]
        if platform(mesh) == "cpu":
            return _CPU_POOL_SHARE * device_bytes(mesh) * tensor
        free = (1 - _MARGIN_SHARE) * device_bytes(mesh) - self.demand.held_bytes
        held = self.model.abstract_params
        wanted = sampler_params(self.model.network, held, mesh, self.model.dtype)
        free -= bytes_per_device(copied_params(self.model.network, wanted, held, mesh))
        free -= 3 * self._slots(mesh) * self._row_bytes(mesh)
        if self.demand.truncation.keeps_masks:  # The bitmaps of two dispatches exist at a time.
            bitmap_bytes = 2 * word_count(self.model.spec.vocab_size)
            free -= 2 * _DISPATCH_STEPS * self._slots(mesh) * bitmap_bytes / tensor
        free -= max(_EXTEND_WIDTHS[-1], self._slots(mesh)) * self._wide_activation_bytes(mesh)
        return free * tensor

    def _wide_activation_bytes(self, mesh: Mesh) -> int:
        """What a token takes on a device in the layers that are too wide for the margin."""
        spec = self.model.spec
        numbers = 0
        if spec.experts:  # A device has a row for each route, as all might lead to its experts.
            numbers += spec.experts.active * (2 * spec.hidden_size + 3 * spec.experts.size)
        if spec.delta_net:  # The arrays of a `Chunk`, and those from which it is made.
            heads = spec.delta_net.value_heads // mesh.shape["tensor"]
            numbers += 6 * heads * (spec.delta_net.key_dim + spec.delta_net.value_dim)
        return 4 * numbers

    def _token_bytes(self, mesh: Mesh) -> float:
        """What a token of the pool costs a replica."""
        spec = self._spec(mesh)
        if platform(mesh) == "cpu" or self.model.kernels.paged.skips_padding:
            return spec.token_bytes
        # The reference kernel copies up to a layer's whole pool, and keeps partial results.
        return spec.token_bytes * (1 + 3 / spec.array_count)

    def _state_bytes(self, mesh: Mesh) -> float:
        """What a state slot costs a replica, with the memory that `decode` needs for its row."""
        net = self.model.spec.delta_net
        layers = abstract_states(self.model.spec, mesh, 1, self.model.dtype)
        if net is None or not layers:
            return 0
        stored = bytes_per_device(layers) * mesh.shape["tensor"]
        pending = 4 * (_DISPATCH_STEPS + net.conv_width) * net.key_heads * net.channels
        # At the end of a dispatch, the new matrices of a layer or two wait to be written.
        return stored + len(layers) * pending + 2 * stored / len(layers)

    @property
    def _states_per_sequence(self) -> int:
        """Its own, and for a turn a snapshot from which the next can start if it rewrites it."""
        return 2 if self.demand.has_turns else 1

    def _wanted_states(self, mesh: Mesh) -> int:
        """Enough for every sequence in flight, every group's prompt and a system prompt."""
        if not self.model.spec.linear_layers:
            return 0
        sequences = self._sequences(mesh)
        groups = sequences // self.demand.group_size
        snapshots = max(groups + 1, math.ceil(sequences / _SEQUENCES_PER_SNAPSHOT))
        return self._states_per_sequence * sequences + snapshots

    def _state_slots(self, mesh: Mesh) -> int:
        """The states that get room: their share of the memory, or all that the pages leave."""
        if not self.model.spec.linear_layers:
            return 0
        free = self._free_bytes(mesh)
        token_bytes = self._token_bytes(mesh)
        longest = self.demand.longest_tokens
        states = self._states_per_sequence * self._state_bytes(mesh)
        pages = _MEAN_CONTEXT_SHARE * longest * token_bytes
        budget = max(
            free * min(_MOST_STATE_SHARE, states / (states + pages)),
            free - (self.cache_tokens or self._sequences(mesh) * longest) * token_bytes,
            (self.slots or 0) * self._state_bytes(mesh) * 8 / 7,  # With some for snapshots.
        )
        if platform(mesh) != "cpu":
            budget = min(budget, free - (self.cache_tokens or longest + 1) * token_bytes)
        return max(1, min(self._wanted_states(mesh), int(budget / self._state_bytes(mesh))))

    def _state_sizes(self, mesh: Mesh) -> StateSizes | None:
        net = self.model.spec.delta_net
        if net is None or not self.model.spec.linear_layers:
            return None
        block_tokens = 32 if platform(mesh) == "cpu" else 64
        return StateSizes(
            slots=self._state_slots(mesh),
            block_tokens=block_tokens if self.model.is_large else 8,
            conv_width=net.conv_width,
        )

    def _route_sizes(self) -> RouteSizes | None:
        spec = self.model.spec
        if not (spec.experts and spec.expert_layers and self.model.settings.replay_routing):
            return None
        return RouteSizes(
            layers=len(spec.expert_layers), active=spec.experts.active, experts=spec.experts.count
        )

    def _room_tokens(self, mesh: Mesh) -> int:
        """The tokens that fit into the memory that sampling and the states leave on a replica."""
        free = self._free_bytes(mesh) - self._state_slots(mesh) * self._state_bytes(mesh)
        return int(free / self._token_bytes(mesh))

    def _default_cache_tokens(self, mesh: Mesh, slots: int) -> int:
        """What the memory allows, but not much more than the slots could ever fill.

        It always holds the longest sequence: if that is too much, `jaxrl plan` shows the memory.
        """
        longest = round_up(self.demand.longest_tokens, self.model.kernels.paged.page_tokens)
        # Episodes that wait for their turn keep pages too, so count all sequences, not the slots.
        fillable = max(slots, self._sequences(mesh)) * (
            longest + self.model.kernels.paged.page_tokens
        )
        room = self._room_tokens(mesh) // 1024 * 1024
        return max(longest, min(room, 1 << (fillable - 1).bit_length()))


def _decode_widths(slots: int, on_cpu: bool, kernel: PagedKernel) -> tuple[int, ...]:
    """On a CPU every row costs its share. An accelerator gains nothing below about 64 rows."""
    if on_cpu:
        widths = [16, 32, 48, *(64 << doublings for doublings in range(12))]
    else:
        # A kernel that pays for padding is also compiled for several lengths of each width.
        widths = [64 << doublings for doublings in range(0, 12, 1 if kernel.skips_padding else 2)]
    return (*(width for width in widths if width <= 0.8 * slots), slots)
