"""Match a folder's tensors with the model, and load them so that each byte is read by one host."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxrl.errors import InputError
from jaxrl.models.hf.hub import refuse_gguf
from jaxrl.models.hf.names import (
    EMBEDDING,
    HEAD,
    Shape,
    expert_matrices,
    own_name,
    untouched_prefixes,
)
from jaxrl.models.hf.safetensors_file import (
    INDEX_FILE,
    READERS,
    SINGLE_FILE,
    Tensor,
    list_all_tensors,
    weight_files,
)
from jaxrl.models.network import Network, Params
from jaxrl.storage.paths import Location

PIECE_SIZE = 2**23
"""The most numbers in one read. Beside the parameter that it fills, a thread holds one piece."""


@dataclass(frozen=True, kw_only=True)
class _StoredParam:
    """A parameter in files: one tensor, or the matrices of its experts one after another."""

    shape: Shape
    parts: tuple[Tensor, ...]

    @property
    def as_matrix(self) -> tuple[int, int]:
        """Its rows and their length. The rows of all experts count, and a vector's have 1."""
        width = self.shape[-1] if len(self.shape) > 1 else 1
        return math.prod(self.shape) // width, width

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """A stretch of the flattened parameter, cut so that each piece lies in one tensor."""
        part_size = self.parts[0].size
        while start < stop:
            end = min(stop, start + PIECE_SIZE, (start // part_size + 1) * part_size)
            yield start, end
            start = end

    def read(self, start: int, stop: int) -> np.ndarray:
        """One of the `pieces`."""
        index, within = divmod(start, self.parts[0].size)
        return self.parts[index].read(within, within + stop - start)

    def digest(self) -> bytes:
        """A hash of the first, middle and last row. Checkpoints store it, so it must not change."""
        count, width = self.as_matrix
        starts = (row * width for row in (0, count // 2, count - 1))
        rows = [self.read(*piece) for at in starts for piece in self.pieces(at, at + width)]
        return hashlib.sha256(np.concatenate(rows, dtype=np.float32).tobytes()).digest()


class TensorFiles:
    """A model's tensors in safetensors files. Only the headers are read to check them."""

    def __init__(
        self, folder: Location, tensors: Iterable[tuple[str, Tensor]], shapes: Mapping[str, Shape]
    ) -> None:
        """`tensors` pairs each with its own name; `shapes` is what the model needs."""
        found = _by_name(tensors)
        parts = {name: _parts_to_expect(name, shape, found) for name, shape in shapes.items()}
        expected = {part: shape for of_one in parts.values() for part, shape in of_one.items()}
        for name, tensor in found.items():
            if tensor.shape != expected.get(name, tensor.shape):
                raise InputError(
                    f"{tensor.file}: {tensor.name} has the shape {tensor.shape}, "
                    f"but the config implies {expected[name]}."
                )
        is_head_spare = HEAD in found and HEAD not in expected and EMBEDDING in found
        if is_head_spare and not _look_alike(found.pop(HEAD), found[EMBEDDING]):
            raise InputError(f"{folder}: the embeddings are tied, but {HEAD} differs.")
        surplus = [found[name].name for name in found.keys() - expected.keys()]
        for problem, names in (
            ("lacks tensors that the architecture needs", expected.keys() - found.keys()),
            ("has tensors that the architecture lacks", surplus),
        ):
            if names:
                raise InputError(
                    f"{folder} {problem} ({len(names)}): {', '.join(sorted(names)[:4])}."
                )
        self._params = {
            name: _StoredParam(shape=shape, parts=tuple(found[part] for part in parts[name]))
            for name, shape in shapes.items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._params

    def load(self, abstract: Mapping[str, jax.ShapeDtypeStruct]) -> Params:
        """The params, with the dtypes and shardings asked for, whatever the files' dtype.

        They pass through the host's memory one at a time.
        """
        with ThreadPoolExecutor(READERS) as pool:
            return {name: _load(self._params[name], like, pool) for name, like in abstract.items()}

    def fingerprint(self) -> str:
        """A hash of three rows of every parameter.

        It is quick at any size. Any fine-tuning changes it; other names or files do not.
        """
        params = [self._params[name] for name in sorted(self._params)]
        with ThreadPoolExecutor(READERS) as pool:
            digests = pool.map(_StoredParam.digest, params)
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _by_name(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if name in found:
            raise InputError(f"{name} is in both {found[name].file} and {tensor.file}.")
        tensor.numpy_type(only_floats=True)
        found[name] = tensor
    return found


def _parts_to_expect(name: str, shape: Shape, found: Mapping[str, Tensor]) -> dict[str, Shape]:
    matrices = {} if name in found else expert_matrices(name, shape)
    return matrices if any(matrix in found for matrix in matrices) else {name: shape}


def _look_alike(first: Tensor, second: Tensor) -> bool:
    one, other = (_StoredParam(shape=x.shape, parts=(x,)) for x in (first, second))
    return one.shape == other.shape and one.digest() == other.digest()


def _load(stored: _StoredParam, like: jax.ShapeDtypeStruct, pool: ThreadPoolExecutor) -> jax.Array:
    """Load one parameter.

    A file is cheap to read only by rows. So each device first gets whole rows, and the devices
    then exchange them to reach the target sharding. That holds with more devices than experts too.
    """
    target: NamedSharding = like.sharding
    mesh = target.mesh
    shape = stored.shape
    read_sharding = target
    if mesh.size > 1 and len(shape) > 1 and stored.as_matrix[0] % mesh.size == 0:
        shape = stored.as_matrix
        read_sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    row_size = math.prod(shape[1:])

    def span_of(index: Any) -> tuple[int, int]:
        start, stop, _ = index[0].indices(shape[0])
        return start * row_size, stop * row_size

    indices = read_sharding.addressable_devices_indices_map(shape).values()
    spans = {span_of(index) for index in indices if index}
    rows = _read_spans(stored, spans, like.dtype, pool)

    def shard(index: Any) -> np.ndarray:
        return rows[span_of(index)].reshape(-1, *shape[1:])[:, *index[1:]]

    loaded = jax.make_array_from_callback(shape, read_sharding, shard)
    if read_sharding is target:
        return loaded
    return jax.jit(_reshaped, static_argnums=1, out_shardings=target)(loaded, stored.shape)


def _read_spans(
    stored: _StoredParam, spans: Iterable[tuple[int, int]], dtype: Any, pool: ThreadPoolExecutor
) -> dict[tuple[int, int], np.ndarray]:
    """Stretches of the flattened parameter. The pool's threads read and convert their pieces."""
    arrays = {(start, stop): np.empty(stop - start, dtype) for start, stop in spans}

    def fill(span: tuple[int, int], start: int, stop: int) -> None:
        arrays[span][start - span[0] : stop - span[0]] = stored.read(start, stop)

    reads = [pool.submit(fill, span, *piece) for span in arrays for piece in stored.pieces(*span)]
    for read in reads:
        read.result()
    return arrays


def _reshaped(array: jax.Array, shape: Shape) -> jax.Array:
    return array.reshape(shape)


def base_tensors(folder: Location, model: Network) -> TensorFiles:
    """The tensors of a model without its adapter, and without those that it leaves alone."""
    if (folder / "adapter_config.json").is_file():
        raise InputError(f"{folder} also holds an adapter; move it out, and set model.lora_path.")
    files = weight_files(folder)
    if not files:
        refuse_gguf(folder)
        raise InputError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. "
            "To start from random weights, set model.random_weights."
        )
    untouched = untouched_prefixes(model.spec)
    named = []
    for tensor in list_all_tensors(files):
        name = own_name(tensor.name)
        if name.startswith(untouched):
            tensor.numpy_type()  # An export must be able to copy it.
        elif not name.endswith(".rotary_emb.inv_freq"):  # Old files store these derived numbers.
            named.append((name, tensor))
    shapes = {name: model.param_specs[name].shape for name in model.base}
    if model.value_head:
        # A language model's files have an output head, and a reward model's a value head. The first
        # is never loaded, but counts in the fingerprint, which is so that of the language model.
        optional = {name: model.param_specs[name].shape for name in model.value_head}
        if not model.spec.tie_word_embeddings:
            optional[HEAD] = shapes[EMBEDDING]
        shapes |= {name: optional[name] for name, _ in named if name in optional}
    return TensorFiles(folder, named, shapes)
