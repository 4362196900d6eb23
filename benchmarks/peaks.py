"""Measure the matrix and memory peaks of JAX's first device, and print one JSON object.

python -m benchmarks.peaks [dtype]
"""

import json
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks.launch import environment

_READ_SHAPE = 2**16, 2**12  # 1 GiB, far more than any cache
_TRIES = 6


class Peaks(NamedTuple):
    """A device's best arithmetic and memory bandwidth."""

    flops: float
    bytes_per_second: float

    def __str__(self) -> str:
        return f"{self.flops / 1e9:,.0f} GFLOP/s and {self.bytes_per_second / 1e9:,.1f} GB/s"


def _rate(work: float, function: Callable[[], object]) -> float:
    time.sleep(0.2)  # the last library's idle threads spin for a while
    return work / min(timeit.repeat(function, number=1, repeat=_TRIES))


def of_numpy() -> Peaks:
    square, tall = np.ones((2048, 2048), np.float32), np.ones(_READ_SHAPE, np.float32)
    parts = np.array_split(tall, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(len(parts)) as pool:
        scanned = _rate(tall.nbytes, lambda: list(pool.map(np.max, parts)))
    multiplied = _rate(tall.nbytes, lambda: tall @ tall[0])
    return Peaks(_rate(2 * len(square) ** 3, lambda: square @ square), max(scanned, multiplied))


def of_xla(dtype: str, size: int) -> Peaks:
    import jax.numpy as jnp

    square, tall = jnp.ones((size, size), dtype), jnp.ones(_READ_SHAPE, jnp.float32)
    row = tall[0]
    return Peaks(
        _rate(2 * size**3, lambda: (square @ square).block_until_ready()),
        _rate(tall.nbytes, lambda: (tall @ row).block_until_ready()),
    )


def measure(dtype: str, env: Mapping[str, str]) -> Peaks:
    """In a process of its own, so that the caller holds no device and no memory."""
    command = [sys.executable, "-P", "-m", "benchmarks.peaks", dtype]
    return Peaks(**json.loads(subprocess.check_output(command, env=environment(env))))


def main(dtype: str = "float32") -> None:
    import jax

    on_cpu = jax.default_backend() == "cpu"
    found = [of_xla(dtype, 2048), of_numpy()] if on_cpu else [of_xla(dtype, 8192)]
    print(json.dumps(Peaks(*np.max(found, axis=0).tolist())._asdict()))


if __name__ == "__main__":
    main(*sys.argv[1:])
