"""Read some rows of a tensor from a safetensors file, on disk or in a bucket."""

import json
import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxrl.errors import InputError
from jaxrl.storage.bucket import BucketPath
from jaxrl.storage.paths import Location

FLOATS = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class Tensor:
    file: Location
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0
    """Where its bytes start, in a bucket: the library reads only local files."""

    def rows(self, start: int, stop: int) -> np.ndarray:
        try:
            if isinstance(self.file, BucketPath):
                kind = np.dtype(FLOATS[self.dtype])
                size = math.prod(self.shape[1:]) * kind.itemsize
                data = self.file.read_bytes(self.offset + start * size, self.offset + stop * size)
                return np.frombuffer(data, kind).reshape(stop - start, *self.shape[1:])
            # Opening the file for each read lets go of its mapped pages afterwards.
            with safe_open(self.file, "numpy") as file:
                return file.get_slice(self.name)[start:stop]
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"Cannot read {self.name} from {self.file}: {error}") from error


def list_tensors(path: Location) -> list[Tensor]:
    try:
        if isinstance(path, BucketPath):
            return _list_in_bucket(path)
        with safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [Tensor(path, n, x.get_dtype(), tuple(x.get_shape())) for n, x in parts.items()]
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _list_in_bucket(path: BucketPath) -> list[Tensor]:
    """A file is its header's length in 8 bytes, the header as JSON, and the tensors."""
    start = 8 + int.from_bytes(path.read_bytes(0, 8), "little")
    if start > _MAX_HEADER_BYTES:
        raise ValueError("it is not a safetensors file")
    return [
        Tensor(path, name, entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0])
        for name, entry in json.loads(path.read_bytes(8, start)).items()
        if name != "__metadata__"
    ]
