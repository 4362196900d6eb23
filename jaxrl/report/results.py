"""Each evaluation set's results at the first, the best and the last evaluation."""

from dataclasses import dataclass

from jaxrl.report.charts import stderr_name
from jaxrl.report.folder import Folder

_TITLES = {"accuracy": "Accuracy", "reward_mean": "Reward", "loss": "Loss", "margin": "Margin"}


@dataclass(frozen=True, kw_only=True)
class SetResults:
    """One set's value and standard error at each of a table's steps; None where there is none."""

    name: str
    prompts: float | None
    values: list[tuple[float | None, float | None]]


@dataclass(frozen=True, kw_only=True)
class ResultTable:
    """One metric, with a column for each step and a row for each set."""

    title: str
    is_share: bool
    steps: list[float]
    sets: list[SetResults]


def result_tables(folder: Folder) -> list[ResultTable]:
    by_step = {row["step"]: row for row in folder.evaluations}
    wanted = {min(by_step, default=None), folder.best_step, max(by_step, default=None)}
    steps = sorted(step for step in by_step if step in wanted)
    rows = [by_step[step] for step in steps]
    prefixes = {name: f"eval/{name}" for name in folder.set_names}
    if len(prefixes) != 1:
        prefixes["all sets" if prefixes else "held-out set"] = "eval"
    tables = []
    for metric, title in _TITLES.items():
        sets = []
        for label, prefix in prefixes.items():
            name = f"{prefix}/{metric}"
            having = [row for row in rows if name in row]
            if having:
                values = [(row.get(name), row.get(stderr_name(name) or "")) for row in rows]
                prompts = having[-1].get(f"{prefix}/prompts")
                sets.append(SetResults(name=label, prompts=prompts, values=values))
        if sets:
            is_share = metric == "accuracy"
            tables.append(ResultTable(title=title, is_share=is_share, steps=steps, sets=sets))
    return tables
