"""What the pool asks of a reward process, what comes back, and how that adds up to a score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxrl.config.schema import RewardConfig
from jaxrl.rewards.table import Entry
from jaxrl.types import Score, Submission

Scope = Literal["sample", "group"]
"""What a reward function is called on."""


@dataclass
class TrainerState:
    """The part of transformers' `TrainerState` that TRL's functions are given."""

    global_step: int = 0
    max_steps: int = 1


class Task(NamedTuple):
    """A call of some functions of one scope, on one sample or on one group."""

    positions: tuple[int, ...]
    """Those of the functions, among all that the process has loaded."""
    sample_indices: tuple[int, ...]

    @classmethod
    def of(cls, positions: Sequence[int], submissions: Sequence[Submission]) -> "Task":
        indices = tuple(submission.sample.sample_index for submission in submissions)
        return cls(positions=tuple(positions), sample_indices=indices)

    def seconds(self, config: RewardConfig) -> float:
        """The time that the task may take."""
        return config.timeout_seconds * len(self.sample_indices)


class Outcome(NamedTuple):
    """What the functions of one task made of one of its samples."""

    parts: dict[int, float | None]
    """Each function's value, by its position. None means that it abstains."""
    metrics: dict[str, float]
    failure: str | None = None


class Reply(NamedTuple):
    """A reward process's message about a task. It names the task, so it cannot go to another."""

    task: Task
    outcomes: list[Outcome] | None
    """One for each of the task's samples, or None if its functions are yet to be awaited."""


class Loaded(NamedTuple):
    """How a function is called. A reward process's first message is a list of these."""

    scope: Scope
    columns: tuple[str, ...]
    """Those that it cannot be called without."""
    compares: bool
    """Whether it is of the style `group`, which compares the samples of one."""


def failed(task: Task, failure: str) -> list[Outcome]:
    return [Outcome(parts={}, metrics={}, failure=failure) for _ in task.sample_indices]


def timed_out(task: Task, config: RewardConfig) -> list[Outcome]:
    return failed(task, f"no reward in reward.timeout_seconds={config.timeout_seconds}")


def total(outcomes: Sequence[Outcome], entries: Sequence[Entry]) -> Score:
    """The weighted sum of all that one sample's tasks gave, or the first reason for having none."""
    metrics = {name: value for outcome in outcomes for name, value in outcome.metrics.items()}
    by_position: dict[int, float | None] = {}
    for outcome in outcomes:
        if outcome.failure:
            return Score(reward=None, failure=outcome.failure, metrics=metrics)
        by_position |= outcome.parts
    parts = tuple(by_position[entry.position] for entry in entries)
    reward = 0.0
    for entry, part in zip(entries, parts, strict=True):
        reward += entry.weight * (part or 0.0)
    if all(part is None for part in parts):
        failure = f"{' and '.join(entry.spec for entry in entries)} returned None"
    elif not math.isfinite(reward):
        failure = f"the weighted sum of {parts} is not finite"
    else:
        return Score(reward=reward, parts=parts, metrics=metrics)
    return Score(reward=None, failure=failure, metrics=metrics)
