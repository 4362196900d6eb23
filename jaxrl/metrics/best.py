"""The best of a run's evaluations, by the metric of `checkpoint.keep_best`."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

Evaluations = Iterable[Mapping[str, Any]]
"""Objects of `eval.jsonl`."""


def metric_name(metric: str) -> str:
    """The name in `eval.jsonl`, without the minus sign that asks for the lowest value."""
    return metric.removeprefix("-")


def ranked_steps(evaluations: Evaluations, metric: str) -> list[int]:
    """The steps that have the metric, the best first. Of equal ones, the earlier is the better."""
    sign = 1 if metric.startswith("-") else -1
    keys = []
    for evaluation in evaluations:
        value = evaluation.get(metric_name(metric))
        if isinstance(value, int | float) and math.isfinite(value):
            keys.append((sign * value, evaluation["step"]))
    return [step for _, step in sorted(keys)]


def best_step(evaluations: Evaluations, metric: str) -> int | None:
    return next(iter(ranked_steps(evaluations, metric)), None)
