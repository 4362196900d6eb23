"""jaxrl, through `jaxrl.train` and the files of its run. Settings are sections of its config."""

import hashlib
import json
import tempfile
import threading
from pathlib import Path
from typing import Any

import jaxrl
from benchmarks.job import Job, Report, Step, serve, versions
from benchmarks.memory import children_peak_bytes, own_peak_bytes
from benchmarks.workloads import LEARNING_RATE, even_length

_POLL_SECONDS = 0.05


def reward(sample: jaxrl.Sample) -> float:
    return even_length(sample.completion)


def constant(sample: jaxrl.Sample) -> float:
    """Gives no advantages, and so nothing to train on."""
    return 0.0


class Watcher(threading.Thread):
    """Notes when each line of metrics.jsonl is written, and the peak memory just before that.

    The checkpoint that closes a run is saved after the last line, so it is left out.
    """

    def __init__(self, metrics: Path) -> None:
        super().__init__(daemon=True)
        self._metrics, self._done = metrics, threading.Event()
        self.marks: list[tuple[float, int]] = []

    def run(self) -> None:
        peak, done = own_peak_bytes(), False
        while not done:
            done = self._done.wait(_POLL_SECONDS)
            now = own_peak_bytes()
            lines = self._metrics.read_bytes().count(b"\n") if self._metrics.exists() else 0
            if new := lines - len(self.marks):
                self.marks += [(self._metrics.stat().st_mtime, peak + children_peak_bytes())] * new
            peak = now

    def close(self) -> None:
        self._done.set()
        self.join()


def make_config(job: Job, rows: Path) -> dict[str, Any]:
    workload = job.workload
    config: dict[str, dict[str, Any]] = {
        "run": {"max_steps": job.steps, "seed": job.seed},
        "model": {"path": job.model, "dtype": job.dtype, "random_weights": job.random_weights},
        "data": {"train": str(rows), "shuffle": False},
        "rollout": {
            "prompts_per_step": workload.prompts_per_step,
            "samples_per_prompt": workload.samples_per_prompt,
            "max_new_tokens": workload.max_new_tokens,
            "stop_strings": workload.stop_strings,
        },
        "reward": {"functions": [f"{__file__}:{'reward' if workload.trains else 'constant'}"]},
        "optimizer": {"learning_rate": LEARNING_RATE, "max_grad_norm": None},
        "checkpoint": {"every_steps": None},
        "log": {"samples": True},
    }
    return {
        name: config.get(name, {}) | job.settings.get(name, {}) for name in config | job.settings
    }


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_steps(workdir: Path, marks: list[tuple[float, int]]) -> list[Step]:
    steps, updates = [], 0
    for metrics, (ended_at, peak) in zip(read_lines(workdir / "metrics.jsonl"), marks, strict=True):
        samples = read_lines(workdir / "samples" / f"{metrics['step']:06d}.jsonl")
        answers = json.dumps([sample["tokens"] for sample in samples])
        step = Step(
            prompt_tokens=[len(sample["prompt_tokens"]) for sample in samples],
            new_tokens=[len(sample["tokens"]) for sample in samples],
            trained=[bool(sample["advantage"]) for sample in samples],
            weights_moved=metrics["train/updates"] > updates,
            sample_seconds=metrics["perf/sample_seconds"],
            update_seconds=metrics["perf/update_seconds"],
            ended_at=ended_at,
            peak_bytes=peak,
            answers_digest=hashlib.sha256(answers.encode()).hexdigest(),
        )
        steps.append(step)
        updates = metrics["train/updates"]
    return steps


def run(job: Job) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        rows, workdir = Path(folder, "rows.jsonl"), Path(folder, "run")
        rows.write_text("".join(f"{json.dumps({'prompt': p})}\n" for p in job.prompts))
        watcher = Watcher(workdir / "metrics.jsonl")
        watcher.start()
        jaxrl.train(make_config(job, rows), workdir)
        watcher.close()
        device = json.loads((workdir / "config.json").read_text())["layout"]["device_kind"]
        source = {"from": str(Path(jaxrl.__file__).resolve().parents[1])}
        return Report(read_steps(workdir, watcher.marks), versions("jaxrl", "jax") | source, device)


if __name__ == "__main__":
    serve(run)
