"""Time the sampler's decode steps on one device, as a share of its memory bandwidth.

    python -m benchmarks.decode [--sequences 256] [--context_tokens 512 2048]

The model has random weights and no stop token. No two sequences share a page. A step needs to read
the weights and the live cache once. Its time is the wall time of the sampler's whole loop.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks import synthetic
from benchmarks.floor import Shape
from benchmarks.gpu import add_model_flags, find_peaks, model_config, positive
from benchmarks.markdown import table
from jaxrl.distributed.compilation import configure_cache
from jaxrl.distributed.gpu_memory import raise_gpu_memory_share
from jaxrl.distributed.mesh import bytes_per_device
from jaxrl.models.loading import load_model
from jaxrl.models.model import Model
from jaxrl.models.network import Params
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import Request, SamplingParams
from jaxrl.sampler.sizes import Demand

_WARM_UP_DISPATCHES = 2


def make_sampler(model: Model, flags: argparse.Namespace) -> Sampler:
    demand = Demand(
        groups=flags.sequences,
        group_size=1,
        longest_tokens=max(flags.context_tokens) + flags.new_tokens,
        longest_name="the longest context with its new tokens",
        held_bytes=bytes_per_device(model.abstract_params),
    )
    return Sampler(model, demand=demand, slots_per_replica=flags.sequences)


def time_sampling(
    sampler: Sampler, params: Params, prompts: np.ndarray, new_tokens: int
) -> tuple[float, float, float]:
    """The seconds until the first tokens, those of a later step, and its mean context."""
    sampling = SamplingParams(key=(0, 0), max_new_tokens=new_tokens)
    requests = [
        Request(sample_index=index, prompt=prompt.tolist(), params=sampling)
        for index, prompt in enumerate(prompts)
    ]
    marks: dict[int, float] = {}
    sampler.set_params(params)
    sampler.submit([])  # This compiles, and allocates the cache.
    started = time.perf_counter()
    for _ in sampler.generate(requests):
        if sampler.counts.decode_steps:
            marks.setdefault(sampler.counts.decode_steps, time.perf_counter())
    if sampler.counts.decode_steps != new_tokens:
        raise SystemExit("The sequences do not all fit into the cache at once.")
    sampler.release()
    steps = list(marks)
    first = steps[_WARM_UP_DISPATCHES - 1]
    last = steps[-1]
    step_seconds = (marks[last] - marks[first]) / (last - first)
    return marks[steps[0]] - started, step_seconds, prompts.shape[1] + (first + last - 1) / 2


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_model_flags(parser)
    parser.add_argument("--kernels", choices=["auto", "xla"], default="auto")
    parser.add_argument("--sequences", type=positive, default=256)
    parser.add_argument("--context_tokens", type=positive, nargs="+", default=[256, 1024, 1920])
    parser.add_argument("--new_tokens", type=positive, default=128, help="at least 24")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    flags = make_parser().parse_args(arguments)
    raise_gpu_memory_share()
    configure_cache()
    config = model_config(flags)
    shape = Shape.of(config)
    with tempfile.TemporaryDirectory() as folder:
        synthetic.write_model(Path(folder), config)
        model = load_model(folder, random_weights=True, dtype=flags.dtype, kernels=flags.kernels)
    sampler = make_sampler(model, flags)
    params = model.starting_params()
    device = jax.devices()[0].device_kind
    peaks, source = find_peaks(device, flags.dtype, {})

    rows = {}
    for context in flags.context_tokens:
        size = flags.sequences, context
        prompts = np.random.default_rng(context).integers(config["vocab_size"], size=size)
        first_seconds, seconds, mean_context = time_sampling(
            sampler, params, prompts, flags.new_tokens
        )
        numbers = shape.weights + shape.cache_width * flags.sequences * mean_context
        needed = numbers * jax.numpy.dtype(flags.dtype).itemsize
        rows[f"{flags.sequences} x {mean_context:,.0f} tokens"] = {
            "Decode step, ms": f"{1e3 * seconds:.2f}",
            "Tokens a second": f"{flags.sequences / seconds:,.0f}",
            "Needed, GB": f"{needed / 1e9:.2f}",
            "Decode, % of bandwidth": f"{100 * needed / seconds / peaks.bytes_per_second:.1f}",
            "Prefill, tokens a second": f"{prompts.size / first_seconds:,.0f}",
        }
    print(f"{device}, {flags.dtype}, {model.kernels.paged.name}: {peaks} ({source}).\n")
    print(table(rows))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
