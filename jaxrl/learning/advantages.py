"""Advantages, from whole groups and in float64, before anything is sharded."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxrl.config.functions import find_function
from jaxrl.config.schema import Config
from jaxrl.distributed.processes import ask_user_code
from jaxrl.types import Group, Trajectory

_EPSILON = 1e-6


class Advantages:
    def __init__(self, config: Config) -> None:
        """`config` is a resolved one."""
        self._algorithm, self._limit = config.algorithm, config.rollout.max_new_tokens
        self._kind = kind = config.algorithm.advantage or ""
        self._own = None
        if ":" in kind:
            self._own = find_function("algorithm.advantage", kind, "rewards", "samples")

    def __call__(self, groups: Sequence[Group]) -> list[Group]:
        """Give each sample that is trained on its advantage. All hosts call this together."""
        if self._kind in ("one", "zero"):
            value = float(self._kind == "one")
            return [
                Group(g.draw, tuple(replace(r, advantage=value) for r in g.trajectories))
                for g in groups
            ]
        scored = [[r for r in g.trajectories if r.score.reward is not None] for g in groups]
        lengths = [np.array([len(r.tokens) for r in responses]) for responses in scored]
        rewards = [g.rewards - self._penalty(rs) for g, rs in zip(groups, scored, strict=True)]
        if self._own:
            values = ask_user_code("algorithm.advantage", lambda: self._ask(rewards, groups))
        elif self._kind == "batch_std":
            tokens = np.repeat(np.concatenate(rewards), np.concatenate(lengths))
            mean, scale = _mean(tokens), tokens.std() + _EPSILON
            values = [(x - mean) / scale for x in rewards]
        else:
            values = list(map(self._within_group, rewards))
        return list(map(_assigned, groups, values))

    def _penalty(self, responses: Sequence[Trajectory]) -> np.ndarray:
        span = self._algorithm.overlong_tokens or 0
        lengths = np.array([response.longest_reply for response in responses])
        over = np.maximum(0, lengths - (self._limit - span))
        return self._algorithm.overlong_penalty * over / max(1, span)

    def _within_group(self, rewards: np.ndarray) -> np.ndarray:
        centred = rewards - _mean(rewards)
        if self._kind == "leave_one_out":
            return centred * len(rewards) / (len(rewards) - 1)
        return centred / (rewards.std() + _EPSILON) if self._kind == "group_std" else centred

    def _ask(self, rewards: list[np.ndarray], groups: Sequence[Group]) -> list[np.ndarray]:
        assert self._own is not None
        given = self._own(rewards, [group.scored_samples for group in groups])
        values = [np.asarray(x, np.float64) for x in given]
        if [x.shape for x in values] != [(len(group.rewards),) for group in groups]:
            raise ValueError("It must return an array for each group, shaped as its rewards are.")
        if not np.isfinite(np.concatenate(values)).all():
            raise ValueError("It returned an advantage that is not finite.")
        return values


def _mean(rewards: np.ndarray) -> float:
    """Equal rewards are exactly their mean, whatever rounding does to their sum."""
    return rewards.mean() if np.ptp(rewards) else rewards[0]


def _assigned(group: Group, advantages: np.ndarray) -> Group:
    values = iter(advantages.tolist())
    responses = (
        r if r.score.reward is None else replace(r, advantage=next(values))
        for r in group.trajectories
    )
    return Group(group.draw, tuple(responses))
