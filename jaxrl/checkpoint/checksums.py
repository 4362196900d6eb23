"""Checksums of a checkpoint's arrays.

Orbax has none for an array's values, so a data file with a few zeroed blocks would load as other
weights. These are computed where an array lies, and do not depend on how an array is sharded.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

Checksums = dict[str, dict[str, int]]
"""By an array's path, a map from the type that it had to the sum of its bit patterns."""


def checksums(items: Mapping[str, Any]) -> Checksums:
    """All hosts call this."""
    arrays = jax.tree.leaves_with_path(dict(items))
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): {array.dtype.name: _checksum(array)}
        for path, array in arrays
    }


def first_altered(items: Mapping[str, Any], saved: Checksums) -> str | None:
    """The path of an array that is not what was saved. One read as another type is not judged."""
    for path, by_type in checksums(items).items():
        for dtype, checksum in by_type.items():
            if saved.get(path, {}).get(dtype, checksum) != checksum:
                return path
    return None


def _checksum(array: np.ndarray | jax.Array) -> int:
    if isinstance(array, np.ndarray):
        return int(_sum_of_bits(array.reshape(-1)))
    return int(_on_devices(array))


def _sum_of_bits(array: np.ndarray | jax.Array) -> Any:
    bits = 8 * min(array.dtype.itemsize, 4)
    return array.view(f"uint{bits}").sum(dtype=np.uint32)


_on_devices = jax.jit(_sum_of_bits)
