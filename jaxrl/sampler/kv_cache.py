"""The KV cache on the devices: its arrays, and which layer uses which.

Layers of one kind, with a sliding window or without, are put into groups of equal size. A page
holds some tokens for one group, and a sequence has a page table for each group. So all kinds draw
on one pool, and a page that a window frees can go to any layer.
"""

from collections import Counter
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Mesh

from jaxrl.distributed.mesh import sharding
from jaxrl.kernels.paged import Pages
from jaxrl.models.spec import ModelSpec

KVCache = list[Pages]
"""One array for each place in a group of layers. A page number means the same in all."""


@dataclass(frozen=True)
class CacheSpec:
    """How an architecture's layers share the pool."""

    windows: tuple[int | None, ...]
    """The sliding window of each page table."""
    places: tuple[tuple[int, int], ...]
    """Each layer's page table, and its array of the cache."""
    array_count: int
    kv_heads: int
    """Of a whole replica, with the copies that its tensor axis needs."""
    head_dim: int
    dtype: str

    @staticmethod
    def of(spec: ModelSpec, tensor: int, dtype: str) -> "CacheSpec":
        layer_windows = [
            spec.sliding_window if layer in spec.sliding_layers else None
            for layer in range(spec.num_hidden_layers)
        ]
        group_size = min(Counter(layer_windows).values())
        tables: dict[tuple[int | None, int], int] = {}
        places = []
        for layer, window in enumerate(layer_windows):
            group, array = divmod(layer_windows[:layer].count(window), group_size)
            places.append((tables.setdefault((window, group), len(tables)), array))
        return CacheSpec(
            windows=tuple(window for window, _ in tables),
            places=tuple(places),
            array_count=group_size,
            kv_heads=spec.attentions[0].split_kv_heads(tensor),
            head_dim=spec.head_dim,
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


def allocate(mesh: Mesh, like: jax.ShapeDtypeStruct, unwritten: bool) -> Pages:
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
