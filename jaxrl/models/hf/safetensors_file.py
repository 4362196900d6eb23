"""List the tensors of safetensors files, on disk or in a bucket, and read a stretch of one.

The library reads only local files, and parses a file's whole header again for each that it opens.
So it only checks a local file, and a tensor is read by its offset.
"""

import json
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxrl.errors import InputError
from jaxrl.storage.paths import Location, is_in_bucket, read_json, read_range

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
READERS = 16
"""The threads that read at once. In a bucket, they mostly wait."""
FLOATS = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_TYPES: dict[str, Any] = FLOATS | {"I64": np.int64, "I32": np.int32, "U8": np.uint8, "BOOL": bool}
_MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True, kw_only=True)
class Tensor:
    """A tensor's entry in the header of a safetensors file."""

    file: Location
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    """Where its bytes start in the file."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_count(self) -> int:
        return self.size * self.numpy_type().itemsize

    def numpy_type(self, *, only_floats: bool = False) -> np.dtype[Any]:
        if self.dtype not in (FLOATS if only_floats else _TYPES):
            raise InputError(
                f"{self.file}: {self.name} has the unsupported type {self.dtype}. "
                "A quantised model cannot be used."
            )
        return np.dtype(_TYPES[self.dtype])

    def read(self, start: int, stop: int) -> np.ndarray:
        """A stretch of the flattened tensor."""
        dtype = self.numpy_type()
        first_byte = self.offset + start * dtype.itemsize
        try:
            data = read_range(self.file, first_byte, self.offset + stop * dtype.itemsize)
            return np.frombuffer(data, dtype, count=stop - start)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {self.name} from {self.file}: {error}") from error

    def whole(self) -> np.ndarray:
        return self.read(0, self.size).reshape(self.shape)


def weight_files(folder: Location) -> list[Location]:
    """The files of a model's weights. A folder may have none."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    return [folder / name for name in sorted(set(_weight_map(folder).values()))]


def tensor_files(folder: Location) -> dict[str, Location]:
    """The file of each of a model's tensors. Of several files, only the index is read."""
    if (folder / SINGLE_FILE).is_file():
        return {tensor.name: tensor.file for tensor in list_tensors(folder / SINGLE_FILE)}
    weight_map = _weight_map(folder)
    paths = {file: folder / file for file in set(weight_map.values())}
    return {name: paths[file] for name, file in weight_map.items()}


def _weight_map(folder: Location) -> dict[str, str]:
    weight_map = read_json(folder / INDEX_FILE).get("weight_map") or {}
    if not isinstance(weight_map, dict) or not all(isinstance(x, str) for x in weight_map.values()):
        raise InputError(f"{folder / INDEX_FILE}: weight_map must map tensors to file names.")
    return weight_map


def list_all_tensors(paths: Iterable[Location]) -> list[Tensor]:
    """The tensors in some files. A file that is named twice counts once."""
    with ThreadPoolExecutor(READERS) as pool:
        listed = pool.map(list_tensors, dict.fromkeys(paths))
        return [tensor for of_one_file in listed for tensor in of_one_file]


def list_tensors(path: Location) -> list[Tensor]:
    """The tensors in a file, from its header alone."""
    try:
        if not is_in_bucket(path):
            with safe_open(path, "numpy"):  # It refuses a file that is damaged or cut short.
                pass
        return _parse_header(path)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _parse_header(path: Location) -> list[Tensor]:
    """The header is its length in 8 bytes, and then JSON. The tensors follow it."""
    start = 8 + int.from_bytes(read_range(path, 0, 8), "little")
    if start > _MAX_HEADER_BYTES:
        raise ValueError("it is not a safetensors file")
    return [
        Tensor(
            file=path,
            name=name,
            dtype=entry["dtype"],
            shape=tuple(entry["shape"]),
            offset=start + entry["data_offsets"][0],
        )
        for name, entry in json.loads(read_range(path, 8, start)).items()
        if name != "__metadata__"
    ]
