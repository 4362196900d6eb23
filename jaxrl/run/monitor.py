"""The monitor: it times a step's phases, checks its results, and records and shows them."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import jax

from jaxrl.config.resolve import ResolvedConfig
from jaxrl.metrics.diagnosis import Diagnosis
from jaxrl.metrics.performance import Compilations, peak_flops, performance_metrics
from jaxrl.metrics.profile import traced
from jaxrl.metrics.progress import Progress
from jaxrl.metrics.samples import RewardNames, sample_metrics
from jaxrl.rewards.on_demand import OnDemandRewards
from jaxrl.rollout.base import Scorer
from jaxrl.rollout.collector import Collection, Collector
from jaxrl.run import warnings
from jaxrl.run.checks import check_collection
from jaxrl.run.workdir import Workdir
from jaxrl.trainer.trainer import Trainer
from jaxrl.types import Group, TokenCounts

_LOGGED_GROUPS = 4
"""How many groups of a step are written, unless `log.samples` asks for all."""


class Monitor:
    """All that the loop does beside training, evaluating and saving."""

    def __init__(
        self,
        *,
        config: ResolvedConfig,
        trainers: Sequence[Trainer],
        collector: Collector,
        scorer: Scorer | OnDemandRewards | None,
        reward_names: RewardNames,
        workdir: Workdir,
        progress: Progress,
        compilations: Compilations,
    ) -> None:
        """`trainers` are the policy's and then those of the algorithm's other models."""
        self._config = config
        self._trainers = trainers
        self._model = trainers[0].model
        self._collector = collector
        self._scorer = scorer
        self._reward_names = reward_names
        self._workdir = workdir
        self._progress = progress
        self._compilations = compilations
        self._diagnosis = Diagnosis(self._model.dtype, config.algorithm.advantage)
        self._seconds: dict[str, float] = {}
        self._logged_flops = 0.0
        self._logged_positions = 0

    def tell_rewards_of_progress(self, step: int) -> None:
        """Tell the reward functions that the run has finished `step`."""
        if self._scorer:
            self._scorer.set_progress(step, self._collector.last_step(step))

    def profile(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Trace a step if `log.profile_steps` names it."""
        peak_flops(self._model.dtype)  # The first call may time the devices, which must be idle.
        if self._model.hosts.is_leader and step in self._config.log.profile_steps:
            return traced(step, self._workdir.write_file)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a part of a step, and name it on the terminal and in a trace.

        If a signal has come, the phase does not begin.
        """
        self._model.hosts.check_interrupt()
        self._progress.doing(name)
        started = time.perf_counter()
        with jax.profiler.TraceAnnotation(name):
            yield
        self._seconds[name] = time.perf_counter() - started

    def check_batch(self, step: int, batch: Collection) -> None:
        """Raise if the run must not go on from this collection."""
        if batch.rejected and not batch.accepted:
            self._log_samples("final", batch.rejected)
        check_collection(self._config, batch, step, is_exhausted=not self._collector.remaining)
        self._progress.unscored(batch.rejected + batch.accepted)

    def log_step(
        self,
        step: int,
        trained: Sequence[Group],
        rejected: Sequence[Group],
        update_metrics: dict[str, float],
        counts: TokenCounts,
    ) -> None:
        groups = [*trained, *rejected]
        flops = sum(trainer.flops for trainer in self._trainers)
        metrics = update_metrics | self._collector.metrics()
        metrics |= sample_metrics(groups, self._reward_names)
        metrics |= performance_metrics(
            self._model.network,
            counts,
            update_flops=flops - self._logged_flops,
            peak_flops=peak_flops(self._model.dtype),
            sample_seconds=self._seconds["sampling"],
            update_seconds=self._seconds["updating"],
        )
        metrics["perf/compilations"] = self._compilations.count
        positions = self._trainers[0].trained_positions
        passes = self._config.optimizer.passes_per_step
        metrics["perf/train_tokens"] = (positions - self._logged_positions) // passes
        self._logged_flops = flops
        self._logged_positions = positions

        self._progress.doing("logging")
        with jax.profiler.TraceAnnotation("logging"):
            self._log_samples(f"{step:06d}", groups)
            self._workdir.write_metrics("metrics.jsonl", step, dict(sorted(metrics.items())))
        self._warn(len(trained), metrics, counts)
        self._progress.step(step, self._collector.last_step(step), metrics)

    def _warn(self, trained_groups: int, metrics: dict[str, float], counts: TokenCounts) -> None:
        settings = self._config.rollout
        warnings.warn_of_recomputation(self._progress, counts)
        on_demand = self._scorer if isinstance(self._scorer, OnDemandRewards) else None
        if on_demand and not on_demand.was_used:
            warnings.warn_of_unused_rewards(self._progress, self._config)
        warnings.warn_of_waiting(
            self._progress,
            settings,
            counts,
            metrics["perf/step_seconds"],
            agents_score=bool(on_demand and on_demand.was_used),
        )
        warnings.warn_of_solved_sources(self._progress, self._collector.source)
        for message in self._diagnosis.observe(metrics):
            self._progress.warn(message)
        if trained_groups < settings.prompts_per_step and self._collector.remaining:
            warnings.warn_of_short_step(self._progress)
        if metrics.get("train/staleness_max", 0) > settings.max_staleness_updates:
            warnings.warn_of_staleness(self._progress)

    def _log_samples(self, name: str, groups: Sequence[Group]) -> None:
        ordered = sorted(groups, key=lambda group: group.draw.index)
        kept = ordered if self._config.log.samples else ordered[:_LOGGED_GROUPS]
        self._workdir.write_samples(name, kept)
