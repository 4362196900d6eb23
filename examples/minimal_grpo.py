"""GRPO written out on jaxrl's engine. A tiny model learns to reverse digits: "123=" gives "321"."""

import json
from importlib.resources import files

import numpy as np

import jaxrl

PROMPTS = 32
SAMPLES = 8


def reward(text: str, stop_reason: str, answer: str) -> float:
    """The share of the answer's digits, and of its end, that are in place, and a bonus for all."""
    in_place = sum(a == b for a, b in zip([*text, stop_reason], [*answer, "stop"], strict=False))
    return in_place / (len(answer) + 1) + 0.1 * (text.strip() == answer)


def train(steps: int = 300) -> jaxrl.Trainer:
    lines = files("jaxrl").joinpath("examples/reverse/train.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    model = jaxrl.load_model("example:reverse", random_weights=True)
    trainer = jaxrl.Trainer(model)
    sampler = jaxrl.Sampler(model, max_context_tokens=16)

    for step in range(steps):
        batch = [rows[(step * PROMPTS + i) % len(rows)] for i in range(PROMPTS)]
        prompts = [model.encode(row["prompt"]) for row in batch]
        sampler.set_params(trainer.params)
        first_index = step * PROMPTS * SAMPLES  # Each sample's number selects its random numbers.
        groups = sampler.sample(prompts, n=SAMPLES, max_new_tokens=4, first_index=first_index)

        sequences = []
        correct = 0
        for row, prompt, group in zip(batch, prompts, groups, strict=True):
            rewards = np.array([reward(x.text, x.stop_reason, row["answer"]) for x in group])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            correct += sum(sample.text == row["answer"] for sample in group)
            for sample, advantage in zip(group, advantages, strict=True):
                weight = 1 / (PROMPTS * SAMPLES * len(sample.tokens))  # A sum becomes a mean.
                fields = {"advantage": advantage, "weight": weight}
                sequences.append(jaxrl.TrainSequence(prompt, sample.tokens, fields))

        # With one update for each batch, GRPO's ratio is 1, and its gradient is that of this loss.
        # The entropy bonus keeps a model that starts from random weights exploring.
        trainer.forward_backward(
            sequences,
            lambda out, f: -f["weight"] * (f["advantage"] * out.logprobs + 0.1 * out.entropy),
        )
        trainer.optim_step(learning_rate=1e-3)
        if (step + 1) % 50 == 0:
            print(f"step {step + 1}: {correct / (PROMPTS * SAMPLES):.0%} of the samples correct")
    return trainer


if __name__ == "__main__":
    train()
