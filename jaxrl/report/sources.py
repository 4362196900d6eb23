"""What each training source of a mixture has contributed."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from jaxrl.report.folder import Folder, Metrics

REWARD_STEPS = 10


@dataclass(frozen=True, kw_only=True)
class Source:
    """A source's counts at the last step, and its mean reward in its first and last few steps."""

    name: str
    drawn: float
    epoch: float | None
    skipped: float | None
    first_reward: float | None
    last_reward: float | None


def sources(folder: Folder) -> list[Source]:
    steps = folder.steps
    found = []
    for name in folder.source_names:
        rewards = _values(steps, f"source/{name}/reward_mean")
        count = min(REWARD_STEPS, math.ceil(len(rewards) / 2))
        source = Source(
            name=name,
            drawn=_last(steps, f"source/{name}/drawn") or 0,
            epoch=_last(steps, f"source/{name}/epoch"),
            skipped=_last(steps, f"source/{name}/skipped"),
            first_reward=statistics.fmean(rewards[:count]) if rewards else None,
            last_reward=statistics.fmean(rewards[-count:]) if rewards else None,
        )
        found.append(source)
    return found


def shares(steps: Sequence[Metrics], names: Sequence[str]) -> list[Metrics]:
    """Each source's share of each step's draws, as `source/<name>/share`.

    A step has none if it drew nothing, or if the counts started again with other data.
    """
    rows = []
    before: Metrics = {}
    for row in steps:
        counts = {name: row[key] for name in names if (key := f"source/{name}/drawn") in row}
        drawn = {name: count - before.get(name, 0) for name, count in counts.items()}
        total = sum(drawn.values())
        if total > 0 and min(drawn.values()) >= 0:
            parts = {f"source/{name}/share": count / total for name, count in drawn.items()}
            rows.append({"step": row["step"], **parts})
        before = counts
    return rows


def _values(steps: Sequence[Metrics], name: str) -> list[float]:
    return [row[name] for row in steps if math.isfinite(row.get(name, math.nan))]


def _last(steps: Sequence[Metrics], name: str) -> float | None:
    return next(reversed(_values(steps, name)), None)
