"""The rollout of training, and the evaluator with its own rollouts."""

from collections.abc import Callable

from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.requests import SamplingOverrides
from jaxrl.checkpoint.ref import CheckpointRef
from jaxrl.config.schema import Config
from jaxrl.data.named_sets import NamedSets
from jaxrl.metrics.progress import Progress
from jaxrl.models.model import Model
from jaxrl.rewards.table import RewardTable
from jaxrl.rollout.base import Rollout, SampledRollout
from jaxrl.rollout.multi_turn import MultiTurnRollout
from jaxrl.rollout.offline import OfflineRollout
from jaxrl.rollout.single_turn import SingleTurnRollout
from jaxrl.run.builder.engine import loss_trainer
from jaxrl.run.builder.rewards import Rewards, check_columns, reward_names
from jaxrl.run.builder.samplers import eval_params
from jaxrl.run.evaluators import Evaluator, LossEvaluator, SamplingEvaluator
from jaxrl.run.limits import (
    turn_limit,
    with_eval_limit,
)
from jaxrl.run.pair_evaluator import PairEvaluator, ReferenceParams, open_reference
from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import SamplingParams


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
            sampling=eval_params(config, name),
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
