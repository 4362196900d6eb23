"""The offline rollout: nothing is sampled, because each row holds its own responses."""

from collections.abc import Sequence

import numpy as np

from jaxrl.models.network import Params
from jaxrl.rollout.base import Rollout
from jaxrl.types import Draw, Group, TokenCounts, Trajectory


class OfflineRollout(Rollout):
    """Gives each draw one finished sample: the assistant's turns of its conversation."""

    def __init__(self) -> None:
        self._version = 0
        self._counts = TokenCounts()

    def set_params(self, params: Params, version: int) -> None:
        self._version = version
        self._counts = TokenCounts()

    def advance(self, groups: Sequence[Group], tokens: int) -> list[Group]:
        finished = []
        for group in groups:
            trajectory = given_trajectory(group.draw, self._version)
            self._counts.given_tokens += len(trajectory.tokens)
            finished.append(Group(group.draw, (trajectory,)))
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
