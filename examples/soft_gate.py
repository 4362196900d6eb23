"""A loss that no preset has: a smooth gate on the probability ratio, in the place of PPO's clip.

Each batch is trained on twice, so the second update is off-policy. A token's gradient then fades as
its ratio leaves 1, where clipping would cut it off. The task is that of `minimal_grpo.py`.
"""

import json
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl

PROMPTS = 32
SAMPLES = 8
PASSES = 2
STEEPNESS = 4.0


def soft_gate_loss(outputs: Any, fields: Mapping[str, jax.Array]) -> Any:
    """Each token's loss, and a metric. At a ratio of 1 the gate's slope is 1, as the ratio's is."""
    ratio = jnp.exp(outputs.logprobs - fields["old_logprobs"])
    gate = 4 / STEEPNESS * jax.nn.sigmoid(STEEPNESS * (ratio - 1))
    losses = -fields["weight"] * (fields["advantage"] * gate + 0.1 * outputs.entropy)
    return losses, {"ratio_max": ratio}


def reward(text: str, stop_reason: str, answer: str) -> float:
    """The share of the answer's digits, and of its end, that are in place."""
    in_place = sum(a == b for a, b in zip([*text, stop_reason], [*answer, "stop"], strict=False))
    return in_place / (len(answer) + 1)


def train(steps: int = 200) -> list[float]:
    """Train, and return each step's mean reward."""
    lines = files("jaxrl").joinpath("examples/reverse/train.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    model = jaxrl.load_model("example:reverse", random_weights=True)
    trainer = jaxrl.Trainer(model, learning_rate=1e-3)
    sampler = jaxrl.Sampler(model, max_context_tokens=16)
    generator = np.random.default_rng(0)

    mean_rewards = []
    for step in range(1, steps + 1):
        batch = [rows[index] for index in generator.choice(len(rows), PROMPTS, replace=False)]
        prompts = [model.encode(row["prompt"]) for row in batch]
        sampler.set_params(trainer.params)
        groups = sampler.sample(prompts, n=SAMPLES, max_new_tokens=4, seed=step)
        rewards = np.array(
            [
                [reward(sample.text, sample.stop_reason, row["answer"]) for sample in group]
                for row, group in zip(batch, groups, strict=True)
            ]
        )
        advantages = rewards - rewards.mean(axis=1, keepdims=True)
        advantages /= rewards.std(axis=1, keepdims=True) + 1e-6
        tokens = sum(len(sample.tokens) for group in groups for sample in group)
        sequences = [
            jaxrl.TrainSequence(
                prompt_tokens=prompt,
                tokens=sample.tokens,
                fields={"advantage": value, "old_logprobs": sample.logprobs, "weight": 1 / tokens},
            )
            for prompt, group, of_group in zip(prompts, groups, advantages, strict=True)
            for sample, value in zip(group, of_group, strict=True)
        ]
        for _ in range(PASSES):
            metrics = trainer.forward_backward(sequences, soft_gate_loss)
            trainer.optim_step()
        mean_rewards.append(float(rewards.mean()))
        if step % 50 == 0:
            print(
                f"step {step}: reward {rewards.mean():.2f}, ratio up to {metrics['ratio_max']:.2f}"
            )
    return mean_rewards


if __name__ == "__main__":
    train()
