"""Drive the real scheduler with drawn lengths and no model, and print what it would do on H100s.

    python -m benchmarks.scheduling [WORKLOAD ...]

The pool, the buckets and the mesh are those of `jaxrl plan --topology=h100-N`, so this needs the
`cuda` extra, but no GPU. The figures are counts, but for the host's time.
"""

import argparse
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import numpy as np

from benchmarks.markdown import table
from jaxrl.config.parse import parse
from jaxrl.plan.topology import pod_devices
from jaxrl.plan.workload import Workload as PlannedWork
from jaxrl.sampler.batches import DecodeBatch, lay_out
from jaxrl.sampler.schedule import Decoded, Schedule
from jaxrl.sampler.scheduler import Scheduler
from jaxrl.sampler.sequence import Request, SamplingParams
from jaxrl.sampler.sizes import SamplerSizes
from jaxrl.types import TokenCounts

T = TypeVar("T")

_VOCABULARY = 150_000
_LAID_OUT_EVERY = 16
"""Pages read are counted from the arrays of one dispatch in this many, which is far quicker."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Reply lengths are log-normal, and those of a group are correlated."""

    model: str
    gpus: int
    groups: int
    group_size: int
    median: int
    sigma: float
    cap: int
    turns: int = 1
    """With several, it is an agent: its prompt has 1,000 tokens, a tool's result 600 to 1,600."""

    def prompt_lengths(self, generator: np.random.Generator) -> list[int]:
        lengths = np.clip(generator.lognormal(np.log(100), 0.3, self.groups), 40, 250)
        return [1000 if self.turns > 1 else int(length) for length in lengths]

    def reply_lengths(self, generator: np.random.Generator) -> np.ndarray:
        """One turn's, for all samples."""
        of_group = generator.normal(size=(self.groups, 1))
        own = generator.normal(size=(self.groups, self.group_size))
        lengths = self.median * np.exp(self.sigma * (0.75 * of_group + 0.66 * own))
        return np.clip(lengths, 8, self.cap).astype(int).ravel()


def tool_result_length(generator: np.random.Generator) -> int:
    return int(generator.integers(600, 1601))


_AGENT = Workload(
    model="Qwen3-8B", gpus=8, groups=64, group_size=8, median=330, sigma=0.6, cap=1024, turns=20
)
WORKLOADS = {
    "0.6b": Workload(
        model="Qwen3-0.6B", gpus=1, groups=256, group_size=8, median=280, sigma=0.5, cap=1024
    ),
    "8b": Workload(
        model="Qwen3-8B", gpus=8, groups=512, group_size=16, median=3000, sigma=0.8, cap=16384
    ),
    "agent": _AGENT,
    "agent-that-fits": replace(_AGENT, groups=8),
}
CONTEXT_TOKENS = 32768


@dataclass
class Counts:
    """What a workload came to. The sums over the cache have one term for each dispatch."""

    sampler: TokenCounts
    new_prompt_tokens: int = 0
    held_while_waiting: int = 0
    live_while_waiting: int = 0
    read_where_laid_out: int = 0
    live_where_laid_out: int = 0
    host_seconds: float = 0.0
    """For one dispatch in the mean."""

    @property
    def held_over_live(self) -> float:
        """While work waits; if it never does, throughout."""
        if self.live_while_waiting:
            return self.held_while_waiting / self.live_while_waiting
        return self.sampler.held_tokens / self.sampler.live_tokens

    @property
    def read_over_live(self) -> float:
        return self.read_where_laid_out / self.live_where_laid_out

    @property
    def decode_batch(self) -> float:
        return self.sampler.decoded_tokens / self.sampler.decode_steps

    @property
    def prefilled_over_new(self) -> float:
        return self.sampler.prefill_tokens / self.new_prompt_tokens

    @property
    def computed_twice(self) -> float:
        """The tokens computed again after a preemption, as a share of all distinct tokens."""
        return self.sampler.preempted_tokens / (
            self.sampler.decoded_tokens + self.new_prompt_tokens
        )


def planned_sizes(workload: Workload) -> tuple[SamplerSizes, int]:
    """The sampler's sizes and its number of replicas, beside all that training holds."""
    settings = {
        "model.path": f"example:shapes/Qwen/{workload.model}",
        "data.max_prompt_tokens": 250,
        "rollout.prompts_per_step": workload.groups,
        "rollout.samples_per_prompt": workload.group_size,
        "rollout.max_new_tokens": workload.cap if workload.turns == 1 else CONTEXT_TOKENS - 250,
    }
    work = PlannedWork(parse({}, settings))
    devices = pod_devices(f"h100-{workload.gpus}", 1)
    sampler = work.engine(devices).sampler
    assert sampler is not None
    return sampler.sizes, sampler.replicas


class Simulation:
    """Stands in for the devices: each reply has random tokens, and stops at its drawn length."""

    def __init__(self, workload: Workload, sizes: SamplerSizes, replicas: int) -> None:
        self._workload = workload
        self._sizes = sizes
        self._scheduler = Scheduler(sizes, replicas)
        self._generator = np.random.default_rng(0)
        self._counts = Counts(self._scheduler.counts)
        self._dispatches = 0
        self._scheduling_seconds = 0.0
        self._layout_seconds: list[float] = []

    def run(self) -> Counts:
        """Episodes take their turns in lockstep, and end when their context is full."""
        workload = self._workload
        prompts = [self._tokens(length) for length in workload.prompt_lengths(self._generator)]
        self._counts.new_prompt_tokens = sum(len(prompt) - 1 for prompt in prompts)
        samples = range(workload.groups * workload.group_size)
        histories = {index: prompts[index // workload.group_size] for index in samples}
        for turn in range(workload.turns):
            if turn:
                histories = self._with_tool_results(histories)
            requests = [self._request(index, tokens) for index, tokens in histories.items()]
            lengths = workload.reply_lengths(self._generator)
            for index, reply in self._generate(requests, lengths).items():
                histories[index] = histories[index] + reply
        mean_layout = float(np.mean(self._layout_seconds))
        self._counts.host_seconds = self._scheduling_seconds / self._dispatches + mean_layout
        return self._counts

    def _tokens(self, count: int) -> list[int]:
        return self._generator.integers(_VOCABULARY, size=count).tolist()

    def _with_tool_results(self, histories: dict[int, list[int]]) -> dict[int, list[int]]:
        going_on = {}
        for index, tokens in histories.items():
            result = self._tokens(tool_result_length(self._generator))
            if len(tokens) + len(result) < CONTEXT_TOKENS:
                going_on[index] = tokens + result
                self._counts.new_prompt_tokens += len(result)
        return going_on

    def _request(self, index: int, prompt: list[int]) -> Request:
        limit = min(self._workload.cap, CONTEXT_TOKENS - len(prompt))
        return Request(
            sample_index=index,
            prompt=prompt,
            params=SamplingParams(key=(0, 0), max_new_tokens=limit),
            group=index // self._workload.group_size,
            keeps_pages=self._workload.turns > 1,
        )

    def _generate(self, requests: list[Request], lengths: np.ndarray) -> dict[int, list[int]]:
        """As the sampler does on a GPU, plan each dispatch before the one before it is back."""
        scheduler = self._scheduler
        self._timed(lambda: scheduler.submit(requests))
        launched: deque[tuple[list[Schedule], Decoded]] = deque()
        replies: dict[int, list[int]] = {}
        while scheduler.has_work or launched:
            before = replace(scheduler.counts)
            schedules = self._timed(scheduler.schedule)
            if schedules:
                self._count(schedules, before)
                launched.append((schedules, self._decode(schedules, lengths)))
            if len(launched) > (1 if schedules else 0):
                outputs = self._timed(lambda: scheduler.update(*launched.popleft()))
                replies |= {output.sample_index: output.tokens.tolist() for output in outputs}
        return replies

    def _timed(self, function: Callable[[], T]) -> T:
        started = time.perf_counter()
        result = function()
        self._scheduling_seconds += time.perf_counter() - started
        return result

    def _decode(self, schedules: list[Schedule], lengths: np.ndarray) -> Decoded:
        shape = len(schedules), max(len(schedule.rows) for schedule in schedules)
        counts = np.zeros(shape, int)
        stopped = np.zeros(shape, bool)
        for replica, schedule in enumerate(schedules):
            for index, row in enumerate(schedule.rows):
                request = row.sequence.request
                left = lengths[request.sample_index] - (row.position + 1 - len(request.prompt))
                counts[replica, index] = max(0, min(left, row.steps))
                stopped[replica, index] = left <= row.steps
        tokens = self._generator.integers(_VOCABULARY, size=(*shape, self._sizes.dispatch_steps))
        floats = np.zeros(tokens.shape, np.float32)
        return Decoded(tokens, counts, stopped, {"sampled_logprobs": floats, "entropies": floats})

    def _count(self, schedules: list[Schedule], before: TokenCounts) -> None:
        counts = self._counts
        live = counts.sampler.live_tokens - before.live_tokens
        if self._scheduler.has_waiting:
            counts.held_while_waiting += counts.sampler.held_tokens - before.held_tokens
            counts.live_while_waiting += live
        if self._dispatches % _LAID_OUT_EVERY == 0:
            started = time.perf_counter()
            batch = lay_out(schedules, self._sizes).decode
            self._layout_seconds.append(time.perf_counter() - started)
            counts.read_where_laid_out += _tokens_read(batch, self._sizes)
            counts.live_where_laid_out += live
        self._dispatches += 1


def _tokens_read(batch: DecodeBatch, sizes: SamplerSizes) -> int:
    """Those of all listed pages. That is what the last step reads, and an earlier one no more."""
    layouts = itertools.chain.from_iterable(access.reads for access in batch.access)
    return sizes.page_tokens * sum(int(layout.page_count.sum()) for layout in layouts)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    names = parser.parse_args(arguments).workloads or list(WORKLOADS)
    if unknown := set(names) - WORKLOADS.keys():
        parser.error(f"unknown workload {', '.join(sorted(unknown))}")
    jax.config.update("jax_platforms", "cpu")
    rows = {}
    for name in names:
        sizes, replicas = planned_sizes(WORKLOADS[name])
        counts = Simulation(WORKLOADS[name], sizes, replicas).run()
        rows[name] = {
            "Replicas x pool": f"{replicas} x {sizes.cache_tokens:,}",
            "Mean decode batch": f"{counts.decode_batch:.0f}",
            "Held over live": f"{counts.held_over_live:.2f}",
            "Read over live": f"{counts.read_over_live:.2f}",
            "Prefilled over new": f"{counts.prefilled_over_new:.2f}",
            "Preemptions": f"{counts.sampler.preemptions:,}",
            "Computed twice": f"{counts.computed_twice:.1%}",
            "Host, ms a dispatch": f"{1e3 * counts.host_seconds:.0f}",
        }
    print(table(rows))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
