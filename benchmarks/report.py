"""Time the writing and the opening of a long run's report, and print one JSON object.

    python -m benchmarks.report [--steps=10000] [--runs=1]

The runs are made up: noisy metrics, for each step four groups of eight long samples, and for every
25th an evaluation of three sets with all its answers of 16k tokens. Opening lasts from the
navigation, in a newly started headless Chromium, to the second frame after the load event. The exit
status is 1 if the slowest opening takes 3 seconds or more.
"""

import argparse
import contextlib
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

_TARGET_SECONDS, _OPENINGS = 3.0, 5
_METRICS = {
    "reward": "mean std unscored uniform_groups pass@1 pass@2 pass@4 pass@8 math/mean format/mean",
    "length": "mean max truncated",
    "correct": "count entropy length_mean length_p25 length_p50 length_p75",
    "train": "loss grad_norm learning_rate entropy kl clip_fraction logprob_gap_max updates "
    "skipped_updates correction_clip_fraction staleness_max staleness_mean",
    "data": "epoch offset drawn trained filtered failed pending",
    "perf": "step_seconds sample_seconds wait_seconds update_seconds tokens_per_second "
    "decode_steps mfu",
    **{
        f"source/{name}": "drawn epoch reward_mean accuracy length_mean"
        for name in ("math", "code", "chat")
    },
}
_EVALUATED = "accuracy accuracy_stderr reward_mean reward_stderr length_mean reward/math/mean"
_SETS = {"few": (30, 16), "many": (500, 1), "some": (100, 4)}
"""Each evaluation set's rows, and samples of a row."""
_EVAL_EVERY = 25
_TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def find_chromium() -> str | None:
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    return next(filter(None, found), None)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    """It looks up no host."""
    arguments = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=find_chromium(), args=arguments) as browser,
    ):
        yield browser


def write_run(path: Path, steps: int, seed: int) -> None:
    noise = random.Random(seed)
    (path / "samples").mkdir(parents=True)
    config = {
        "format_version": 1,
        "run": {"seed": seed},
        "data": {"eval": {name: [] for name in _SETS}},
        "checkpoint": {"keep_best": "eval/accuracy"},
        "log": {"samples": True},
    }
    (path / "config.json").write_text(json.dumps(config))
    names = [f"{kind}/{name}" for kind, names in _METRICS.items() for name in names.split()]
    prefixes = ["eval", *(f"eval/{name}" for name in _SETS)]
    evaluated = [f"{prefix}/{name}" for prefix in prefixes for name in _EVALUATED.split()]
    for name, keys, every in (("metrics", names, 1), ("eval", evaluated, _EVAL_EVERY)):
        with (path / f"{name}.jsonl").open("w") as file:
            for step in range(every, steps + 1, every):
                values = {key: 0.7 * step / steps + 0.3 * noise.random() for key in keys}
                print(json.dumps({"step": step, **values}), file=file)
    first = path / "samples/000001.jsonl"
    with first.open("w") as file:
        for index in range(32):
            sample = {
                "draw_index": index // 8,
                "prompt": "How many are left? " * 30,
                "completion": " ".join(str(noise.randrange(1000)) for _ in range(2000)),
                "tokens": [1000] * 2000,
                "logprobs": [-noise.random() for _ in range(2000)],
                "reward": index % 2,
                "advantage": index % 2 - 0.5,
                "status": "trained",
            }
            print(json.dumps(sample), file=file)
    for step in range(2, steps + 1):
        first.with_stem(f"{step:06d}").symlink_to(first.name)
    write_evaluations(path / "eval_samples", steps, noise)


def write_evaluations(folder: Path, steps: int, noise: random.Random) -> None:
    tokens = [noise.randrange(150_000) for _ in range(16_384)]
    answer = {
        "prompt": "How many are left? " * 30,
        "completion": " ".join(str(token % 1000) for token in tokens),
        "tokens": tokens,
        "logprobs": [-noise.random() for _ in tokens],
        "policy_versions": [1000] * len(tokens),
        "reward": 1,
        "correct": True,
        "status": "evaluated",
    }
    shared_part = json.dumps(answer).removeprefix("{")
    folder.mkdir()
    first = folder / "000000.jsonl"
    with first.open("w") as file:
        for name, (rows, samples) in _SETS.items():
            for row in range(rows):
                file.write(f'{{"source": "{name}", "row_index": {row}, {shared_part}\n' * samples)
    for step in range(_EVAL_EVERY, steps + 1, _EVAL_EVERY):
        first.with_stem(f"{step:06d}").symlink_to(first.name)


def seconds_to_open(report: Path) -> float:
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        started = time.perf_counter()
        page.goto(report.as_uri())
        page.evaluate(_TWO_FRAMES)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=1, help="overlaid in the one report")
    flags = parser.parse_args()
    if not find_chromium():
        parser.error("install chromium")
    with tempfile.TemporaryDirectory() as folder:
        runs = [Path(folder, f"run{seed}") for seed in range(flags.runs)]
        for seed, run in enumerate(runs):
            write_run(run, flags.steps, seed)
        command = [sys.executable, "-m", "jaxrl", "report", *(f"--workdir={run}" for run in runs)]
        started = time.perf_counter()
        subprocess.run(command, check=True)
        writing, report = time.perf_counter() - started, runs[0] / "report.html"
        openings = [seconds_to_open(report) for _ in range(_OPENINGS)]
        figures = {
            "megabytes": report.stat().st_size / 1e6,
            "write_seconds": writing,
            "open_seconds_median": statistics.median(openings),
            "open_seconds_max": max(openings),
        }
    print(json.dumps(vars(flags) | {name: round(value, 2) for name, value in figures.items()}))
    sys.exit(max(openings) >= _TARGET_SECONDS)


if __name__ == "__main__":
    main()
