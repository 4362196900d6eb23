"""What the pool asks of a reward process, what comes back, and how that adds up to a score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxrl.config.schema import RewardConfig
from jaxrl.types import Score, Submission

Scope = Literal["sample", "group"]
"""What a reward function is called on."""


@dataclass
class TrainerState:
    """The part of transformers' `TrainerState` that TRL's functions are given."""

    global_step: int = 0
    max_steps: int = 1


class Task(NamedTuple):
    """A call of all the functions of one scope, on one sample or on one group."""

    scope: Scope
    sample_indices: tuple[int, ...]

    @classmethod
    def of(cls, scope: Scope, submissions: Sequence[Submission]) -> "Task":
        indices = tuple(submission.sample.sample_index for submission in submissions)
        return cls(scope=scope, sample_indices=indices)

    def seconds(self, config: RewardConfig) -> float:
        """The time that the task may take."""
        return config.timeout_seconds * len(self.sample_indices)


class Outcome(NamedTuple):
    """What the functions of one task made of one of its samples."""

    parts: dict[int, float | None]
    """Each function's value, by its position in `reward.functions`. None means it abstains."""
    failure: str | None = None


class Reply(NamedTuple):
    """A reward process's message about a task. It names the task, so it cannot go to another."""

    task: Task
    outcomes: list[Outcome] | None
    """One for each of the task's samples, or None if its functions are yet to be awaited."""


class Loaded(NamedTuple):
    """A reward process's first message, if it could load the functions."""

    scopes: frozenset[Scope]
    columns: dict[str, tuple[str, ...]]
    """For each entry of `reward.functions`, the columns that it cannot be called without."""
    comparing: tuple[str, ...]
    """The entries of the style `group`, which compare the samples of one."""


def failed(task: Task, failure: str) -> list[Outcome]:
    return [Outcome(parts={}, failure=failure) for _ in task.sample_indices]


def timed_out(task: Task, config: RewardConfig) -> list[Outcome]:
    return failed(task, f"no reward in reward.timeout_seconds={config.timeout_seconds}")


def total(outcomes: Sequence[Outcome], config: RewardConfig) -> Score:
    """The weighted sum of all that one sample's tasks gave, or the first reason for having none."""
    by_position: dict[int, float | None] = {}
    for outcome in outcomes:
        if outcome.failure:
            return Score(reward=None, failure=outcome.failure)
        by_position |= outcome.parts
    parts = tuple(by_position[position] for position in range(len(config.functions)))
    if all(part is None for part in parts):
        return Score(reward=None, failure=f"{' and '.join(config.functions)} returned None")
    weights = config.weights or [1.0] * len(parts)
    reward = 0.0
    for weight, part in zip(weights, parts, strict=True):
        reward += weight * (part or 0.0)
    if not math.isfinite(reward):
        return Score(reward=None, failure=f"the weighted sum of {parts} is not finite")
    return Score(reward=reward, parts=parts)
