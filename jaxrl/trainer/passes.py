"""Run sequences through the trainer's programs, one micro-batch after another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jaxrl.distributed.mesh import batch_sharding, batch_shards, put_batch
from jaxrl.models.model import Model
from jaxrl.trainer.batch import MicroBatch, Place, empty_batch, micro_batches
from jaxrl.trainer.forest import Forest
from jaxrl.trainer.loss import LossFunction, TracedLoss, trace_loss
from jaxrl.trainer.mask_writer import MaskWriter, with_bitmaps
from jaxrl.trainer.packing import pack
from jaxrl.trainer.routes import route_type
from jaxrl.trainer.row import Row
from jaxrl.trainer.sequence import CheckedSequence, FieldType
from jaxrl.trainer.sizes import BatchShape, BatchSizer

_MOST_REPEATS = 1.2
"""Rows are widened while they hold more than this many times the distinct prefixes."""


class PackedSequences:
    """The sequences of one call, packed into rows. At least one must have a loss."""

    def __init__(
        self, model: Model, sequences: Sequence[CheckedSequence], sizer: BatchSizer
    ) -> None:
        self._model = model
        self._sequences = sequences
        with TraceAnnotation("packing"):
            self._forest = Forest(sequences)
            for shape in sizer.shapes_for(sequences):
                bundles = pack(self._forest, shape.row_tokens)
                positions = sum(bundle.positions for bundle in bundles)
                repeats_little = positions <= _MOST_REPEATS * self._forest.positions
                # Fewer rows than shards would repeat less, but leave devices idle.
                if repeats_little or len(bundles) <= batch_shards(model.mesh):
                    break
            self.rows = [Row(sequences, bundle.members) for bundle in bundles]
        self.shape = sizer.with_levels(shape, max(row.levels for row in self.rows))
        self.positions = sum(row.positions for row in self.rows)
        """The positions that a pass computes, without padding."""

    @property
    def forward_flops(self) -> float:
        """The useful work of one forward pass, without padding."""
        targets = sum(sequence.prediction_count for sequence in self._sequences)
        return self._model.network.forward_flops(self.positions, targets)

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
                has_loss = self._sequences[place.sequence_index].loss_mask
                results[place.sequence_index][has_loss] = on_host[place.shard, place.span]

        running = None
        batches = micro_batches(
            self._forest,
            self.rows,
            self.shape,
            batch_shards(mesh),
            types,
            route_type(self._model.spec),
        )
        has_masks = any(sequence.sampling_masks is not None for sequence in self._sequences)
        masks = MaskWriter(self._model, self.shape) if has_masks else None
        for batch, places in batches:
            bitmaps = masks.write(self._sequences, places) if masks else None
            launched = (one_pass(with_bitmaps(put_batch(mesh, batch), bitmaps)), places)
            if running:
                hand_out(*running)
            running = launched
            self._model.hosts.check_interrupt()
        if running:
            hand_out(*running)
        return results


def trace_for_model(
    model: Model, loss_fn: LossFunction, shape: BatchShape, types: Mapping[str, FieldType]
) -> TracedLoss:
    """Trace a loss on the arrays that it will see: the shards, and the predictions of each."""
    loss_shape = (batch_shards(model.mesh), shape.tokens)
    return trace_loss(loss_fn, loss_shape, types, of_values=model.spec.has_value_head)


def abstract_batch(model: Model, shape: BatchShape, types: Mapping[str, FieldType]) -> MicroBatch:
    """The shapes and shardings that a micro-batch has on the devices."""

    def describe(array: np.ndarray) -> Any:
        target = batch_sharding(model.mesh, array.shape)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=target)

    batch = empty_batch(shape, batch_shards(model.mesh), types, route_type(model.spec))
    return jax.tree.map(describe, batch)
