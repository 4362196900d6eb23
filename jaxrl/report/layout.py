"""Which metrics share a chart, and in which part of the page it stands."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from jaxrl.report.charts import Axis, Chart, Curves, chart, stderr_name

REWARD_CHARTS = 24
OTHER_CHARTS = 120

# Each chart's title, and a pattern for the names of its metrics.
_MAIN = {
    "Reward": r"reward/mean|eval/reward_mean",
    "Accuracy": r"reward/pass@1|(train|eval)/accuracy",
    "pass@k": r"(reward|eval)/pass@(?!1$)\d+",
    "Length in tokens": r"length/(mean|max)|eval/length_mean",
    "Entropy": r"train/entropy",
    "Uniform groups and truncated answers": r"reward/uniform_groups|(length|eval)/truncated",
    "Loss": r"(train|eval)/loss",
    "KL": r"train/(teacher_)?kl",
    "Sampler gap": r"train/logprob_gap_max",
    "Gradient norm": r"train/grad_norm",
    "Seconds in a step": r"perf/(sample|wait|update)_seconds",
    "Tokens per second": r"perf/tokens_per_second",
}
_DPO = {
    "Margin": r"(train|eval)/margin",
    "Chosen and rejected reward": r"(train|eval)/(chosen|rejected)_reward",
    "Chosen and rejected log-probability": r"(train|eval)/(chosen|rejected)_logprob",
}
# Each chart's title, and the metric that it shows of each source, or of each evaluation set.
_BY_SOURCE = {
    "Reward by source": "reward_mean",
    "Accuracy by source": "accuracy",
    "Length by source": "length_mean",
    "Share of a step's draws": "share",
    "Epoch by source": "epoch",
    "Solved rows skipped": "skipped",
}
_BY_SET = {
    "Reward by set": "reward_mean",
    "Loss by set": "loss",
    "Margin by set": "margin",
    "Length by set": "length_mean",
}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The charts of each part of the page. No metric is in two of them."""

    main: list[Chart]
    critic: list[Chart]
    dpo: list[Chart]
    sets: list[Chart]
    sources: list[Chart]
    rewards: list[Chart]
    other: list[Chart]
    left_out: list[str]
    """The metrics for whose charts there was no room."""


def lay_out(
    runs: Sequence[Curves],
    *,
    set_names: Sequence[str],
    source_names: Sequence[str],
    best_steps: Mapping[int, int],
) -> Layout:
    """`best_steps` maps a run's number to its best step, if it has one."""
    names = {name for run in runs for name in run}
    errors = set(map(stderr_name, names))  # They are drawn around their metrics.
    free = sorted((name for name in names if name not in errors), key=_in_reading_order)
    last = max((points[:, 0].max() for run in runs for points in run.values()), default=0)
    steps = Axis.over(0, float(last), is_steps=True)
    any_set = _any_of(set_names)
    any_source = _any_of(source_names)

    def take(title_of: Callable[[str], str | None], limit: int | None = None) -> list[Chart]:
        """A chart for each title that some metrics have which are in no chart yet."""
        groups: dict[str, list[str]] = {}
        for name in free:
            if (title := title_of(name)) is not None:
                groups.setdefault(title, []).append(name)
        chosen = list(groups.items())[:limit]
        taken = {name for _, group in chosen for name in group}
        free[:] = [name for name in free if name not in taken]
        return [chart(title, group, runs, steps, best_steps) for title, group in chosen]

    def titled(rules: Mapping[str, str]) -> list[Chart]:
        return [each for title in rules for each in take(_titled(title, rules[title]))]

    def with_evaluations(rule: str, limit: int | None = None) -> list[Chart]:
        """A chart for each metric that matches, with its values in training and in each set."""
        return take(_title_in(f"(?:eval/(?:{any_set}/)?)?({rule})"), limit)

    def other_title(name: str) -> str:
        """The sets share a metric's chart, and so do the sources."""
        name = re.sub(f"^eval/{any_set}/", "eval/", name)
        return re.sub(f"^source/{any_source}/(.+)", r"\1 by source", name)

    of_sources = {title: f"source/{any_source}/{metric}" for title, metric in _BY_SOURCE.items()}
    of_one_set = {
        f"{name}: accuracy": rf"eval/{re.escape(name)}/(accuracy|pass@(?!1$)\d+)"
        for name in set_names
    }
    of_all_sets = {title: f"eval/{any_set}/{metric}" for title, metric in _BY_SET.items()}
    return Layout(
        main=titled(_MAIN),
        sets=titled(of_one_set | of_all_sets),
        sources=titled(of_sources),
        critic=with_evaluations("critic/.+"),
        dpo=titled(_DPO),
        rewards=with_evaluations("reward/[^/]+/.+", REWARD_CHARTS),
        other=take(other_title, OTHER_CHARTS),
        left_out=free,
    )


def _any_of(names: Sequence[str]) -> str:
    """A pattern for exactly these names. Without any, it matches nothing."""
    return f"(?:{'|'.join(map(re.escape, names)) or '(?!)'})"


def _titled(title: str, rule: str) -> Callable[[str], str | None]:
    return lambda name: title if re.fullmatch(rule, name) else None


def _title_in(rule: str) -> Callable[[str], str | None]:
    """The title is the part of a name that the rule's group matches."""
    return lambda name: found[1] if (found := re.fullmatch(rule, name)) else None


def _in_reading_order(name: str) -> tuple[bool, bool, int, str]:
    """Training, all evaluation sets and each one; a reward's own metrics last; 2 before 10."""
    is_evaluated = name.startswith("eval/")
    is_own = bool(re.search("(^|/)reward/[^/]+/(?!mean$)", name))
    padded = re.sub(r"\d+", lambda number: number[0].zfill(9), name)
    return is_own, is_evaluated, name.count("/") if is_evaluated else 0, padded
