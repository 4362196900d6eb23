"""Which metrics share a chart, and where their points lie in it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxrl.report.folder import Metrics

_BUCKETS = 300
_TREND_POINTS = 60
_EVAL = r"eval/(.+/)?"
_MAIN = {
    "Reward": rf"reward/mean|{_EVAL}reward_mean",
    "Accuracy": rf"reward/pass@1|{_EVAL}accuracy",
    "pass@k": rf"(reward/|{_EVAL})pass@(?!1$)\d+",
    "Length in tokens": rf"length/(mean|max)|{_EVAL}length_mean",
    "Entropy": r"train/entropy",
    "Uniform groups and truncated answers": r"reward/uniform_groups|length/truncated",
    "Loss": rf"train/loss|{_EVAL}loss",
    "KL": r"train/(teacher_)?kl",
    "Sampler gap": r"train/logprob_gap_max",
    "Gradient norm": r"train/grad_norm",
    "Seconds in a step": r"perf/(sample|update)_seconds",
    "Tokens per second": r"perf/tokens_per_second",
}
"""Each main chart's title, and a pattern for the names of its metrics."""
_SHARE = r".*/(pass@\d+|accuracy|uniform_groups|truncated|mfu|cache_use|\w*clip_fraction)"

Curves = Mapping[str, np.ndarray]
"""A metric's name to its rows of step and value."""


@dataclass(frozen=True)
class Line:
    """One run's curve of one metric, thinned for drawing. `run` is the run's number."""

    run: int
    name: str
    points: np.ndarray
    trend: np.ndarray | None
    not_finite: int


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

    @property
    def is_share(self) -> bool:
        return all(re.fullmatch(_SHARE, name) for name in self.names)

    def path(self, points: np.ndarray) -> str:
        """The points as an SVG polyline's `points`, in a square of side 100."""
        x = self.x.percent
        y = self.y.percent
        return " ".join(f"{x(step):g},{100 - y(value):.4g}" for step, value in points.tolist())


def curves(rows: Sequence[Metrics]) -> Curves:
    points: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        for name, value in row.items():
            points.setdefault(name, []).append((row["step"], value))
    return {name: np.array(pairs, float) for name, pairs in points.items() if name != "step"}


def charts(runs: Sequence[Curves]) -> tuple[list[Chart], list[Chart]]:
    """The main charts, and a chart for each metric that is in none of them."""
    names = sorted({name for run in runs for name in run}, key=_in_reading_order)
    last = max((points[:, 0].max() for run in runs for points in run.values()), default=0)
    steps = Axis.over(0, float(last), is_steps=True)
    main = {title: [n for n in names if re.fullmatch(rule, n)] for title, rule in _MAIN.items()}
    shown = {name for chosen in main.values() for name in chosen}
    return (
        [_chart(title, chosen, runs, steps) for title, chosen in main.items() if chosen],
        [_chart(name, [name], runs, steps) for name in names if name not in shown],
    )


def _in_reading_order(name: str) -> tuple[bool, str]:
    return name.startswith("eval/"), re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _chart(title: str, names: list[str], runs: Sequence[Curves], steps: Axis) -> Chart:
    lines = [
        _line(i, name, run[name]) for i, run in enumerate(runs) for name in names if name in run
    ]
    values = np.concatenate([line.points[:, 1] for line in lines]).tolist() or [0]
    return Chart(
        title=title, names=names, lines=lines, x=steps, y=Axis.over(min(values), max(values))
    )


def _line(run: int, name: str, points: np.ndarray) -> Line:
    finite = points[np.isfinite(points[:, 1])]
    trend = None
    if len(finite) >= 3 * _TREND_POINTS:
        means = [part.mean(axis=0) for part in np.array_split(finite, _TREND_POINTS)]
        trend = np.array(means)
    return Line(
        run=run,
        name=name,
        points=_extremes(finite),
        trend=trend,
        not_finite=len(points) - len(finite),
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
