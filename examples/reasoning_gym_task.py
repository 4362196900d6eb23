"""Train on a task of `reasoning-gym`, which makes its rows here, so that no data is downloaded.

    pip install '.[reasoning-gym]'
    jaxrl train --config=examples/reasoning_gym_task.py --workdir=runs/gym

For another of its tasks, change `TASK` and `OPTIONS`. Most need a larger model and more tokens.
"""

import json
from typing import Any

import reasoning_gym
from reasoning_gym.utils import extract_answer

import jaxrl

TASK = "chain_sum"
OPTIONS = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}
ENTRIES = 1000
EVAL_ROWS = 50

DATASET = reasoning_gym.create_dataset(TASK, size=ENTRIES, seed=0, **OPTIONS)


def make_rows() -> list[dict[str, Any]]:
    """One row for each distinct question, so that no held-out question is trained on."""
    entries = {entry["question"]: entry for entry in DATASET}
    return [
        {"prompt": question, "answer": entry["answer"], "entry": json.dumps(entry, default=str)}
        for question, entry in entries.items()
    ]


def verified(sample: jaxrl.Sample) -> float:
    """The task's own score for the text in `<answer>` tags, or else for the last word."""
    words = sample.completion.split() or [""]
    answer = extract_answer(sample.completion) or words[-1].rstrip(".")
    return DATASET.score_answer(answer, json.loads(sample.row["entry"]))


def get_config() -> Any:
    rows = make_rows()
    config = jaxrl.default_config()
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.data.train = rows[EVAL_ROWS:]
    config.data.eval = rows[:EVAL_ROWS]
    config.data.prompt_template = "{prompt} ? Number only."
    config.rollout.prompts_per_step = 8
    config.rollout.samples_per_prompt = 8
    config.rollout.max_new_tokens = 10
    config.reward.functions = [f"{__file__}:verified"]
    config.optimizer.learning_rate = 1e-5
    config.run.max_steps = 20
    config.eval.every_steps = 10
    return config
