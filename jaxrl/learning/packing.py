"""Pack groups into rows of one fixed shape, in which a prompt stands once.

A row holds pieces: a prompt but for its last token, then each response as [that last token, all
its own but the last]. So a response has one position for each of its tokens, as in the sampler.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxrl.config.schema import AlgorithmConfig
from jaxrl.learning.branches import Branch, branches
from jaxrl.types import Group, Trajectory


class Batch(NamedTuple):
    """One micro-batch. Every array is [rows, tokens]."""

    tokens: Any
    positions: Any
    segment: Any
    parent: Any
    targets: Any
    carried: Any
    """1 where the target was sampled in an earlier step, by other weights."""
    weights: Any
    """Each position's share of the step's loss, already divided by the global count."""
    advantages: Any
    sampled_logprobs: Any


@dataclass
class Piece:
    """A prompt and those of its branches that share a row, each with its tokens' weight."""

    prompt: Sequence[int]
    members: list[tuple[Branch, Trajectory, float]] = field(default_factory=list)
    response_tokens: int = 0

    def __len__(self) -> int:
        return len(self.prompt) - 1 + self.response_tokens


Rows = Sequence[Sequence[Piece]]


def with_loss(group: Group, algorithm: AlgorithmConfig) -> list[Trajectory]:
    """The samples that count in the loss and its divisor."""
    masked = "length" if algorithm.mask_truncated else None
    trained = (r for r in group.trajectories if r.advantage is not None and len(r.tokens))
    return [r for r in trained if r.stop_reason != masked]


def _with_gradient(group: Group, algorithm: AlgorithmConfig) -> list[Trajectory]:
    """The samples whose loss may be other than 0."""
    other_terms = algorithm.kl_weight or algorithm.entropy_weight or algorithm.teacher_path
    keeps_all = other_terms or ":" in (algorithm.surrogate or "")
    return [r for r in with_loss(group, algorithm) if keeps_all or r.advantage]


def longest_packed(groups: Sequence[Group], algorithm: AlgorithmConfig) -> int:
    """The positions of the longest sequence that `pack` puts in a row, with its prompt."""
    lengths = (
        len(branch.prompt) - 1 + len(branch.tokens)
        for group in groups
        for response in _with_gradient(group, algorithm)
        for branch in branches(group.draw.prompt.tokens, response)
    )
    return max(lengths, default=0)


def pack(groups: Sequence[Group], algorithm: AlgorithmConfig, row_tokens: int) -> Rows:
    """A sample whose loss is 0 is left out, but still counts in the mean."""
    lengths = [len(r.tokens) for group in groups for r in with_loss(group, algorithm)]
    fixed = {
        "token_mean": sum(lengths),
        "fixed_length": len(lengths) * (algorithm.normaliser_tokens or 0),
    }.get(algorithm.aggregation or "")
    pieces: list[Piece] = []
    for group in groups:
        members = [
            (branch, r, 1 / (fixed or len(r.tokens) * len(lengths)))
            for r in _with_gradient(group, algorithm)
            for branch in branches(group.draw.prompt.tokens, r)
        ]
        own: list[Piece] = []
        for member in sorted(members, key=lambda member: -len(member[0].tokens)):
            prompt, length = member[0].prompt, len(member[0].tokens)
            fitting = (p for p in own if len(p) + length <= row_tokens and p.prompt == prompt)
            if (piece := next(fitting, None)) is None:
                own.append(piece := Piece(prompt))
            piece.members.append(member)
            piece.response_tokens += length
        pieces += own

    # Best fit, largest first.
    rows: list[list[Piece]] = []
    room: list[tuple[int, int]] = []
    for piece in sorted(pieces, key=len, reverse=True):
        at = bisect.bisect_left(room, (len(piece), 0))
        free, row = room.pop(at) if at < len(room) else (row_tokens, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(piece)
        bisect.insort(room, (free - len(piece), row))
    return rows


def row_counts(rows: Rows) -> tuple[int, int]:
    """The tokens that are not padding, and those of them that have a loss."""
    pieces = [piece for row in rows for piece in row]
    targets = (len(r.tokens[branch.source]) for p in pieces for branch, r, _ in p.members)
    return sum(map(len, pieces)), sum(targets)


def micro_batches(
    rows: Rows, shards: int, rows_per_shard: int, row_tokens: int, version: int = 0
) -> Iterator[Batch]:
    """Deal the rows to the shards in turn. `version` is that of the step's own tokens."""
    size = shards * rows_per_shard
    for index in range(math.ceil(len(rows) / size)):
        shape = size, row_tokens
        batch = Batch(*np.zeros((6, *shape), np.int32), *np.zeros((3, *shape), np.float32))
        for number, row in enumerate(rows[index * size : (index + 1) * size]):
            turn, shard = divmod(number, shards)
            _fill(Batch(*(array[shard * rows_per_shard + turn] for array in batch)), row, version)
        yield batch


def _fill(row: Batch, pieces: Sequence[Piece], version: int) -> None:
    end = segment = 0

    def append(tokens: Any, first_position: int, parent: int) -> slice:
        nonlocal end, segment
        span = slice(end, end + len(tokens))
        end, segment = span.stop, segment + 1
        row.tokens[span], row.segment[span], row.parent[span] = tokens, segment, parent
        row.positions[span] = first_position + np.arange(len(tokens))
        return span

    for piece in pieces:
        parent = segment + 1
        append(piece.prompt[:-1], 0, parent)
        for branch, response, weight in piece.members:
            inputs = np.append(piece.prompt[-1], branch.tokens[:-1])
            span, own = append(inputs, len(piece.prompt) - 1, parent), branch.own
            row.targets[span] = branch.tokens
            row.weights[span][own], row.advantages[span][own] = weight, response.advantage
            row.sampled_logprobs[span][own] = response.logprobs[branch.source]
            row.carried[span][own] = response.policy_versions[branch.source] < version
