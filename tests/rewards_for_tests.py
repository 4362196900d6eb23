"""Reward functions that the tests name in their configs."""

import asyncio
import os
import signal
import time
from pathlib import Path


def varied(sample):
    """0, 0.5 or 1, by the tokens; the last term keeps any group from being uniform."""
    return sum(sample.tokens) % 3 / 2 + sample.sample_index % 4 / 100


def gated(sample):
    """`varied`, but a sample waits while a file of its index is in the folder $GATES."""
    gate = Path(os.environ.get("GATES", "/nonexistent"), str(sample.sample_index))
    if gate.exists():
        gate.with_name("reached").touch()
    while gate.exists():
        time.sleep(0.01)
    return varied(sample)


def odd(sample):
    return sample.sample_index % 2


def constant(sample):
    return 0.3


def unless_bad_row(sample):
    return None if sample.row.get("bad") else varied(sample)


def from_the_row(sample):
    """The row's `rewards` has one for each member of a group."""
    rewards = sample.row["rewards"]
    return rewards[sample.sample_index % len(rewards)]


def always_raises(sample):
    return {}["the missing key"]


def obeys(sample):
    """Does what the completion says."""
    if sample.completion == "hang":
        time.sleep(3600)
    if sample.completion == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    return eval(sample.completion)


def mutates(sample):
    sample.row["seen"].append(1)
    return len(sample.row["seen"])


def uses_an_alarm(sample):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # raises off the main thread
    return 1


async def asynchronous(sample):
    return 0.25


def takes_two(sample, other):
    return 0


_loops = set()
_arrivals = []


async def obeys_later(sample):
    """`obeys`, after a pause. "meet N" waits until N samples have come; "wait" never ends."""
    _loops.add(asyncio.get_running_loop())
    await asyncio.sleep(0.01)
    if sample.completion == "wait":
        await asyncio.Event().wait()
    if sample.completion.startswith("meet"):
        _arrivals.append(sample.sample_index)
        while len(_arrivals) < int(sample.completion.split()[1]):
            await asyncio.sleep(0.01)
        return 1
    return obeys(sample)


def runs_its_own_loop(sample):
    return asyncio.run(asynchronous(sample))


def scaled(sample, scale=1):
    return scale * varied(sample)


def ranks_lengths(samples):
    """The number of shorter samples in the group, and a share of the first one's index."""
    lengths = [len(sample.tokens) for sample in samples]
    return [sum(n < length for n in lengths) + samples[0].sample_index / 1000 for length in lengths]


def all_obey(samples):
    return [obeys(sample) for sample in samples]


async def all_obey_later(samples):
    return [await obeys_later(sample) for sample in samples]


def by_row_and_step(sample):
    """Correct for a row's first `right` samples of four, from its step `from_step` on."""
    is_right = sample.sample_index % 4 < sample.row.get("right", 0)
    return 1 if is_right and sample.step >= sample.row.get("from_step", 0) else varied(sample) / 2


def reports(sample):
    return {
        "reward": varied(sample),
        "step": sample.step,
        "is_eval": sample.is_eval,
        f"in_{sample.source}": 1,
        "length": len(sample.tokens),
    }


def peaks_at_step(sample, step):
    return -abs(sample.step - step) if sample.is_eval else varied(sample)
