"""The parts of a run that use the devices: the trainers, the algorithm and the sampler."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxrl.algorithms.base import Algorithm
from jaxrl.algorithms.distill import Distillation
from jaxrl.algorithms.dpo import DirectPreferenceOptimisation
from jaxrl.algorithms.policy_gradient import PolicyGradient
from jaxrl.algorithms.ppo import Ppo
from jaxrl.algorithms.sft import SupervisedFineTuning
from jaxrl.config.parse import flatten, updated
from jaxrl.config.resolve import ResolvedConfig
from jaxrl.config.schema import Config
from jaxrl.distributed.mesh import bytes_per_device
from jaxrl.errors import InputError
from jaxrl.models.model import Model
from jaxrl.models.spec import ModelSpec
from jaxrl.run.builder.rows import token_limits
from jaxrl.run.builder.samplers import training_sampler
from jaxrl.run.pair_evaluator import ReferenceParams
from jaxrl.sampler.sampler import Sampler
from jaxrl.trainer.sizes import BatchDemand
from jaxrl.trainer.trainer import TRAINER_SETTINGS, Trainer


@dataclass(frozen=True, kw_only=True)
class Engine:
    """The parts of a run that use the devices."""

    trainer: Trainer
    algorithm: Algorithm
    sampler: Sampler | None
    held_bytes: dict[str, int]
    """What stays on each device for the whole run, by what it holds."""

    @property
    def reference_params(self) -> ReferenceParams | None:
        reference = self.algorithm.frozen_models.get("reference")
        return (lambda: reference.params) if reference else None

    @property
    def trainers(self) -> list[Trainer]:
        """The policy's trainer, and then those of the algorithm's other models."""
        critic = [self.algorithm.critic.trainer] if self.algorithm.critic else []
        return [self.trainer, *self.algorithm.frozen_models.values(), *critic]


def build_engine(
    config: ResolvedConfig,
    model: Model,
    teacher: Model | None,
    lengths: np.ndarray,
    eval_lengths: Sequence[np.ndarray],
    *,
    critic: Model | None = None,
    must_fit: bool = True,
) -> Engine:
    """`lengths` are those of the training rows, and `eval_lengths` those of each held-out set.

    If the algorithm has a critic and none is given, it is made from the policy's model.
    """
    demand = batch_demand(config, model.spec, lengths)
    trainer = _trainer(config, model, demand, frozen=False)
    reference = trainer.frozen_copy() if config.algorithm.kl_weight else None
    algorithm: Algorithm
    if config.algorithm.pairwise:
        algorithm = DirectPreferenceOptimisation(config, trainer.frozen_copy())
    elif config.algorithm.supervised:
        algorithm = SupervisedFineTuning(config, reference)
    elif teacher:
        _check_context("algorithm.teacher_path: the teacher", teacher, demand)
        frozen_teacher = _trainer(config, teacher, demand, frozen=True)
        algorithm = Distillation(config, model.hosts, reference, frozen_teacher)
    else:
        algorithm = PolicyGradient(config, model.hosts, reference)
    if config.algorithm.has_critic:
        assert isinstance(algorithm, PolicyGradient)
        if critic:
            _check_context("critic.path: the critic", critic, demand)
        critic_trainer = _critic_trainer(config, critic or model.with_value_head(), demand)
        algorithm = Ppo(config, algorithm, critic_trainer)

    assert trainer.optimizer is not None
    held_bytes = {
        "weights": bytes_per_device(model.abstract_params),
        "optimizer": bytes_per_device(trainer.optimizer.abstract_state),
        "reference": 0,
    }
    for role, frozen in algorithm.frozen_models.items():  # The base under an adapter is shared.
        held_bytes[role] = bytes_per_device(frozen.model.abstract_trained)
    if algorithm.critic:
        optimizer = algorithm.critic.trainer.optimizer
        assert optimizer is not None
        held_bytes["critic_weights"] = bytes_per_device(algorithm.critic.trainer.model.abstract_own)
        held_bytes["critic_optimizer"] = bytes_per_device(optimizer.abstract_state)
    sampler = training_sampler(
        config, model, lengths, eval_lengths, sum(held_bytes.values()), must_fit=must_fit
    )
    return Engine(trainer=trainer, algorithm=algorithm, sampler=sampler, held_bytes=held_bytes)


def _check_context(whose: str, model: Model, demand: BatchDemand) -> None:
    context = model.spec.max_position_embeddings
    if demand.longest_positions >= context:
        raise InputError(
            f"{whose}'s context of {context} tokens cannot hold the longest prompt with "
            "rollout.max_new_tokens."
        )


def _critic_trainer(config: ResolvedConfig, critic: Model, demand: BatchDemand) -> Trainer:
    """Its schedule begins with its warm-up, and a decay ends with the policy's."""
    changes = {"optimizer.learning_rate": config.critic.learning_rate}
    if length := config.optimizer.decay_updates:
        warmup_updates = config.critic.warmup_steps * config.updates_per_step
        changes["optimizer.decay_updates"] = length + warmup_updates
    demand = dataclasses.replace(demand, has_sampling_masks=False)
    return _trainer(updated(config, changes), critic, demand, frozen=False)


def batch_demand(config: Config, spec: ModelSpec, lengths: np.ndarray) -> BatchDemand:
    """The sequences of one update, for rows of these lengths."""
    # A pair's length is that with its longer side. Its prompt is computed once if a row holds both.
    sides = 2 if config.algorithm.pairwise else 1
    return BatchDemand(
        groups=math.ceil(config.rollout.prompts_per_step / config.optimizer.minibatches_per_step),
        group_size=config.rollout.samples_per_prompt,
        usual_prompt_tokens=sides * int(np.quantile(lengths, 0.9)),
        longest_prompt_tokens=int(lengths.max()),
        response_tokens=token_limits(config, spec).response_tokens,
        branches=bool(config.rollout.agent),
        has_sampling_masks=config.rollout.keeps_masks and not config.algorithm.supervised,
    )


def loss_trainer(
    config: Config, model: Model, eval_lengths: Sequence[np.ndarray]
) -> Trainer | None:
    """The frozen trainer that evaluates a run by its loss, if it is not evaluated by sampling."""
    if not (config.algorithm.supervised and eval_lengths):
        return None
    demand = batch_demand(config, model.spec, np.concatenate(eval_lengths))
    return _trainer(config, model, demand, frozen=True)


def _trainer(config: Config, model: Model, demand: BatchDemand, *, frozen: bool) -> Trainer:
    values = flatten(config)
    settings = {name.partition(".")[2]: values[name] for name in TRAINER_SETTINGS}
    if config.algorithm.supervised:
        settings["temperature"] = 1.0
    return Trainer(model, frozen=frozen, demand=demand, **settings)
