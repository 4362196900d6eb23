"""Which checkpoint is a run's best, by the evaluations in its workdir."""

import json
from collections.abc import Mapping
from typing import Any

from jaxrl.checkpoint.folders import finished_steps
from jaxrl.checkpoint.manager import read_notes
from jaxrl.errors import InputError, suggest
from jaxrl.metrics.best import metric_name, ranked_steps
from jaxrl.run.history import read_step_lines
from jaxrl.storage.failures import explaining
from jaxrl.storage.paths import Location

Evaluations = dict[int, Mapping[str, Any]]
"""The objects of `eval.jsonl`, by step."""

BEST_NOTE = "best_evaluation"
"""A checkpoint's copy of the best evaluation, by which a loss of `eval.jsonl` loses no weights."""


def read_evaluations(workdir: Location, last_step: int) -> Evaluations:
    """The evaluations up to the step of a checkpoint. A resume would drop any later one."""
    lines = read_step_lines(workdir / "eval.jsonl", last_step).by_step
    return {step: json.loads(line) for step, line in lines.items()}


def noted_best(workdir: Location, step: int) -> Evaluations:
    noted = read_notes(workdir, step).get(BEST_NOTE)
    return {noted["step"]: noted} if noted else {}


def find_best_step(workdir: Location, newest_step: int, metric: str | None) -> int:
    """The step that `--step=best` stands for. It is an error if that was not kept."""
    if not metric:
        raise InputError(
            f"--step=best needs a metric, and the run in {workdir} has no checkpoint.keep_best. "
            "Name one, as in --config.checkpoint.keep_best=eval/accuracy."
        )
    with explaining(f"Cannot read {workdir}"):
        evaluations = noted_best(workdir, newest_step) | read_evaluations(workdir, newest_step)
        kept = finished_steps(workdir)
    name = metric_name(metric)
    ranked = ranked_steps(evaluations.values(), metric)
    if not ranked:
        known = {key for evaluation in evaluations.values() for key in evaluation}
        raise InputError(
            f"--step=best: no evaluation in {workdir} has {name}.{suggest(name, known)}"
        )
    if ranked[0] not in kept:
        best_kept = next((f" Of those, {step} is the best." for step in ranked if step in kept), "")
        raise InputError(
            f"--step=best: {name} was best at step {ranked[0]}, which was not kept. The steps in "
            f"{workdir} are {', '.join(map(str, kept))}.{best_kept}"
        )
    return ranked[0]
