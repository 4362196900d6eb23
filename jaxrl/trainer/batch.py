"""Pack sequences into rows of one fixed shape, in which a shared prompt stands once.

A row holds prefix groups. Each is a prompt without its last token, followed by some responses. A
response is laid out as that last token and then all its own tokens but the last. So it has one
position for each of its tokens, and that position predicts the token.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxrl.trainer.routes import PackedRoutes, RouteType
from jaxrl.trainer.sequence import CheckedSequence, FieldType
from jaxrl.trainer.sizes import BatchShape


class MicroBatch(NamedTuple):
    """What the devices take in one pass. The first two axes of every array are rows and tokens."""

    tokens: Any
    positions: Any
    segment: Any
    """A number for each prompt and each response of a row; 0 for padding."""
    parent: Any
    """The segment of the token's prompt."""
    targets: Any
    loss_mask: Any
    fields: dict[str, Any]
    routes: PackedRoutes | None
    """None in a dense model."""


class Place(NamedTuple):
    """Where a sequence's tokens are predicted in a micro-batch."""

    sequence_index: int
    row: int
    span: slice


@dataclass
class PrefixGroup:
    """A prompt, and the indices of those of its sequences that share a row."""

    prompt_tokens: np.ndarray
    positions: int
    is_repeat: bool
    """Whether an earlier group has the same prompt."""
    members: list[int] = field(default_factory=list)


Row = list[PrefixGroup]


def pack(sequences: Sequence[CheckedSequence], row_tokens: int) -> list[Row]:
    """Put the sequences into few rows: the largest prefix group first, each where it fits best."""
    rows: list[Row] = []
    room: list[tuple[int, int]] = []  # each row's free positions and its index, in rising order
    groups = _prefix_groups(sequences, row_tokens)
    for group in sorted(groups, key=lambda group: group.positions, reverse=True):
        tightest = bisect.bisect_left(room, (group.positions, 0))
        if tightest < len(room):
            free, index = room.pop(tightest)
        else:
            free = row_tokens
            index = len(rows)
            rows.append([])
        rows[index].append(group)
        bisect.insort(room, (free - group.positions, index))
    return rows


def micro_batches(
    sequences: Sequence[CheckedSequence],
    rows: Sequence[Row],
    shape: BatchShape,
    shards: int,
    types: Mapping[str, FieldType],
    route_type: RouteType | None = None,
) -> Iterator[tuple[MicroBatch, list[Place]]]:
    """Deal the rows to the shards in turn, with those of the fields that are in `types`."""
    size = shards * shape.rows_per_shard
    for start in range(0, len(rows), size):
        batch = empty_batch(shape, shards, types, route_type)
        places = []
        for number, groups in enumerate(rows[start : start + size]):
            turn, shard = divmod(number, shards)
            places += _fill_row(batch, shard * shape.rows_per_shard + turn, groups, sequences)
        yield batch, places


def empty_batch(
    shape: BatchShape, shards: int, types: Mapping[str, FieldType], route_type: RouteType | None
) -> MicroBatch:
    size = (shards * shape.rows_per_shard, shape.row_tokens)
    return MicroBatch(
        tokens=np.zeros(size, np.int32),
        positions=np.zeros(size, np.int32),
        segment=np.zeros(size, np.int32),
        parent=np.zeros(size, np.int32),
        targets=np.zeros(size, np.int32),
        loss_mask=np.zeros(size, bool),
        fields={name: np.zeros(size + kind.shape, kind.dtype) for name, kind in types.items()},
        routes=PackedRoutes.empty(size, route_type) if route_type else None,
    )


def _prefix_groups(sequences: Sequence[CheckedSequence], row_tokens: int) -> list[PrefixGroup]:
    """A prompt whose responses do not all fit into one row gets a group for each row."""
    by_prompt = defaultdict(list)
    for index, sequence in enumerate(sequences):
        if sequence.loss_mask.any():
            by_prompt[sequence.prompt_key].append(index)
    all_groups = []
    for indices in by_prompt.values():
        prompt = sequences[indices[0]].prompt_tokens
        groups: list[PrefixGroup] = []
        for index in sorted(indices, key=lambda index: -len(sequences[index].tokens)):
            length = len(sequences[index].tokens)
            fitting = (group for group in groups if group.positions + length <= row_tokens)
            group = next(fitting, None)
            if group is None:
                group = PrefixGroup(
                    prompt_tokens=prompt, positions=len(prompt) - 1, is_repeat=bool(groups)
                )
                groups.append(group)
            group.members.append(index)
            group.positions += length
        all_groups += groups
    return all_groups


def _fill_row(
    batch: MicroBatch, row: int, groups: Row, sequences: Sequence[CheckedSequence]
) -> list[Place]:
    end = 0
    segment = 0

    def append(
        sequence: CheckedSequence, positions: slice, parent: int, is_repeat: bool = False
    ) -> slice:
        nonlocal end, segment
        tokens = np.concatenate([sequence.prompt_tokens, sequence.tokens])[positions]
        span = slice(end, end + len(tokens))
        end = span.stop
        segment += 1
        batch.tokens[row, span] = tokens
        batch.positions[row, span] = positions.start + np.arange(len(tokens))
        batch.segment[row, span] = segment
        batch.parent[row, span] = parent
        if batch.routes is not None:
            batch.routes.is_counted[row, span] = not is_repeat
            if sequence.routes is not None:
                batch.routes.routes[row, span] = sequence.routes[positions]
                batch.routes.is_replayed[row, span] = True
        return span

    places = []
    for group in groups:
        shared = len(group.prompt_tokens) - 1
        parent = segment + 1
        append(sequences[group.members[0]], slice(0, shared), parent, group.is_repeat)
        for index in group.members:
            sequence = sequences[index]
            span = append(sequence, slice(shared, sequence.positions), parent)
            batch.targets[row, span] = sequence.tokens
            batch.loss_mask[row, span] = sequence.loss_mask
            for name, values in batch.fields.items():
                values[row, span] = sequence.fields[name]
            places.append(Place(sequence_index=index, row=row, span=span))
    return places
