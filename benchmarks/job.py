"""What a driver is asked to do, and what it reports. The peers' environments import this too."""

import importlib.metadata
import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.memory import peak_bytes
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Job:
    """What a driver is asked to run."""

    workload: Workload
    model: str
    """A Hugging Face folder."""
    prompts: list[str]
    steps: int
    """May leave prompts unused: jaxrl sizes its programs by all of them."""
    seed: int = 0
    dtype: str = "float32"
    random_weights: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    """The driver's own."""

    @property
    def batches(self) -> list[list[str]]:
        size = self.workload.prompts_per_step
        return [self.prompts[i * size : (i + 1) * size] for i in range(self.steps)]


@dataclass(frozen=True)
class Step:
    """The lists have one entry per sample, group after group."""

    prompt_tokens: list[int]
    new_tokens: list[int]
    """With the stop token."""
    trained: list[bool]
    """Whether the sample went through the backward pass."""
    weights_moved: bool
    sample_seconds: float
    update_seconds: float
    ended_at: float
    """Seconds since the epoch."""
    peak_bytes: int
    """Resident, from the start of the process to here, with its child processes."""
    answers_digest: str | None = None
    """A hash of all the sampled tokens. Only jaxrl's driver gives one."""


@dataclass(frozen=True)
class Report:
    """What a driver measured."""

    steps: list[Step]
    versions: dict[str, str]
    device: str = "cpu"


class Stopwatch:
    """Makes the steps of a peer, which trains on every sample. A step starts as the last ends."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter()

    def sampled(self, prompt_tokens: Sequence[int], new_tokens: Sequence[int]) -> None:
        self._sampled = time.perf_counter()
        self._lengths = [*map(int, prompt_tokens)], [*map(int, new_tokens)]

    def end_step(self, *, trained: bool, weights_moved: bool = False) -> None:
        step = Step(
            *self._lengths,
            trained=[trained] * len(self._lengths[0]),
            weights_moved=weights_moved,
            sample_seconds=self._sampled - self._started,
            update_seconds=time.perf_counter() - self._sampled,
            ended_at=time.time(),
            peak_bytes=peak_bytes(),
        )
        self.steps.append(step)
        self.start()


def versions(*packages: str) -> dict[str, str]:
    return {package: importlib.metadata.version(package) for package in packages}


def serve(run: Callable[[Job], Report]) -> None:
    """A driver's `main`. Its two arguments are the job's file and the report's."""
    source, target = map(Path, sys.argv[1:])
    fields = json.loads(source.read_text())
    job = Job(**fields | {"workload": Workload(**fields["workload"])})
    target.write_text(json.dumps(asdict(run(job))))
