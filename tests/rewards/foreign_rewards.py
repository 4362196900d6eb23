"""Reward functions in the styles of TRL and verl. Each gives 1 if it was called as it expects."""

import numpy as np


def trl_chat(prompts, completions, completion_ids, level, **kwargs):
    kwargs["log_metric"]("level", 1.0)
    kwargs["log_extra"]("note", ["x"])
    assert prompts == [[{"role": "user", "content": "Q"}]]
    assert completions == [[{"role": "assistant", "content": "A"}]]
    assert (completion_ids, level, kwargs["answer"]) == ([[5, 6]], [3], [18])
    assert "prompt" not in kwargs
    return [1.0]


async def trl_text(completions, **kwargs):
    return [eval(text) for text in completions]


def trl_progress(completions, trainer_state):
    return np.full(len(completions), trainer_state.global_step / trainer_state.max_steps)


def trl_scalar(completions, **kwargs):
    return 1.0


def trl_singular(completions, prompt):
    return [0] * len(completions)


def verl_plain(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, solution_str, extra_info["index"]) == ("sums", "A", 4)
    return ground_truth == {"target": [1, 2]}


async def verl_dict(solution_str, ground_truth, method="strict"):
    return {"acc": 0, "score": float(ground_truth == {"target": [1, 2]})}


def verl_batch(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    return [{"score": float(text == "A")} for text in solution_strs]


def verl_answer(data_source, solution_str, ground_truth, extra_info):
    return solution_str == ground_truth and extra_info.get("index") is None


def verl_with_settings(data_source, solution_str, ground_truth, extra_info, threshold):
    return 0


def matches_solution(completions, solution, **kwargs):
    """None for a row without a solution."""
    said = [completion[0]["content"].split() for completion in completions]
    return [
        float(gold in words) if gold else None for words, gold in zip(said, solution, strict=True)
    ]


def shorter_is_better(completions, **kwargs):
    sizes = [len(completion[0]["content"]) for completion in completions]
    spread = max(sizes) - min(sizes)
    return [(max(sizes) - size) / spread if spread else 0.0 for size in sizes]


def get_repeat_penalty(size, worst=-1.0):
    def penalty(completions, **kwargs):
        said = [completion[0]["content"].split()[::size] for completion in completions]
        return [worst * (1 - len(set(words)) / len(words)) for words in said]

    return penalty


class ScaledLength:
    def __init__(self, scale=1.0):
        self.scale = scale

    def __call__(self, completions, **kwargs):
        return [self.scale * len(completion[0]["content"]) for completion in completions]
