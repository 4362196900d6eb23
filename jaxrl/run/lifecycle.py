"""A run from its start to its end: check the input, start or resume, run the loop, and finish."""

import contextlib
import gc
import os
from typing import Any

import jax

from jaxrl.algorithms.base import Critic
from jaxrl.checkpoint.faults import DamagedCheckpoint, WriteFailed
from jaxrl.checkpoint.ref import own_checkpoint_named_by
from jaxrl.checkpoint.state import RunState
from jaxrl.config.consistency import check_training
from jaxrl.config.paths import absolutize_paths
from jaxrl.config.resolve import resolve
from jaxrl.config.schema import Config
from jaxrl.distributed.compilation import configure_cache
from jaxrl.distributed.hosts import HostGroup
from jaxrl.distributed.mesh import platform
from jaxrl.errors import InputError, Interrupted, SharedRunError
from jaxrl.metrics.performance import Compilations
from jaxrl.metrics.progress import Progress
from jaxrl.metrics.wandb_writer import check_wandb
from jaxrl.models.model import Model
from jaxrl.run import warnings
from jaxrl.run.builder import reward_names, training_rewards
from jaxrl.run.checks import NothingPassed
from jaxrl.run.describe import describe_layout, describe_run
from jaxrl.run.evaluate import Evaluation
from jaxrl.run.loop import run_steps
from jaxrl.run.monitor import Monitor
from jaxrl.run.prepare import Parts, prepare
from jaxrl.run.resume import has_other_data, is_finished
from jaxrl.run.saving import Checkpointer
from jaxrl.run.workdir import Workdir
from jaxrl.storage.paths import locate_workdir


def train(config: Config, path: str | os.PathLike[str], hosts: HostGroup) -> dict[str, Any]:
    """Train, or resume the run in the workdir at `path`, and return its summary."""
    configure_cache()
    with contextlib.ExitStack() as stack:
        with hosts.sync_errors():
            config = absolutize_paths(config)
            _check_start(config, hosts)
            progress = stack.enter_context(contextlib.closing(Progress(hosts.is_leader)))
            compilations = stack.enter_context(contextlib.closing(Compilations(progress.compiling)))
            workdir = stack.enter_context(Workdir(locate_workdir(path), hosts, progress.warn))
        while True:
            try:
                return _start(config, workdir, progress, compilations, hosts)
            except DamagedCheckpoint as damage:
                workdir.set_aside(damage)
            gc.collect()  # There may be no room for the next arrays beside those read so far.


def _start(
    config: Config,
    workdir: Workdir,
    progress: Progress,
    compilations: Compilations,
    hosts: HostGroup,
) -> dict[str, Any]:
    """Run from the workdir's newest checkpoint, or from the beginning if it never had one."""
    with contextlib.ExitStack() as stack:
        with hosts.sync_errors():
            summary = workdir.read_summary()
            _check_critic_path(config, workdir, hosts)
            saved = workdir.read_checkpoint()
            if not (saved or summary):
                workdir.check_never_saved()
            progress.doing("checking the rewards, the model and the data", announce=True)
            parts = prepare(config, saved, hosts, progress, stack)
        if summary and is_finished(summary, saved, parts.state, parts.collector):
            advice = "raise run.max_steps or run.max_epochs"
            if summary["end_reason"] == "solved":
                advice = "every row is solved, so change data.train or data.skip_solved_above"
            progress.say(f"finished at step {summary['step']}; {advice} to go on")
            return summary
        hosts.check_interrupt()
        if summary and not saved:
            workdir.check_never_saved()

        workdir.acquire()
        progress.say(f"using {describe_layout(parts.engine)}")
        _warn_at_start(parts, progress, checks_rows=hosts.is_leader and _has_new_rows(parts, saved))
        for trainer in parts.engine.trainers:
            stack.callback(trainer.wait_for_compilation)
        _load(parts, saved, workdir, progress)
        description = describe_run(parts.config, parts.engine)
        workdir.open(saved, description, config.checkpoint)
        if config.log.wandb_project:
            workdir.mirror_to_wandb(config.log.wandb_project, description, progress.say)
        del saved  # Its carried samples are large, and the collector has them now.
        return _run(parts, workdir, progress, compilations, hosts)


def _check_start(config: Config, hosts: HostGroup) -> None:
    if not config.data.train:
        raise InputError("data.train is not set; give a file of prompts.")
    check_training(resolve(config))
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise InputError("On several hosts, call jax.distributed.initialize() before train.")
    if config.log.wandb_project and hosts.is_leader:
        check_wandb()


def _check_critic_path(config: Config, workdir: Workdir, hosts: HostGroup) -> None:
    """A host without a path takes part too, as the hosts have yet to compare their settings."""
    path = resolve(config).critic.path
    if hosts.broadcast(lambda: own_checkpoint_named_by(path, workdir.path)):
        raise InputError(
            "critic.path names this run, whose checkpoints come and go, and every resume needs the "
            "critic's starting model. Export that checkpoint, and name the export."
        )


def _has_new_rows(parts: Parts, saved: RunState | None) -> bool:
    """Whether there may be rows that no earlier start has warned of."""
    if not saved or has_other_data(saved, parts.state):
        return True
    before = saved.config
    now = parts.state.config
    return (before.data.eval, before.eval) != (now.data.eval, now.eval)


def _warn_at_start(parts: Parts, progress: Progress, *, checks_rows: bool) -> None:
    config = parts.config
    warnings.warn_of_settings(progress, parts.state.config)
    if checks_rows:
        scorer = training_rewards(config, parts.rewards, parts.sources).scorer
        warnings.warn_of_rows(progress, scorer, "data.train", parts.sources)
        warnings.warn_of_rows(progress, scorer, "data.eval", parts.eval_sets)
    steps_left = parts.collector.last_step(parts.state.step) - parts.state.step
    critic = parts.state.critic
    warmup_left = max(0, config.critic.warmup_steps - critic.steps) if critic else 0
    if 0 < steps_left <= warmup_left:
        progress.warn("the run will end within critic.warmup_steps, so only the critic will train")
    updates_left = min(
        (steps_left - warmup_left) * config.updates_per_step,
        config.planned_updates(parts.collector.remaining, warmup_left),
    )
    warnings.warn_of_schedule(progress, config.optimizer, parts.state.trainer.updates, updates_left)


def _load(parts: Parts, saved: RunState | None, workdir: Workdir, progress: Progress) -> None:
    """Load the policy from its checkpoint or from the model's files, and then any other model."""
    engine = parts.engine
    trainer = engine.trainer
    if saved:
        progress.doing(f"resuming: loading the checkpoint of step {saved.step}", announce=True)
        for change in parts.changes:
            progress.say(f"changed {change}")
        is_same_optimizer = saved.trainer.optimizer == parts.state.trainer.optimizer
        if not is_same_optimizer:
            progress.warn("this is another optimizer, so its state starts anew")
        trainer.restore(str(workdir.path), with_optimizer=is_same_optimizer)
    else:
        progress.doing(f"loading {trainer.model.network.size:,} parameters", announce=True)
        trainer.load()
    for frozen in engine.algorithm.frozen_models.values():
        frozen.load()
    critic = engine.algorithm.critic
    if critic:
        _load_critic(critic, saved, workdir, progress)
    elif saved and saved.critic:
        progress.warn("the run no longer has a critic, so later checkpoints will not hold it")
    if engine.sampler and _can_compile_while_sampling(trainer.model):
        trainer.compile_in_background(engine.algorithm.loss)
        if critic:
            critic.trainer.compile_in_background(critic.loss)


def _load_critic(
    critic: Critic, saved: RunState | None, workdir: Workdir, progress: Progress
) -> None:
    trainer = critic.trainer
    if saved and saved.critic:
        assert trainer.optimizer is not None
        is_same_optimizer = saved.critic.trainer.optimizer == trainer.optimizer.identity
        trainer.restore(str(workdir.path), with_optimizer=is_same_optimizer)
        critic.steps = saved.critic.steps
        return
    if saved:
        progress.warn("the checkpoint has no critic, so a new one starts, with its warm-up")
    progress.doing(f"loading the critic's {trainer.model.network.size:,} parameters", announce=True)
    trainer.load()


def _can_compile_while_sampling(model: Model) -> bool:
    """Whether to compile the update during the first collection.

    A GPU's compiler times kernels on the device, which must be idle for that. And processes on
    CPUs must compile in one order.
    """
    kind = platform(model.mesh)
    return model.is_large and (kind == "tpu" or (kind == "cpu" and model.hosts.count == 1))


def _run(
    parts: Parts, workdir: Workdir, progress: Progress, compilations: Compilations, hosts: HostGroup
) -> dict[str, Any]:
    """Run the loop, and return the summary. A signal or a shared error saves first."""
    config = parts.config
    trainer = parts.engine.trainer
    algorithm = parts.engine.algorithm
    monitor = Monitor(
        config=config,
        trainers=parts.engine.trainers,
        collector=parts.collector,
        scorer=parts.rewards.scorer or parts.rewards.on_demand,
        reward_names=reward_names(config),
        workdir=workdir,
        progress=progress,
        compilations=compilations,
    )
    evaluation = Evaluation(
        config=config,
        evaluator=parts.evaluator,
        make_late_evaluator=parts.make_late_evaluator,
        trainer=trainer,
        workdir=workdir,
        progress=progress,
    )
    checkpointer = Checkpointer(
        state=parts.state,
        trainer=trainer,
        critic=algorithm.critic,
        collector=parts.collector,
        workdir=workdir,
        settings=config.checkpoint,
        progress=progress,
        hosts=hosts,
    )
    # Once a step's first update has moved the parameters, a signal waits for the step's end.
    with hosts.catch_signals(may_interrupt=checkpointer.can_save):
        try:
            step = run_steps(
                step=parts.state.step,
                trainer=trainer,
                rollout=parts.rollout,
                collector=parts.collector,
                algorithm=algorithm,
                monitor=monitor,
                evaluation=evaluation,
                checkpointer=checkpointer,
            )
            evaluation.run_last(step)
            checkpointer.save()
        except (Interrupted, SharedRunError) as error:
            parts.rollout.release()
            checkpointer.save_before_stopping(error, even_at_start=isinstance(error, NothingPassed))
            if not isinstance(error, WriteFailed):
                progress.say(f"stopped at step {checkpointer.state.step}; the same command resumes")
            raise
        return _finish(parts, step, workdir, progress)


def _finish(parts: Parts, step: int, workdir: Workdir, progress: Progress) -> dict[str, Any]:
    trained = parts.engine.trainer.load()
    max_steps = parts.config.run.max_steps
    source = parts.collector.source
    warnings.warn_of_solved_sources(progress, source)
    end_reason = "solved" if source.is_solved else "max_epochs"
    summary = {
        "end_reason": "max_steps" if max_steps and step >= max_steps else end_reason,
        "step": step,
        "train/updates": trained.updates,
        "train/skipped_updates": trained.skipped_updates,
        **parts.collector.metrics(),
    }
    dropped_rows = sum(prompts.dropped for prompts in parts.sources.values())
    if dropped_rows:
        summary["data/dropped_rows"] = dropped_rows
    workdir.write_summary(summary)
    if parts.config.critic.warmup_steps and not (trained.updates or trained.skipped_updates):
        progress.warn("only the critic has trained, so the policy's weights have not changed")
    elif not trained.updates:
        has_groups = parts.config.rollout.samples_per_prompt > 1
        progress.warn(
            "no update had a usable gradient, so the weights have not changed; "
            f"see reward/{'uniform_groups' if has_groups else 'std'} and train/grad_norm"
        )
    progress.say(f"finished at step {step} ({summary['end_reason']}): {workdir.path}")
    return summary
