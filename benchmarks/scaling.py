"""How time, host work and memory grow with a step's size and a run's length (Linux only).

    python -m benchmarks.scaling

It trains the tiny example model, so that the host's share is as large as it can be.
"""

import json
import multiprocessing
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jaxrl
from benchmarks.drivers.jaxrl_grpo import read_lines
from benchmarks.markdown import table
from benchmarks.memory import read_field

_SIZES, _LONG_RUN = (32, 320, 2048), 200


class Measured(NamedTuple):
    """The metrics of one run, with the host's time."""

    steps: list[dict[str, Any]]
    host_seconds: list[float]
    """The CPU time of the loop's thread, at the end of each step."""
    resident_bytes: list[int]
    layout: dict[str, Any]


def measure(prompts: int, steps: int) -> Measured:
    generator = random.Random(0)
    rows = [{"prompt": "7" * generator.randint(1, 60)} for _ in range(1000)]
    config = {
        "run": {"max_steps": steps},
        "model": {"path": "example:reverse", "random_weights": True},
        "data": {"train": rows},
        "rollout": {"prompts_per_step": prompts, "max_new_tokens": 32},
        "reward": {"functions": ["benchmarks.drivers.jaxrl_grpo:reward"]},
        "checkpoint": {"every_steps": None},
    }
    clock = time.pthread_getcpuclockid(threading.get_ident())
    host: list[float] = []
    resident: list[int] = []

    def watch(metrics: Path) -> None:
        while len(host) < steps:
            time.sleep(0.01)
            new = metrics.read_bytes().count(b"\n") - len(host) if metrics.exists() else 0
            host.extend([time.clock_gettime(clock)] * new)
            resident.extend([read_field("self/status", "VmRSS")] * new)

    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        (watcher := threading.Thread(target=watch, args=[metrics], daemon=True)).start()
        jaxrl.train(config, folder)
        watcher.join()
        layout = json.loads(Path(folder, "config.json").read_text())["layout"]
        return Measured(read_lines(metrics), host, resident, layout)


def cells(run: Measured, samples: int) -> dict[str, str]:
    seconds = statistics.median(step["perf/step_seconds"] for step in run.steps[1:])
    host = (run.host_seconds[-1] - run.host_seconds[0]) / (len(run.steps) - 1)
    sampler, batch = run.layout["sampler"], run.layout["micro_batch"]
    return {
        "Step, s": f"{seconds:.2f}",
        "Step, µs a sample": f"{1e6 * seconds / samples:.0f}",
        "Host, µs a sample": f"{1e6 * host / samples:.0f}",
        "Slots": f"{sampler['slots']}",
        "Micro-batch": f"{batch['rows_per_shard']} x {batch['row_tokens']}",
        "Resident, MiB": str(max(run.resident_bytes) >> 20),
    }


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        *sized, long = pool.map(measure, [*_SIZES, 8], [5] * len(_SIZES) + [_LONG_RUN])
    pairs = zip(_SIZES, sized, strict=True)
    print(table({f"{8 * size:,} samples": cells(run, 8 * size) for size, run in pairs}))
    marks = {
        f"Step {step}": {
            "Compilations so far": str(long.steps[step - 1]["perf/compilations"]),
            "Resident, MiB": str(long.resident_bytes[step - 1] >> 20),
        }
        for step in (1, 10, _LONG_RUN // 2, _LONG_RUN - 1)
    }
    print(f"\n{table(marks)}")


if __name__ == "__main__":
    main()
