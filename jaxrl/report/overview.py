"""What a report says of one run, beside its curves."""

import math
from dataclasses import dataclass

from jaxrl.metrics.diagnosis import SOLVED, Diagnosis
from jaxrl.report.charts import Curves, curves
from jaxrl.report.excerpts import read_excerpts
from jaxrl.report.folder import Folder

_LEDGER = ("trained", "filtered", "failed", "pending")
_SPEED = ("perf/step_", "perf/sample_", "perf/update_", "perf/tokens_", "perf/mfu")


@dataclass
class Finding:
    """A warning of `Diagnosis`, and the steps at which it held."""

    text: str
    first_step: float
    last_step: float = 0
    steps: int = 0

    @property
    def is_good(self) -> bool:
        return self.text == SOLVED


class Overview:
    """One run, as the report's template reads it."""

    def __init__(self, name: str, folder: Folder) -> None:
        self.name = name
        self.folder = folder
        self.settings = folder.settings
        self.step = folder.steps[-1]["step"] if folder.steps else 0
        self.excerpts, self.sample_files = read_excerpts(folder.path)
        counts = [0, *(row.get("perf/compilations", 0) for row in folder.steps)]
        # The count starts again on a resume, so a fall is a compilation too.
        self._rows = [(row, counts[i] != counts[i + 1]) for i, row in enumerate(folder.steps)]
        """Each step's metrics, and whether it compiled."""

    def curves(self) -> Curves:
        """All curves, without the speed of steps that compiled, which would dwarf the others."""
        rows = [
            {name: row[name] for name in row if not name.startswith(_SPEED)} if compiled else row
            for row, compiled in self._rows
        ]
        return curves(rows + self.folder.evaluations)

    def findings(self) -> list[Finding]:
        dtype = "float32" if self.settings.get("model.dtype") == "float32" else "bfloat16"
        diagnosis = Diagnosis(dtype, self.settings.get("algorithm.advantage"))
        found: dict[str, Finding] = {}
        for row in self.folder.steps:
            for text in diagnosis.observe(row):
                finding = found.setdefault(text, Finding(text=text, first_step=row["step"]))
                finding.last_step = row["step"]
                finding.steps += 1
        return list(found.values())

    def headlines(self) -> list[tuple[str, float, float, bool]]:
        """The main results, each as a label, first value, last value and whether it is a share."""
        steps = self.folder.steps
        evaluations = self.folder.evaluations
        wanted = [
            ("held-out accuracy", evaluations, "eval/accuracy", True),
            ("held-out loss", evaluations, "eval/loss", False),
            ("reward", steps, "reward/mean", False),
        ]
        if not any("reward/mean" in row for row in steps):
            wanted.append(("loss", steps, "train/loss", False))
        headlines = []
        for label, rows, name, is_share in wanted:
            values = [row[name] for row in rows if name in row]
            if values:
                headlines.append((label, values[0], values[-1], is_share))
        return headlines

    def seconds(self) -> dict[str, float]:
        """Where the steps' time went."""
        spent = dict.fromkeys(("sampling and rewards", "updating", "steps that compiled"), 0.0)
        for row, compiled in self._rows:
            for part, name in (("sampling and rewards", "sample"), ("updating", "update")):
                seconds = row.get(f"perf/{name}_seconds", 0)
                if math.isfinite(seconds):
                    spent["steps that compiled" if compiled else part] += seconds
        return spent

    def ledger(self) -> dict[str, float]:
        """The drawn groups by outcome. A summary also counts those after the last step."""
        latest = self.folder.summary or (self.folder.steps[-1] if self.folder.steps else {})
        return {name: latest.get(f"data/{name}") or 0 for name in _LEDGER}
