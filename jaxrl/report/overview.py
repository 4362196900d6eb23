"""What a report says of one run, beside its curves."""

import re
from dataclasses import dataclass

from jaxrl.metrics.diagnosis import SOLVED, Diagnosis
from jaxrl.report.answers import Comparison
from jaxrl.report.charts import Curves, curves, is_share
from jaxrl.report.excerpts import read_excerpts
from jaxrl.report.folder import Folder
from jaxrl.report.results import result_tables
from jaxrl.report.sources import shares, sources
from jaxrl.report.timing import Timing

_LEDGER = ("trained", "filtered", "failed", "pending")
_OF_THE_SAMPLER = re.compile(
    r".*/truncated|perf/(wait_seconds|cache_use|decode_\w+|prefill_tokens|preemptions)"
)
"""A supervised run records these metrics too, always as 0."""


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
        self.comparison = Comparison(folder)
        self.results = result_tables(folder)
        self.sources = sources(folder)
        self.timing = Timing(folder.steps, is_supervised=folder.is_supervised)

    def curves(self) -> Curves:
        drawn = shares(self.folder.steps, self.folder.source_names)
        found = curves(self.timing.steps() + drawn + self.folder.evaluations)
        if self.folder.is_supervised:
            return {name: found[name] for name in found if not _OF_THE_SAMPLER.fullmatch(name)}
        return found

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
            ("held-out accuracy", evaluations, "eval/accuracy"),
            ("held-out loss", evaluations, "eval/loss"),
            ("reward", steps, "reward/mean"),
        ]
        if not any("reward/mean" in row for row in steps):
            wanted.append(("loss", steps, "train/loss"))
        headlines = []
        for label, rows, name in wanted:
            values = [row[name] for row in rows if name in row]
            if values:
                headlines.append((label, values[0], values[-1], is_share(name)))
        return headlines

    def best(self) -> tuple[str, float, bool] | None:
        """The metric that chose the best step, its value there, and whether it is a share."""
        name = (self.folder.best_metric or "").removeprefix("-")
        for row in self.folder.evaluations:
            if row["step"] == self.folder.best_step and name in row:
                return name, row[name], is_share(name)
        return None

    def ledger(self) -> dict[str, float]:
        """The drawn groups by outcome. A summary also counts those after the last step."""
        latest = self.folder.summary or (self.folder.steps[-1] if self.folder.steps else {})
        return {name: latest.get(f"data/{name}") or 0 for name in _LEDGER}
