"""Put the sampling masks of a micro-batch on the devices, as a bitmap for each prediction.

Only their entries are sent. A small program writes those into the bitmaps a piece at a time, and
runs as often as the fullest device needs. So the model's programs have one shape for masks of any
size, and a host lays out only the entries of its own devices.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, UInt16, UInt32

from jaxrl.distributed.mesh import batch_shards, replicated, round_up, sequence_shards, sharding
from jaxrl.distributed.program import Program
from jaxrl.kernels.bitmaps import write_entries
from jaxrl.models.model import Model
from jaxrl.sampling_masks import SamplingMasks, word_count
from jaxrl.trainer.batch import MicroBatch, Place
from jaxrl.trainer.sequence import CheckedSequence
from jaxrl.trainer.sizes import BatchShape

_ENTRIES_PER_PREDICTION = 16
"""A piece has room for so many, on average."""


class MaskWriter:
    """The bitmaps of one call's micro-batches. Each takes over the memory of the one before.

    They are laid out in the parts into which `head.py` deals the predictions.
    """

    def __init__(self, model: Model, shape: BatchShape) -> None:
        mesh = model.mesh
        self._shape = shape
        self._shards = batch_shards(mesh)
        self._turns = sequence_shards(mesh)
        parts = self._shards * self._turns
        rows = shape.tokens // self._turns
        rows = round_up(rows, min(rows, shape.head_chunk_tokens))  # The head then pads no copy.
        words = word_count(model.spec.vocab_size)
        self._mesh = mesh
        self._piece_shape = (parts, rows * min(words, _ENTRIES_PER_PREDICTION))
        self._by_part = sharding(mesh, self._piece_shape, ("predictions", None))
        layout = sharding(mesh, (parts, rows, words), ("predictions", None, "vocab"))
        self.abstract_bitmaps = jax.ShapeDtypeStruct(
            (parts, rows, words), jnp.uint16, sharding=layout
        )
        self._write = _writing_function(mesh, layout.spec, self._by_part.spec, words)
        self._bitmaps: Array | None = None

    def program(self) -> Program:
        rows = jax.ShapeDtypeStruct(self._piece_shape, jnp.int32, sharding=self._by_part)
        entries = jax.ShapeDtypeStruct(self._piece_shape, jnp.uint32, sharding=self._by_part)
        return Program(self._write, (self.abstract_bitmaps, rows, entries, np.True_))

    def write(self, sequences: Sequence[CheckedSequence], places: Sequence[Place]) -> Array:
        """The bitmaps of the micro-batch in which some of the sequences have these places."""
        sizes = np.zeros((self._shards, self._shape.tokens), np.uint16)
        by_shard = [[np.zeros(0, np.uint32)] for _ in range(self._shards)]
        for place in places:
            masks = sequences[place.sequence_index].sampling_masks
            if masks is not None:
                sizes[place.shard, place.span] = masks.sizes
                by_shard[place.shard].append(masks.entries)
        by_part = sizes.reshape(self._shards, -1, self._turns).sum(axis=1, dtype=np.int64)
        _, piece = self._piece_shape
        length = round_up(max(1, int(by_part.max())), piece)

        @functools.cache
        def lay_out(part: int) -> dict[str, np.ndarray]:
            shard, turn = divmod(part, self._turns)
            masks = SamplingMasks(sizes=sizes[shard], entries=np.concatenate(by_shard[shard]))
            own = masks.selected(np.arange(len(masks)) % self._turns == turn)
            rows = np.repeat(np.arange(len(own), dtype=np.int32), own.sizes)
            padding = (0, length - len(rows))
            return {
                "rows": np.pad(rows, padding, constant_values=-1),
                "entries": np.pad(own.entries, padding),
            }

        def put(name: str, start: int) -> Array:
            def of_device(index: Any) -> np.ndarray:
                part = index[0].start or 0
                return lay_out(part)[name][None, start : start + piece]

            return jax.make_array_from_callback(self._piece_shape, self._by_part, of_device)

        like = self.abstract_bitmaps
        bitmaps = self._bitmaps
        if bitmaps is None:
            bitmaps = jnp.zeros(like.shape, like.dtype, device=like.sharding)
        for start in range(0, length, piece):
            is_first = np.bool_(start == 0)
            bitmaps = self._write(bitmaps, put("rows", start), put("entries", start), is_first)
        self._bitmaps = bitmaps
        return bitmaps


def with_bitmaps(batch: MicroBatch, bitmaps: Any) -> MicroBatch:
    return batch._replace(predictions=batch.predictions._replace(sampling_masks=bitmaps))


@functools.lru_cache(maxsize=16)
def _writing_function(
    mesh: Mesh, bitmaps_spec: jax.P, piece_spec: jax.P, words: int
) -> Callable[..., Array]:
    def write_masks(
        bitmaps: UInt16[Array, "1 rows own_words"],
        rows: Int[Array, "1 piece"],
        entries: UInt32[Array, "1 piece"],
        is_first: Bool[Array, ""],
    ) -> Array:
        # This is 0 on every device if the tensor axis does not split the words.
        first_word = jax.lax.axis_index("tensor") * bitmaps.shape[-1] % words
        earlier = jnp.where(is_first, 0, bitmaps[0])
        return write_entries(earlier, rows[0], entries[0], first_word)[None]

    per_device = jax.shard_map(
        write_masks,
        mesh=mesh,
        in_specs=(bitmaps_spec, piece_spec, piece_spec, replicated(mesh).spec),
        out_specs=bitmaps_spec,
        check_vma=False,
    )
    return jax.jit(
        per_device, out_shardings=jax.NamedSharding(mesh, bitmaps_spec), donate_argnums=0
    )
