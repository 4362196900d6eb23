"""What the scheduler plans for a dispatch, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxrl.sampler.block_manager import PageTable
from jaxrl.sampler.route_tree import Branch, Routes
from jaxrl.sampler.sequence import Sequence
from jaxrl.sampler.state_manager import StateMove
from jaxrl.sampling_masks import SamplingMasks


class Extension(NamedTuple):
    """Known tokens whose keys and values must be computed."""

    tokens: np.ndarray
    start: int
    """The position of the first."""
    tables: list[PageTable]
    cached_tokens: int
    """The pages hold the positions before this already. Those are computed only for the state."""
    state: StateMove | None
    branch: Branch | None
    """Where the routers' choices go. This and `routes` are None if no routes are kept."""
    routes: Routes | None
    """Those to replay for the first of the tokens."""


class Row(NamedTuple):
    """A sequence's part in a decode dispatch."""

    sequence: Sequence
    position: int
    steps: int
    previous_row: int
    """Its row in the dispatch that is still running, which has its last token; or else -1."""
    tables: list[PageTable]
    """They change at the next call of the scheduler."""
    state: StateMove | None


@dataclass
class Schedule:
    """A replica's part of a dispatch, in the order in which it is carried out."""

    extensions: list[Extension] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)


class Decoded(NamedTuple):
    """What a dispatch gave. The first two axes of each array are the replica and the row."""

    tokens: np.ndarray
    counts: np.ndarray
    stopped: np.ndarray
    """Whether the last of the row's `counts` tokens is a stop token."""
    fields: Mapping[str, np.ndarray]
    routes: np.ndarray | None = None
    """By step, like `tokens`: the routers' choices for the token that the step read."""
    masks: list[SamplingMasks] | None = None
    """For each replica, those of its rows' steps, end to end. None if no row keeps its mask."""
