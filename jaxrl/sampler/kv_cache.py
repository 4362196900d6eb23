"""The caches on the devices: their arrays, and which layer uses which.

Attention layers of one kind, with a sliding window or without, are put into groups of equal size. A
page holds some tokens for one group, and a sequence has a page table for each group. So all kinds
draw on one pool, and a page that a window frees can go to any layer. Linear layers have no pages,
but a pool of states.

All pages have one shape, also where the kinds differ in their heads, as in Gemma 4. Narrow heads
then lie side by side in the place of a wide one, and a layer with more heads than a page holds
takes several places in its group.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Mesh

from jaxrl.distributed.mesh import sharding
from jaxrl.kernels.delta import DeltaState
from jaxrl.kernels.paged import Pages
from jaxrl.models.spec import AttentionSpec, ModelSpec

KVCache = list[Pages]
"""One array for each place in a group of layers. A page number means the same in all."""


class Place(NamedTuple):
    """Where some heads of a layer have their keys and values."""

    table: int
    array: int


@dataclass(frozen=True)
class CacheSpec:
    """How an architecture's attention layers share the pool."""

    windows: tuple[int | None, ...]
    """The sliding window of each page table."""
    query_groups: tuple[int, ...]
    """For each page table, the query heads that read one head of a page."""
    places: tuple[tuple[Place, ...], ...]
    """Those of each layer. A linear layer has none."""
    borrowers: frozenset[int]
    """The layers that only read their places, which are those of their `kv_source`."""
    array_count: int
    kv_heads: int
    """Of a page of a whole replica, with the copies that its tensor axis needs."""
    head_dim: int
    dtype: str

    @staticmethod
    def of(spec: ModelSpec, tensor: int, dtype: str) -> "CacheSpec":
        head_dim = max(mixer.head_dim for mixer in spec.attentions)

        def wide_heads(mixer: AttentionSpec) -> int:
            """A device's key-value heads, when as many as fit lie side by side in one."""
            own = mixer.split_kv_heads(tensor) // tensor
            return own // math.gcd(own, head_dim // mixer.head_dim)

        page_heads = math.gcd(*map(wide_heads, spec.attentions))
        parts = {mixer.window: wide_heads(mixer) // page_heads for mixer in spec.attentions}
        groups = {m.window: m.heads // tensor // wide_heads(m) for m in spec.attentions}
        owners = Counter(mixer.window for mixer in spec.attentions if mixer.kv_source is None)
        # A layer's places must be in different arrays.
        group_size = max(min(owners[window] * parts[window] for window in parts), *parts.values())

        tables: dict[tuple[int | None, int], int] = {}
        taken: Counter[int | None] = Counter()

        def next_place(window: int | None) -> Place:
            group, array = divmod(taken[window], group_size)
            taken[window] += 1
            return Place(table=tables.setdefault((window, group), len(tables)), array=array)

        places: list[tuple[Place, ...]] = []
        borrowers = set()
        for index, layer in enumerate(spec.layers):
            mixer = layer.mixer
            if not isinstance(mixer, AttentionSpec):
                places.append(())
            elif mixer.kv_source is None:
                places.append(tuple(next_place(mixer.window) for _ in range(parts[mixer.window])))
            else:
                places.append(places[mixer.kv_source])
                borrowers.add(index)
        return CacheSpec(
            windows=tuple(window for window, _ in tables),
            query_groups=tuple(groups[window] for window, _ in tables),
            places=tuple(places),
            borrowers=frozenset(borrowers),
            array_count=group_size,
            kv_heads=page_heads * tensor,
            head_dim=head_dim,
            dtype=dtype,
        )

    @property
    def token_bytes(self) -> int:
        """What a token takes in a replica, while every layer still sees it."""
        numbers = len(self.windows) * self.array_count * self.kv_heads * 2 * self.head_dim
        return numbers * jnp.dtype(self.dtype).itemsize

    def abstract(self, mesh: Mesh, pages: int, page_tokens: int) -> list[jax.ShapeDtypeStruct]:
        """The cache's arrays, with a pool of `pages` for each replica."""
        shape = mesh.shape["replica"] * pages, self.kv_heads, page_tokens, 2 * self.head_dim
        target = sharding(mesh, shape, ("batch", "kv_heads", None, None))
        return [jax.ShapeDtypeStruct(shape, self.dtype, sharding=target)] * self.array_count


def abstract_states(spec: ModelSpec, mesh: Mesh, slots: int, dtype: str) -> list[DeltaState]:
    """The pool of each linear layer, with `slots` for each replica."""
    net = spec.delta_net
    if net is None or not spec.linear_layers:
        return []

    def pool(before: tuple[int, ...], after: tuple[int, ...], dtype: str) -> Any:
        shape = (mesh.shape["replica"] * slots, *before, net.key_heads, *after)
        axes = ("batch", *[None] * len(before), "heads", *[None] * len(after))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, shape, axes))

    layer = DeltaState(
        recent=pool((net.conv_width - 1,), (net.channels,), dtype),
        matrix=pool((), (net.value_group, net.key_dim, net.value_dim), "float32"),
    )
    return [layer] * len(spec.linear_layers)


def allocate(mesh: Mesh, like: jax.ShapeDtypeStruct, unwritten: bool) -> jax.Array:
    """One array of a new cache. If it is left `unwritten`, a CPU's unused pages cost nothing."""
    if not unwritten:
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)
    shard = jax.ShapeDtypeStruct(like.sharding.shard_shape(like.shape), like.dtype)
    shards = [_unwritten(shard, jax.device_put(0, device)) for device in mesh.local_devices]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)


def _leave_unwritten(like: jax.ShapeDtypeStruct, on_device: jax.Array) -> jax.Array:
    # On a CPU `jax.lax.empty` writes zeros. A callback that does nothing leaves its result alone.
    return buffer_callback(lambda *_: None, like)(on_device)


_unwritten = jax.jit(_leave_unwritten, static_argnums=0)
