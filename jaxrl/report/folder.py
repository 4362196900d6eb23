"""Reads a run's folder without taking its lease. The run may be writing meanwhile."""

import functools
import math
import re
from dataclasses import dataclass
from typing import Any

from jaxrl.errors import InputError
from jaxrl.metrics.best import best_step
from jaxrl.report.lines import records
from jaxrl.storage.paths import Location, read_json, read_or_nothing

NEWEST_FORMAT = 1

Metrics = dict[str, float]


@dataclass(frozen=True)
class Folder:
    """A run's config, summary and metrics. A value stored as null (not finite) is NaN here."""

    path: Location
    config: dict[str, Any]
    summary: dict[str, Any]
    steps: list[Metrics]
    evaluations: list[Metrics]

    @classmethod
    def read(cls, path: Location) -> "Folder":
        config = read_json(path / "config.json")
        if "format_version" not in config:
            raise InputError(
                f"{path} is not a jaxrl run: it has no config.json with a format_version. "
                "A new run writes that once its model is loaded."
            )
        version = config.pop("format_version")
        if version not in range(1, NEWEST_FORMAT + 1):
            raise InputError(
                f"{path} has the format version {version!r}, and this jaxrl reads {NEWEST_FORMAT}. "
                "Upgrade jaxrl."
            )
        # The summary first: it is written last, so with it the records are complete.
        summary = read_json(path / "summary.json")
        steps = _metrics(path / "metrics.jsonl")
        evaluations = _metrics(path / "eval.jsonl")
        return cls(path=path, config=config, summary=summary, steps=steps, evaluations=evaluations)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings by dotted name, with the library versions and the device layout."""
        sections = {name: part for name, part in self.config.items() if isinstance(part, dict)}
        return {f"{name}.{key}": part[key] for name, part in sections.items() for key in part}

    @property
    def is_supervised(self) -> bool:
        """Whether the responses come from the data, so that nothing is sampled or scored."""
        return self.settings.get("algorithm.name") in ("sft", "dpo")

    @property
    def is_pairwise(self) -> bool:
        """Whether each group is a chosen and a rejected response."""
        return self.settings.get("algorithm.name") == "dpo"

    @functools.cached_property
    def set_names(self) -> list[str]:
        """The named evaluation sets."""
        return self._names("data.eval", self.evaluations, "eval/([^/]+)/prompts")

    @functools.cached_property
    def source_names(self) -> list[str]:
        """The named training sources."""
        return self._names("data.train", self.steps, "source/([^/]+)/drawn")

    @property
    def best_metric(self) -> str | None:
        """The setting `checkpoint.keep_best`."""
        metric = self.settings.get("checkpoint.keep_best")
        return metric if isinstance(metric, str) else None

    @functools.cached_property
    def best_step(self) -> int | None:
        return best_step(self.evaluations, self.best_metric) if self.best_metric else None

    def _names(self, setting: str, rows: list[Metrics], rule: str) -> list[str]:
        """The keys of a setting, then the names that a resume has left only in the metrics."""
        configured = self.settings.get(setting)
        names = list(configured) if isinstance(configured, dict) else []
        for metric in sorted(set().union(*rows)):
            found = re.fullmatch(rule, metric)
            if found and found[1] not in names:
                names.append(found[1])
        return names


def _metrics(path: Location) -> list[Metrics]:
    return [
        {
            name: math.nan if value is None else value
            for name, value in record.items()
            if isinstance(value, int | float | None)
        }
        for record in records(path, read_or_nothing(path).splitlines(keepends=True), "step")
    ]
