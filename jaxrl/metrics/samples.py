"""Statistics of sampled groups. They read the gathered records, so no layout can change them."""

import collections
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction

import numpy as np

from jaxrl.types import Group, Trajectory, all_trajectories

RewardNames = Callable[[str | None], Sequence[str]]
"""The names of the parts of a source's scores, in their order."""
Measure = Callable[[Group, Trajectory], Iterable[tuple[str, float]]]
"""The named numbers of one sample."""

EVAL_METRICS = (
    "prompts",
    "accuracy",
    "accuracy_stderr",
    "reward_mean",
    "reward_stderr",
    "unscored",
    "length_mean",
    "truncated",
)
"""Those that depend neither on the group size nor on the reward functions."""


def sample_metrics(groups: Sequence[Group], reward_names: RewardNames) -> dict[str, float]:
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
    metrics |= _function_metrics(groups, reward_names)
    if any(group.rewards for group in groups):
        metrics |= _reward_metrics(groups) | _correct_metrics(samples)
    for source in {group.draw.source for group in groups} - {None}:
        own = [group for group in groups if group.draw.source == source]
        outcomes = _means(own, _outcomes) | _function_metrics(own, reward_names)
        if "reward_mean" not in outcomes:
            del outcomes["accuracy"]
        metrics |= {f"source/{source}/{name}": value for name, value in outcomes.items()}
    return metrics


def eval_metrics(
    groups: Sequence[Group], prefix: str, reward_names: RewardNames
) -> dict[str, float]:
    """An evaluation's metrics. Each row has the same weight, however many samples it has."""
    accuracies = [group.correct_count / len(group.trajectories) for group in groups]
    rewards = [statistics.fmean(group.rewards) for group in groups if group.rewards]
    metrics = {
        "prompts": len(groups),
        **_means(groups, _outcomes),
        **standard_error("accuracy_stderr", accuracies),
        **standard_error("reward_stderr", rewards),
        **_pass_rates(groups),
        **_function_metrics(groups, reward_names),
        "unscored": _unscored(groups),
    }
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def pass_sizes(group_size: int) -> list[int]:
    """The values of k that pass@k is given for: 1, 2, 4, ... and the group size."""
    return sorted({group_size, *(1 << power for power in range(group_size.bit_length()))})


def standard_error(name: str, by_row: Sequence[float]) -> dict[str, float]:
    """That of a mean over rows. A row's samples are not independent, so it counts once."""
    if len(by_row) < 2:
        return {}
    return {name: statistics.stdev(by_row) / math.sqrt(len(by_row))}


def _means(groups: Sequence[Group], measure: Measure) -> dict[str, float]:
    """The mean of each number, over the samples that have it.

    A sample's weight is 1 over the size of its group, which differs between evaluation sets.
    """
    values: dict[str, dict[int, list[float]]] = collections.defaultdict(dict)
    for group in groups:
        for sample in group.trajectories:
            for name, value in measure(group, sample):
                values[name].setdefault(len(group.trajectories), []).append(float(value))
    means = {}
    for name, by_size in sorted(values.items()):
        weights = {size: Fraction(len(own), size) for size, own in by_size.items()}
        total = sum(weights[size] * Fraction(statistics.mean(by_size[size])) for size in by_size)
        means[name] = float(total / sum(weights.values()))
    return means


def _outcomes(group: Group, sample: Trajectory) -> Iterable[tuple[str, float]]:
    yield "accuracy", sample.score.correct
    yield "length_mean", len(sample.tokens)
    yield "truncated", sample.stop_reason == "length"
    if sample.score.reward is not None:
        yield "reward_mean", sample.score.reward


def _function_metrics(groups: Sequence[Group], reward_names: RewardNames) -> dict[str, float]:
    """Each function's mean, and the means of the numbers that came with the rewards."""

    def measure(group: Group, sample: Trajectory) -> Iterable[tuple[str, float]]:
        yield from sample.score.metrics.items()
        if sample.score.parts:
            parts = zip(reward_names(group.draw.source), sample.score.parts, strict=True)
            yield from ((f"{name}/mean", part) for name, part in parts if part is not None)

    return {f"reward/{name}": mean for name, mean in _means(groups, measure).items()}


def _reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    rewards = [reward for group in groups for reward in group.rewards]
    metrics = {
        "mean": statistics.fmean(rewards),
        "std": float(np.std(rewards)),
        "unscored": _unscored(groups),
        **_pass_rates(groups),
    }
    is_uniform = [len(set(group.rewards)) == 1 for group in groups if len(group.rewards) > 1]
    if is_uniform:
        metrics["uniform_groups"] = statistics.fmean(is_uniform)
    return {f"reward/{name}": value for name, value in metrics.items()}


def _unscored(groups: Sequence[Group]) -> int:
    return sum(sample.score.reward is None for sample in all_trajectories(groups))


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
    counts = [(len(group.trajectories), group.correct_count) for group in groups]
    return {
        f"pass@{k}": statistics.fmean(
            1 - math.comb(size - correct, k) / math.comb(size, k) for size, correct in counts
        )
        for k in pass_sizes(min(size for size, _ in counts))
    }


def _token_entropy(samples: Sequence[Trajectory]) -> float:
    entropies = np.concatenate([sample.fields["entropies"] for sample in samples])
    return float(entropies.mean(dtype=np.float64)) if len(entropies) else math.nan
