"""The meshes for training and for sampling, and the rules that shard arrays over them."""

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
"""The logical axis of each dimension of an array: a key of `RULES`, or None to keep it whole."""

# For each logical axis, the mesh axes that split it. The training mesh is (data, fsdp, expert,
# sequence, tensor), and the sampling mesh is (replica, tensor). A mesh ignores the axes that it
# lacks, so only the tensor axis splits the sampler's parameters. A mesh axis goes to the first
# dimension that can take it: fsdp splits a layer's matrices by rows, because a TPU pads narrow
# columns. For all weights but the experts', the expert and sequence axes are more of fsdp.
RULES = {
    "batch": ("data", "fsdp", "expert", "replica"),
    "tokens": ("sequence",),
    "predictions": ("data", "fsdp", "expert", "sequence"),
    "embed": ("fsdp", "expert", "sequence"),
    "experts": ("expert", "sequence", "tensor", "fsdp"),
    "heads": ("tensor", "fsdp", "expert", "sequence"),
    "kv_heads": ("tensor", "fsdp", "expert", "sequence"),
    "mlp": ("tensor", "fsdp", "expert", "sequence"),
    "vocab": ("tensor",),
}

_GIB = 2**30
_ASSUMED_CPU_BYTES = 8 * _GIB


def slice_count(devices: Iterable[Any]) -> int:
    """The number of TPU slices, which only the slow data-centre network joins; 1 if not TPUs."""
    slices = {
        getattr(device, "slice_index", 0) if device.platform == "tpu" else 0 for device in devices
    }
    return len(slices)


def training_mesh(config: MeshConfig, devices: Sequence[Any]) -> Mesh:
    """The (data, fsdp, expert, sequence, tensor) mesh that the settings ask for.

    The expert and sequence axes are left out if their size is 1. An axis of size -1 takes the
    devices that the others leave; by default that axis is fsdp. Only the data axis crosses slices.
    Elsewhere the last axes stay within a host if they can.
    """
    slices = slice_count(devices)
    fsdp = config.fsdp or (1 if -1 in (config.data, config.tensor) else -1)
    asked = {
        "data": config.data or slices,
        "fsdp": fsdp,
        "expert": config.expert,
        "sequence": config.sequence,
        "tensor": config.tensor,
    }
    for axis in ("expert", "sequence"):
        if asked[axis] == 1:
            del asked[axis]
    rest = len(devices) // abs(math.prod(asked.values()))
    shape = [rest if size == -1 else size for size in asked.values()]
    if math.prod(shape) != len(devices):
        raise InputError(
            f"{' x '.join(f'mesh.{axis}' for axis in asked)} is "
            f"{' x '.join(map(str, asked.values()))}, "
            f"which does not fit the {len(devices)} device(s) found."
        )
    if shape[0] % slices:
        raise InputError(f"mesh.data={shape[0]} must be a multiple of the {slices} slices.")
    if slices > 1:
        slice_shape = [shape[0] // slices, *shape[1:]]
        across_slices = [slices, *[1] * len(shape[1:])]
        grid = mesh_utils.create_hybrid_device_mesh(
            slice_shape, across_slices, devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(asked))


def slice_size(mesh: Mesh) -> int:
    """The number of devices in one slice."""
    return mesh.size // slice_count(mesh.devices.flat)


def sampling_mesh(training: Mesh, tensor: int) -> Mesh:
    """The (replica, tensor) mesh of the sampler.

    It has the training mesh's devices in the same order, so one program can move parameters across.
    """
    size = slice_size(training)
    if size % tensor:
        raise InputError(
            f"mesh.sampler_tensor={tensor} must divide the {size} device(s) of a slice."
        )
    return Mesh(training.devices.reshape(-1, tensor), ("replica", "tensor"))


def sequence_shards(mesh: Mesh) -> int:
    """The number of parts that a row's tokens are split into."""
    return mesh.shape.get("sequence", 1)


def row_devices(mesh: Mesh) -> int:
    """The number of devices that work on the same rows. In attention they split the heads."""
    return sequence_shards(mesh) * mesh.shape["tensor"]


def batch_shards(mesh: Mesh) -> int:
    """The number of parts that a batch's rows are split into."""
    return mesh.size // row_devices(mesh)


def sharding(mesh: Mesh, shape: Sequence[int], axes: Axes) -> NamedSharding:
    """The sharding of an array with these logical axes, by `RULES`.

    Each mesh axis is used at most once, and never on a dimension that it does not divide.
    """
    unused = dict(mesh.shape)
    partitions = []
    for size, logical_axis in zip(shape, axes, strict=True):
        candidates = RULES[logical_axis] if logical_axis else ()
        chosen = []
        for mesh_axis in candidates:
            if mesh_axis in unused and size % unused[mesh_axis] == 0:
                size //= unused.pop(mesh_axis)
                chosen.append(mesh_axis)
        partitions.append(tuple(chosen) or None)
    return NamedSharding(mesh, PartitionSpec(*partitions))


def replicated(mesh: Mesh) -> NamedSharding:
    """The sharding that gives every device the whole array."""
    return NamedSharding(mesh, PartitionSpec())


def constrain(mesh: Mesh, array: jax.Array, axes: Axes) -> jax.Array:
    """Inside a jitted function, tell the compiler to shard `array` by these logical axes."""
    return jax.lax.with_sharding_constraint(array, sharding(mesh, array.shape, axes))


def batch_sharding(mesh: Mesh, shape: Sequence[int]) -> NamedSharding:
    """The sharding that splits only the first dimension, as a batch."""
    return sharding(mesh, shape, ("batch", *[None] * (len(shape) - 1)))


def put_batch(mesh: Mesh, tree: Any) -> Any:
    """Shard host arrays, equal on all hosts, along their first dimension."""

    def put(array: np.ndarray) -> jax.Array:
        target = batch_sharding(mesh, array.shape)
        # Copy, because a device may read its input after the host has moved on and changed it.
        return jax.make_array_from_callback(array.shape, target, lambda index: array[index].copy())

    return jax.tree.map(put, tree)


def platform(mesh: Mesh) -> str:
    """The kind of the mesh's devices: "cpu", "gpu" or "tpu"."""
    return mesh.devices.flat[0].platform


def true_precision(mesh: Mesh, dtype: str) -> contextlib.AbstractContextManager[Any]:
    """A context in which float32 products are computed in full float32.

    By default, accelerators round their operands to fewer bits.
    """
    if dtype == "float32" and platform(mesh) != "cpu":
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def device_bytes(mesh: Mesh) -> int:
    """The memory capacity of one device.

    It is never the free memory, because sizes that follow from it must be equal on every host and
    in every run.
    """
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
    return int(limit) // _GIB * _GIB


def bytes_per_device(tree: Any) -> int:
    """The bytes that the abstract arrays in a pytree take on each device."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.ShapeDtypeStruct))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


def round_up(value: int, multiple: int) -> int:
    """The smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple
