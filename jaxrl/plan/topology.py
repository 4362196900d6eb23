"""Compile-only devices: TPUs or H100s that are not there, but that XLA can compile programs for."""

import importlib.metadata
import importlib.resources
import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

from jax.experimental import topologies

from jaxrl.distributed.gpu_memory import gpu_memory_share
from jaxrl.errors import InputError


class _Generation(NamedTuple):
    """How the slices of one TPU generation are shaped and named."""

    rank: int
    """The number of dimensions of its torus."""
    cores_per_chip: int
    """The number in a name such as `v4-32` counts cores."""


_GENERATIONS = {
    "v4": _Generation(rank=3, cores_per_chip=2),
    "v5e": _Generation(rank=2, cores_per_chip=1),
    "v5p": _Generation(rank=3, cores_per_chip=2),
    "v6e": _Generation(rank=2, cores_per_chip=1),
    "tpu7x": _Generation(rank=3, cores_per_chip=2),
}
_TPU_NAME = re.compile(
    r"(?P<generation>\w+)(?:-(?P<cores>[1-9]\d*)|:(?P<shape>[1-9]\d*(?:x[1-9]\d*)+))"
)
_ALIASES = {"v5litepod": "v5e", "7x": "tpu7x", "v7x": "tpu7x"}
_MAX_CHIPS = 16384
_GPUS_PER_HOST = 8
_H100_CAPABILITY = 9.0


def pod_devices(name: str, slices: int) -> list[Any]:
    """The devices that `--topology=name --slices=slices` stands for."""
    if name.lower().startswith("h100"):
        return _h100_devices(name, slices)
    return _tpu_devices(name, slices)


def has_gpu_compiler() -> bool:
    """Whether JAX's CUDA plugin is installed. XLA's GPU compiler is part of it."""
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return any("cuda" in plugin.name for plugin in plugins)


def _h100_devices(name: str, slices: int) -> list[Any]:
    match = re.fullmatch(r"h100-([1-9]\d{0,4})", name.lower())
    count = int(match[1]) if match else 0
    is_part_of_a_host = count in (1, 2, 4)
    is_whole_hosts = 0 < count <= _MAX_CHIPS and count % _GPUS_PER_HOST == 0
    if not (is_part_of_a_host or is_whole_hosts):
        raise InputError(
            f"--topology={name} must be h100-N, where N is 1, 2, 4, or a multiple of "
            f"{_GPUS_PER_HOST} up to {_MAX_CHIPS}."
        )
    if slices != 1:
        raise InputError("--slices is for TPUs. Count all the GPUs in --topology, as in h100-16.")
    gpu_memory_share()  # a bad share stops the plugin from loading, with no clear error
    if not has_gpu_compiler():
        raise InputError(
            f"--topology={name} needs the GPU compiler, on Linux, though no GPU: install "
            "jaxrl's `cuda` extra, or pip install 'jax[cuda13]'."
        )
    gpus_per_host = min(count, _GPUS_PER_HOST)
    hosts = count // gpus_per_host
    description = importlib.resources.files("jaxrl.plan").joinpath("h100.txtpb").read_text()
    topology = topologies.get_topology_desc(
        platform="cuda", topology=f"1x{hosts}x{gpus_per_host}", target_config=description
    )
    _assume_hopper_for_cudnn()
    return list(topology.devices)


def _assume_hopper_for_cudnn() -> None:
    """JAX asks this machine's own GPU whether cuDNN takes heads of 256. Answer for an H100."""
    cudnn: Any = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
    cudnn.check_compute_capability = lambda needed: float(needed) <= _H100_CAPABILITY


def parse_topology(name: str) -> tuple[str, list[int]]:
    """A TPU's generation and its chips along each dimension, from `v5e-64` or `v5p:4x4x12`."""
    match = _TPU_NAME.fullmatch(name.lower())
    generation = _ALIASES.get(match["generation"], match["generation"]) if match else ""
    if not match or generation not in _GENERATIONS:
        raise InputError(
            f"--topology={name} must look like h100-8, v5e-64 or v5p:4x4x12, "
            f"and be one of h100, {', '.join(_GENERATIONS)}."
        )
    if match["shape"]:
        shape = [int(size) for size in match["shape"].split("x")]
    else:
        shape = _standard_shape(name, _GENERATIONS[generation], int(match["cores"]))
    rank = _GENERATIONS[generation].rank
    if len(shape) != rank or math.prod(shape) > _MAX_CHIPS:
        raise InputError(
            f"--topology={name}: a {generation} slice has {rank} dimensions, "
            f"and no slice has over {_MAX_CHIPS} chips."
        )
    return generation, shape


def _standard_shape(name: str, generation: _Generation, cores: int) -> list[int]:
    """The shape of a slice that is named by its size: powers of two, as equal as they can be."""
    chips, spare_cores = divmod(cores, generation.cores_per_chip)
    fewest_chips = 4 if generation.rank == 3 else 1
    if spare_cores or chips < fewest_chips or chips.bit_count() != 1:
        raise InputError(
            f"--topology={name} has no standard shape; give one, as in v5p:4x4x12 or v5e:4x8."
        )
    doublings = chips.bit_length() - 1
    shape = [2 ** ((doublings + axis) // generation.rank) for axis in range(generation.rank)]
    return [2, 2, 1] if shape == [1, 2, 2] else shape


def _tpu_devices(name: str, slices: int) -> list[Any]:
    generation, shape = parse_topology(name)
    # libtpu reads these as it loads. Without them it would ask a metadata server.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    if importlib.util.find_spec("libtpu") is None:
        raise InputError("--topology needs the TPU compiler, on x86 Linux: pip install 'jax[tpu]'.")
    options: dict[str, Any] = {"num_slices": slices}
    if generation == "v4":
        options["chip_config_name"] = "megacore"
    if math.prod(shape) == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    try:
        described = f"{generation}:{'x'.join(map(str, shape))}"
        return list(topologies.get_topology_desc(described, "tpu", **options).devices)
    except RuntimeError as error:
        raise InputError(f"The TPU compiler refuses --topology={name}: {error}") from error
