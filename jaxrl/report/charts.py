"""Charts: where the points of some metrics lie on a pair of axes."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxrl.report.folder import Metrics

_BUCKETS = 300
_TREND_POINTS = 60
_SHARE = r".*/(pass@\d+|accuracy|share|uniform_groups|truncated|mfu|cache_use|\w*clip_fraction)"
_OF_A_REWARD = r"(eval/|(eval|source)/[^/]+/)?reward/[^/]+/.+"

Curves = Mapping[str, np.ndarray]
"""A metric's name to its rows of step and value."""


@dataclass(frozen=True)
class Line:
    """One run's curve of one metric, thinned for drawing. `run` is the run's number."""

    run: int
    name: str
    points: np.ndarray
    """Rows of step and value, and of the standard error if the metric has one."""
    trend: np.ndarray | None = None
    band: np.ndarray | None = None
    """Rows of step, low and high: the area that is shaded."""
    not_finite: int = 0

    @property
    def values(self) -> str:
        """The points as text, for the script that shows the values under the pointer."""
        return " ".join(
            ",".join([f"{step:.0f}", *(f"{x:.6g}" for x in numbers if math.isfinite(x))])
            for step, *numbers in self.points.tolist()
        )


@dataclass(frozen=True)
class Axis:
    """A chart's range along one direction, and its ticks."""

    low: float
    high: float
    ticks: list[float]

    @classmethod
    def over(cls, low: float, high: float, is_steps: bool = False) -> "Axis":
        """An axis that covers a range. Unless it counts steps, it is widened to end on ticks.

        Ticks are 1, 2 or 5 times a power of ten apart.
        """
        if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-300):
            high = max(high, 0 if low < 0 else 1)
            low = min(low, 0)
        rough = max((high - low) / 6, 1 if is_steps else 0)
        unit = 10.0 ** math.floor(math.log10(rough))
        unit *= next(factor for factor in (1, 2, 5, 10) if factor * unit >= rough * 0.999)
        first = math.floor(low / unit + 1e-9)
        last = math.ceil(high / unit - 1e-9)
        ticks = [index * unit for index in range(first, last + 1)]
        if is_steps:
            return cls(low=low, high=high, ticks=[tick for tick in ticks if low <= tick <= high])
        return cls(low=ticks[0], high=ticks[-1], ticks=ticks)

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class Chart:
    """The lines of some related metrics, for all runs, on one pair of axes."""

    title: str
    names: list[str]
    lines: list[Line]
    x: Axis
    y: Axis
    best_steps: Mapping[int, int] = field(default_factory=dict)
    """The steps to mark, by the run's number."""
    is_stacked: bool = False
    """Whether the lines' bands lie on top of one another, and are all that is drawn."""

    @property
    def is_share(self) -> bool:
        return all(map(is_share, self.names))

    def path(self, points: np.ndarray) -> str:
        """The points as an SVG polyline's `points`, in a square of side 100."""
        x = self.x.percent
        y = self.y.percent
        return " ".join(f"{x(step):g},{100 - y(value):.4g}" for step, value, *_ in points.tolist())

    def outline(self, band: np.ndarray) -> str:
        """A band as an SVG polygon's `points`: along its low edge, and back along its high one."""
        return self.path(np.concatenate([band[:, [0, 1]], band[::-1, [0, 2]]]))


def is_share(name: str) -> bool:
    """Whether a metric is shown in percent. A reward's own metric may have any scale."""
    return bool(re.fullmatch(_SHARE, name)) and not re.fullmatch(_OF_A_REWARD, name)


def stderr_name(name: str) -> str | None:
    """The name of a metric's standard error, if it is of a kind that has one."""
    found = re.fullmatch("(eval/(?:.+/)?)(?:(accuracy)|(reward)_mean)", name)
    return f"{found[1]}{found[2] or found[3]}_stderr" if found else None


def curves(rows: Sequence[Metrics]) -> Curves:
    points: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        for name, value in row.items():
            points.setdefault(name, []).append((row["step"], value))
    return {name: np.array(pairs, float) for name, pairs in points.items() if name != "step"}


def chart(
    title: str,
    names: list[str],
    runs: Sequence[Curves],
    steps: Axis,
    best_steps: Mapping[int, int],
) -> Chart:
    lines = [_line(i, name, run) for i, run in enumerate(runs) for name in names if name in run]
    drawn = [line.points if line.band is None else line.band for line in lines]
    values = np.concatenate([rows[:, 1:].ravel() for rows in drawn]).tolist() or [0]
    evaluated = {line.run for line in lines if line.name.startswith("eval/")}
    return Chart(
        title=title,
        names=names,
        lines=lines,
        x=steps,
        y=Axis.over(min(values), max(values)),
        best_steps={run: step for run, step in best_steps.items() if run in evaluated},
    )


def _line(number: int, name: str, run: Curves) -> Line:
    finite = run[name][np.isfinite(run[name][:, 1])]
    trend = None
    if len(finite) >= 3 * _TREND_POINTS:
        means = [part.mean(axis=0) for part in np.array_split(finite, _TREND_POINTS)]
        trend = np.array(means)
    points = _extremes(finite)
    band = None
    stderr = stderr_name(name)
    if stderr and stderr in run:
        by_step = dict(run[stderr].tolist())
        steps, values = points.T
        errors = np.array([by_step.get(step, math.nan) for step in steps])
        points = np.column_stack([points, errors])
        widths = np.where(np.isfinite(errors), errors, 0)
        band = np.column_stack([steps, values - widths, values + widths])
    return Line(
        run=number,
        name=name,
        points=points,
        trend=trend,
        band=band,
        not_finite=len(run[name]) - len(finite),
    )


def _extremes(points: np.ndarray) -> np.ndarray:
    """The ends, and the lowest and highest point of each stretch: so no spike is lost."""
    if len(points) <= 2 * _BUCKETS:
        return points
    kept = {0, len(points) - 1}
    values = points[:, 1]
    for part in np.array_split(np.arange(len(points)), _BUCKETS):
        kept |= {part[values[part].argmin()], part[values[part].argmax()]}
    return points[sorted(kept)]
