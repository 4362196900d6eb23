"""The training loop."""

import contextlib
import os
import time
from typing import Any

from jaxrl.config.paths import absolutize_paths
from jaxrl.config.schema import Config
from jaxrl.distributed.compilation import configure_cache
from jaxrl.distributed.processes import on_leader, together
from jaxrl.errors import Interrupted, SharedRunError
from jaxrl.metrics.performance import peak_flops, performance_metrics
from jaxrl.metrics.samples import length_metrics, rollout_metrics
from jaxrl.rewards.functions import metric_names
from jaxrl.run.run import Run
from jaxrl.run.signals import StopRequest
from jaxrl.run.verdicts import NothingPassed, check_collection
from jaxrl.storage.paths import locate_workdir


def train(
    config: Config, workdir: str | os.PathLike[str], stop: StopRequest | None = None
) -> dict[str, Any]:
    configure_cache()
    with contextlib.ExitStack() as stack:
        with together():
            run = Run(
                absolutize_paths(config), locate_workdir(workdir), stop or StopRequest(), stack
            )
        if run.summary and run.finished:
            step = run.summary["step"]
            run.progress.say(
                f"finished at step {step}; raise run.max_steps or run.max_epochs to go on"
            )
            return run.summary
        run.stop.check()
        run.start()
        with run.stop.listening():
            try:
                _loop(run)
            except (Interrupted, SharedRunError) as error:
                run.save(even_at_start=isinstance(error, NothingPassed))
                run.checkpoints.wait()
                run.progress.say(f"stopped at step {run.state.step}; the same command resumes")
                raise
            return _finish(run)


def _loop(run: Run) -> None:
    config = run.config
    while True:
        step = run.state.step
        if run.rewards:
            run.rewards.set_progress(step, run.last_step)
        if step == 0 or _is_due(step, config.eval.every_steps):
            run.evaluate()
        if _is_due(step, config.checkpoint.every_steps) or run.is_time_to_save():
            run.save()
        if step >= run.last_step:
            break
        with run.profiling():
            if not _step(run):
                break
    run.evaluate()
    run.save()


def _step(run: Run) -> bool:
    """Collect, learn and log. False if the data ended before any group was accepted."""
    config, peak = run.config, peak_flops(run.setup.dtype)
    run.stop.check()
    started = time.perf_counter()
    with run.phase("sampling"):
        collection, work = run.collect()
    if not collection.accepted:
        run.log_samples("final", collection.rejected)
    check_collection(config, collection, run.state.step + 1, not run.collector.remaining)
    run.progress.unscored(collection.rejected + collection.accepted)
    if not collection.accepted:
        return False
    sampled = time.perf_counter()

    with run.phase("updating"):
        trained = run.advantages(collection.accepted)
        metrics, flops = run.update(trained)
    updated = time.perf_counter()

    groups = trained + collection.rejected
    metrics |= length_metrics(groups) | run.collector.metrics()
    if not config.algorithm.supervised:
        metrics |= rollout_metrics(groups, metric_names(config.scorers))
    metrics |= performance_metrics(
        run.setup.model,
        work,
        update_flops=flops,
        peak_flops=peak,
        sample_seconds=sampled - started,
        update_seconds=updated - sampled,
    )
    metrics["perf/compilations"] = run.compilations.count
    with run.phase("logging"):
        run.finish_step(groups, len(trained), dict(sorted(metrics.items())))
    return True


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _finish(run: Run) -> dict[str, Any]:
    state, limit = run.state, run.config.run.max_steps
    summary = {
        "end_reason": "max_steps" if limit and state.step >= limit else "max_epochs",
        "step": state.step,
        "train/updates": state.updates,
        "train/skipped_updates": state.skipped_updates,
        **run.collector.metrics(),
        **({"data/dropped_rows": run.prompts.dropped} if run.prompts.dropped else {}),
    }
    run.checkpoints.wait()
    on_leader(lambda: run.workdir.write_summary(summary))
    if not state.updates:
        run.progress.warn(
            "no update had a usable gradient, so the weights have not changed; "
            "see reward/uniform_groups and train/grad_norm"
        )
    run.progress.say(f"finished at step {state.step} ({summary['end_reason']}): {run.workdir.path}")
    return summary
