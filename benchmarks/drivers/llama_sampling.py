"""llama.cpp's `llama-batched-bench`, as a peer for sampling alone.

The program prefills one prompt and decodes all sequences after it to the cap. So it is given a
prompt of the step's mean length, and its prefill counts once for each of the step's prompts. It
chooses no tokens, which favours it; float32 is not the type that it is tuned for, which does not.

Settings: `program` (its path) and `variants` (strings of flags). Step 1 tries every variant, and
the later steps use the fastest.
"""

import datetime
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.gguf_file import convert
from benchmarks.job import Job, Report, Step, serve
from jaxrl.tokenization.tokenizer import Tokenizer

_VARIANTS = ["-fa on", "-fa off", "-fa on -kvu", "-fa off -kvu"]
_CACHE_BLOCK = 256
"""llama.cpp rounds a sequence's cache up to a multiple of this many tokens."""


def sampling_seconds(job: Job, model: Path, prompt_tokens: int, variant: str) -> float:
    workload = job.workload
    blocks = -(-(prompt_tokens + workload.max_new_tokens) // _CACHE_BLOCK)
    options = {
        "--model": model,
        "--threads": len(os.sched_getaffinity(0)),
        "--ctx-size": workload.samples_per_step * blocks * _CACHE_BLOCK,
        "-npp": prompt_tokens,
        "-ntg": workload.max_new_tokens,
        "-npl": workload.samples_per_step,
        "--output-format": "jsonl",
    }
    words = [str(word) for option in options.items() for word in option]
    command = [job.settings["program"], *words, "-pps", *variant.split()]
    output = subprocess.check_output(command, text=True)
    (line,) = (line for line in output.splitlines() if line.startswith("{"))
    print(variant, line, flush=True)
    times = json.loads(line)
    return workload.prompts_per_step * times["t_pp"] + times["t_tg"]


def run(job: Job) -> Report:
    workload = job.workload
    tokenizer = Tokenizer(Path(job.model), datetime.date.today())
    variants = job.settings.get("variants", _VARIANTS)
    steps = []
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        convert(Path(job.model), model)
        for batch in job.batches:
            lengths = [len(ids) for ids in tokenizer.encode([tokenizer.render(p) for p in batch])]
            mean = round(statistics.fmean(lengths))
            seconds, fastest = min((sampling_seconds(job, model, mean, v), v) for v in variants)
            variants = [fastest]
            step = Step(
                prompt_tokens=[n for n in lengths for _ in range(workload.samples_per_prompt)],
                new_tokens=[workload.max_new_tokens] * workload.samples_per_step,
                trained=[False] * workload.samples_per_step,
                weights_moved=False,
                sample_seconds=seconds,
                update_seconds=0.0,
                ended_at=time.time(),
                peak_bytes=0,  # not measured
            )
            steps.append(step)
    return Report(steps, {"llama.cpp": _version(job.settings["program"]), "with": variants[0]})


def _version(program: str) -> str:
    text = subprocess.check_output([program, "--version"], stderr=subprocess.STDOUT, text=True)
    found = (line for line in text.splitlines() if line.startswith("version: "))
    return next(found, "unknown").removeprefix("version: ")


if __name__ == "__main__":
    serve(run)
