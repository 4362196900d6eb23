"""The two layouts of the devices, and the table that maps logical axes onto them."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.config.schema import MeshConfig
from jaxrl.distributed.chips import CHIPS
from jaxrl.distributed.gpu_memory import gpu_memory_share
from jaxrl.errors import InputError

Axes = tuple[str | None, ...]

# Training uses (data, fsdp, tensor) and sampling (replica, tensor). A mesh ignores the axes that
# it lacks, so the sampler's weights are whole but for the tensor axis. An axis goes to the first
# dimension that can take it: fsdp splits a layer's weights by rows, as a TPU pads narrow columns.
RULES = {
    "batch": ("data", "fsdp", "replica"),
    "embed": ("fsdp",),
    "heads": ("tensor", "fsdp"),
    "kv_heads": ("tensor", "fsdp"),
    "mlp": ("tensor", "fsdp"),
    "vocab": ("tensor",),
}

_ASSUMED_CPU_BYTES = 8 * 2**30


def slice_count(devices: Iterable[Any]) -> int:
    """TPU slices, which only the slow data-centre network joins."""
    return len({getattr(d, "slice_index", 0) if d.platform == "tpu" else 0 for d in devices})


def training_mesh(config: MeshConfig, devices: Sequence[Any]) -> Mesh:
    """Only the data axis crosses slices. Elsewhere the last axes stay within a host if they can."""
    slices = slice_count(devices)
    fsdp = config.fsdp or (1 if -1 in (config.data, config.tensor) else -1)
    asked = [config.data or slices, fsdp, config.tensor]
    rest = len(devices) // abs(math.prod(asked))
    shape = [rest if size == -1 else size for size in asked]
    if math.prod(shape) != len(devices):
        raise InputError(
            f"mesh.data x mesh.fsdp x mesh.tensor is {' x '.join(map(str, asked))}, "
            f"which does not fit the {len(devices)} device(s) found."
        )
    if shape[0] % slices:
        raise InputError(f"mesh.data={shape[0]} must be a multiple of the {slices} slices.")
    if slices > 1:
        within = [shape[0] // slices, *shape[1:]]
        grid = mesh_utils.create_hybrid_device_mesh(
            within, [slices, 1, 1], devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, ("data", "fsdp", "tensor"))


def slice_size(mesh: Mesh) -> int:
    return mesh.size // slice_count(mesh.devices.flat)


def sampling_mesh(training: Mesh, tensor: int) -> Mesh:
    """The same devices in the same order, which lets one program move weights across."""
    if (size := slice_size(training)) % tensor:
        raise InputError(
            f"mesh.sampler_tensor={tensor} must divide the {size} device(s) of a slice."
        )
    return Mesh(training.devices.reshape(-1, tensor), ("replica", "tensor"))


def batch_shards(mesh: Mesh) -> int:
    return mesh.size // mesh.shape["tensor"]


def sharding(mesh: Mesh, shape: Sequence[int], axes: Axes) -> NamedSharding:
    """Shard by logical axes. A dimension is not split by an axis that does not divide it."""
    spec, free = [], dict(mesh.shape)
    for size, axis in zip(shape, axes, strict=True):
        names = []
        for name in RULES[axis] if axis else ():
            if name in free and size % free[name] == 0:
                size //= free.pop(name)
                names.append(name)
        spec.append(tuple(names) or None)
    return NamedSharding(mesh, PartitionSpec(*spec))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def constrain(mesh: Mesh, array: jax.Array, axes: Axes) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, sharding(mesh, array.shape, axes))


def batch_sharding(mesh: Mesh, shape: Sequence[int]) -> NamedSharding:
    return sharding(mesh, shape, ("batch", *[None] * (len(shape) - 1)))


def put_batch(mesh: Mesh, tree: Any) -> Any:
    """Shard host arrays, equal on all hosts, along their first dimension."""

    def put(array: np.ndarray) -> jax.Array:
        target = batch_sharding(mesh, array.shape)
        # Copy, because a device may read its input after the host has moved on and changed it.
        return jax.make_array_from_callback(array.shape, target, lambda at: array[at].copy())

    return jax.tree.map(put, tree)


def platform(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def true_precision(mesh: Mesh, dtype: str) -> contextlib.AbstractContextManager[Any]:
    """Left to themselves, accelerators round the operands of float32 products to fewer bits."""
    if dtype == "float32" and platform(mesh) != "cpu":
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def device_bytes(mesh: Mesh) -> int:
    """One device's capacity. Never its free memory: sizes must be equal on every host and run."""
    chip = CHIPS.get(mesh.devices.flat[0].device_kind)
    if chip and chip.hbm_bytes:
        return chip.hbm_bytes
    device = mesh.local_devices[0]
    if device.client.runtime_type == "compile_only_runtime":
        # A plan's GPU has no allocator to ask. A real one's takes its share of the whole memory.
        limit = gpu_memory_share() * device.device_memory_bytes_limit
    else:
        statistics = device.memory_stats() or {}
        limit = statistics.get("bytes_limit", _ASSUMED_CPU_BYTES)
    return int(limit) >> 30 << 30


def bytes_per_device(tree: Any) -> int:
    """What the abstract arrays in a tree take on each device."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.ShapeDtypeStruct))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
