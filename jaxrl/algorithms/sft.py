"""Supervised fine-tuning: make the responses in the data more likely.

    loss = -mean_t log policy(token_t)

The mean is over the assistant's tokens of all conversations in the minibatch. That is a policy
gradient in which every advantage is 1, so the settings that change a token's loss apply here too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxrl.algorithms.advantages import with_constant_advantage
from jaxrl.algorithms.losses import find_surrogate, regularisers
from jaxrl.algorithms.minibatch import UpdateLog, split_minibatches
from jaxrl.algorithms.policy_gradient import PolicyLoss
from jaxrl.algorithms.split_samples import sum_other_sequences
from jaxrl.config.resolve import ResolvedConfig
from jaxrl.trainer.loss import Fields, Metrics, Outputs, PerToken
from jaxrl.trainer.trainer import Trainer
from jaxrl.types import Group


class SupervisedFineTuning:
    """The updates of one step, from groups that each hold one conversation of the data."""

    critic = None

    def __init__(self, config: ResolvedConfig, reference: Trainer | None) -> None:
        """`reference` is the starting model, if the loss has a KL penalty."""
        settings = config.algorithm
        self._config = config
        self._reference = reference
        self.loss = SupervisedLoss(settings=settings, user_surrogate=find_surrogate(settings))
        self.frozen_models = {"reference": reference} if reference else {}

    def update(
        self, trainer: Trainer, groups: Sequence[Group]
    ) -> tuple[list[Group], dict[str, float]]:
        groups = [with_constant_advantage(group, 1.0) for group in groups]
        minibatches = split_minibatches(groups, self._config, trainer.version, keep_all=True)
        if self._reference:
            for minibatch in minibatches:
                minibatch.add_logprobs_of(self._reference, "ref_logprobs")

        log = UpdateLog()
        for minibatch in minibatches * self._config.optimizer.passes_per_step:
            sum_other_sequences(minibatch.split_samples, trainer, self._config.algorithm)
            result = trainer.forward_backward(minibatch.sequences, self.loss, return_logprobs=True)
            minibatch.keep_old_logprobs(result.pop("logprobs"))  # for a surrogate with a ratio
            log.add(minibatch, trainer.version, result | trainer.optim_step())
        return groups, log.metrics(trainer, ["kl"] if self._reference else [])


@dataclass(frozen=True, kw_only=True)
class SupervisedLoss(PolicyLoss):
    """Each token's share of the loss. The preset's surrogate makes it `-outputs.logprobs`."""

    def __call__(self, outputs: Outputs, fields: Fields) -> tuple[PerToken, Metrics]:
        old_logprobs = self.old_logprobs(outputs, fields)
        losses, _ = self.surrogate(outputs, fields, old_logprobs, fields["advantage"])
        penalties, metrics = regularisers(self.settings, outputs, fields)
        return fields["loss_weight"] * (losses + penalties), metrics
