"""Lay out the recurrent states that a replica's part of a batch reads and writes."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxrl.sampler.schedule import Extension, Row
from jaxrl.sampler.sizes import StateSizes
from jaxrl.sampler.state_manager import NO_STATE

Array = Any
"""A NumPy array on the host, and a JAX array in a program."""


class StateRows(NamedTuple):
    """The `StateMove` of each row of a decode batch."""

    sources: Int[Array, " batch"]
    targets: Int[Array, " batch"]
    """Beyond the pool for padding."""


class StateBlocks(NamedTuple):
    """A chunk of known tokens, cut into blocks that are each of one sequence.

    The convolution's inputs are numbered through: first the batch's tokens, and then for each block
    the inputs that its source held before this batch.
    """

    sources: Int[Array, " blocks"]
    targets: Int[Array, " blocks"]
    """Beyond the pool for padding, like `written`."""
    tokens: Int[Array, "blocks seats"]
    """Indices into the batch, with -1 for an empty seat."""
    places: Int[Array, " batch"]
    """Each token's seat, as an index into the flattened `tokens`."""
    before: Int[Array, "blocks width_less_one"]
    """The inputs that come before each block's first token."""
    written: Int[Array, " blocks"]
    """Each slot that is some block's target, once."""
    kept: Int[Array, "blocks width_less_one"]
    """The inputs that each of those holds in the end."""


def state_rows(rows: list[Row], width: int, sizes: StateSizes) -> StateRows:
    padding = [(NO_STATE, sizes.slots)] * (width - len(rows))
    moves = np.array([row.state for row in rows] + padding, np.int32)
    return StateRows(sources=moves[:, 0], targets=moves[:, 1])


def state_blocks(chunk: list[Extension], width: int, sizes: StateSizes) -> StateBlocks:
    count = sizes.max_blocks(width)
    seats = sizes.block_tokens
    lag = sizes.conv_width - 1
    blocks = StateBlocks(
        sources=np.full(count, NO_STATE, np.int32),
        targets=np.full(count, sizes.slots, np.int32),
        tokens=np.full((count, seats), -1, np.int32),
        places=np.zeros(width, np.int32),
        before=np.full((count, lag), -1, np.int32),
        written=np.full(count, sizes.slots, np.int32),
        kept=np.full((count, lag), -1, np.int32),
    )
    kept: dict[int, np.ndarray] = {}
    block = 0
    first = 0
    for extension in chunk:
        assert extension.state is not None
        source, target = extension.state
        end = first + len(extension.tokens)
        for start in range(first, end, seats):
            tokens = np.arange(start, min(start + seats, end))
            before = kept.get(source, width + block * lag + np.arange(lag))
            blocks.sources[block] = source
            blocks.targets[block] = target
            blocks.tokens[block, : len(tokens)] = tokens
            blocks.places[tokens] = block * seats + tokens - start
            blocks.before[block] = before
            kept[target] = np.concatenate([before, tokens])[len(tokens) :]
            source = target
            block += 1
        first = end
    for index, (slot, inputs) in enumerate(kept.items()):
        blocks.written[index] = slot
        blocks.kept[index] = inputs
    return blocks
