"""Whether the tools did the same work."""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.job import Step
from benchmarks.workloads import Workload


def differences(workload: Workload, runs: Mapping[str, Sequence[Step]]) -> Iterator[str]:
    """`runs` has each run's steps under its name. Two runs are compared on the steps both made."""
    for name, steps in runs.items():
        for number, step in enumerate(steps, 1):
            yield from (f"{name}, step {number}: {fault}" for fault in _faults(workload, step))
        if workload.trains and not any(step.weights_moved for step in steps):
            yield f"{name} never changed its weights"
    for first, second in itertools.combinations(runs, 2):
        pairs = list(zip(runs[first], runs[second], strict=False))
        if any(a.prompt_tokens != b.prompt_tokens for a, b in pairs):
            yield f"{first} and {second} had prompts of different token counts"
        tokens = [
            statistics.fmean(sum(step.new_tokens) for step in side)
            for side in zip(*pairs, strict=True)
        ]
        if min(tokens) < (1 - workload.token_tolerance) * max(tokens):
            yield f"{first} generated {tokens[0]:.0f} tokens a step, and {second} {tokens[1]:.0f}"


def other_answers(first: Sequence[Step], second: Sequence[Step]) -> list[int]:
    """The numbers of the steps in which two runs did not sample the very same tokens."""
    pairs = enumerate(zip(first, second, strict=False), 1)
    return [number for number, (a, b) in pairs if a.answers_digest != b.answers_digest]


def _faults(workload: Workload, step: Step) -> Iterator[str]:
    if len(step.new_tokens) != workload.samples_per_step:
        yield f"{len(step.new_tokens)} samples, not {workload.samples_per_step}"
    if not all(1 <= length <= workload.max_new_tokens for length in step.new_tokens):
        yield f"a sample's length is not between 1 and {workload.max_new_tokens}"
    if any(step.trained) and not step.weights_moved:
        yield "it trained, but the weights did not change"
    if any(step.trained) and not workload.trains:
        yield "it trained in a workload that only samples"
