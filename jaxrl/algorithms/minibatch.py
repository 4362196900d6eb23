"""Minibatches: the parts of a step's groups, each of which makes one update."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxrl.algorithms.sequences import train_sequences
from jaxrl.algorithms.split_samples import NO_OTHER_SEQUENCES, SplitSample
from jaxrl.config.resolve import ResolvedAlgorithm, ResolvedConfig
from jaxrl.distributed.randomness import Purpose, root_key
from jaxrl.trainer.routes import LOAD_MAX, ROUTE_MISMATCH
from jaxrl.trainer.sequence import TrainSequence
from jaxrl.trainer.trainer import Trainer
from jaxrl.types import Group, Trajectory, all_trajectories


@dataclass(kw_only=True)
class Minibatch:
    """The sequences of one update.

    Beside the sampler's fields, each has an `advantage`, a `loss_weight` and `is_stale`, which
    marks the tokens that an earlier step sampled. Each also has `old_logprobs`, which mean nothing
    while `has_old_logprobs` is false.
    """

    sequences: list[TrainSequence]
    split_samples: list[SplitSample]
    """The sequences of each sample that has several."""
    policy_versions: np.ndarray
    """The version that sampled each token that counts, whether or not it is in a sequence."""
    has_old_logprobs: bool = False

    def set_field(self, name: str, values: Sequence[Any]) -> None:
        """Give each sequence its value of a field."""
        for sequence, value in zip(self.sequences, values, strict=True):
            sequence.fields[name] = value

    def add_logprobs_of(self, frozen: Trainer, name: str) -> None:
        """Make a field of a reference's or a teacher's log-probabilities.

        Such a model uses its own routers: the routes are the policy's choice, and no part of it.
        It does take the sampling masks, so one that equals the policy gives the policy's values.
        """
        sequences = [replace(sequence, routes=None) for sequence in self.sequences]
        self.set_field(name, frozen.forward(sequences))

    def keep_old_logprobs(self, logprobs: Sequence[np.ndarray]) -> None:
        """Make these the `old_logprobs`, unless the minibatch has some already."""
        if not self.has_old_logprobs:
            self.has_old_logprobs = True
            self.set_field("old_logprobs", logprobs)
            self.set_field("has_old_logprobs", [True] * len(self.sequences))


def split_minibatches(
    groups: Sequence[Group], config: ResolvedConfig, version: int, *, keep_all: bool
) -> list[Minibatch]:
    """Deal whole groups into minibatches, shuffled by the seed and by which groups they are.

    A sample's tokens share its `advantage`, unless it has the field `advantages`. Unless
    `keep_all`, a sample with no advantage is left out. It still counts in the mean.
    """
    first_draw = min(group.draw.index for group in groups)
    key = (*root_key(config.run.seed, Purpose.MINIBATCHES), first_draw)
    order = np.random.default_rng(key).permutation(len(groups))
    count = min(config.optimizer.minibatches_per_step, len(groups))
    return [
        _minibatch([groups[index] for index in sorted(part)], config.algorithm, version, keep_all)
        for part in np.array_split(order, count)
    ]


def _minibatch(
    groups: Sequence[Group], settings: ResolvedAlgorithm, version: int, keep_all: bool
) -> Minibatch:
    def counts(trajectory: Trajectory) -> bool:
        is_masked = settings.mask_truncated and trajectory.stop_reason == "length"
        return trajectory.advantage is not None and len(trajectory.tokens) > 0 and not is_masked

    counted = list(filter(counts, all_trajectories(groups)))
    total_tokens = sum(len(trajectory.tokens) for trajectory in counted)
    samples = []
    for group in groups:
        prompt_tokens = np.array(group.draw.prompt.tokens, np.int32)
        for trajectory in filter(counts, group.trajectories):
            advantage: Any = trajectory.fields.get("advantages", trajectory.advantage)
            if not (keep_all or np.any(advantage)):
                continue
            divisor = {
                "sequence_mean": len(counted) * len(trajectory.tokens),
                "token_mean": total_tokens,
                "fixed_length": len(counted) * settings.normaliser_tokens,
            }[settings.aggregation]
            fields = {
                "advantage": advantage,
                "loss_weight": 1 / divisor,
                "is_stale": trajectory.fields["policy_versions"] < version,
                "old_logprobs": 0.0,
                "has_old_logprobs": False,
                **NO_OTHER_SEQUENCES,
            }
            samples.append(train_sequences(prompt_tokens, trajectory, fields))
    versions = [trajectory.fields["policy_versions"] for trajectory in counted]
    no_versions = np.zeros(0, np.int32)
    return Minibatch(
        sequences=[sequence for sample in samples for sequence in sample],
        split_samples=[sample for sample in samples if len(sample) > 1],
        policy_versions=np.concatenate([no_versions, *versions]),
    )


class UpdateLog:
    """Collects the results of a step's updates, and makes the step's metrics of them."""

    def __init__(self) -> None:
        self._results: list[dict[str, float]] = []
        self._staleness: list[np.ndarray] = []

    def add(self, minibatch: Minibatch, version: int, result: dict[str, float]) -> None:
        """`version` is the one that the update began at."""
        self._results.append(result)
        self._staleness.append(version - minibatch.policy_versions)

    def metrics(self, trainer: Trainer, token_means: Sequence[str]) -> dict[str, float]:
        """`token_means` names the loss's metrics that are reported as means over the tokens."""
        results = self._results
        metrics = {
            "train/loss": statistics.fmean(result["loss"] for result in results),
            "train/grad_norm": statistics.fmean(result["grad_norm"] for result in results),
            "train/learning_rate": results[0]["learning_rate"],
            "train/updates": trainer.version,
            "train/skipped_updates": trainer.load().skipped_updates,
        }
        for name in token_means:  # An update with no sequence has none of the loss's metrics.
            metrics[f"train/{name}"] = sum(x.get(name, 0) for x in results) / self._tokens
        for name in (LOAD_MAX, ROUTE_MISMATCH):
            if values := [result[name] for result in results if name in result]:
                metrics[name] = statistics.fmean(values)
        return metrics

    def off_policy_metrics(self) -> dict[str, float]:
        """How far the policy that sampled was from the one that was trained."""
        staleness = np.concatenate(self._staleness)
        gaps = [result.get("logprob_gap_max", 0.0) for result in self._results]
        return {
            "train/logprob_gap_max": float(np.max(gaps)),
            "train/staleness_max": int(staleness.max(initial=0)),
            "train/staleness_mean": int(staleness.sum()) / self._tokens,
        }

    @property
    def _tokens(self) -> int:
        return max(1, sum(map(len, self._staleness)))
