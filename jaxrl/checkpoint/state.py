"""What a checkpoint holds beside its arrays. `format_v1.py` has the keys that store them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxrl.config.schema import Config

Fingerprint = dict[str, Any]
"""What a model is, wherever its files lie: a map from each trait's name to a JSON value."""
PARTS = "parts"
"""The trait that holds the parts which most models lack. A part that is absent there is lacking."""


@dataclass(frozen=True, kw_only=True)
class TrainerState:
    """A trainer's counters, and what its arrays belong to."""

    updates: int
    skipped_updates: int
    optimizer: str
    """Which optimizer's state is stored. It is empty for AdamW."""
    model: Fingerprint


@dataclass(frozen=True, kw_only=True)
class CriticState:
    """The counters of a run's critic."""

    trainer: TrainerState
    steps: int
    """The steps that it has been trained in. A resume may have added it to the run."""


@dataclass(frozen=True, kw_only=True)
class HubCommit:
    """The commit that a revision of a model on the hub stood for when it was first asked for."""

    name: str
    revision: str
    commit: str

    def answers(self, name: str, revision: str | None) -> bool:
        """Whether these settings ask for this commit. With no revision, any of the model's does."""
        return name == self.name and (revision or self.revision) in (self.revision, self.commit)


@dataclass(frozen=True, kw_only=True)
class RunIdentity:
    """What is settled when a run first starts."""

    date: str
    """The day that chat templates see."""
    planned_updates: int
    """The default length of the learning-rate schedule."""
    data_rows: int
    data_fingerprint: str
    hub_commit: HubCommit | None = None
    """The commit of the model, if that came from the hub."""
    teacher_hub_commit: HubCommit | None = None
    critic_hub_commit: HubCommit | None = None


@dataclass(frozen=True, kw_only=True)
class RunState:
    """A run between two steps."""

    step: int
    trainer: TrainerState
    config: Config
    """The settings as the user gave them, before any preset."""
    identity: RunIdentity
    scoring_digest: str
    """A digest of the code of the rewards or the agent, and of the group filter."""
    teacher: Fingerprint | None
    collector: Mapping[str, Any]
    """The collector's state as it is stored. Decoding it takes the run's data."""
    carried_arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The routes and sampling masks of the collector's samples, by the item that stores each."""
    agent_rewards_digest: str | None = None
    """With an agent, a digest of the code that `episode.score` would run, if that is known."""
    critic: CriticState | None = None


def model_differences(before: Fingerprint, after: Fingerprint) -> list[str]:
    """A line for each trait that differs. A trait that `after` has not looked at is skipped."""
    pairs = {name: (old, after.get(name, old)) for name, old in before.items() if name != PARTS}
    old_parts = before.get(PARTS, {})
    new_parts = after.get(PARTS, {})
    pairs |= {name: (old_parts.get(name), new_parts.get(name)) for name in old_parts | new_parts}
    lines = []
    for name, (old, new) in pairs.items():
        if new != old:
            detail = "" if isinstance(old, str) else f" ({old} -> {new})"
            lines.append(f"model.path: other {name}{detail}")
    return lines
