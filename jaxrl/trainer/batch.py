"""Micro-batches: the arrays that the devices take in one pass.

A micro-batch has rows of positions, which the layers compute, and a list of predictions, which the
loss reads. They are kept apart because a position that sequences share may predict a token of each.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.kernels.attention import TreeMask
from jaxrl.kernels.xla.packed_delta import Ancestry
from jaxrl.trainer.forest import Forest
from jaxrl.trainer.routes import PackedRoutes, RouteType
from jaxrl.trainer.row import PlacedNode, Row
from jaxrl.trainer.sequence import FieldType
from jaxrl.trainer.sizes import BatchShape


class Predictions(NamedTuple):
    """The tokens that have a loss. Every array's first two axes are shards and predictions."""

    source: Any
    """The position that predicts the token, counted through all the rows of its shard."""
    targets: Any
    segment: Any
    """A number from 1 for each sequence of a shard. Padding has 0, and comes last."""
    fields: dict[str, Any]
    sampling_masks: Any = None
    """The bitmaps that `mask_writer.py` adds on the devices. They alone are laid out by part."""


class MicroBatch(NamedTuple):
    """But for the predictions, the first two axes of every array are rows and tokens."""

    tokens: Any
    mask: TreeMask
    ancestry: Ancestry
    routes: PackedRoutes | None
    """None in a dense model."""
    predictions: Predictions


class Place(NamedTuple):
    """Where a sequence's predictions are in a micro-batch."""

    sequence_index: int
    shard: int
    span: slice


def deal(rows: Sequence[Row], shards: int, rows_per_shard: int) -> Iterator[list[list[Row]]]:
    """For each micro-batch, the rows of each shard.

    Shards wait for each other in every layer. So rows of like cost run at the same time, and each
    goes to the shard that has the least work so far.
    """
    costliest_first = sorted(rows, key=lambda row: row.attention_pairs, reverse=True)
    size = shards * rows_per_shard
    for start in range(0, len(rows), size):
        by_shard: list[list[Row]] = [[] for _ in range(shards)]
        costs = np.zeros(shards)
        for row in costliest_first[start : start + size]:
            shard = costs.argmin()
            by_shard[shard].append(row)
            is_full = len(by_shard[shard]) == rows_per_shard
            costs[shard] += math.inf if is_full else row.attention_pairs
        yield by_shard


def micro_batches(
    forest: Forest,
    rows: Sequence[Row],
    shape: BatchShape,
    shards: int,
    types: Mapping[str, FieldType],
    route_type: RouteType | None = None,
) -> Iterator[tuple[MicroBatch, list[Place]]]:
    """The arrays of the forest's rows, with those of the fields that are in `types`."""
    for by_shard in deal(rows, shards, shape.rows_per_shard):
        batch = empty_batch(shape, shards, types, route_type)
        places = []
        for shard, own_rows in enumerate(by_shard):
            places += _fill_shard(batch, shape, shard, own_rows, forest)
        yield batch, places


def empty_batch(
    shape: BatchShape, shards: int, types: Mapping[str, FieldType], route_type: RouteType | None
) -> MicroBatch:
    by_row = (shards * shape.rows_per_shard, shape.row_tokens)
    by_shard = (shards, shape.tokens)
    fields = {name: np.zeros(by_shard + kind.shape, kind.dtype) for name, kind in types.items()}
    return MicroBatch(
        tokens=np.zeros(by_row, np.int32),
        mask=TreeMask(positions=np.zeros(by_row, np.int32), subtree_end=np.zeros(by_row, np.int32)),
        ancestry=Ancestry(parent=np.full(by_row, -1, np.int32), level=np.zeros(by_row, np.int32)),
        routes=PackedRoutes.empty(by_row, route_type) if route_type else None,
        predictions=Predictions(
            source=np.zeros(by_shard, np.int32),
            targets=np.zeros(by_shard, np.int32),
            segment=np.zeros(by_shard, np.int32),
            fields=fields,
        ),
    )


def _fill_shard(
    batch: MicroBatch, shape: BatchShape, shard: int, rows: Sequence[Row], forest: Forest
) -> list[Place]:
    predictions = batch.predictions
    places: list[Place] = []
    end = 0
    path = np.zeros(shape.row_tokens, np.int32)  # where the latest node's ancestors are in the row
    for number, row in enumerate(rows):
        row_index = shard * shape.rows_per_shard + number
        for placed in row.nodes:
            _fill_node(batch, row_index, placed, forest)
            node = placed.node
            path[node.start : node.end] = np.arange(placed.span.start, placed.span.stop)
            for index in node.endings:
                sequence = forest.sequences[index]
                span = slice(end, end + sequence.prediction_count)
                end = span.stop
                places.append(Place(sequence_index=index, shard=shard, span=span))
                sources = path[sequence.predicting_positions]
                predictions.source[shard, span] = number * shape.row_tokens + sources
                predictions.targets[shard, span] = sequence.tokens[sequence.loss_mask]
                predictions.segment[shard, span] = len(places)
                for name, values in predictions.fields.items():
                    values[shard, span] = sequence.fields[name][sequence.loss_mask]
                if batch.routes is not None:
                    own = path[forest.first_own[index] : node.end]
                    batch.routes.is_counted[row_index, own] = True
    return places


def _fill_node(batch: MicroBatch, row: int, placed: PlacedNode, forest: Forest) -> None:
    node = placed.node
    span = placed.span
    sequence = forest.sequences[node.sequence]
    batch.tokens[row, span] = sequence.read_tokens[node.start : node.end]
    batch.mask.positions[row, span] = np.arange(node.start, node.end)
    batch.mask.subtree_end[row, span] = placed.subtree_end
    batch.ancestry.parent[row, span] = np.arange(span.start - 1, span.stop - 1)
    batch.ancestry.parent[row, span.start] = placed.parent
    batch.ancestry.level[row, span] = placed.level
    if batch.routes is not None and sequence.routes is not None:
        batch.routes.routes[row, span] = sequence.routes[node.start : node.end]
        batch.routes.is_replayed[row, span] = True
