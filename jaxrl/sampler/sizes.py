"""The sampler's pool, buckets and tensor axis, chosen once from the work and the device.

They follow a device's capacity and never its free memory, so they are equal on every host and
after a resume.
"""

import math
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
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
from jaxrl.sampler.kv_cache import CacheSpec
from jaxrl.sampler.params import copied_params, sampler_params
from jaxrl.sampler.sampling import Truncation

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
    truncation: Truncation = field(default_factory=Truncation)
    must_fit: bool = True
    """Whether to refuse devices that are too small. A plan shows the memory instead."""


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
            pool_bytes = room * self._spec(mesh).token_bytes
            is_large = (
                not self.cache_tokens and pool_bytes >= _POOL_OVER_WEIGHTS * self._weight_bytes
            )
            if room >= wanted or (is_large and room >= self.demand.longest_tokens):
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
        seats = kernel.max_rows * spec.kv_heads // self.model.spec.num_attention_heads
        # For a small model, more buckets take longer to compile than they save.
        is_small = not self.model.is_large
        sizes = SamplerSizes(
            slots=slots,
            cache_tokens=cache_tokens,
            page_tokens=page_tokens,
            windows=spec.windows,
            decode_widths=(slots,) if is_small else _decode_widths(slots, on_cpu, kernel),
            extend_widths=(128,) if is_small or on_cpu else (256, 2048),
            dispatch_steps=_DISPATCH_STEPS,
            # A CPU has no second processor to overlap with.
            lookahead=not on_cpu,
            shared_seats=max(1, min(seats, max(4, self.demand.group_size))),
            extend_seats=max(1, min(seats, 8 if is_small else 32)),
            skips_padding=kernel.skips_padding,
            spare_runs=kernel.parallel_blocks * mesh.shape["tensor"] // spec.kv_heads,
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

    def _room_tokens(self, mesh: Mesh) -> int:
        """The tokens that fit into the memory that sampling leaves free on a replica."""
        tensor = mesh.shape["tensor"]
        spec = self._spec(mesh)
        if platform(mesh) == "cpu":
            return int(_CPU_POOL_SHARE * device_bytes(mesh) * tensor / spec.token_bytes)
        free = (1 - _MARGIN_SHARE) * device_bytes(mesh) - self.demand.held_bytes
        held = self.model.abstract_params
        wanted = sampler_params(self.model.network, held, mesh, self.model.dtype)
        free -= bytes_per_device(copied_params(self.model.network, wanted, held, mesh))
        free -= 3 * self._slots(mesh) * self._row_bytes(mesh)
        if not self.model.kernels.paged.skips_padding:
            # The reference kernel copies up to a layer's whole pool, and keeps partial results.
            free /= 1 + 3 / spec.array_count
        return int(free * tensor / spec.token_bytes)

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
