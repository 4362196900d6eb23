"""Where the steps' time went."""

import math
from collections.abc import Sequence

import numpy as np

from jaxrl.report.charts import Axis, Chart, Line
from jaxrl.report.folder import Metrics

INTERVALS = 200
_SPEED = ("perf/step_", "perf/sample_", "perf/update_", "perf/wait_", "perf/tokens_", "perf/mfu")


class Timing:
    """A run's steps, each split into parts that do not overlap.

    Steps that compiled are kept apart, as they would dwarf the others.
    """

    def __init__(self, steps: Sequence[Metrics], *, is_supervised: bool = False) -> None:
        counts = [0, *(row.get("perf/compilations", 0) for row in steps)]
        # The count starts again on a resume, so a fall is a compilation too.
        self._rows = [(row, counts[i] != counts[i + 1]) for i, row in enumerate(steps)]
        """Each step's metrics, and whether it compiled."""
        self._is_supervised = is_supervised
        self._has_waiting = any("perf/wait_seconds" in row for row in steps)
        self._usual = [
            row for row, compiled in self._rows if not compiled and "perf/update_seconds" in row
        ]

    def steps(self) -> list[Metrics]:
        """Each step's metrics, without its speeds if it compiled."""
        return [
            {name: row[name] for name in row if not name.startswith(_SPEED)} if compiled else row
            for row, compiled in self._rows
        ]

    def totals(self) -> dict[str, float]:
        """The seconds of the whole run, by part."""
        usual = [self._parts(row) for row in self._usual]
        totals = {name: sum(parts[name] for parts in usual) for name in self._parts({})}
        compiling = [self._parts(row) for row, compiled in self._rows if compiled]
        return totals | {"steps that compiled": sum(sum(parts.values()) for parts in compiling)}

    def chart(self) -> Chart | None:
        """The parts of each step on top of one another; in a long run, their means in intervals."""
        if not self._usual:
            return None
        table = np.array([[row["step"], *self._parts(row).values()] for row in self._usual])
        intervals = np.array_split(table, min(INTERVALS, len(table)))
        edges = np.array([(part[0, 0] - 0.5, part[-1, 0] + 0.5) for part in intervals])
        middles = np.array([part[len(part) // 2, 0] for part in intervals])
        means = np.array([part[:, 1:].mean(axis=0) for part in intervals])
        tops = means.cumsum(axis=1)
        names = list(self._parts({}))
        lines = []
        for name, seconds, top in zip(names, means.T, tops.T, strict=True):
            band = np.column_stack([edges.ravel(), (top - seconds).repeat(2), top.repeat(2)])
            points = np.column_stack([middles, seconds])
            lines.append(Line(run=0, name=name, points=points, band=band))
        return Chart(
            title="Seconds in a step",
            names=names,
            lines=lines,
            x=Axis.over(0, float(edges.max()), is_steps=True),
            y=Axis.over(0, float(tops.max())),
            is_stacked=True,
        )

    def _parts(self, row: Metrics) -> dict[str, float]:
        sampling = _seconds(row, "sample")
        updating = _seconds(row, "update")
        if self._is_supervised:
            return {"reading rows": sampling, "updating": updating}
        if not self._has_waiting:
            return {"sampling and rewards": sampling, "updating": updating}
        waiting = min(_seconds(row, "wait"), sampling)  # It is a part of the sampling time.
        return {
            "sampling": sampling - waiting,
            "waiting for rewards and tools": waiting,
            "updating": updating,
        }


def _seconds(row: Metrics, phase: str) -> float:
    seconds = row.get(f"perf/{phase}_seconds", 0)
    return seconds if math.isfinite(seconds) else 0
