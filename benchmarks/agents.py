"""Measure runs with agents, each in a fresh process on the CPU, and print a Markdown table.

    python -m benchmarks.agents waiting
    python -m benchmarks.agents crowd
    python -m benchmarks.agents rewriting --model HuggingFaceTB/SmolLM2-135M-Instruct --baseline DIR

`waiting`    32 episodes of 8 turns, with tool times spread 30 to 1, in lockstep and eager.
`crowd`      The peak memory of 2,000 episodes at once, with and without the endpoint.
`rewriting`  A step whose template drops earlier replies: 2 groups of 4, a prompt of 300 tokens,
             8 turns of 16 and tool results of 50. --baseline adds another checkout of jaxrl.

The model is the tiny example with random weights, unless --model names another. The exit status is
1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.compare import find_model, only_jaxrl, with_context
from benchmarks.drivers import jaxrl_agents
from benchmarks.drivers.jaxrl_grpo import read_lines
from benchmarks.launch import environment
from benchmarks.markdown import spread, table

_TINY_MODEL = Path(__file__).parents[1] / "jaxrl" / "examples" / "reverse"
_CONTEXT_TOKENS = 1024
_KEEPING = (
    "{% for m in messages %}{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '=' }}{% endfor %}"
)
_DROPPING = "{% for m in messages if m.role != 'assistant' %}{{ m.content }}={% endfor %}"
_MOST_OVER_SLOWEST = 1.15
_MOST_GIB = 2
_LEAST_GAIN = 3

Rows = dict[str, dict[str, str]]


@dataclass(frozen=True, kw_only=True)
class Episodes:
    """The work of one run."""

    groups: int
    group_size: int
    turns: int
    prompt_tokens: int
    result_tokens: int
    longest_tool_seconds: float = 0.0
    template: str = _KEEPING
    agent: str = "direct"
    settings: dict[str, Any] = field(default_factory=dict)
    """Further ones of the `rollout` section."""

    def row(self, number: int) -> dict[str, Any]:
        return {
            "prompt": jaxrl_agents.digits(self.prompt_tokens, str(number)),
            "turns": self.turns,
            "result_tokens": self.result_tokens,
            "longest_tool_seconds": self.longest_tool_seconds,
        }


class Measured(NamedTuple):
    """A run's records. The lists have an entry for each step but the first, which compiles."""

    metrics: list[dict[str, float]]
    samples: list[list[dict[str, Any]]]
    peak_bytes: int

    def column(self, name: str) -> list[float]:
        return [step[name] for step in self.metrics if name in step]


def measure(work: Episodes, flags: argparse.Namespace, checkout: Path | None = None) -> Measured:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = find_model(flags.model) if flags.model else _TINY_MODEL
        model = with_context(source, _CONTEXT_TOKENS, folder / "model")
        (model / "chat_template.jinja").unlink(missing_ok=True)  # It may link to the model's own.
        (model / "chat_template.jinja").write_text(work.template)
        rows = (json.dumps(work.row(number)) for number in range(flags.steps * work.groups))
        (folder / "rows.jsonl").write_text("\n".join(rows))
        rollout = {
            "agent": f"{jaxrl_agents.__name__}:{work.agent}",
            "endpoint": work.agent != "direct",
            "prompts_per_step": work.groups,
            "samples_per_prompt": work.group_size,
            "max_new_tokens": 16,
            "max_context_tokens": work.prompt_tokens + work.turns * (work.result_tokens + 20),
        }
        config = {
            "model": {"path": str(model), "random_weights": not flags.model},
            "data": {"train": str(folder / "rows.jsonl")},
            "rollout": rollout | work.settings,
            "log": {"samples": True},
        }
        (folder / "config.json").write_text(json.dumps(config))
        variables = {"JAX_PLATFORMS": "cpu", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        if checkout:
            variables["PYTHONPATH"] = str(only_jaxrl(checkout.resolve(), folder / "checkout"))
        command = [sys.executable, "-P", "-m", jaxrl_agents.__name__, name]
        subprocess.run(command, env=environment(variables), check=True)
        return Measured(
            metrics=read_lines(folder / "run" / "metrics.jsonl")[1:],
            samples=[read_lines(file) for file in sorted(folder.glob("run/samples/0*"))[1:]],
            peak_bytes=int((folder / "peak_bytes").read_text()),
        )


def waiting(flags: argparse.Namespace) -> tuple[Rows, bool]:
    """An episode's own time is taken to be its tools' alone, which is less."""
    work = Episodes(
        groups=4,
        group_size=8,
        turns=8,
        prompt_tokens=20,
        result_tokens=10,
        longest_tool_seconds=flags.longest_tool_seconds,
    )
    runs = {
        "Lockstep": measure(work, flags),
        "Eager": measure(replace(work, settings={"eager_turns": True}), flags),
    }
    slowest = [
        max(sum(jaxrl_agents.tool_seconds(work.row(0), sample["sample_index"])) for sample in step)
        for step in runs["Lockstep"].samples
    ]
    tokens = {
        name: [[sample["tokens"] for sample in step] for step in run.samples]
        for name, run in runs.items()
    }
    rows = {}
    ratios = {}
    for name, run in runs.items():
        seconds = run.column("perf/sample_seconds")
        ratios[name] = [taken / least for taken, least in zip(seconds, slowest, strict=True)]
        rows[name] = {
            "Collection, s": spread(seconds, 2),
            "Sampler idle, s": spread(run.column("perf/wait_seconds"), 2),
            "Over the slowest episode's tools": spread(ratios[name], 2),
            "Lockstep's tokens": "yes" if tokens[name] == tokens["Lockstep"] else "no",
        }
    is_fast = statistics.median(ratios["Eager"]) <= _MOST_OVER_SLOWEST
    return rows, is_fast and tokens["Eager"] == tokens["Lockstep"]


def crowd(flags: argparse.Namespace) -> tuple[Rows, bool]:
    """In lockstep, all agents are alive and have a request open when a turn's sampling starts."""
    work = Episodes(groups=250, group_size=8, turns=2, prompt_tokens=20, result_tokens=10)
    runs = {agent: measure(replace(work, agent=agent), flags) for agent in flags.agents}
    rows = {
        agent: {
            "Peak memory, GiB": f"{run.peak_bytes / 2**30:.2f}",
            "Collection, s": spread(run.column("perf/sample_seconds")),
            "Unscored": str(sum(run.column("reward/unscored"))),
        }
        for agent, run in runs.items()
    }
    fits = all(run.peak_bytes <= _MOST_GIB * 2**30 for run in runs.values())
    return rows, fits and not any(sum(run.column("reward/unscored")) for run in runs.values())


def rewriting(flags: argparse.Namespace) -> tuple[Rows, bool]:
    work = Episodes(
        groups=2, group_size=4, turns=8, prompt_tokens=300, result_tokens=50, template=_DROPPING
    )
    runs = {"This checkout": measure(work, flags)}
    if flags.baseline:
        runs["Baseline"] = measure(work, flags, flags.baseline)
    seconds = [statistics.median(run.column("perf/step_seconds")) for run in runs.values()]
    rows = {}
    for (name, run), own_seconds in zip(runs.items(), seconds, strict=True):
        episodes = [sample["turns"] for step in run.samples for sample in step]
        replies = [len(turn["tokens"]) for turns in episodes for turn in turns]
        rows[name] = {
            "Step, s": spread(run.column("perf/step_seconds"), 2),
            "Sampling, s": spread(run.column("perf/sample_seconds"), 2),
            "Update, s": spread(run.column("perf/update_seconds"), 2),
            "Over this checkout": f"{own_seconds / seconds[0]:.2f}",
            "Mean reply": f"{statistics.mean(replies):.1f}",
            "Last prompt": spread([len(turns[-1]["prompt_tokens"]) for turns in episodes], 0),
            "Prefilled": spread(run.column("perf/prefill_tokens"), 0),
            "Trained": spread(run.column("perf/train_tokens"), 0),
        }
    return rows, not flags.baseline or seconds[1] >= _LEAST_GAIN * seconds[0]


def main(arguments: Sequence[str] | None = None) -> int:
    benchmarks = {function.__name__: function for function in (waiting, crowd, rewriting)}
    agents = ["direct", "by_urllib", "by_openai"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("benchmark", choices=benchmarks)
    add("--model", help="a folder or a hub name")
    add("--steps", type=int, default=4, help="of each run; the first is not timed")
    add("--longest_tool_seconds", type=float, default=3, help="for `waiting`")
    add("--baseline", metavar="FOLDER", type=Path, help="for `rewriting`")
    add("--agents", nargs="+", choices=agents, default=agents, help="for `crowd`")
    flags = parser.parse_args(arguments)
    if flags.steps < 2:
        parser.error("--steps must be at least 2")
    if flags.baseline and not (flags.baseline / "jaxrl" / "__init__.py").is_file():
        parser.error("--baseline must name a checkout of jaxrl")
    rows, meets_target = benchmarks[flags.benchmark](flags)
    print(table(rows))
    return int(not meets_target)


if __name__ == "__main__":
    raise SystemExit(main())
