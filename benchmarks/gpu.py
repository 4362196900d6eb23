"""Time jaxrl beside transformers and plain PyTorch on one GPU, and print a Markdown table.

    python -m benchmarks.gpu [--torch PYTHON]

The model has random weights and no stop token. Nothing is downloaded. The exit status is 1 if a run
failed or the work differed.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import peaks, synthetic
from benchmarks.checks import differences
from benchmarks.floor import Shape, decode_bytes, update_flops
from benchmarks.job import Job
from benchmarks.launch import Outcome, launch
from benchmarks.markdown import spread, table
from benchmarks.peaks import Peaks
from benchmarks.workloads import Workload
from jaxrl.distributed.chips import CHIPS

_CONFIG = Path(__file__).parents[1] / "jaxrl/examples/shapes/Qwen/Qwen3-0.6B/config.json"
_DRIVERS = {"jaxrl": "benchmarks.drivers.jaxrl_grpo", "torch": "benchmarks.drivers.plain_torch"}
_ITEM_BYTES = {"bfloat16": 2, "float32": 4}
_METHOD = """\
Cells are medians, with their range, of the steps after the first. MFU counts one forward and one
backward pass over the trained samples, with causal attention and each prompt once: no padding, no
recomputation and no repeated prompts. The bandwidth share counts the weights and the cache, each
prompt's once, at every decode step. Its time includes the prefill, so it is a lower bound."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=Path, default=_CONFIG, help="a config.json; by default Qwen3-0.6B's")
    add("--layers", type=positive, help="instead of the config's")
    add("--vocab_size", type=positive, help="instead of the config's")
    add("--dtype", choices=_ITEM_BYTES, default="bfloat16")


def model_config(flags: argparse.Namespace) -> dict[str, Any]:
    config = json.loads(flags.config.read_text())
    config["num_hidden_layers"] = flags.layers or config["num_hidden_layers"]
    config["vocab_size"] = flags.vocab_size or config["vocab_size"]
    return config


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--torch", metavar="PYTHON", default=sys.executable, help="with torch and transformers")
    add("--tools", nargs="+", choices=_DRIVERS, default=list(_DRIVERS))
    add_model_flags(parser)
    add("--prompts", type=positive, default=32)
    add("--samples", type=positive, default=8, help="of each prompt")
    add("--prompt_tokens", type=positive, default=512)
    add("--new_tokens", type=positive, default=512)
    add("--steps", type=positive, default=3, help="the first is not timed")
    add("--micro_batch", type=positive, default=8, help="PyTorch's, in samples")
    add("--settings", type=json.loads, default={}, help="jaxrl's, as JSON by section")
    add("--logs", type=Path, default=Path("runs/gpu.logs"))
    return parser


def find_peaks(device: str, dtype: str, env: dict[str, str]) -> tuple[Peaks, str]:
    chip = CHIPS.get(device)
    if chip and dtype == "bfloat16":
        return Peaks(chip.flops, chip.hbm_bytes_per_second), "published"
    return peaks.measure(dtype, env), "measured; published peaks would give lower shares"


def cells(outcome: Outcome, shape: Shape, limits: Peaks, size: int, dtype: str) -> dict[str, str]:
    steps, seconds = zip(*outcome.timed, strict=True)
    computed = [update_flops(shape, s, size) / s.update_seconds for s in steps]
    read = [decode_bytes(shape, s, size, _ITEM_BYTES[dtype]) / s.sample_seconds for s in steps]
    return {
        "Step, s": spread(seconds, 2),
        "Sampling, s": spread([s.sample_seconds for s in steps], 2),
        "Update, s": spread([s.update_seconds for s in steps], 2),
        "Update MFU, %": spread([100 * rate / limits.flops for rate in computed]),
        "Decode, % of bandwidth": spread([100 * rate / limits.bytes_per_second for rate in read]),
        "Samples trained": spread([sum(s.trained) for s in steps], 0),
        "Start to end of step 1, s": spread([outcome.first_step_seconds]),
        "Versions": ", ".join(map(" ".join, outcome.versions.items())),
    }


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    flags = parser.parse_args(arguments)
    if min(flags.steps, flags.samples) < 2:
        parser.error("--steps and --samples must be at least 2")
    config = model_config(flags)
    vocab_size = config["vocab_size"]
    workload = Workload(flags.prompts, flags.new_tokens, flags.samples)
    prompts = synthetic.make_prompts(flags.steps * flags.prompts, flags.prompt_tokens, vocab_size)
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    pythons = {"jaxrl": sys.executable, "torch": flags.torch}
    settings = {"jaxrl": flags.settings, "torch": {"micro_batch": flags.micro_batch}}

    done, problems = {}, []
    with tempfile.TemporaryDirectory() as folder:
        synthetic.write_model(Path(folder), config)
        cold = env | {"XDG_CACHE_HOME": str(Path(folder, "cache"))}
        for tool in flags.tools:
            job = Job(workload, folder, prompts, flags.steps, 0, flags.dtype, True, settings[tool])
            log = flags.logs / f"{tool}.log"
            outcome = launch(pythons[tool], _DRIVERS[tool], job, log, cold)
            if outcome.failure:
                problems.append(f"{tool}: {outcome.failure}; see {log}")
            else:
                done[tool] = outcome

    problems += differences(workload, {tool: outcome.steps for tool, outcome in done.items()})
    devices = {tool: outcome.device for tool, outcome in done.items()}
    if len(set(devices.values())) > 1:
        problems.append(f"the devices differ: {devices}")
    if done:
        device, shape = next(iter(devices.values())), Shape.of(config)
        limits, source = find_peaks(device, flags.dtype, env)
        rows = {t: cells(o, shape, limits, flags.samples, flags.dtype) for t, o in done.items()}
        print(f"{device}, {flags.dtype}: {limits} ({source}).", table(rows), _METHOD, sep="\n\n")
    for problem in problems:
        print(f"FAILED: {problem}")
    return int(bool(problems))


if __name__ == "__main__":
    raise SystemExit(main())
