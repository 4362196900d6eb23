"""Check jaxrl on one GPU: its kernels, the quickstart, a kill and resume, and its speed.

    python -m benchmarks.gpu_check [--toy]

It needs only jaxrl's own dependencies, and downloads nothing. The exit status is 1 if a check
fails; speeds are printed and not judged. With --toy it runs on a CPU, at a size that shows only
that the checks still work.
"""

import argparse
import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxrl.distributed.gpu_memory import raise_gpu_memory_share

_ROOT = Path(__file__).parents[1]
_TRAIN = "-m", "jaxrl", "train", f"--config={_ROOT}/configs/quickstart.py"
_SHARING_THE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_TOY_MODEL = "--layers=1", "--vocab_size=200", "--dtype=float32"
_LEAST_ACCURACY = 0.9
_RESUMED_STEPS = 12


class CheckFailed(Exception):
    """The message says what went wrong."""


def start(*arguments: str, env: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
    with log.open("wb") as file:
        command = [sys.executable, *arguments]
        return subprocess.Popen(command, cwd=_ROOT, env=os.environ | env, stdout=file, stderr=file)


def run(*arguments: str, env: dict[str, str], log: Path) -> str:
    """Run Python to its end, and return what it printed."""
    status = start(*arguments, env=env, log=log).wait()
    output = log.read_text(errors="replace")
    if status or re.search("using (plain XLA|cuDNN|tiles)", output):
        raise CheckFailed(f"exit status {status}:\n{output[-3000:]}")
    return output


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def compare_kernels(toy: bool) -> int:
    """Compare this device's kernels with the reference, as a run does when it starts."""
    import jax

    from jaxrl.kernels.backends import choose_kernels
    from jaxrl.kernels.checks import find_faults
    from jaxrl.kernels.shapes import ExpertShape, Heads, KernelShapes

    device = jax.devices()[0]
    if device.platform != "gpu" and not toy:
        print(f"JAX finds no GPU, only {device.device_kind}.")
        return 1
    small = KernelShapes(
        dtype="float32" if toy else "bfloat16",
        heads=(Heads(query_group=7, dim=64, has_window=True),),
        experts=ExpertShape(embed=64, size=64),
    )
    qwen3_moe = KernelShapes(
        dtype="bfloat16",
        heads=(Heads(query_group=8, dim=128),),
        experts=ExpertShape(embed=2048, size=768),
    )
    qwen3_5_moe = KernelShapes(
        dtype="bfloat16",
        heads=(Heads(query_group=8, dim=256),),
        experts=ExpertShape(embed=2048, size=512),
    )
    gemma2 = KernelShapes(
        dtype="bfloat16", heads=(Heads(query_group=2, dim=256, has_window=True, soft_cap=2.0),)
    )
    gemma4_moe = KernelShapes(
        dtype="bfloat16",
        heads=(Heads(query_group=2, dim=256, has_window=True), Heads(query_group=8, dim=512)),
        experts=ExpertShape(embed=2816, size=704),
    )
    status = 0
    for shapes in [small] if toy else [small, qwen3_moe, qwen3_5_moe, gemma2, gemma4_moe]:
        kernels = choose_kernels(device, shapes)
        faults = find_faults(kernels, shapes)
        print(f"{shapes}: {kernels}: {faults or 'they agree with the reference'}")
        status |= bool(faults)
    return status


def check_kernels(folder: Path, toy: bool) -> str:
    arguments = "-m", __spec__.name, "--only_kernels", *["--toy"] * toy
    return run(*arguments, env=_SHARING_THE_GPU, log=folder / "log")


def check_quickstart(folder: Path, toy: bool) -> str:
    shorter = ["--config.run.max_steps=1"] * toy
    run(*_TRAIN, f"--workdir={folder}/run", *shorter, env=_SHARING_THE_GPU, log=folder / "log")
    first, *_, last = (line["eval/accuracy"] for line in read_lines(folder / "run/eval.jsonl"))
    result = f"held-out accuracy goes from {first:.1%} to {last:.1%}"
    if last < _LEAST_ACCURACY and not toy:
        raise CheckFailed(result)
    return result


def check_resume(folder: Path, toy: bool) -> str:
    """Kill a run that carries half-sampled groups, with heads that the GPU's kernels take."""
    model = shutil.copytree(_ROOT / "jaxrl/examples/reverse", folder / "model")
    config = json.loads((model / "config.json").read_text()) | {"head_dim": 64}
    (model / "config.json").write_text(json.dumps(config))
    settings = {
        "model.path": model,
        "data.eval": None,
        "rollout.prompts_per_step": 2 if toy else 8,
        "rollout.prompts_in_flight": 4 if toy else 16,
        "rollout.max_new_tokens": 40,
        "rollout.round_tokens": 10,
        "run.max_steps": _RESUMED_STEPS,
        "checkpoint.every_steps": 2,
        "log.samples": True,
    }
    command = *_TRAIN, *(f"--config.{name}={value}" for name, value in settings.items())
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true"
    env = _SHARING_THE_GPU | {"XLA_FLAGS": flags}

    killed = start(*command, f"--workdir={folder}/resumed", env=env, log=folder / "killed.log")
    while killed.poll() is None and not (folder / "resumed/checkpoints/2").exists():
        time.sleep(0.01)
    killed.kill()
    if killed.wait() >= 0:
        raise CheckFailed(f"it ended before the kill:\n{(folder / 'killed.log').read_text()}")
    with ThreadPoolExecutor() as pool:
        resumed, _ = pool.map(
            lambda name: run(
                *command, f"--workdir={folder / name}", env=env, log=folder / f"{name}.log"
            ),
            ["resumed", "unbroken"],
        )
    if "resuming" not in resumed:
        raise CheckFailed("the second run did not resume")
    if records(folder / "resumed") != records(folder / "unbroken"):
        raise CheckFailed("the resumed run's samples or metrics are not the unbroken run's")
    return f"all samples and metrics of {_RESUMED_STEPS} steps are the unbroken run's, bit for bit"


def records(workdir: Path) -> list[dict[str, Any]]:
    files = [workdir / "metrics.jsonl", *sorted(workdir.glob("samples/*"))]
    lines = itertools.chain.from_iterable(map(read_lines, files))
    return [{k: v for k, v in line.items() if not k.startswith("perf/")} for line in lines]


def time_decoding(folder: Path, toy: bool) -> str:
    small = *_TOY_MODEL, "--sequences=2", "--context_tokens=20", "--new_tokens=24"
    return run("-m", "benchmarks.decode", *small * toy, env={}, log=folder / "log")


def time_a_step(folder: Path, toy: bool) -> str:
    small = *_TOY_MODEL, "--prompts=2", "--prompt_tokens=8", "--new_tokens=8", "--steps=2"
    arguments = "-m", "benchmarks.gpu", "--tools=jaxrl", f"--logs={folder}", *small * toy
    try:
        return run(*arguments, env={}, log=folder / "log")
    except CheckFailed as failure:
        logs = "".join(log.read_text(errors="replace")[-3000:] for log in folder.glob("*.log"))
        raise CheckFailed(f"{failure}\n{logs}") from failure


def attempt(check: Callable[[Path, bool], str], toy: bool) -> bool:
    """Run a check in a folder of its own, print how it went, and return whether it passed."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        try:
            verdict, text = "passed", check(Path(folder), toy)
        except CheckFailed as failure:
            verdict, text = "FAILED", str(failure)
    seconds = time.monotonic() - started
    print(f"== {check.__name__} {verdict} in {seconds:.0f} s\n{text.strip()}\n", flush=True)
    return verdict == "passed"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--toy", action="store_true", help="tiny sizes, for a CPU")
    parser.add_argument("--only_kernels", action="store_true", help="skip all other checks")
    flags = parser.parse_args(arguments)
    if flags.only_kernels:
        return compare_kernels(flags.toy)
    raise_gpu_memory_share()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    run_check = functools.partial(attempt, toy=flags.toy)
    # The small checks share the GPU. What is timed has it to itself.
    with ThreadPoolExecutor() as pool:
        passed = list(pool.map(run_check, [check_kernels, check_quickstart, check_resume]))
    if passed[0]:
        passed += map(run_check, [time_decoding, time_a_step])
    return 0 if all(passed) else 1


if __name__ == "__main__":
    raise SystemExit(main())
