"""GRPO, and the policy-gradient algorithms that differ from it in a setting or two.

A group is the G responses that were sampled for one prompt. GRPO (Shao et al., 2024) trains each
response i by how its reward compares with its group's:

    advantage_i = (reward_i - mean(rewards)) / std(rewards)
    ratio_it    = policy(token_it) / old_policy(token_it)
    loss        = -mean_i mean_t min(ratio_it * advantage_i, clip(ratio_it, 0.8, 1.2) * advantage_i)

A step splits its groups into minibatches, and makes one update of the optimizer from each in each
pass. By default that is a single update. The old policy is the one at the start of the step, held
constant. So in the first update the ratio's value is 1 and nothing is clipped, but its gradient is
not 0: it is that of the token's log-probability.

The paper's KL penalty and an entropy bonus are added to the loss if their weights are set.
`config/presets.py` lists what DAPO, GSPO and the others change.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxrl.algorithms import advantages as estimators
from jaxrl.algorithms.losses import (
    FLAG,
    NUMBER,
    Flags,
    UserSurrogate,
    bounded,
    correction_weights,
    find_surrogate,
    mean_log_ratio,
    regularisers,
)
from jaxrl.algorithms.minibatch import Minibatch, UpdateLog, split_minibatches
from jaxrl.algorithms.split_samples import NO_OTHER_SEQUENCES, sum_other_sequences
from jaxrl.config.resolve import ResolvedAlgorithm, ResolvedConfig
from jaxrl.distributed.hosts import HostGroup
from jaxrl.trainer.loss import Fields, Metrics, Outputs, PerToken, StaticLoss
from jaxrl.trainer.sequence import FieldType
from jaxrl.trainer.trainer import Trainer
from jaxrl.types import Group


class PolicyGradient:
    """The updates of one step, from groups whose samples have rewards."""

    critic = None

    def __init__(self, config: ResolvedConfig, hosts: HostGroup, reference: Trainer | None) -> None:
        """`reference` is the starting model, if the loss has a KL penalty."""
        settings = config.algorithm
        self._config = config
        self._reference = reference
        self._user_advantages = None
        if ":" in settings.advantage:  # `file.py:function` names the user's own estimator.
            self._user_advantages = estimators.UserAdvantages(settings.advantage, hosts)
        self.loss = PolicyLoss(settings=settings, user_surrogate=find_surrogate(settings))
        self.frozen_models = {"reference": reference} if reference else {}

    def update(
        self, trainer: Trainer, groups: Sequence[Group]
    ) -> tuple[list[Group], dict[str, float]]:
        groups = self.assign_advantages(groups)
        return groups, self.train(trainer, groups)

    def train(self, trainer: Trainer, groups: Sequence[Group]) -> dict[str, float]:
        """Make the updates from groups that have their advantages, and return the metrics."""
        # Each sample becomes a sequence: its prompt, its response, and the loss's constant inputs,
        # which are called fields. Only the response's tokens have a loss. A sample whose advantage
        # is 0 skips the forward and backward pass, unless the loss has terms that need none.
        minibatches = split_minibatches(
            groups, self._config, trainer.version, keep_all=self.loss.has_other_terms
        )
        for minibatch in minibatches:
            self.add_frozen_logprobs(minibatch)
        # The first update's own forward pass is that of the old policy. The later minibatches are
        # trained on after the policy has moved, so they need a forward pass now.
        for minibatch in minibatches[1:]:
            minibatch.keep_old_logprobs(trainer.forward(minibatch.sequences))

        log = UpdateLog()
        for _ in range(self._config.optimizer.passes_per_step):
            for minibatch in minibatches:
                version = trainer.version
                sum_other_sequences(minibatch.split_samples, trainer, self._config.algorithm)
                sequences = minibatch.sequences
                result = trainer.forward_backward(sequences, self.loss, return_logprobs=True)
                # Later passes compare with the log-probabilities of the first.
                minibatch.keep_old_logprobs(result.pop("logprobs"))
                result |= trainer.optim_step()
                log.add(minibatch, version, result)
        return log.metrics(trainer, self.loss.token_means) | log.off_policy_metrics()

    def assign_advantages(self, groups: Sequence[Group]) -> list[Group]:
        """Give each sample its advantage, which all its tokens share.

        A sample whose reward failed gets none, and is left out of its group's mean and of the loss.
        """
        kind = self._config.algorithm.advantage
        if kind in ("one", "zero"):  # These ignore the rewards, as distillation does.
            value = 1.0 if kind == "one" else 0.0
            return [estimators.with_constant_advantage(group, value) for group in groups]
        # The rewards are shaped only by DAPO's length penalty, which GRPO does not have.
        rewards = [estimators.shaped_rewards(group, self._config) for group in groups]
        if self._user_advantages:
            advantages = self._user_advantages(rewards, groups)
        elif kind == "batch_std":
            advantages = estimators.batch_normalised(rewards, groups)
        else:
            advantages = [group_advantages(of_group, kind) for of_group in rewards]
        return list(map(estimators.with_advantages, groups, advantages))

    def add_frozen_logprobs(self, minibatch: Minibatch) -> None:
        if self._reference:
            minibatch.add_logprobs_of(self._reference, "ref_logprobs")


def group_advantages(rewards: np.ndarray, kind: str) -> np.ndarray:
    """How much better each of a group's rewards is than the others."""
    centred = rewards - estimators.exact_mean(rewards)
    if kind == "group_std":  # GRPO
        return centred / (rewards.std() + estimators.EPSILON)
    if kind == "leave_one_out":  # RLOO: each reward less the mean of the others
        return centred * len(rewards) / (len(rewards) - 1)
    return centred  # "group_mean", as in Dr. GRPO


@dataclass(frozen=True, kw_only=True)
class PolicyLoss(StaticLoss):
    """Each token's share of an update's loss. The trainer adds them up and differentiates.

    `outputs` is what the policy computes now, and `fields` are the sequences' constants.
    """

    settings: ResolvedAlgorithm
    user_surrogate: UserSurrogate | None

    def __call__(self, outputs: Outputs, fields: Fields) -> tuple[PerToken, Metrics]:
        old_logprobs = self.old_logprobs(outputs, fields)
        advantages, metrics = self.advantages(old_logprobs, fields)
        losses, is_clipped = self.surrogate(outputs, fields, old_logprobs, advantages)

        # With asynchronous collection a response can span several steps. Its earlier tokens are
        # then stale, and importance sampling weights each by old_policy / (the policy that sampled
        # it). By default every other token's correction is 1, and the penalties are 0.
        gap = old_logprobs - fields["sampled_logprobs"]
        correction, was_capped = correction_weights(self.settings, outputs, fields, gap)
        penalties, penalty_metrics = regularisers(self.settings, outputs, fields)

        # `split_minibatches` has set each weight so that the sum is the mean. In GRPO it is
        # 1 / (the minibatch's samples, those with advantage 0 too * this response's tokens).
        losses = fields["loss_weight"] * (correction * losses + penalties)
        metrics |= penalty_metrics | {
            "clip_fraction": is_clipped,
            "correction_clip_fraction": was_capped,
            "logprob_gap_max": jnp.where(fields["is_stale"], 0, jnp.abs(gap)),
        }
        return losses, metrics

    def old_logprobs(self, outputs: Outputs, fields: Fields) -> PerToken:
        """The old policy's log-probabilities. In the first update they are the policy's own."""
        own = stop_gradient(outputs.logprobs)  # a constant, so the ratio keeps its gradient
        return jnp.where(fields["has_old_logprobs"], fields["old_logprobs"], own)

    def advantages(self, old_logprobs: PerToken, fields: Fields) -> tuple[PerToken, Metrics]:
        """Each token's advantage, with any metrics of it. Distillation overrides this."""
        return fields["advantage"], {}

    def surrogate(
        self, outputs: Outputs, fields: Fields, old_logprobs: PerToken, advantages: PerToken
    ) -> tuple[PerToken, Flags]:
        """The loss whose gradient is the policy gradient, and the tokens that were clipped."""
        settings = self.settings
        logprobs = outputs.logprobs
        nowhere = jnp.zeros(logprobs.shape, bool)
        if self.user_surrogate:
            return self.user_surrogate(logprobs, old_logprobs, advantages), nowhere
        if settings.surrogate == "reinforce":
            return -advantages * logprobs, nowhere

        log_ratio = logprobs - old_logprobs
        if settings.surrogate == "sequence_clipped":
            # GSPO: every token takes its sample's mean log-ratio. The second term equals 0, and
            # only carries the token's own gradient.
            mean = stop_gradient(mean_log_ratio(outputs, fields, log_ratio))
            log_ratio = mean + (logprobs - stop_gradient(logprobs))
        ratio = jnp.exp(bounded(log_ratio))
        low = 1 - settings.clip_low
        high = 1 + settings.clip_high
        if settings.surrogate == "cispo":  # The clipped ratio is a weight, and stops no gradient.
            weight = stop_gradient(jnp.clip(ratio, low, high))
            return -advantages * weight * logprobs, weight != ratio

        # PPO's minimum, case by case. With a positive advantage the ratio is capped at `high`. With
        # a negative one it is floored at `low`, and capped at `dual_clip` if that is set. A token
        # that is clipped has no gradient.
        floor = jnp.where(advantages < 0, low, 0)
        ceiling = jnp.where(advantages > 0, high, settings.dual_clip or jnp.inf)
        is_clipped = (advantages != 0) & ((ratio < floor) | (ratio > ceiling))
        clipped_ratio = jnp.where(is_clipped, jnp.clip(ratio, floor, ceiling), ratio)
        return -advantages * clipped_ratio, is_clipped

    @property
    def has_other_terms(self) -> bool:
        """Whether a sample whose advantage is 0 may still have a gradient."""
        return bool(self.settings.kl_weight or self.settings.entropy_weight or self.user_surrogate)

    @property
    def token_means(self) -> list[str]:
        """The metrics that are logged as means over the tokens."""
        kl = ["kl"] if self.settings.kl_weight else []
        return ["clip_fraction", "correction_clip_fraction", *kl]

    @property
    def field_types(self) -> dict[str, FieldType]:
        numbers = ["advantage", "loss_weight", "old_logprobs", "sampled_logprobs", "ref_logprobs"]
        numbers += NO_OTHER_SEQUENCES
        return dict.fromkeys(numbers, NUMBER) | {"has_old_logprobs": FLAG, "is_stale": FLAG}
