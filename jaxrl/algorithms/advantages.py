"""The advantage estimators beside GRPO's. They work on whole groups, in float64, on the host."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxrl.config.functions import find_function
from jaxrl.config.resolve import ResolvedConfig
from jaxrl.distributed.hosts import HostGroup
from jaxrl.types import Group

EPSILON = 1e-6
"""Added to a standard deviation before dividing by it."""


def exact_mean(rewards: np.ndarray) -> float:
    """The mean. That of equal rewards is exactly their value, whatever rounding does to a sum."""
    return rewards.mean() if np.ptp(rewards) else rewards[0]


def shaped_rewards(group: Group, config: ResolvedConfig) -> np.ndarray:
    """The rewards of a group's scored samples, less DAPO's penalty for being near the limit."""
    span = config.algorithm.overlong_tokens
    lengths = np.array([trajectory.longest_turn for trajectory in group.scored])
    excess = np.maximum(0, lengths - (config.rollout.max_new_tokens - span))
    return group.rewards - config.algorithm.overlong_penalty * excess / max(1, span)


def batch_normalised(rewards: Sequence[np.ndarray], groups: Sequence[Group]) -> list[np.ndarray]:
    """REINFORCE++: the rewards standardised over all the tokens of the step."""
    lengths = [len(trajectory.tokens) for group in groups for trajectory in group.scored]
    by_token = np.repeat(np.concatenate(rewards), lengths)
    mean = exact_mean(by_token)
    scale = by_token.std() + EPSILON
    return [(of_group - mean) / scale for of_group in rewards]


class UserAdvantages:
    """The function that `algorithm.advantage` names, with its results checked."""

    def __init__(self, spec: str, hosts: HostGroup) -> None:
        self._function = find_function("algorithm.advantage", spec, "rewards", "samples")
        self._hosts = hosts

    def __call__(self, rewards: list[np.ndarray], groups: Sequence[Group]) -> list[np.ndarray]:
        def checked() -> list[np.ndarray]:
            returned = self._function(rewards, [group.scored_samples for group in groups])
            advantages = [np.asarray(of_group, np.float64) for of_group in returned]
            if [x.shape for x in advantages] != [(len(group.rewards),) for group in groups]:
                raise ValueError(
                    "It must return an array for each group, shaped as its rewards are."
                )
            if not np.isfinite(np.concatenate(advantages)).all():
                raise ValueError("It returned an advantage that is not finite.")
            return advantages

        return self._hosts.call_user_code("algorithm.advantage", checked)


def with_advantages(group: Group, advantages: np.ndarray) -> Group:
    """The group with an advantage for each scored sample. An unscored one is not trained on."""
    values = iter(advantages.tolist())
    trajectories = tuple(
        sample if sample.score.reward is None else replace(sample, advantage=next(values))
        for sample in group.trajectories
    )
    return replace(group, trajectories=trajectories)


def with_constant_advantage(group: Group, advantage: float) -> Group:
    """The group with one advantage for all its samples, scored or not."""
    trajectories = tuple(replace(sample, advantage=advantage) for sample in group.trajectories)
    return replace(group, trajectories=trajectories)
