"""What the loop asks of an algorithm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from jaxrl.trainer.loss import StaticLoss
from jaxrl.trainer.trainer import Trainer
from jaxrl.types import Group


@dataclass(kw_only=True)
class Critic:
    """A model with a value head that an algorithm trains beside the policy."""

    trainer: Trainer
    loss: StaticLoss
    steps: int = 0
    """The steps that it has been trained in. A checkpoint stores them, and a resume sets them."""


class Algorithm(Protocol):
    """Makes the updates of one step. All hosts call it with the same groups."""

    @property
    def loss(self) -> StaticLoss:
        """The loss of its updates, which a plan compiles and a run compiles ahead of need."""

    @property
    def frozen_models(self) -> Mapping[str, Trainer]:
        """The other models that it reads, by role. A run loads them and keeps memory for them."""

    @property
    def critic(self) -> Critic | None:
        """Its critic, if any. A run also plans it, and saves it in the policy's checkpoints."""

    def update(
        self, trainer: Trainer, groups: Sequence[Group]
    ) -> tuple[list[Group], dict[str, float]]:
        """Train on the groups. Return them with their advantages, and the step's metrics."""
