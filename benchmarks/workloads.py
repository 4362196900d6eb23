"""The work that every tool is given: GRPO on all weights, one update a step, no KL term."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    """The sizes and settings of one benchmark task."""

    prompts_per_step: int
    max_new_tokens: int
    samples_per_prompt: int = 8
    examples: int = 0
    """Worked examples from the end of the file, put before each question."""
    trains: bool = True
    instruction: str = ""
    """Put before each question."""
    stop_strings: Sequence[str] = ()
    context_tokens: int | None = None
    """Replaces the model's `max_position_embeddings`."""
    token_tolerance: float = 0.2
    """How far two runs' token counts may differ. A step of `long-tail` differs by about 7%."""

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt


_ONE_SENTENCE = Workload(
    prompts_per_step=2, max_new_tokens=256, stop_strings=(".", "\n"), context_tokens=32_768
)
WORKLOADS = {
    "short": Workload(prompts_per_step=2, max_new_tokens=64),
    "short-sampling": Workload(prompts_per_step=2, max_new_tokens=64, trains=False),
    "long-prompt": Workload(prompts_per_step=2, max_new_tokens=32, examples=3),
    "long-tail": Workload(prompts_per_step=8, max_new_tokens=256, trains=False),
    "long-answers": Workload(
        prompts_per_step=2,
        max_new_tokens=1024,
        trains=False,
        instruction="Write a comprehensive tutorial of 1000 words, with an introduction, several "
        "sections and a conclusion, on how to teach problems like this one:\n\n",
        token_tolerance=0.5,  # it has few samples, of very different lengths
    ),
    "cap-256": _ONE_SENTENCE,
    "cap-16384": replace(_ONE_SENTENCE, max_new_tokens=16_384),
}
LOW_CAP = "cap-256"
HIGH_CAP = "cap-16384"
"""These two give the same short answers, so their ratio is what a high cap costs by itself."""


def read_prompts(data: Path, workload: Workload, steps: int) -> list[str]:
    """GSM8K's questions in file order. Each is one user message."""
    rows = [json.loads(line) for line in data.read_bytes().splitlines()]
    count = steps * workload.prompts_per_step
    if len(rows) < count + workload.examples:
        raise ValueError(f"{data} has {len(rows)} rows, and {count + workload.examples} are needed")
    if not all(isinstance(row, dict) and row.keys() >= {"question", "answer"} for row in rows):
        raise ValueError(f"every row of {data} needs a question and an answer")
    worked = [f"{r['question']}\n{r['answer']}" for r in rows[len(rows) - workload.examples :]]
    questions = [workload.instruction + row["question"] for row in rows[:count]]
    return ["\n\n".join([*worked, question]) for question in questions]


def even_length(completion: str) -> float:
    """A reward that costs nothing and gives nearly every group advantages."""
    return float(len(completion) % 2 == 0)
