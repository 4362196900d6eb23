"""Time the forward and backward pass with 8 experts and with 64, of which 4 are active in both.

Run it as `python -m benchmarks.experts`.
The model is otherwise the MoE of `random_models.py`, and the batch is that of a `short` step.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import jaxrl
from benchmarks.random_models import MOE, random_model
from benchmarks.workloads import WORKLOADS

_COUNTS = (8, 64)
_PROMPT_TOKENS = 90
_REPEATS = 5


def make_sequences() -> list[jaxrl.TrainSequence]:
    workload = WORKLOADS["short"]
    generator = np.random.default_rng(0)
    vocabulary = MOE["vocab_size"]
    prompts = generator.integers(vocabulary, size=(workload.prompts_per_step, _PROMPT_TOKENS))
    return [
        jaxrl.TrainSequence(prompt, generator.integers(vocabulary, size=workload.max_new_tokens))
        for prompt in prompts
        for _ in range(workload.samples_per_prompt)
    ]


def cross_entropy(outputs: Any, fields: Any) -> Any:
    return -outputs.logprobs


def seconds_of_pass(trainer: jaxrl.Trainer, sequences: list[jaxrl.TrainSequence]) -> float:
    start = time.perf_counter()
    trainer.forward_backward(sequences, cross_entropy)
    return time.perf_counter() - start


def main() -> None:
    sequences = make_sequences()
    trainers = {}
    for count in _COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            trainers[count] = jaxrl.Trainer(
                random_model(MOE | {"num_experts": count}, Path(folder))
            )
            seconds_of_pass(trainers[count], sequences)  # This one compiles.
    in_turn = [
        [seconds_of_pass(trainer, sequences) for trainer in trainers.values()]
        for _ in range(_REPEATS)
    ]
    few, many = map(statistics.median, zip(*in_turn, strict=True))
    print(f"8 experts: {few:.2f} s; 64 experts: {many:.2f} s; ratio {many / few:.2f}")


if __name__ == "__main__":
    main()
