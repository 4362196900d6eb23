"""Train the quickstart task with each preset on three seeds, and print a Markdown table.

    python -m benchmarks.presets [--workdir DIR] [PRESET ...]

`distill` learns from the `grpo` run of its seed. The same command resumes.
"""

import argparse
from pathlib import Path
from typing import Any

import jaxrl
from benchmarks.drivers.jaxrl_grpo import read_lines
from benchmarks.markdown import table
from jaxrl.config.presets import PRESETS
from jaxrl.run.checks import NothingPassed

_QUICKSTART = str(Path(__file__).parents[1] / "configs/quickstart.py")
_SEEDS = 0, 1, 2


def evaluations(name: str, seed: int, folder: Path) -> list[dict[str, Any]]:
    """On the held-out rows, before training and after."""
    settings: dict[str, Any] = {"algorithm.name": name, "run.seed": seed, "eval.every_steps": None}
    if name in ("dr_grpo", "rloo"):  # their advantages are not scaled up to a deviation of 1
        settings["algorithm.entropy_weight"] = 0.02
    if name == "distill":
        evaluations("grpo", seed, folder)
        settings["algorithm.teacher_path"] = str(folder / f"grpo-{seed}")
        settings |= {"algorithm.entropy_weight": 0.0, "run.seed": seed + len(_SEEDS)}
    workdir = folder / f"{name}-{seed}"
    if not (workdir / "summary.json").exists():
        try:
            jaxrl.train(jaxrl.load_config(_QUICKSTART, settings), workdir)
        except NothingPassed:  # dynamic sampling finds no mixed group once the task is solved
            settings["run.max_steps"] = len(read_lines(workdir / "metrics.jsonl"))
            jaxrl.train(jaxrl.load_config(_QUICKSTART, settings), workdir)
    return read_lines(workdir / "eval.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=[name for name in PRESETS if name != "sft"])
    parser.add_argument("--workdir", type=Path, default=Path("runs/presets"))
    flags, rows = parser.parse_args(), {}
    for name in flags.presets:
        before, after = zip(*(evaluations(name, s, flags.workdir) for s in _SEEDS), strict=True)
        cells = {"Before, at most": f"{max(record['eval/accuracy'] for record in before):.1%}"}
        for seed, record in zip(_SEEDS, after, strict=True):
            cells[f"Seed {seed}"] = f"{record['eval/accuracy']:.1%} at step {record['step']}"
        rows[f"`{name}`"] = cells
    print(table(rows))


if __name__ == "__main__":
    main()
