"""A comparison's results file: one JSON object for each run, and for each reading of the peaks."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.floor import Shape
from benchmarks.job import Step
from benchmarks.launch import Outcome
from benchmarks.peaks import Peaks


@dataclass(frozen=True)
class Run:
    """One line of a results file: a tool's outcome on a workload."""

    tool: str
    workload: str
    repeat: int
    settings: dict[str, Any]
    outcome: Outcome
    warm: Outcome | None = None
    """A second process, of one step, on the compilation cache that the first one left."""


@dataclass(frozen=True)
class Machine:
    """The line of a results file that describes the machine."""

    peaks: Peaks
    shape: Shape | None
    """Of the model, so that the file alone gives the floors. None for one that has no floor."""


@dataclass
class Results:
    """A results file, which grows by a line for each run."""

    path: Path
    runs: dict[tuple[str, str, int], Run] = field(default_factory=dict)
    """By tool, workload and repeat. A later line replaces an earlier one."""
    machines: list[Machine] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Results":
        results = cls(path)
        for line in path.read_bytes().splitlines() if path.exists() else ():
            results._keep(_parse(json.loads(line)))
        return results

    def append(self, record: Run | Machine) -> None:
        with self.path.open("a") as file:
            file.write(f"{json.dumps(asdict(record))}\n")
        self._keep(record)

    def of(self, workload: str) -> dict[str, list[Run]]:
        """The runs that ended well, by tool."""
        found: dict[str, list[Run]] = {}
        for _, run in sorted(self.runs.items()):
            if run.workload == workload and not run.outcome.failure:
                found.setdefault(run.tool, []).append(run)
        return found

    def _keep(self, record: Run | Machine) -> None:
        if isinstance(record, Machine):
            self.machines.append(record)
        else:
            self.runs[record.tool, record.workload, record.repeat] = record


def _parse(fields: dict[str, Any]) -> Run | Machine:
    if "peaks" in fields:
        return Machine(Peaks(*fields["peaks"]), fields["shape"] and Shape(**fields["shape"]))
    for name in ("outcome", "warm"):
        if given := fields[name]:
            fields[name] = Outcome(**given | {"steps": [Step(**s) for s in given["steps"]]})
    return Run(**fields)
