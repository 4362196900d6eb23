"""Run jaxrl and its peers in turn on the same workloads, and print Markdown tables (Linux only).

    python -m benchmarks.compare --data gsm8k_train.jsonl --trl PYTHON --tunix PYTHON

Each PYTHON is that of an environment with the peer: `torch==2.13.0 trl==1.20.0`, or
`google-tunix==0.1.8`. The same command resumes, and tries failed runs again. The exit status is 1
if a run failed or the tools' work differed.

--llama adds llama.cpp on `short-sampling`; jaxrl's environment then needs the `gguf` package.
--baseline adds another checkout of jaxrl, run in jaxrl's environment by this checkout's driver.
`cap-256` and `cap-16384` give jaxrl the same short answers under two values of `max_new_tokens`.

--steps, --repeats and --settings take values of the form [SCOPE=]VALUE, where SCOPE is a tool, a
workload or `tool:workload`. The last that applies wins: `--steps 4 long-tail=2 trl:long-tail=1`.
"""

import argparse
import dataclasses
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import peaks, tables
from benchmarks.floor import Shape
from benchmarks.job import Job
from benchmarks.launch import Outcome, launch
from benchmarks.results import Machine, Results, Run
from benchmarks.tools import COMPILING, DRIVERS, SETTINGS, TRAINING_PEERS, can_run
from benchmarks.workloads import MODEL, WORKLOADS, read_prompts

_ON_CPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


class Scoped(NamedTuple):
    """A flag's value, with the tools and workloads that it applies to."""

    scope: set[str]
    value: Any


class Planned(NamedTuple):
    """One run to make: a tool on a workload."""

    tool: str
    python: str
    workload: str
    repeat: int
    steps: int
    settings: dict[str, Any]


def scoped(text: str) -> Scoped:
    scope, value = text.split("=", 1) if text[:1].isalpha() and "=" in text else ("", text)
    names = set(scope.split(":")) - {""}
    if unknown := names - {*DRIVERS, *WORKLOADS}:
        raise argparse.ArgumentTypeError(f"{unknown.pop()} is neither a tool nor a workload")
    return Scoped(names, json.loads(value))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, help="GSM8K's train.jsonl")
    add("--jaxrl", metavar="PYTHON", default=sys.executable, help="by default this one")
    add("--trl", metavar="PYTHON")
    add("--tunix", metavar="PYTHON")
    add("--llama", metavar="PROGRAM", help="llama.cpp's llama-batched-bench")
    add("--baseline", metavar="FOLDER", type=Path, help="another checkout of jaxrl")
    add("--tools", nargs="+", choices=DRIVERS, help="by default jaxrl and those that are given")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--repeats", nargs="+", type=scoped, default=[], help="3 by default; 0 leaves a run out")
    add(
        "--steps", nargs="+", type=scoped, default=[], help="4 by default; trl and llama may have 1"
    )
    add("--settings", nargs="+", type=scoped, default=[], help="JSON, instead of tools.py's")
    add("--no_warm", action="store_true", help="do not start `short` again on a warm cache")
    add("--model", default=MODEL, help="a folder or a hub name")
    add("--memory_gib", type=float, help="a run that needs more is ended; by default what is free")
    add("--results", type=Path, default=Path("runs/compare.jsonl"), help="logs go beside it")
    add("--redo", nargs="+", choices=DRIVERS, default=[], help="replace these tools' results")
    add("--print", action="store_true", help="print the results so far, and run nothing")
    return parser


def _choose(values: Sequence[Scoped], tool: str, workload: str, default: Any) -> Any:
    return next((v.value for v in reversed(values) if v.scope <= {tool, workload}), default)


def _python(flags: argparse.Namespace, tool: str) -> str:
    """The interpreter that runs a tool's driver."""
    owner = tool if tool in TRAINING_PEERS else "jaxrl"
    if not shutil.which(python := getattr(flags, owner) or ""):
        raise ValueError(f"--{owner} must name a Python that has it installed")
    return python


def _location(flags: argparse.Namespace, tool: str) -> dict[str, str]:
    """The settings that say where a tool is, if its interpreter does not."""
    if tool == "llama":
        if not (program := shutil.which(flags.llama or "")):
            raise ValueError("--llama must name llama.cpp's llama-batched-bench")
        return {"program": program}
    if tool == "baseline":
        if not flags.baseline or not (flags.baseline / "jaxrl" / "__init__.py").is_file():
            raise ValueError("--baseline must name a checkout of jaxrl")
        return {"checkout": str(flags.baseline.resolve())}
    return {}


def plan(flags: argparse.Namespace) -> Iterator[Planned]:
    """A workload's tools run back to back, and each repeat starts with another of them."""
    if not all(type(v.value) is int and v.value >= 0 for v in flags.repeats + flags.steps):
        raise ValueError("--repeats and --steps take whole numbers")
    if not all(isinstance(v.value, dict) for v in flags.settings):
        raise ValueError("--settings takes JSON objects")
    tools = flags.tools or [tool for tool in DRIVERS if getattr(flags, tool)]
    for repeat in range(1, max([3, *(v.value for v in flags.repeats)]) + 1):
        turn = (repeat - 1) % len(tools)
        for name in flags.workloads:
            for tool in tools[turn:] + tools[:turn]:
                if repeat > _choose(flags.repeats, tool, name, 3) or not can_run(tool, name):
                    continue
                steps, least = _choose(flags.steps, tool, name, 4), 1 + (tool in COMPILING)
                if steps < least:
                    raise ValueError(f"--steps must be at least {least} for {tool}")
                settings = _choose(flags.settings, tool, name, SETTINGS.get((tool, name), {}))
                yield Planned(
                    tool=tool,
                    python=_python(flags, tool),
                    workload=name,
                    repeat=repeat,
                    steps=steps,
                    settings=settings | _location(flags, tool),
                )


def is_done(planned: Planned, results: Results) -> bool:
    run = results.runs.get((planned.tool, planned.workload, planned.repeat))
    if run is None or run.outcome.failure or (run.warm and run.warm.failure):
        return False
    return len(run.outcome.steps) >= planned.steps and run.settings == planned.settings


def find_model(name: str) -> Path:
    """Downloaded and read once here, so that no run waits for the network or a cold disk."""
    folder = Path(name)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        patterns = ["*.json", "*.txt", "*.jinja", "model*.safetensors"]
        folder = Path(snapshot_download(name, allow_patterns=patterns))
    for file in folder.glob("*.safetensors"):
        file.read_bytes()
    return folder


def with_context(model: Path, context_tokens: int, folder: Path) -> Path:
    """Fill `folder` with links to a model's files, and a config.json with another context."""
    folder.mkdir()
    for file in model.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.resolve())
    config = json.loads((model / "config.json").read_text())
    config["max_position_embeddings"] = context_tokens
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def only_jaxrl(checkout: Path, folder: Path) -> Path:
    """Make `folder` a PYTHONPATH entry with a checkout's jaxrl, and without its benchmarks."""
    folder.mkdir()
    (folder / "jaxrl").symlink_to(checkout / "jaxrl")
    return folder


def execute(planned: Planned, job: Job, flags: argparse.Namespace) -> Run:
    tool, python, workload, repeat, _, settings = planned
    logs, limit = flags.results.with_suffix(".logs"), flags.memory_gib and flags.memory_gib * 2**30
    with tempfile.TemporaryDirectory() as cache:
        env = _ON_CPU | {"XDG_CACHE_HOME": cache} | settings.get("env", {})
        if checkout := settings.get("checkout"):
            env["PYTHONPATH"] = str(only_jaxrl(Path(checkout), Path(cache, "checkout")))
        if context := job.workload.context_tokens:
            model = with_context(Path(job.model), context, Path(cache, "model"))
            job = dataclasses.replace(job, model=str(model))
        own = {k: v for k, v in settings.items() if k not in ("env", "checkout")}
        job = dataclasses.replace(job, settings=own)

        def start(job: Job, name: str) -> Outcome:
            log = logs / f"{name}.log"
            outcome = launch(python, DRIVERS[tool], job, log, env, limit)
            cost = f"{outcome.wall_seconds:.0f} s, {outcome.cpu_seconds:.0f} CPU s"
            failure = f"; {outcome.failure}; see {log}" if outcome.failure else ""
            print(f"{name}: {cost}{failure}", file=sys.stderr)
            return outcome

        name, warm = f"{workload}-{tool}-{repeat}", None
        cold = start(job, name)
        if (tool, workload) == ("jaxrl", "short") and not cold.failure and not flags.no_warm:
            warm = start(dataclasses.replace(job, steps=1), f"{name}-warm")
    return Run(tool, workload, repeat, settings, cold, warm)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    flags = parser.parse_args(arguments)
    if not flags.print and not flags.data:
        parser.error("--data is required")
    try:
        results = Results.read(flags.results)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{flags.results} is not a results file: {error!r}")
    try:
        planned = [] if flags.print else plan(flags)
        todo = [p for p in planned if p.tool in flags.redo or not is_done(p, results)]
        prompts = [read_prompts(flags.data, WORKLOADS[p.workload], p.steps) for p in todo]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if todo:
        model = find_model(flags.model)
        config = json.loads((model / "config.json").read_text())
        shape = Shape.of(config) if Shape.describes(config) else None
        if any(machine.shape != shape for machine in results.machines):
            parser.error(f"{flags.results} holds results for another model")
        flags.results.parent.mkdir(parents=True, exist_ok=True)
        results.append(Machine(peaks.measure("float32", _ON_CPU), shape))
    for p, texts in zip(todo, prompts, strict=True):
        job = Job(WORKLOADS[p.workload], str(model), texts, p.steps, seed=p.repeat)
        results.append(execute(p, job, flags))
    if not results.runs:
        parser.error(f"{flags.results} holds no runs")
    print(tables.render(results))
    return int(bool(tables.problems(results)))


if __name__ == "__main__":
    raise SystemExit(main())
