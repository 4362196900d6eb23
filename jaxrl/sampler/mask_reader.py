"""Bring the sampling masks of a dispatch from the devices to every host.

`decode` leaves them on the devices as bitmaps, which are far too large to send. A small program
lists their entries a piece at a time, and runs as often as the fullest device needs. So the traffic
follows the masks' sizes, and no mask is too large.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, UInt16, UInt32

from jaxrl.distributed.mesh import replicated, round_up
from jaxrl.distributed.program import Program
from jaxrl.errors import RunError
from jaxrl.kernels.bitmaps import read_entries
from jaxrl.sampling_masks import SamplingMasks, word_count

_ENTRIES_PER_TOKEN = 16
"""A piece has room for so many, on average."""
_SMALLEST_PIECE = 4096
"""So that one mask of thousands of tokens does not take many pieces in a narrow batch."""
_HEADROOM = 1.25
_FADING = 0.9
"""By this factor, each dispatch lowers the entries to expect after a fuller one."""


class Piece(NamedTuple):
    """The sizes of all masks of a dispatch, and some of each device's entries."""

    sizes: UInt16[Array, "devices masks"]
    entries: UInt32[Array, "devices piece"]


class MaskReader:
    """The program that lists entries, for each width of the decode batch."""

    def __init__(self, mesh: Mesh, vocabulary: int, steps: int) -> None:
        self.by_device = NamedSharding(mesh, jax.P(mesh.axis_names))
        """The bitmaps' sharding. The devices of a replica each hold a part of its rows."""
        self.mesh = mesh
        self._mask_shape = (steps, word_count(vocabulary))
        spec = self.by_device.spec
        per_device = jax.shard_map(
            _read_masks, mesh=mesh, in_specs=(spec, jax.P()), out_specs=spec, check_vma=False
        )
        self._function = jax.jit(per_device, out_shardings=replicated(mesh))
        self._compiled: dict[tuple[int, ...], Any] = {}
        self._expected_entries = 1.0

    def abstract_bitmaps(self, width: int) -> jax.ShapeDtypeStruct:
        """The bitmaps that a decode batch of this width gives."""
        rows = self.mesh.shape["replica"] * round_up(width, self.mesh.shape["tensor"])
        return jax.ShapeDtypeStruct((rows, *self._mask_shape), jnp.uint16, sharding=self.by_device)

    def empty_bitmaps(self, width: int) -> Array:
        """Within `decode`, one device's part of those, with no bit set."""
        return jnp.zeros(self.by_device.shard_shape(self.abstract_bitmaps(width).shape), jnp.uint16)

    def program(self, width: int) -> Program:
        start = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated(self.mesh))
        return Program(self._function, (self.abstract_bitmaps(width), start))

    def compile(self, widths: Iterable[int]) -> None:
        for width in widths:
            shape = self.abstract_bitmaps(width).shape
            self._compiled[shape] = self.program(width).lower().compile()

    def launch(self, bitmaps: Array) -> "PendingMasks":
        """Start on as many pieces as the last dispatches needed, and a little more.

        A piece that is asked for later has to wait for the next dispatch, and leaves the devices
        idle after that. The guess changes no result.
        """
        pieces: list[Piece] = []
        self._cover(bitmaps, pieces, math.ceil(_HEADROOM * self._expected_entries))
        return PendingMasks(reader=self, bitmaps=bitmaps, pieces=pieces)

    def collect(self, bitmaps: Array, pieces: list[Piece]) -> list[SamplingMasks]:
        """Wait for each replica's masks. They go by row, and within a row by step."""
        sizes = np.asarray(pieces[0].sizes)
        totals = sizes.sum(axis=1, dtype=np.int64)
        most = max(1, int(totals.max()))
        self._expected_entries = max(most, _FADING * self._expected_entries)
        needed = self._cover(bitmaps, pieces, most)
        entries = np.concatenate(jax.device_get([piece.entries for piece in needed]), axis=1)
        replicas = np.arange(self.mesh.size).reshape(self.mesh.devices.shape)
        return [
            SamplingMasks(
                sizes=sizes[devices].ravel(),
                entries=np.concatenate([entries[device, : totals[device]] for device in devices]),
            )
            for devices in replicas
        ]

    def _cover(self, bitmaps: Array, pieces: list[Piece], entries: int) -> list[Piece]:
        """The pieces that hold each device's first `entries`. Those that `pieces` lacks start."""
        shape = self.by_device.shard_shape(bitmaps.shape)
        starts = range(0, min(entries, math.prod(shape)), _piece_entries(shape))
        read = self._compiled.get(bitmaps.shape, self._function)
        for start in starts[len(pieces) :]:
            pieces.append(read(bitmaps, np.int32(start)))
        return pieces[: len(starts)]


class PendingMasks(NamedTuple):
    """The masks of a dispatch that may still be running."""

    reader: MaskReader
    bitmaps: Array
    pieces: list[Piece]

    def collect(self) -> list[SamplingMasks]:
        return self.reader.collect(self.bitmaps, self.pieces)


def check_host_memory(mask_bytes: int) -> None:
    """End a collection whose masks take half of a host's memory, before the system kills it."""
    if mask_bytes > _host_bytes() / 2:
        raise RunError(
            f"The sampling masks take {mask_bytes / 2**30:.1f} GiB, over half of a host's memory, "
            "because the policy leaves very many tokens to choose from. Bound them by "
            "rollout.top_k, or lower rollout.top_p."
        )


@functools.cache
def _host_bytes() -> int:
    return psutil.virtual_memory().total


def _piece_entries(shape: tuple[int, ...]) -> int:
    rows, steps, words = shape
    return min(rows * steps * words, max(_SMALLEST_PIECE, rows * steps * _ENTRIES_PER_TOKEN))


def _read_masks(bitmaps: UInt16[Array, "rows steps words"], start: Array) -> Piece:
    """One device's part of a piece."""
    sizes = (bitmaps != 0).sum(axis=-1).astype(jnp.uint16)
    entries = read_entries(bitmaps, start, _piece_entries(bitmaps.shape))
    return Piece(sizes=sizes.reshape(1, -1), entries=entries[None])
