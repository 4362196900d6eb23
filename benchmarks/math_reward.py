"""Score GSM8K's own solutions with the `math` reward in one worker, and print one JSON object.

    python benchmarks/math_reward.py train.jsonl test.jsonl

Each solution is scored as it is, and with its final number raised by one. `--latex` writes that
number as a boxed fraction, which takes the slow way through math-verify. The exit status is 1 if
any verdict is wrong.
"""

import argparse
import contextlib
import json
import os
import time
from pathlib import Path

from jaxrl.config.schema import RewardConfig
from jaxrl.rewards.pool import RewardPool
from jaxrl.types import Sample, Submission


def completions(solution: str, latex: bool) -> tuple[str, str, str]:
    """The gold answer, a right completion and a wrong one."""
    working, _, gold = solution.rpartition("#### ")
    number = int(gold.replace(",", ""))
    if latex:
        right, wrong = (rf"{working}\boxed{{\frac{{{2 * n}}}{{2}}}}" for n in (number, number + 1))
        return gold, right, wrong
    return gold, solution, f"{working}#### {number + 1}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="GSM8K's JSONL files")
    parser.add_argument("--latex", action="store_true")
    flags = parser.parse_args()
    lines = [line for file in flags.files for line in file.read_bytes().splitlines()]
    cases = [completions(json.loads(line)["answer"], flags.latex) for line in lines]
    samples = [
        Submission.of(Sample(completion=text, answer=gold, sample_index=2 * i + is_wrong))
        for i, (gold, *texts) in enumerate(cases)
        for is_wrong, text in enumerate(texts)
    ]

    started, cpu_before = time.perf_counter(), sum(os.times()[:4])
    with contextlib.closing(RewardPool(RewardConfig(("math",), workers_per_host=1))) as pool:
        rewards = {i: s.reward for f in pool.submit(samples) for i, s in f.result().items()}
    seconds, cpu_seconds = time.perf_counter() - started, sum(os.times()[:4]) - cpu_before

    accepted = sum(rewards[2 * i] == 1 for i in range(len(cases)))
    rejected = sum(rewards[2 * i + 1] == 0 for i in range(len(cases)))
    result = {
        "solutions": len(cases),
        "right_accepted": accepted,
        "changed_rejected": rejected,
        "seconds": round(seconds, 2),
        "cpu_seconds": round(cpu_seconds, 2),
        "samples_per_second": round(len(samples) / seconds),
        "samples_per_cpu_second": round(len(samples) / cpu_seconds),
    }
    print(json.dumps(result))
    raise SystemExit(accepted + rejected != len(samples))


if __name__ == "__main__":
    main()
