"""Read some rows of a tensor from a safetensors file, on disk or in a bucket."""

import json
import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxrl.errors import InputError
from jaxrl.storage.paths import Location, is_in_bucket, read_range

FLOATS = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class Tensor:
    """A tensor's entry in the header of a safetensors file."""

    file: Location
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0
    """Where its bytes start, in a bucket: the library reads only local files."""

    def rows(self, start: int, stop: int) -> np.ndarray:
        try:
            if is_in_bucket(self.file):
                dtype = np.dtype(FLOATS[self.dtype])
                row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
                first_byte = self.offset + start * row_bytes
                data = read_range(self.file, first_byte, first_byte + (stop - start) * row_bytes)
                return np.frombuffer(data, dtype).reshape(stop - start, *self.shape[1:])
            # Opening the file for each read lets go of its mapped pages afterwards.
            with safe_open(self.file, "numpy") as file:
                return file.get_slice(self.name)[start:stop]
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"Cannot read {self.name} from {self.file}: {error}") from error


def list_tensors(path: Location) -> list[Tensor]:
    """The tensors in a file, from its header alone."""
    try:
        if is_in_bucket(path):
            return _list_in_bucket(path)
        with safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [
                Tensor(file=path, name=name, dtype=part.get_dtype(), shape=tuple(part.get_shape()))
                for name, part in parts.items()
            ]
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _list_in_bucket(path: Location) -> list[Tensor]:
    """Parse the header: its length in 8 bytes, and then JSON. The tensors follow it."""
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
