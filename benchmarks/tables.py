"""A comparison's results as Markdown."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from benchmarks.checks import differences, other_answers
from benchmarks.floor import Shape, step_floor
from benchmarks.job import Step
from benchmarks.markdown import spread, table
from benchmarks.peaks import Peaks
from benchmarks.results import Results, Run
from benchmarks.tools import TRAINING_PEERS
from benchmarks.workloads import HIGH_CAP, LOW_CAP, WORKLOADS, Workload

Figures = dict[str, list[float]]

_STEP, _SAMPLING, _UPDATE = "Step, s", "Sampling, s", "Update, s"
_PER_TOKEN = "Sampling, ms a token"
_COLD, _WARM = "Start to end of step 1, s", "The same, warm cache, s"
_MEMORY = "Peak memory, GiB"
_METHOD = """\
Cells are medians with their range: over the timed steps of all runs, or over runs. Step 1 is timed
only in a run of one step. A step includes rewards and logging. A ratio is of medians, column by
column; the better peer is TRL or Tunix. Compilation caches start empty, except in the warm column.
llama.cpp's times are those that it reports itself, and its start-up and memory are not compared.

Peak memory is resident memory from the start of the process to the end of its last step, plus the
peaks of its child processes (jaxrl's reward worker). jaxrl then saves a checkpoint, which the peers
do not; "at exit" is the main process alone, with that save. jaxrl skips groups whose rewards are
all equal, since their gradient is zero. The floor is for the tokens jaxrl sampled and trained."""


def problems(results: Results) -> list[str]:
    """Runs that failed, and work that differed."""
    found = [
        f"{run.workload}: {run.tool} run {run.repeat}{kind} failed: {outcome.failure}"
        for run in results.runs.values()
        for kind, outcome in (("", run.outcome), (" (warm)", run.warm))
        if outcome and outcome.failure
    ]
    for name, workload in WORKLOADS.items():
        runs = itertools.chain(*results.of(name).values())
        steps = {f"{run.tool} run {run.repeat}": run.outcome.steps for run in runs}
        found += [f"{name}: {difference}" for difference in differences(workload, steps)]
    for low, high in _cap_pairs(results):
        for step in other_answers(low.outcome.steps, high.outcome.steps):
            found.append(f"{HIGH_CAP}: run {high.repeat}, step {step}: not {LOW_CAP}'s answers")
    return found


def _cap_pairs(results: Results) -> list[tuple[Run, Run]]:
    """jaxrl's runs under the low cap and under the high one, with the same seed."""
    lows = {run.repeat: run for run in results.of(LOW_CAP).get("jaxrl", [])}
    highs = results.of(HIGH_CAP).get("jaxrl", [])
    return [(lows[high.repeat], high) for high in highs if high.repeat in lows]


def _cap_cost(pairs: Sequence[tuple[Run, Run]]) -> str:
    low = _figures(WORKLOADS[LOW_CAP], [run for run, _ in pairs])
    high = _figures(WORKLOADS[HIGH_CAP], [run for _, run in pairs])
    differ = any(other_answers(a.outcome.steps, b.outcome.steps) for a, b in pairs)
    ratios = _ratios(high, low) | {"The same answers": "no" if differ else "yes"}
    return table({LOW_CAP: _cells(low), HIGH_CAP: _cells(high), f"{HIGH_CAP} / {LOW_CAP}": ratios})


def render(results: Results) -> str:
    peaks = Peaks(*map(max, zip(*(machine.peaks for machine in results.machines), strict=True)))
    parts = [f"This machine's float32 peaks: {peaks}."]
    for name, workload in WORKLOADS.items():
        if runs := results.of(name):
            parts += [f"## {name}", _speed(workload, runs, results.machines[0].shape, peaks)]
            failed = {
                f"{run.tool} run {run.repeat}": {"Runs": run.outcome.failure}
                for run in results.runs.values()
                if run.workload == name and run.outcome.failure
            }
            parts.append(table({tool: _work(own) for tool, own in runs.items()} | failed))
    if pairs := _cap_pairs(results):
        parts += ["## The cost of a high cap", _cap_cost(pairs)]
    versions = {
        f"- {run.tool}: {', '.join(map(' '.join, run.outcome.versions.items()))}"
        for run in results.runs.values()
        if not run.outcome.failure
    }
    parts += ["## Method", _METHOD, "\n".join(sorted(versions))]
    if found := problems(results):
        parts += ["## FAILED", "\n".join(f"- {problem}" for problem in found)]
    return "\n\n".join(parts)


def _times(workload: Workload, timed: Sequence[tuple[Step, float, float, float]]) -> Figures:
    """From steps with their whole, sampling and update seconds."""
    steps, whole, sampling, update = map(list, zip(*timed, strict=True))
    if workload.trains:
        return {_STEP: whole, _SAMPLING: sampling, _UPDATE: update}
    per_token = [1000 * s / sum(step.new_tokens) for step, s in zip(steps, sampling, strict=True)]
    return {_PER_TOKEN: per_token, _SAMPLING: sampling}


def _figures(workload: Workload, runs: Sequence[Run]) -> Figures:
    timed = [
        (step, seconds, step.sample_seconds, step.update_seconds)
        for run in runs
        for step, seconds in run.outcome.timed
    ]
    figures = _times(workload, timed)
    if runs[0].tool == "llama":
        return figures
    figures[_COLD] = [run.outcome.first_step_seconds for run in runs]
    if warm := [run.warm.first_step_seconds for run in runs if run.warm and not run.warm.failure]:
        figures[_WARM] = warm
    return figures | {_MEMORY: [run.outcome.steps[-1].peak_bytes / 2**30 for run in runs]}


def _steps(runs: Sequence[Run]) -> Iterator[Step]:
    return (step for run in runs for step, _ in run.outcome.timed)


def _floors(workload: Workload, runs: Sequence[Run], shape: Shape, peaks: Peaks) -> Figures:
    floors = [(s, step_floor(shape, s, workload.samples_per_prompt, peaks)) for s in _steps(runs)]
    return _times(workload, [(s, sum(f), f.prefill + f.decode, f.update) for s, f in floors])


def _speed(
    workload: Workload, runs: Mapping[str, list[Run]], shape: Shape | None, peaks: Peaks
) -> str:
    figures = {tool: _figures(workload, own) for tool, own in runs.items()}
    rows = {tool: _cells(own) for tool, own in figures.items()}
    if ours := figures.pop("jaxrl", None):
        if peers := {tool: figures.pop(tool) for tool in TRAINING_PEERS if tool in figures}:
            rows["Better peer / jaxrl"] = {c: _ratio(c, ours[c], peers) for c in ours}
        rows |= {f"{tool} / jaxrl": _ratios(theirs, ours) for tool, theirs in figures.items()}
        if shape:
            floors = _floors(workload, runs["jaxrl"], shape, peaks)
            rows["Floor"] = _cells(floors)
            rows["jaxrl / floor"] = _ratios(ours, floors)
    return table(rows)


def _cells(figures: Figures) -> dict[str, str]:
    return {c: spread(values, 2 if c == _MEMORY else 1) for c, values in figures.items()}


def _ratios(above: Figures, below: Figures) -> dict[str, str]:
    """Of the medians, in the columns that both have."""
    columns = (column for column in above if column in below and median(below[column]))
    return {column: f"{median(above[column]) / median(below[column]):.2f}" for column in columns}


def _ratio(column: str, ours: list[float], peers: Mapping[str, Figures]) -> str:
    theirs = _COLD if column == _WARM else column
    best, tool = min((median(figures[theirs]), tool) for tool, figures in peers.items())
    return f"{best / median(ours):.2f} ({tool})"


def _work(runs: Sequence[Run]) -> dict[str, str]:
    steps = list(_steps(runs))
    trained = [sum(itertools.compress(step.new_tokens, step.trained)) for step in steps]
    return {
        "Runs": str(len(runs)),
        "Timed steps": str(len(steps)),
        "Tokens a prompt": spread([n for step in steps for n in step.prompt_tokens], 0),
        "Tokens an answer": spread([n for step in steps for n in step.new_tokens], 0),
        "Tokens generated a step": spread([sum(step.new_tokens) for step in steps], 0),
        "Of those, trained": spread(trained, 0),
        "Peak at exit, GiB": spread([run.outcome.exit_peak_bytes / 2**30 for run in runs], 2),
        "Settings": ", ".join(sorted({f"`{json.dumps(run.settings)}`" for run in runs})),
    }
