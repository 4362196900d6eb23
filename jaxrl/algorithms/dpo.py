"""Direct preference optimisation (Rafailov et al., 2023): prefer one response of a pair.

    reward_i = beta * (log policy(response_i) - log reference(response_i))
    margin   = reward_chosen - reward_rejected
    loss     = -mean log sigmoid(margin)

The trainer adds up losses of single tokens, and a pair's responses need not share a micro-batch. So
an update has two passes. A forward pass gives each pair's margin. By the chain rule, the gradient
is then that of a policy gradient in which the chosen response has the advantage 1, the rejected one
has -1, and both are weighted by `beta * sigmoid(-margin)`. That holds however they are packed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxrl.algorithms.losses import NUMBER
from jaxrl.algorithms.minibatch import UpdateLog, split_minibatches
from jaxrl.config.resolve import ResolvedConfig
from jaxrl.trainer.loss import Fields, Metrics, Outputs, PerToken, StaticLoss
from jaxrl.trainer.sequence import FieldType
from jaxrl.trainer.trainer import Trainer
from jaxrl.types import Group

BySide = Float[np.ndarray, "pairs 2"]
"""A number for each pair's chosen response, and one for its rejected response."""


class DirectPreferenceOptimisation:
    """The updates of one step, from groups that each hold a chosen and a rejected response."""

    critic = None

    def __init__(self, config: ResolvedConfig, reference: Trainer) -> None:
        """`reference` is the starting model."""
        self._config = config
        self._reference = reference
        self.loss = LinearLoss()
        self.frozen_models = {"reference": reference}

    def update(
        self, trainer: Trainer, groups: Sequence[Group]
    ) -> tuple[list[Group], dict[str, float]]:
        beta = self._config.algorithm.dpo_beta
        groups = list(map(_with_advantages, groups))
        minibatches = split_minibatches(groups, self._config, trainer.version, keep_all=True)
        of_reference = [sum_by_side(self._reference.forward(x.sequences)) for x in minibatches]

        log = UpdateLog()
        comparisons = []
        for _ in range(self._config.optimizer.passes_per_step):
            for minibatch, reference_logprobs in zip(minibatches, of_reference, strict=True):
                logprobs = sum_by_side(trainer.forward(minibatch.sequences))
                comparison = Comparison.of(logprobs, reference_logprobs, beta)
                comparisons.append(comparison)
                weights = beta * _sigmoid(-comparison.margins) / len(logprobs)
                minibatch.set_field("loss_weight", np.repeat(weights, 2).tolist())
                version = trainer.version
                result = trainer.forward_backward(minibatch.sequences, self.loss)
                log.add(minibatch, version, result | trainer.optim_step())
        # The linear loss has only DPO's gradient, so its value gives way to DPO's own.
        return groups, log.metrics(trainer, []) | pair_metrics(comparisons, "train")


@dataclass(frozen=True)
class LinearLoss(StaticLoss):
    """A loss that is linear in the log-probabilities. The fields hold its coefficients."""

    def __call__(self, outputs: Outputs, fields: Fields) -> tuple[PerToken, Metrics]:
        return -fields["advantage"] * fields["loss_weight"] * outputs.logprobs, {}

    @property
    def field_types(self) -> dict[str, FieldType]:
        return {"advantage": NUMBER, "loss_weight": NUMBER}


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What the policy makes of some pairs."""

    logprobs: BySide
    rewards: BySide

    @classmethod
    def of(cls, logprobs: BySide, reference_logprobs: BySide, beta: float) -> "Comparison":
        return cls(logprobs=logprobs, rewards=beta * (logprobs - reference_logprobs))

    @property
    def margins(self) -> Float[np.ndarray, " pairs"]:
        chosen, rejected = self.rewards.T
        return chosen - rejected


def sum_by_side(token_logprobs: Sequence[np.ndarray]) -> BySide:
    """The log-probabilities of whole responses. Each chosen one is followed by its rejected one."""
    return np.array([values.sum(dtype=np.float64) for values in token_logprobs]).reshape(-1, 2)


class _PairMetrics(NamedTuple):
    loss: np.ndarray
    accuracy: np.ndarray
    margin: np.ndarray
    chosen_reward: np.ndarray
    rejected_reward: np.ndarray
    chosen_logprob: np.ndarray
    rejected_logprob: np.ndarray


PAIR_METRICS = _PairMetrics._fields


def pair_metrics(comparisons: Sequence[Comparison], prefix: str) -> dict[str, float]:
    """The means over all the pairs. A tie is not accurate, so the starting model has accuracy 0."""
    margins = np.concatenate([each.margins for each in comparisons])
    chosen_rewards, rejected_rewards = np.concatenate([each.rewards for each in comparisons]).T
    chosen_logprobs, rejected_logprobs = np.concatenate([each.logprobs for each in comparisons]).T
    by_pair = _PairMetrics(
        loss=np.logaddexp(0, -margins),
        accuracy=margins > 0,
        margin=margins,
        chosen_reward=chosen_rewards,
        rejected_reward=rejected_rewards,
        chosen_logprob=chosen_logprobs,
        rejected_logprob=rejected_logprobs,
    )
    return {f"{prefix}/{name}": float(values.mean()) for name, values in by_pair._asdict().items()}


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))  # No margin overflows this form.


def _with_advantages(group: Group) -> Group:
    chosen, rejected = group.trajectories
    trajectories = (replace(chosen, advantage=1.0), replace(rejected, advantage=-1.0))
    return replace(group, trajectories=trajectories)
