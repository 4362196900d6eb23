"""PPO with a critic (Schulman et al., 2017), and generalised advantage estimation (GAE).

The critic gives each token t a value: the reward that it expects from all that comes before t. A
sample's reward arrives with its last token, after which the value is 0.

    error_t     = reward_t + gamma * value_(t+1) - value_t
    advantage_t = error_t + gamma * gae_lambda * advantage_(t+1)
    return_t    = value_t + advantage_t
    critic loss = mean_t (critic(t) - return_t)^2 / 2

In an episode, t runs over the policy's own tokens of all turns, and skips the messages between
them. The advantages are standardised over the step's tokens, and the policy is then trained as in
`policy_gradient.py`. No sample is compared with its group, so a group may have just one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxrl.algorithms.advantages import EPSILON, exact_mean, shaped_rewards
from jaxrl.algorithms.base import Critic
from jaxrl.algorithms.losses import NUMBER
from jaxrl.algorithms.minibatch import UpdateLog, split_minibatches
from jaxrl.algorithms.policy_gradient import PolicyGradient
from jaxrl.algorithms.sequences import train_sequences
from jaxrl.config.resolve import ResolvedConfig
from jaxrl.trainer.loss import Fields, Metrics, PerToken, StaticLoss, ValueOutputs
from jaxrl.trainer.sequence import FieldType, TrainSequence
from jaxrl.trainer.trainer import Trainer
from jaxrl.types import Group, Trajectory


class Ppo:
    """The updates of one step: the policy's, unless the critic is warming up, and the critic's."""

    def __init__(self, config: ResolvedConfig, policy: PolicyGradient, critic: Trainer) -> None:
        """`policy` trains the policy on the advantages, and `critic` has a value head."""
        self._config = config
        self._policy = policy
        self.loss = policy.loss
        self.frozen_models = policy.frozen_models
        self.critic = Critic(trainer=critic, loss=ValueLoss())

    def update(
        self, trainer: Trainer, groups: Sequence[Group]
    ) -> tuple[list[Group], dict[str, float]]:
        groups, metrics = self.assign_advantages(groups)
        is_warming_up = self.critic.steps < self._config.critic.warmup_steps
        # A signal waits once a model has moved. So the critic, which may be smaller, comes last.
        if is_warming_up:
            metrics |= _metrics_at_rest(trainer)
        else:
            metrics |= self._policy.train(trainer, groups)
        metrics |= self._train_critic(groups)
        self.critic.steps += 1
        return groups, metrics | {"critic/warming_up": int(is_warming_up)}

    def assign_advantages(self, groups: Sequence[Group]) -> tuple[list[Group], dict[str, float]]:
        """Give each scored sample `values`, `returns` and `advantages`, and measure the critic.

        Its own `advantage` is the mean of its tokens'. A sample whose reward failed gets nothing.
        """
        settings = self._config.algorithm
        rewards = np.concatenate([shaped_rewards(group, self._config) for group in groups])
        values = self._values(groups)
        errors = [
            gae(reward, of_sample, settings.gamma, settings.gae_lambda)
            for reward, of_sample in zip(rewards, values, strict=True)
        ]
        estimates = zip(values, errors, standardised(errors), strict=True)

        def with_estimates(sample: Trajectory) -> Trajectory:
            if sample.score.reward is None:
                return sample
            value, error, advantage = next(estimates)
            fields = {"values": value, "returns": value + error, "advantages": advantage}
            mean = float(advantage.mean()) if len(advantage) else 0.0
            return replace(sample, fields={**sample.fields, **fields}, advantage=mean)

        groups = [
            replace(x, trajectories=tuple(map(with_estimates, x.trajectories))) for x in groups
        ]
        return groups, _value_metrics(np.concatenate(values), np.concatenate(errors))

    def _values(self, groups: Sequence[Group]) -> list[np.ndarray]:
        """The values of each scored sample's own tokens, each in the context that sampled it."""
        samples = []
        for group in groups:
            prompt = np.array(group.draw.prompt.tokens, np.int32)
            samples += [train_sequences(prompt, _for_critic(x), {}) for x in group.scored]
        outputs = iter(self.critic.trainer.forward([x for sample in samples for x in sample]))

        def own_values(sequence: TrainSequence) -> np.ndarray:
            return next(outputs)[slice(None) if sequence.loss_mask is None else sequence.loss_mask]

        return [np.concatenate([own_values(x) for x in sample]) for sample in samples]

    def _train_critic(self, groups: Sequence[Group]) -> dict[str, float]:
        """The critic is the baseline, so a truncated sample counts here even where it is masked."""
        critic = self.critic.trainer
        settings = replace(self._config.algorithm, aggregation="token_mean", mask_truncated=False)
        config = replace(self._config, algorithm=settings)
        groups = [replace(x, trajectories=tuple(map(_for_critic, x.trajectories))) for x in groups]
        minibatches = split_minibatches(groups, config, critic.version, keep_all=True)
        log = UpdateLog()
        for minibatch in minibatches * config.optimizer.passes_per_step:
            result = critic.forward_backward(minibatch.sequences, self.critic.loss)
            log.add(minibatch, critic.version, result | critic.optim_step())
        metrics = log.metrics(critic, token_means=[])
        return {f"critic/{name.removeprefix('train/')}": metrics[name] for name in metrics}


@dataclass(frozen=True)
class ValueLoss(StaticLoss):
    """Each token's share of the critic's loss."""

    def __call__(self, outputs: ValueOutputs, fields: Fields) -> tuple[PerToken, Metrics]:
        return fields["loss_weight"] * (outputs.values - fields["returns"]) ** 2 / 2, {}

    @property
    def field_types(self) -> dict[str, FieldType]:
        return {"loss_weight": NUMBER, "returns": NUMBER}


def gae(reward: float, values: np.ndarray, gamma: float, gae_lambda: float) -> np.ndarray:
    """The advantage of each of a sample's tokens, in float64."""
    values = values.astype(np.float64)
    advantages = np.append(gamma * values[1:], reward) - values
    # Each pass doubles the number of errors that an advantage sums, so no loop runs over tokens.
    reach = 1
    while reach < len(advantages):
        advantages[:-reach] += (gamma * gae_lambda) ** reach * advantages[reach:]
        reach *= 2
    return advantages


def standardised(advantages: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The samples' advantages with a mean of 0 and a deviation of 1 over all their tokens.

    A lone sample's stay as they are, because their mean is all that they say of its reward.
    """
    if sum(len(of_sample) > 0 for of_sample in advantages) < 2:
        return advantages
    by_token = np.concatenate(advantages)
    mean = exact_mean(by_token)
    scale = by_token.std() + EPSILON
    return [(of_sample - mean) / scale for of_sample in advantages]


def _for_critic(sample: Trajectory) -> Trajectory:
    """A critic uses its own routers, and of the fields only the returns and the versions."""
    fields = {
        name: x for name, x in sample.fields.items() if name in ("returns", "policy_versions")
    }
    return replace(sample.without_routes(), fields=fields)


def _value_metrics(values: np.ndarray, errors: np.ndarray) -> dict[str, float]:
    """How well the critic foresaw the returns of tokens that it had not been trained on."""
    if not len(values):
        return {}
    returns = values + errors
    metrics = {
        "critic/value_mean": float(values.mean(dtype=np.float64)),
        "critic/return_mean": float(returns.mean()),
        "critic/advantage_std": float(errors.std()),
    }
    if returns.std() > EPSILON:
        metrics["critic/explained_variance"] = float(1 - errors.var() / returns.var())
    return metrics


def _metrics_at_rest(trainer: Trainer) -> dict[str, float]:
    """The policy's metrics for a step in which it makes no update."""
    return {
        "train/loss": 0.0,
        "train/grad_norm": 0.0,
        "train/learning_rate": 0.0,
        "train/updates": trainer.version,
        "train/skipped_updates": trainer.load().skipped_updates,
    }
