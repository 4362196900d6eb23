"""Prepare a run: check all its input and make its parts, before any parameter is loaded."""

import contextlib
import dataclasses
import datetime
from collections.abc import Callable
from dataclasses import dataclass

from jaxrl.checkpoint.state import CriticState, RunIdentity, RunState, TrainerState
from jaxrl.config.functions import digest_files
from jaxrl.config.resolve import ResolvedConfig, resolve
from jaxrl.config.schema import Config
from jaxrl.data.named_sets import NamedSets, fingerprint, joined_lengths
from jaxrl.data.prompt_source import PromptSource
from jaxrl.distributed.hosts import HostGroup
from jaxrl.distributed.mesh import bytes_per_device
from jaxrl.metrics.progress import Progress
from jaxrl.models.loading import open_model
from jaxrl.rollout.base import Rollout
from jaxrl.rollout.collector import Collector
from jaxrl.rollout.filters import load_filter
from jaxrl.run import builder
from jaxrl.run.evaluate import check_best_metric
from jaxrl.run.evaluators import Evaluator
from jaxrl.run.resume import check_hosts_agree, check_resume, restore_collector
from jaxrl.trainer.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class Parts:
    """All that the loop is given, and what a run says of itself when it starts."""

    config: ResolvedConfig
    state: RunState
    """The state at the first step, which is the checkpoint's if there is one."""
    changes: list[str]
    """What a resume changes."""
    sources: NamedSets
    eval_sets: NamedSets
    rewards: builder.Rewards
    engine: builder.Engine
    rollout: Rollout
    collector: Collector
    evaluator: Evaluator | None
    make_late_evaluator: Callable[[], Evaluator]


def prepare(
    given: Config,
    saved: RunState | None,
    hosts: HostGroup,
    progress: Progress,
    stack: contextlib.ExitStack,
) -> Parts:
    """`saved` is the state of the workdir's checkpoint, and `stack` closes what is opened here."""
    config = resolve(given)
    date = saved.identity.date if saved else hosts.broadcast(lambda: str(datetime.date.today()))
    rewards = builder.open_rewards(config, stack)
    day = datetime.date.fromisoformat(date)
    # Hosts open each model together, so they must first agree on which models there are.
    has_files = {
        "algorithm.teacher_path": bool(builder.teacher_settings(config)),
        "critic.path": bool(builder.critic_settings(config)),
    }
    check_hosts_agree(config, has_files, hosts)
    commit = saved.identity.hub_commit if saved else None
    teacher_commit = saved.identity.teacher_hub_commit if saved else None
    critic_commit = saved.identity.critic_hub_commit if saved else None
    model = open_model(
        config.model, config.mesh, hosts, seed=config.run.seed, date=day, stored_commit=commit
    )
    sources = builder.read_sources(config, model)
    lengths = joined_lengths(sources)
    eval_sets = builder.read_eval_sets(config, model)
    model.check_kernels(progress.warn)
    teacher = builder.open_other_model(
        config, model, teacher_commit, progress.warn, is_critic=False
    )
    critic = builder.open_other_model(config, model, critic_commit, progress.warn, is_critic=True)

    source = builder.build_prompt_source(config, sources, hosts)
    identity = RunIdentity(
        date=date,
        planned_updates=saved.identity.planned_updates if saved else _planned(config, source),
        data_rows=len(lengths),
        data_fingerprint=fingerprint(sources),
        # A resume from a copy on disk keeps the commits, for a later one from the hub.
        hub_commit=model.files.hub_commit or commit,
        teacher_hub_commit=(teacher.files.hub_commit if teacher else None) or teacher_commit,
        critic_hub_commit=(critic.files.hub_commit if critic else None) or critic_commit,
    )
    config = with_decay_length(config, identity.planned_updates)
    collector = Collector(source, config, load_filter(config.rollout.group_filter, hosts), hosts)
    eval_lengths = [held_out.lengths for held_out in eval_sets.values()]
    engine = builder.build_engine(config, model, teacher, lengths, eval_lengths, critic=critic)
    rewards_in_training = builder.training_rewards(config, rewards, sources)
    builder.check_columns(rewards_in_training, "data.train", sources)
    rollout = builder.build_rollout(config, model, engine.sampler, rewards_in_training, progress)

    def make_evaluator(more_bytes: int = 0) -> Evaluator:
        """With `more_bytes` held on each device, its sampler has a smaller pool."""
        held_bytes = sum(engine.held_bytes.values()) + more_bytes
        sampler = engine.sampler
        if builder.needs_eval_sampler(config):
            sampler = builder.eval_sampler(config, model, eval_lengths, held_bytes)
        elif more_bytes:
            sampler = builder.training_sampler(config, model, lengths, eval_lengths, held_bytes)
        return builder.build_evaluator(
            config, model, sampler, rewards, progress, eval_sets, engine.reference_params
        )

    evaluator = make_evaluator() if eval_sets else None
    if evaluator and config.checkpoint.keep_best:
        check_best_metric(config.checkpoint.keep_best, evaluator)

    contents = {
        "model.path": model.fingerprint,
        "algorithm.teacher_path": teacher and teacher.fingerprint,
        "critic.path": critic and critic.fingerprint,
        "data.train": identity.data_fingerprint,
        "data.eval": fingerprint(eval_sets),
    }
    check_hosts_agree(config, contents, hosts)
    scorers = config.scorers if rewards.scorer or rewards.agent else ()
    state = RunState(
        step=saved.step if saved else 0,
        trainer=_trainer_state(engine.trainer, saved.trainer if saved else None),
        critic=_critic_state(engine, saved.critic if saved else None),
        config=given,
        identity=identity,
        scoring_digest=hosts.broadcast(
            lambda: digest_files(
                [*scorers, config.rollout.group_filter, config.rollout.tool_format]
            )
        ),
        agent_rewards_digest=hosts.broadcast(rewards.on_demand.digest)
        if rewards.on_demand
        else None,
        teacher=teacher.fingerprint if teacher else None,
        collector={},
    )
    changes = []
    if saved:
        changes = check_resume(saved, state) + restore_collector(collector, saved, state)
    return Parts(
        config=config,
        state=state,
        changes=changes,
        sources=sources,
        eval_sets=eval_sets,
        rewards=rewards,
        engine=engine,
        rollout=rollout,
        collector=collector,
        evaluator=evaluator,
        # The starting parameters will then lie beside the trained ones.
        make_late_evaluator=lambda: make_evaluator(bytes_per_device(model.abstract_trained)),
    )


def _trainer_state(trainer: Trainer, saved: TrainerState | None) -> TrainerState:
    assert trainer.optimizer is not None
    return TrainerState(
        updates=saved.updates if saved else 0,
        skipped_updates=saved.skipped_updates if saved else 0,
        optimizer=trainer.optimizer.identity,
        model=trainer.model.fingerprint,
    )


def _critic_state(engine: builder.Engine, saved: CriticState | None) -> CriticState | None:
    critic = engine.algorithm.critic
    if critic is None:
        return None
    trainer = _trainer_state(critic.trainer, saved.trainer if saved else None)
    return CriticState(trainer=trainer, steps=saved.steps if saved else 0)


def with_decay_length(config: ResolvedConfig, planned_updates: int) -> ResolvedConfig:
    """By default the learning rate decays over the run as it was planned when it first started."""
    optimizer = config.optimizer
    if optimizer.decay == "constant" or optimizer.decay_updates is not None:
        return config
    length = max(1, planned_updates - optimizer.warmup_updates)
    optimizer = dataclasses.replace(optimizer, decay_updates=length)
    return dataclasses.replace(config, optimizer=optimizer)


def _planned(config: Config, source: PromptSource) -> int:
    """The updates of the whole run, if no group is rejected."""
    groups = source.remaining
    if config.run.max_steps:
        groups = min(groups, config.run.max_steps * config.rollout.prompts_per_step)
    return config.planned_updates(groups, config.critic.warmup_steps)
