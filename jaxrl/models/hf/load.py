"""Match a folder's tensors with the model, and load them so that each byte is read by one host."""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxrl.errors import InputError
from jaxrl.models.hf.safetensors_file import FLOATS, Tensor, list_tensors
from jaxrl.models.network import Network, Params
from jaxrl.storage.paths import Location, read_json

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_READERS = 8

Shapes = Mapping[str, tuple[int, ...]]


class TensorFiles:
    """A model's tensors in safetensors files. Only the headers are read to check them."""

    def __init__(
        self, folder: Location, tensors: Iterable[tuple[str, Tensor]], shapes: Shapes
    ) -> None:
        """`tensors` pairs each with the model's name for it; `shapes` is what the model needs."""
        self._shapes = shapes
        self._tensors: dict[str, Tensor] = {}
        for name, tensor in tensors:
            self._add(name, tensor)
        if _HEAD in self._tensors.keys() - shapes.keys() and _EMBEDDING in self._tensors:
            tied = self._tensors[_HEAD].shape == shapes[_EMBEDDING]
            if not tied or self._digest(_HEAD) != self._digest(_EMBEDDING):
                raise InputError(f"{folder}: the embeddings are tied, but {_HEAD} differs.")
            del self._tensors[_HEAD]
        for problem, names in (
            ("lacks tensors that the architecture needs", shapes.keys() - self._tensors.keys()),
            ("has tensors that the architecture lacks", self._tensors.keys() - shapes.keys()),
        ):
            if names:
                raise InputError(
                    f"{folder} {problem} ({len(names)}): {', '.join(sorted(names)[:4])}."
                )

    def _add(self, name: str, tensor: Tensor) -> None:
        if name in self._tensors:
            raise InputError(f"{name} is in both {self._tensors[name].file} and {tensor.file}.")
        if tensor.dtype not in FLOATS:
            raise InputError(f"{tensor.file}: {name} has the unsupported type {tensor.dtype}.")
        if tensor.shape != self._shapes.get(name, tensor.shape):
            raise InputError(
                f"{tensor.file}: {name} has the shape {tensor.shape}, "
                f"but the config implies {self._shapes[name]}."
            )
        self._tensors[name] = tensor

    def load(self, abstract: Mapping[str, jax.ShapeDtypeStruct]) -> Params:
        """The params, with the dtypes and shardings asked for, whatever the files' dtype."""
        with ThreadPoolExecutor(_READERS) as pool:
            return {name: _load(self._tensors[name], like, pool) for name, like in abstract.items()}

    def fingerprint(self) -> str:
        """A hash of the first, middle and last row of every tensor.

        It is quick at any size. Any fine-tuning changes it; another split into files does not.
        """
        with ThreadPoolExecutor(_READERS) as pool:
            digests = pool.map(self._digest, sorted(self._tensors))
        return hashlib.sha256(b"".join(digests)).hexdigest()

    def _digest(self, name: str) -> bytes:
        tensor = self._tensors[name]
        count = tensor.shape[0]
        rows = np.concatenate([tensor.rows(row, row + 1) for row in (0, count // 2, count - 1)])
        return hashlib.sha256(rows.astype(np.float32).tobytes()).digest()


def _load(tensor: Tensor, like: jax.ShapeDtypeStruct, pool: ThreadPoolExecutor) -> jax.Array:
    """Load one tensor.

    A file is cheap to read only by rows. So each device first gets whole rows, and the devices
    then exchange them to reach the target sharding.
    """
    target: NamedSharding = like.sharding
    mesh = target.mesh
    row_count = tensor.shape[0]
    read_sharding = target
    if mesh.size > 1 and len(tensor.shape) > 1 and row_count % mesh.size == 0:
        read_sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def row_span(index: Any) -> tuple[int, int]:
        start, stop, _ = index[0].indices(row_count)
        return start, stop

    indices = read_sharding.addressable_devices_indices_map(tensor.shape).values()
    spans = {row_span(index) for index in indices if index}
    reads = {span: pool.submit(tensor.rows, *span) for span in spans}

    def shard(index: Any) -> np.ndarray:
        rows = reads[row_span(index)].result()
        return np.asarray(rows[:, *index[1:]], like.dtype)

    loaded = jax.make_array_from_callback(tensor.shape, read_sharding, shard)
    return loaded if read_sharding is target else jax.jit(_same, out_shardings=target)(loaded)


def _same(array: jax.Array) -> jax.Array:
    return array


def base_tensors(folder: Location, model: Network) -> TensorFiles:
    """The tensors of a model without its adapter."""
    if (folder / "adapter_config.json").is_file():
        raise InputError(f"{folder} also holds an adapter; move it out, and set model.lora_path.")
    tensors = (tensor for path in _weight_files(folder) for tensor in list_tensors(path))
    # Old files store the rotary frequencies, which are derived.
    named = (
        (tensor.name, tensor)
        for tensor in tensors
        if not tensor.name.endswith(".rotary_emb.inv_freq")
    )
    return TensorFiles(folder, named, {name: model.param_specs[name].shape for name in model.base})


def _weight_files(folder: Location) -> list[Location]:
    single = folder / "model.safetensors"
    if single.is_file():
        return [single]
    weight_map = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if weight_map:
        return [folder / name for name in sorted(set(weight_map.values()))]
    raise InputError(
        f"{folder} has neither model.safetensors nor model.safetensors.index.json. "
        "To start from random weights, set model.random_weights."
    )
