"""Statistics of sampled groups. They read the gathered records, so no layout can change them."""

import collections
import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from jaxrl.types import Group, Trajectory, all_trajectories


def sample_metrics(groups: Sequence[Group], reward_names: Sequence[str]) -> dict[str, float]:
    """A step's metrics over every group that left the collector, trained on or not.

    Each is there if the samples have what it measures: distillation may have no rewards, and the
    responses of supervised training have no entropies.
    """
    samples = all_trajectories(groups)
    lengths = [len(sample.tokens) for sample in samples]
    metrics = {
        "length/mean": statistics.fmean(lengths),
        "length/max": max(lengths),
        "length/truncated": statistics.fmean(sample.stop_reason == "length" for sample in samples),
    }
    if "entropies" in samples[0].fields:
        metrics["train/entropy"] = _token_entropy(samples)
    if samples[0].is_episode:
        metrics |= _episode_metrics(samples)
    metrics |= _returned_metrics(samples)
    if any(group.rewards for group in groups):
        metrics |= _reward_metrics(groups, reward_names) | _correct_metrics(samples)
    return metrics


def eval_metrics(groups: Sequence[Group], prefix: str) -> dict[str, float]:
    samples = all_trajectories(groups)
    rewards = [reward for group in groups for reward in group.rewards]
    metrics = {
        "prompts": len(groups),
        "accuracy": statistics.fmean(sample.score.correct for sample in samples),
        **({"reward_mean": statistics.fmean(rewards)} if rewards else {}),
        **_pass_rates(groups),
        **_returned_metrics(samples),
        "unscored": len(samples) - len(rewards),
        "length_mean": statistics.fmean(len(sample.tokens) for sample in samples),
    }
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _reward_metrics(groups: Sequence[Group], reward_names: Sequence[str]) -> dict[str, float]:
    rewards = [reward for group in groups for reward in group.rewards]
    metrics = {
        "mean": statistics.fmean(rewards),
        "std": float(np.std(rewards)),
        "unscored": len(all_trajectories(groups)) - len(rewards),
        **_pass_rates(groups),
    }
    is_uniform = [len(set(group.rewards)) == 1 for group in groups if len(group.rewards) > 1]
    if is_uniform:
        metrics["uniform_groups"] = statistics.fmean(is_uniform)
    parts = [sample.score.parts for group in groups for sample in group.scored]
    for name, values in zip(reward_names, zip(*parts, strict=True), strict=True):
        given = [value for value in values if value is not None]
        if given:
            metrics[f"{name}/mean"] = statistics.fmean(given)
    return {f"reward/{name}": value for name, value in metrics.items()}


def _returned_metrics(samples: Sequence[Trajectory]) -> dict[str, float]:
    """The mean of each number that came with a reward, over the samples that have it."""
    values: dict[str, list[float]] = collections.defaultdict(list)
    for sample in samples:
        for name, value in sample.score.metrics.items():
            values[name].append(value)
    return {f"reward/{name}": statistics.mean(values[name]) for name in sorted(values)}


def _correct_metrics(samples: Sequence[Trajectory]) -> dict[str, float]:
    correct = [sample for sample in samples if sample.score.correct]
    metrics: dict[str, float] = {"correct/count": len(correct)}
    if correct:
        lengths = [len(sample.tokens) for sample in correct]
        metrics["correct/length_mean"] = statistics.fmean(lengths)
        for percent in (25, 50, 75):
            metrics[f"correct/length_p{percent}"] = float(np.percentile(lengths, percent))
        metrics["correct/entropy"] = _token_entropy(correct)
    return metrics


def _episode_metrics(episodes: Sequence[Trajectory]) -> dict[str, float]:
    pairs = (pair for episode in episodes for pair in itertools.pairwise(episode.turns))
    turns = sum(len(episode.turns) for episode in episodes)
    continued = sum(turn.continues(before) for before, turn in pairs)
    return {
        "episode/turns_mean": turns / len(episodes),
        "episode/sequences_mean": (turns - continued) / len(episodes),
    }


def _pass_rates(groups: Sequence[Group]) -> dict[str, float]:
    """The chance that k of a group's samples, drawn without replacement, hold a correct one."""
    size = len(groups[0].trajectories)
    wrong = [sum(not sample.score.correct for sample in group.trajectories) for group in groups]
    ks = sorted({size, *(1 << power for power in range(size.bit_length()))})
    return {
        f"pass@{k}": statistics.fmean(1 - math.comb(n, k) / math.comb(size, k) for n in wrong)
        for k in ks
    }


def _token_entropy(samples: Sequence[Trajectory]) -> float:
    entropies = np.concatenate([sample.fields["entropies"] for sample in samples])
    return float(entropies.mean(dtype=np.float64)) if len(entropies) else math.nan
