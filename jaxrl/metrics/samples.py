"""Statistics of sampled groups. They read the gathered records, so no layout can change them."""

import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from jaxrl.types import Group, Trajectory


def length_metrics(groups: Sequence[Group]) -> dict[str, float]:
    responses = [response for group in groups for response in group.trajectories]
    lengths = [len(response.tokens) for response in responses]
    return {
        "length/mean": statistics.fmean(lengths),
        "length/max": max(lengths),
        "length/truncated": statistics.fmean(r.stop_reason == "length" for r in responses),
    }


def rollout_metrics(groups: Sequence[Group], reward_names: Sequence[str]) -> dict[str, float]:
    """Over every group that left the collector, trained on or not."""
    responses = [response for group in groups for response in group.trajectories]
    rewards = [reward for group in groups for reward in group.rewards]
    metrics = {"train/entropy": _token_entropy(responses), **_episode_metrics(responses)}
    if not rewards:  # distillation needs none
        return metrics
    correct = [response for response in responses if response.score.correct]
    metrics |= {
        "reward/mean": statistics.fmean(rewards),
        "reward/std": float(np.std(rewards)),
        "reward/unscored": len(responses) - len(rewards),
        **{f"reward/{name}": value for name, value in _pass_rates(groups).items()},
        "correct/count": len(correct),
    }
    if uniform := [len(set(group.rewards)) == 1 for group in groups if len(group.rewards) > 1]:
        metrics["reward/uniform_groups"] = statistics.fmean(uniform)
    parts = [response.score.parts for response in responses if response.score.reward is not None]
    for name, values in zip(reward_names, zip(*parts, strict=True), strict=True):
        metrics[f"reward/{name}/mean"] = statistics.fmean(values)
    if correct:
        lengths = [len(response.tokens) for response in correct]
        metrics["correct/length_mean"] = statistics.fmean(lengths)
        for percent in (25, 50, 75):
            metrics[f"correct/length_p{percent}"] = float(np.percentile(lengths, percent))
        metrics["correct/entropy"] = _token_entropy(correct)
    return metrics


def eval_metrics(groups: Sequence[Group], prefix: str) -> dict[str, float]:
    responses = [response for group in groups for response in group.trajectories]
    rewards = [reward for group in groups for reward in group.rewards]
    metrics = {
        "prompts": len(groups),
        "accuracy": statistics.fmean(response.score.correct for response in responses),
        **({"reward_mean": statistics.fmean(rewards)} if rewards else {}),
        **_pass_rates(groups),
        "unscored": len(responses) - len(rewards),
        "length_mean": statistics.fmean(len(response.tokens) for response in responses),
    }
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _episode_metrics(responses: Sequence[Trajectory]) -> dict[str, float]:
    if not responses[0].is_episode:
        return {}
    pairs = (pair for response in responses for pair in itertools.pairwise(response.turns))
    turns = sum(len(response.turns) for response in responses)
    continued = sum(turn.continues(before) for before, turn in pairs)
    return {
        "episode/turns_mean": turns / len(responses),
        "episode/sequences_mean": (turns - continued) / len(responses),
    }


def _pass_rates(groups: Sequence[Group]) -> dict[str, float]:
    """The chance that k of a group's samples, drawn without replacement, hold a correct one."""
    size = len(groups[0].trajectories)
    wrong = [sum(not response.score.correct for response in group.trajectories) for group in groups]
    ks = sorted({size, *(1 << power for power in range(size.bit_length()))})
    return {
        f"pass@{k}": statistics.fmean(1 - math.comb(n, k) / math.comb(size, k) for n in wrong)
        for k in ks
    }


def _token_entropy(responses: Sequence[Trajectory]) -> float:
    entropies = np.concatenate([r.entropies for r in responses])
    return float(entropies.mean(dtype=np.float64)) if len(entropies) else math.nan
