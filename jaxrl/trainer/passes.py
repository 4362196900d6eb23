"""Run sequences through the trainer's programs, one micro-batch after another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jaxrl.distributed.mesh import batch_sharding, batch_shards, put_batch
from jaxrl.models.model import Model
from jaxrl.trainer.batch import MicroBatch, Place, empty_batch, micro_batches, pack
from jaxrl.trainer.routes import route_type
from jaxrl.trainer.sequence import CheckedSequence, FieldType
from jaxrl.trainer.sizes import BatchShape


class PackedSequences:
    """The sequences of one call, packed into rows."""

    def __init__(
        self, model: Model, sequences: Sequence[CheckedSequence], shape: BatchShape
    ) -> None:
        self._model = model
        self._sequences = sequences
        self.shape = shape
        with TraceAnnotation("packing"):
            self._rows = pack(sequences, shape.row_tokens)

    @property
    def forward_flops(self) -> float:
        """The useful work of one forward pass, without padding."""
        positions = sum(group.positions for row in self._rows for group in row)
        targets = sum(int(sequence.loss_mask.sum()) for sequence in self._sequences)
        return self._model.network.forward_flops(positions, targets)

    def run(
        self, one_pass: Callable[[MicroBatch], jax.Array], types: Mapping[str, FieldType]
    ) -> list[np.ndarray]:
        """Call `one_pass` on each micro-batch, and give each sequence its part of the results.

        The host packs the next micro-batch while the devices work, and runs no further ahead.
        """
        mesh = self._model.mesh
        results = [np.zeros(len(sequence.tokens), np.float32) for sequence in self._sequences]

        def hand_out(packed: jax.Array, places: list[Place]) -> None:
            on_host = np.asarray(packed)
            for place in places:
                results[place.sequence_index][:] = on_host[place.row, place.span]

        running = None
        batches = micro_batches(
            self._sequences,
            self._rows,
            self.shape,
            batch_shards(mesh),
            types,
            route_type(self._model.spec),
        )
        for batch, places in batches:
            launched = (one_pass(put_batch(mesh, batch)), places)
            if running:
                hand_out(*running)
            running = launched
            self._model.hosts.check_interrupt()
        if running:
            hand_out(*running)
        return results


def global_shape(model: Model, shape: BatchShape) -> tuple[int, int]:
    """The rows and tokens of a whole micro-batch, over all shards."""
    return batch_shards(model.mesh) * shape.rows_per_shard, shape.row_tokens


def abstract_batch(model: Model, shape: BatchShape, types: Mapping[str, FieldType]) -> MicroBatch:
    """The shapes and shardings that a micro-batch has on the devices."""

    def describe(array: np.ndarray) -> Any:
        target = batch_sharding(model.mesh, array.shape)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=target)

    batch = empty_batch(shape, batch_shards(model.mesh), types, route_type(model.spec))
    return jax.tree.map(describe, batch)
