"""Run folders that no training wrote."""

import json
import re
import shutil

from jaxrl.cli import main
from tests.helpers import ROOT

STORED = ROOT / "tests/stored/format1/run"


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def sample(draw=0, **changes):
    stored = json.loads((STORED / "samples/000001.jsonl").read_text().splitlines()[0])
    return stored | {"draw_index": draw} | changes


def turn(**texts):
    return {"prompt_tokens": [1, 2, 3], "tokens": [4, 5], **texts}


def run(path, steps=(), samples=(), **sections):
    """An unfinished one. `samples` has a list for each step; `sections` change the settings."""
    (path / "samples").mkdir(parents=True)
    config = json.loads((STORED / "config.json").read_text())
    config |= {name: config[name] | changes for name, changes in sections.items()}
    (path / "config.json").write_text(json.dumps(config))
    numbered = ({"step": step, **metrics} for step, metrics in enumerate(steps, start=1))
    (path / "metrics.jsonl").write_text(lines(numbered))
    for step, records in enumerate(samples, start=1):
        (path / f"samples/{step:06d}.jsonl").write_text(lines(records))
    return path


def answer(source, row, correct=False, **changes):
    """A sample of an evaluation."""
    scored = {"reward": float(correct), "advantage": None, "status": "evaluated"}
    return sample(row, source=source, row_index=row, correct=correct, **(scored | changes))


def evaluations(path, metrics=(), answers=()):
    """Add them to a run. Both arguments are maps from steps."""
    rows = ({"step": step, **row} for step, row in dict(metrics).items())
    (path / "eval.jsonl").write_text(lines(rows))
    (path / "eval_samples").mkdir()
    for step, records in dict(answers).items():
        (path / f"eval_samples/{step:06d}.jsonl").write_text(lines(records))
    return path


def sets(*names):
    """The `data` section of a run with these evaluation sets."""
    return {"eval": {name: ["rows.jsonl"] for name in names}}


def stored_run(path):
    return shutil.copytree(STORED, path, ignore=shutil.ignore_patterns("checkpoints"))


def report(*workdirs):
    assert main.run(["report", *(f"--workdir={workdir}" for workdir in workdirs)]) == 0
    return workdirs[0] / "report.html"


def words(page):
    return " ".join(re.sub(r"<[^>]*>", " ", page.read_text()).split())
