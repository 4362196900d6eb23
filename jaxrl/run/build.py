"""Choose and size the parts of a run. This is the only file that asks which mode a run is in.

| Mode        | Chosen by            | Rows              | Rollout             | Evaluated by |
|-------------|----------------------|-------------------|---------------------|--------------|
| single-turn | default              | `PromptSet`       | `SingleTurnRollout` | its rewards  |
| multi-turn  | `rollout.agent`      | `TaskSet`         | `MultiTurnRollout`  | its rewards  |
| supervised  | `algorithm.name=sft` | `ConversationSet` | `OfflineRollout`    | its loss     |
| pairwise    | `algorithm.name=dpo` | `PreferenceSet`   | `OfflineRollout`    | its loss     |

Nothing here loads a parameter, so a run checks all its input first, and a plan uses the same code.
"""

import contextlib
import dataclasses
import datetime
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxrl.agents.chat_format import ChatFormat, require_template
from jaxrl.agents.requests import SamplingOverrides
from jaxrl.agents.runner import AgentRunner
from jaxrl.algorithms.base import Algorithm
from jaxrl.algorithms.distill import Distillation, check_same_tokens
from jaxrl.algorithms.dpo import DirectPreferenceOptimisation
from jaxrl.algorithms.policy_gradient import PolicyGradient
from jaxrl.algorithms.ppo import Ppo
from jaxrl.algorithms.sft import SupervisedFineTuning
from jaxrl.checkpoint.ref import CheckpointRef
from jaxrl.checkpoint.state import HubCommit
from jaxrl.config.functions import function_name
from jaxrl.config.parse import flatten, updated
from jaxrl.config.resolve import ResolvedConfig
from jaxrl.config.schema import Config, ModelConfig
from jaxrl.data.conversations import ConversationSet
from jaxrl.data.mixing import load_schedule
from jaxrl.data.named_sets import NamedSets, label
from jaxrl.data.preferences import PreferenceSet
from jaxrl.data.prompt_source import PromptSource
from jaxrl.data.prompts import PromptSet
from jaxrl.data.tasks import TaskSet
from jaxrl.distributed.hosts import HostGroup
from jaxrl.distributed.mesh import bytes_per_device
from jaxrl.distributed.randomness import Purpose
from jaxrl.errors import InputError
from jaxrl.metrics.progress import Progress
from jaxrl.metrics.samples import RewardNames
from jaxrl.models.loading import open_model
from jaxrl.models.model import Model
from jaxrl.models.spec import ModelSpec
from jaxrl.rewards.functions import needs_answers
from jaxrl.rewards.on_demand import OnDemandRewards
from jaxrl.rewards.pool import RewardPool
from jaxrl.rewards.table import RewardTable
from jaxrl.rollout.base import Rollout, SampledRollout, Scorer
from jaxrl.rollout.multi_turn import MultiTurnRollout
from jaxrl.rollout.offline import OfflineRollout
from jaxrl.rollout.single_turn import SingleTurnRollout
from jaxrl.run.evaluators import Evaluator, LossEvaluator, SamplingEvaluator
from jaxrl.run.limits import (
    TokenLimits,
    conversation_limit,
    prompt_limit,
    turn_limit,
    with_eval_limit,
)
from jaxrl.run.pair_evaluator import PairEvaluator, ReferenceParams, open_reference
from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sampling import Truncation
from jaxrl.sampler.sequence import SamplingParams, sampling_key
from jaxrl.sampler.sizes import Demand
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.trainer.sizes import BatchDemand
from jaxrl.trainer.trainer import TRAINER_SETTINGS, Trainer

# The rows, and what scores their samples.


@dataclass(frozen=True, kw_only=True)
class Rewards:
    """Where a run's rewards come from: a scorer, an agent, or for supervised training neither."""

    scorer: Scorer | None = None
    agent: AgentRunner | None = None
    on_demand: OnDemandRewards | None = None
    """With an agent, the functions of `episode.score`."""


def open_rewards(config: Config, stack: contextlib.ExitStack) -> Rewards:
    """Import the user's functions, so a wrong name is reported at once. `stack` closes them."""
    if config.algorithm.supervised:
        return Rewards()
    if config.rollout.agent:
        on_demand = OnDemandRewards(config.reward, RewardPool)
        stack.callback(on_demand.close)
        agent = AgentRunner(config.rollout.agent, config.rollout)
        return Rewards(agent=stack.enter_context(contextlib.closing(agent)), on_demand=on_demand)
    return Rewards(scorer=stack.enter_context(contextlib.closing(RewardPool(config.reward))))


def training_rewards(config: Config, rewards: Rewards, sources: NamedSets) -> Rewards:
    """Distillation only logs rewards, and does without them if the rows have no answers."""
    has_no_use = all(
        needs_answers(config.reward.functions_of(name)) and prompts[0].answer is None
        for name, prompts in sources.items()
    )
    return Rewards() if rewards.scorer and has_no_use else rewards


def reward_names(config: Config) -> RewardNames:
    agent = config.rollout.agent
    if agent:
        return lambda source: [function_name(agent)]
    return RewardTable(config.reward).names_of


def check_columns(rewards: Rewards, setting: str, sets: NamedSets) -> None:
    if rewards.scorer:
        for name, prompts in sets.items():
            rewards.scorer.check_columns(label(setting, name), prompts.columns, name)


def token_limits(config: Config, spec: ModelSpec) -> TokenLimits:
    new_tokens = config.rollout.max_new_tokens
    if config.algorithm.supervised:
        row_tokens = conversation_limit(config, spec)
        return TokenLimits(row_tokens=row_tokens, response_tokens=0, sampled_tokens=0)
    if config.rollout.agent:
        turn_tokens = turn_limit(config, spec)
        return TokenLimits(
            row_tokens=turn_tokens,
            response_tokens=turn_tokens,
            sampled_tokens=config.rollout.max_turns * new_tokens,
            episode_tokens=turn_tokens,
        )
    row_tokens = prompt_limit(config, spec)
    return TokenLimits(row_tokens=row_tokens, response_tokens=new_tokens, sampled_tokens=new_tokens)


def read_prompts(
    config: Config, name: str, spec: ModelSpec, tokenizer: Tokenizer, *, held_out: bool = False
) -> PromptSet:
    """The rows of the training source, or of the `held_out` set, that has this name."""
    paths = (config.data.eval_sets if held_out else config.data.sources)[name]
    advice = spec.context_advice
    if held_out and config.eval.of_set(name).max_new_tokens and not config.algorithm.supervised:
        config = with_eval_limit(config, name)
        advice += f" This set has eval.max_new_tokens={config.rollout.max_new_tokens}."
        if not config.rollout.agent:
            prompt_limit(config, spec, "eval.max_new_tokens")
    limit = token_limits(config, spec).row_tokens
    arguments = config.model.template_arguments
    prompts: PromptSet
    if config.algorithm.pairwise:
        prompts = PreferenceSet(paths, config.data, tokenizer, limit, False, arguments, advice)
    elif config.algorithm.supervised:
        prompts = ConversationSet(paths, config.data, tokenizer, limit, arguments, advice)
    elif config.rollout.agent:
        require_template(tokenizer)
        prompts = TaskSet(paths, config.data, tokenizer, limit, needs_answers=False)
    else:
        needs_rewards = held_out or config.algorithm.min_scored > 0
        has_answers = needs_rewards and needs_answers(config.reward.functions_of(name))
        prompts = PromptSet(paths, config.data, tokenizer, limit, has_answers, arguments, advice)
    if spec.wrapper_type:
        prompts.unused.refuse_media()
    return prompts


def read_sources(config: Config, model: Model) -> NamedSets:
    return {
        name: read_prompts(config, name, model.spec, model.tokenizer)
        for name in config.data.sources
    }


def read_eval_sets(config: Config, model: Model) -> NamedSets:
    return {
        name: read_prompts(config, name, model.spec, model.tokenizer, held_out=True)
        for name in config.data.eval_sets
    }


def build_prompt_source(config: Config, sources: NamedSets, hosts: HostGroup) -> PromptSource:
    weights = config.data.weights
    size = config.rollout.samples_per_prompt
    share = config.data.skip_solved_above
    return PromptSource(
        sources,
        seed=config.run.seed,
        shuffle=config.data.shuffle,
        epochs=config.run.epoch_limit,
        weights=load_schedule(weights, sources, hosts) if isinstance(weights, str) else weights,
        solved_count=next(n for n in range(size + 1) if n / size >= share) if share else None,
    )


# The teacher and the critic.


def teacher_settings(config: Config) -> ModelConfig | None:
    """The `model` section for the teacher, if the run has one."""
    path = config.algorithm.teacher_path
    student = config.model
    return ModelConfig(path=path, dtype=student.dtype, kernels=student.kernels) if path else None


def critic_settings(config: ResolvedConfig) -> ModelConfig | None:
    """The `model` section for the critic, if the run has one that is not made from the policy."""
    path = config.critic.path
    if not path or path == config.model.path:
        return None
    return dataclasses.replace(
        config.model, path=path, revision=None, random_weights=False, lora_path=None
    )


@contextlib.contextmanager
def errors_about(setting: str) -> Iterator[None]:
    """Make the errors of another model's checks name its setting, and not the policy's."""
    try:
        yield
    except InputError as error:
        cause = str(error).removeprefix("model.path: ")
        raise type(error)(f"{setting}: {cause}") from error


def open_other_model(
    config: ResolvedConfig,
    policy: Model,
    stored_commit: HubCommit | None,
    warn: Callable[[str], None],
    *,
    is_critic: bool,
) -> Model | None:
    """The teacher or the critic, if the run has one with files of its own."""
    settings = critic_settings(config) if is_critic else teacher_settings(config)
    if settings is None:
        return None
    mesh = dataclasses.replace(config.mesh, sampler_tensor=None)
    today = datetime.date.today()
    with errors_about("critic.path" if is_critic else "algorithm.teacher_path"):
        other = open_model(
            settings,
            mesh,
            policy.hosts,
            seed=policy.seed,
            date=today,
            trainable=is_critic,
            value_head=is_critic,
            stored_commit=stored_commit,
        )
        check_same_tokens(other.tokenizer, policy.tokenizer)
        other.check_files()
    other.check_kernels(warn, samples=False)
    return other


# The engine: the trainer, the algorithm with its other models, and the sampler.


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


def training_sampler(
    config: ResolvedConfig,
    model: Model,
    lengths: np.ndarray,
    eval_lengths: Sequence[np.ndarray],
    held_bytes: int,
    *,
    must_fit: bool = True,
) -> Sampler | None:
    """The sampler of a run. Evaluation shares it, and widens it only if the slots are set."""
    if config.algorithm.supervised:
        return None
    size = config.rollout.samples_per_prompt
    groups = config.rollout.prompts_in_flight
    longest_prompt = None if config.rollout.agent else int(lengths.max())
    demand = sampler_demand(config, model, groups, size, longest_prompt)
    for of_set in _eval_demands(config, model, eval_lengths):
        demand = _at_least_as_long(demand, of_set)
        if config.rollout.slots_per_replica:
            groups = max(groups, math.ceil(of_set.groups * of_set.group_size / size))
    demand = dataclasses.replace(demand, groups=groups, held_bytes=held_bytes, must_fit=must_fit)
    return build_sampler(config, model, demand)


def eval_sampler(
    config: Config, model: Model, lengths: Sequence[np.ndarray], held_bytes: int | None = None
) -> Sampler | None:
    """A sampler for evaluations alone. By default only the model is held beside it."""
    if config.algorithm.supervised:
        return None
    demands = _eval_demands(config, model, lengths)
    widest = max(demands, key=lambda demand: demand.groups * demand.group_size)
    demand = dataclasses.replace(
        functools.reduce(_at_least_as_long, demands, widest),
        truncation=_eval_truncation(config, Truncation()),
        held_bytes=held_bytes or widest.held_bytes,
    )
    return build_sampler(config, model, demand)


def needs_eval_sampler(config: Config) -> bool:
    """Whether evaluation has a top-p or top-k that would slow training's own programs down."""
    of_training = Truncation().covering([rollout_params(config)])
    return _eval_truncation(config, of_training) != of_training


def sampler_demand(
    config: Config, model: Model, groups: int, group_size: int, longest_prompt: int | None
) -> Demand:
    """The work of a sampler beside the model alone. With no longest prompt, it samples turns."""
    if longest_prompt is None:
        longest_tokens = turn_limit(config, model.spec)
        longest_name = "a turn of rollout.max_context_tokens"
    else:
        longest_tokens = longest_prompt + config.rollout.max_new_tokens
        longest_name = "the longest prompt with rollout.max_new_tokens"
    return Demand(
        groups=groups,
        group_size=group_size,
        longest_tokens=longest_tokens,
        longest_name=longest_name,
        held_bytes=bytes_per_device(model.abstract_params),
        has_turns=longest_prompt is None,
        truncation=Truncation().covering([rollout_params(config)]),
    )


def build_sampler(config: Config, model: Model, demand: Demand) -> Sampler:
    return Sampler(
        model,
        demand=demand,
        slots_per_replica=config.rollout.slots_per_replica,
        cache_tokens_per_replica=config.rollout.cache_tokens_per_replica,
        stop_strings=config.rollout.stop_strings,
    )


def _eval_demands(config: Config, model: Model, lengths: Sequence[np.ndarray]) -> list[Demand]:
    """The work of each evaluation set, whose rows have these lengths."""
    demands = []
    for name, of_set in zip(config.data.eval_sets, lengths, strict=True):
        settings = config.eval.of_set(name)
        size = settings.samples_per_prompt
        groups = len(of_set)
        longest_prompt: int | None = int(of_set.max())
        if config.rollout.agent:
            groups = min(groups, config.rollout.groups_at_once(size))
            longest_prompt = None
        demand = sampler_demand(with_eval_limit(config, name), model, groups, size, longest_prompt)
        if settings.max_new_tokens and not config.rollout.agent:
            longest_name = "the longest prompt with eval.max_new_tokens"
            demand = dataclasses.replace(demand, longest_name=longest_name)
        demands.append(demand)
    return demands


def _at_least_as_long(demand: Demand, other: Demand) -> Demand:
    longer = max(demand, other, key=lambda each: each.longest_tokens)
    return dataclasses.replace(
        demand, longest_tokens=longer.longest_tokens, longest_name=longer.longest_name
    )


def _eval_truncation(config: Config, least: Truncation) -> Truncation:
    return least.covering(_eval_params(config, name) for name in config.data.eval_sets)


def _eval_params(config: Config, name: str) -> SamplingParams:
    settings = config.eval.of_set(name)
    is_greedy = not settings.temperature
    return SamplingParams(
        key=sampling_key(config.run.seed, Purpose.EVAL),
        max_new_tokens=settings.max_new_tokens or config.rollout.max_new_tokens,
        temperature=settings.temperature,
        top_p=1.0 if is_greedy else settings.top_p or 1.0,
        top_k=0 if is_greedy else settings.top_k or 0,
    )


# The rollout and the evaluator.


def build_rollout(
    config: Config, model: Model, sampler: Sampler | None, rewards: Rewards, progress: Progress
) -> Rollout:
    if sampler is None:
        return OfflineRollout()
    size = config.rollout.samples_per_prompt
    return _sampled_rollout(config, model, sampler, rewards, progress, rollout_params(config), size)


def eval_reference(
    config: Config, model: Model, checkpoint: CheckpointRef | None
) -> ReferenceParams | None:
    """The reference of an evaluation that is not part of a run, if it needs one."""
    return open_reference(model, config.mesh, checkpoint) if config.algorithm.pairwise else None


def build_evaluator(
    config: Config,
    model: Model,
    sampler: Sampler | None,
    rewards: Rewards,
    progress: Progress,
    sets: NamedSets,
    reference: ReferenceParams | None,
) -> Evaluator:
    trainer = loss_trainer(config, model, [prompts.lengths for prompts in sets.values()])
    if trainer and config.algorithm.pairwise:
        assert reference is not None
        beta = config.algorithm.dpo_beta
        return PairEvaluator(sets=sets, trainer=trainer, reference_params=reference, beta=beta)
    if trainer:
        return LossEvaluator(sets=sets, trainer=trainer)
    assert sampler is not None
    check_columns(rewards, "data.eval", sets)
    rollouts = {}
    for name in sets:
        rollouts[name] = _sampled_rollout(
            with_eval_limit(config, name),
            model,
            sampler,
            rewards,
            progress,
            sampling=_eval_params(config, name),
            group_size=config.eval.of_set(name).samples_per_prompt,
        )
    return SamplingEvaluator(
        sets=sets,
        rollouts=rollouts,
        reward_names=reward_names(config),
        further_functions=RewardTable(config.reward).names if rewards.agent else (),
        needs_scores=config.reward.max_unscored_share < 1,
        progress=progress,
        hosts=model.hosts,
    )


def chat_format(
    config: Config,
    model: Model,
    warn: Callable[[str], None],
    sampling: SamplingParams | None = None,
) -> ChatFormat:
    """`sampling` is that of a run's episodes. Without it, each request chooses its own."""
    fixed = None
    if sampling:
        fixed = SamplingOverrides(
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
        )
    return ChatFormat(
        tokenizer=model.tokenizer,
        arguments=config.model.template_arguments or {},
        context_tokens=turn_limit(config, model.spec),
        warn=warn,
        tool_format_setting=config.rollout.tool_format,
        fixed_sampling=fixed,
    )


def _sampled_rollout(
    config: Config,
    model: Model,
    sampler: Sampler,
    rewards: Rewards,
    progress: Progress,
    sampling: SamplingParams,
    group_size: int,
) -> SampledRollout:
    if rewards.agent:
        assert rewards.on_demand is not None
        return MultiTurnRollout(
            sampler=sampler,
            sampling=sampling,
            group_size=group_size,
            hosts=model.hosts,
            chat=chat_format(config, model, progress.warn, sampling),
            agent=rewards.agent,
            rewards=rewards.on_demand,
            settings=config.rollout,
        )
    return SingleTurnRollout(
        sampler=sampler,
        sampling=sampling,
        group_size=group_size,
        hosts=model.hosts,
        tokenizer=model.tokenizer,
        scorer=rewards.scorer,
    )
