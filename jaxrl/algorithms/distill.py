"""On-policy distillation: the student samples, and a teacher scores each token.

It is a policy gradient whose advantage for a token is the negative of its reverse KL:

    advantage_it = teacher_weight * (log teacher(token_it) - log old_policy(token_it))

The `distill` preset has no other advantage. With any other preset, this one is added to its own.
"""

from dataclasses import dataclass

from jaxrl.algorithms.losses import NUMBER
from jaxrl.algorithms.minibatch import Minibatch
from jaxrl.algorithms.policy_gradient import PolicyGradient, PolicyLoss
from jaxrl.config.resolve import ResolvedConfig
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.trainer.loss import Fields, Metrics, PerToken
from jaxrl.trainer.sequence import FieldType
from jaxrl.trainer.trainer import Trainer


class Distillation(PolicyGradient):
    """A policy gradient that also reads a teacher's log-probabilities."""

    def __init__(
        self, config: ResolvedConfig, hosts: HostGroup, reference: Trainer | None, teacher: Trainer
    ) -> None:
        super().__init__(config, hosts, reference)
        self._teacher = teacher
        self.frozen_models["teacher"] = teacher
        self.loss = DistillationLoss(
            settings=config.algorithm, user_surrogate=self.loss.user_surrogate
        )

    def add_frozen_logprobs(self, minibatch: Minibatch) -> None:
        super().add_frozen_logprobs(minibatch)
        minibatch.add_logprobs_of(self._teacher, "teacher_logprobs")


@dataclass(frozen=True, kw_only=True)
class DistillationLoss(PolicyLoss):
    """The policy-gradient loss, with the teacher's term in each token's advantage."""

    def advantages(self, old_logprobs: PerToken, fields: Fields) -> tuple[PerToken, Metrics]:
        reverse_kl = old_logprobs - fields["teacher_logprobs"]
        advantages = fields["advantage"] - self.settings.teacher_weight * reverse_kl
        return advantages, {"teacher_kl": reverse_kl}

    @property
    def has_other_terms(self) -> bool:
        return True

    @property
    def token_means(self) -> list[str]:
        return [*super().token_means, "teacher_kl"]

    @property
    def field_types(self) -> dict[str, FieldType]:
        return super().field_types | {"teacher_logprobs": NUMBER}


def check_same_tokens(other: Tokenizer, policy: Tokenizer) -> None:
    """A teacher or a critic reads the policy's ids. Their templates and stop tokens may differ."""
    if other.size != policy.size:
        raise InputError(f"its tokenizer has {other.size} ids, and the policy's {policy.size}.")
    for token in range(policy.size):
        theirs = other.decode([token])
        ours = policy.decode([token])
        if theirs != ours:
            raise InputError(
                f"its tokenizer reads id {token} as {theirs!r}, and the policy's as {ours!r}."
            )
