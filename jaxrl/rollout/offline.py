"""The offline rollout: nothing is sampled, because each row holds its own responses."""

from collections.abc import Sequence

import numpy as np

from jaxrl.models.network import Params
from jaxrl.rollout.base import Rollout
from jaxrl.types import Draw, Group, TokenCounts, Trajectory


class OfflineRollout(Rollout):
    """Gives each draw its row's responses: one conversation, or the two sides of a pair."""

    def __init__(self) -> None:
        self._version = 0
        self._counts = TokenCounts()

    def set_params(self, params: Params, version: int) -> None:
        self._version = version
        self._counts = TokenCounts()

    def advance(self, groups: Sequence[Group], tokens: int) -> list[Group]:
        finished = []
        for group in groups:
            draw = group.draw
            if draw.prompt.pair:
                trajectories = _given_pair(draw, self._version)
            else:
                trajectories = (given_trajectory(draw, self._version),)
            self._counts.given_tokens += sum(len(each.tokens) for each in trajectories)
            finished.append(Group(draw, trajectories))
        return finished

    def release(self) -> TokenCounts:
        return self._counts


def given_trajectory(draw: Draw, version: int) -> Trajectory:
    """A row's own turns, as if this version of the policy had sampled them."""
    tokens = np.concatenate([turn.tokens for turn in draw.prompt.turns], dtype=np.int32)
    return Trajectory(
        sample_index=draw.index,
        tokens=tokens,
        fields={"policy_versions": np.full_like(tokens, version)},
        stop_reason="stop",
        completion=draw.prompt.answer or "",
        turns=draw.prompt.turns,
    )


def _given_pair(draw: Draw, version: int) -> tuple[Trajectory, ...]:
    """A row's chosen response and then its rejected one, as a group of two samples."""
    return tuple(
        Trajectory(
            sample_index=index,
            tokens=np.array(side.tokens, np.int32),
            fields={"policy_versions": np.full(len(side.tokens), version, np.int32)},
            stop_reason="stop",
            completion=side.completion,
        )
        for index, side in zip(draw.sample_indices(2), draw.prompt.pair, strict=True)
    )
