"""One training run: its parts, and the things that the loop asks of them."""

import contextlib
import dataclasses
import datetime
import functools
import importlib.metadata
import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxrl.config.functions import digest_files
from jaxrl.config.presets import check_training, resolve
from jaxrl.config.schema import Config
from jaxrl.data.stream import PromptStream
from jaxrl.distributed.compilation import BackgroundCompile
from jaxrl.distributed.heap import release_freed_memory
from jaxrl.distributed.mesh import bytes_per_device
from jaxrl.distributed.processes import anywhere, is_leader, on_leader
from jaxrl.errors import InputError, Interrupted, SharedRunError
from jaxrl.learning.advantages import Advantages
from jaxrl.learning.learner import Frozen, Learner, Policy
from jaxrl.learning.optimizer import Optimizer
from jaxrl.metrics.diagnosis import Diagnosis
from jaxrl.metrics.performance import Compilations
from jaxrl.metrics.profile import traced
from jaxrl.metrics.progress import Progress
from jaxrl.metrics.wandb_writer import WandbWriter, check_wandb
from jaxrl.models.network import Params
from jaxrl.rewards.functions import needs_answers
from jaxrl.rewards.pool import RewardPool
from jaxrl.rollout import stored
from jaxrl.rollout.collector import Collection, Collector
from jaxrl.rollout.episodes import EpisodeRoller
from jaxrl.rollout.filters import load_filter
from jaxrl.rollout.roller import Demonstrations, Roller
from jaxrl.run import checkpoints, warnings
from jaxrl.run.evaluation import Evaluator, held_out_sets, make_evaluator
from jaxrl.run.judges import make_roller, open_judge
from jaxrl.run.setup import Setup
from jaxrl.run.signals import StopRequest
from jaxrl.run.state import Origin, RunState, check_hosts_agree, check_resume, judges_alike
from jaxrl.run.teacher import Teacher
from jaxrl.run.workdir import Workdir
from jaxrl.sampler.sampler import Sampler
from jaxrl.storage.bucket import BucketPath
from jaxrl.storage.paths import Location
from jaxrl.types import Group, Work

T = TypeVar("T")

_LOGGED_GROUPS = 4
_LIBRARIES = ("jaxrl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "tokenizers")


class Run:
    """Constructing it checks all input, loads no weights and changes no record."""

    def __init__(
        self, given: Config, path: Location, stop: StopRequest, stack: contextlib.ExitStack
    ) -> None:
        config = resolve(given)
        if not config.data.train:
            raise InputError("data.train is not set; give a file of prompts.")
        check_training(config)
        if jax.process_count() > 1 and not jax.distributed.is_initialized():
            raise InputError("On several hosts, call jax.distributed.initialize() before train.")
        if config.log.wandb_project and is_leader():
            check_wandb()
        self.config, self.stop, self._stack = config, stop, stack
        self._wandb: WandbWriter | None = None
        self.progress = self._own(Progress(is_leader()))
        self.compilations = self._own(Compilations(self.progress.compiling))
        self.workdir = self._own(Workdir(path))
        self.summary = on_leader(self.workdir.inspect)
        self._saved = saved = on_leader(lambda: checkpoints.latest_state(path))
        date = saved.origin.date if saved else on_leader(lambda: str(datetime.date.today()))

        self.progress.doing("checking the rewards, the model and the data", announce=True)
        judge = open_judge(config)
        self._judge = judge and self._own(judge)
        self.rewards = judge if isinstance(judge, RewardPool) else None
        self.setup = setup = Setup(config, datetime.date.fromisoformat(date))
        self.prompts = prompts = setup.prompts(config.data.train)
        sets = held_out_sets(setup)
        setup.check_kernels(self.progress.warn)
        stream = PromptStream(
            prompts,
            seed=config.run.seed,
            shuffle=config.data.shuffle,
            epochs=config.run.epoch_limit,
        )
        self.collector = Collector(stream, config, load_filter(config.rollout.group_filter))
        self.advantages = Advantages(config)
        self._diagnosis = Diagnosis(setup.dtype, config.algorithm.advantage)
        self._gradients = setup.gradients(prompts.lengths)
        self._optimizer = Optimizer(config.optimizer, setup.model, setup.mesh)
        self._teacher = None
        if config.algorithm.teacher_path:
            self._teacher = Teacher(setup, self._gradients, prompts.lengths, self.progress.warn)
        self._sampler = sampler = None
        if not config.algorithm.supervised:
            demand = setup.training_demand(prompts.lengths, [s.lengths for s in sets.values()])
            teacher_weights = self._teacher.abstract_weights if self._teacher else None
            held = setup.held_in_training(self._optimizer.abstract_state, teacher_weights)
            self._demand = demand
            self._held_bytes = sum(held.values())
            self._sampler = sampler = setup.sampler(demand, self._held_bytes)
        self._make_evaluator = functools.partial(
            make_evaluator, setup, sets, judge=judge, progress=self.progress, pause=stop.check
        )
        self._evaluator = self._make_evaluator(sampler) if sets else None
        self._roller = self._make_roller(sampler) if sampler else None

        most = (config.run.max_steps or stream.remaining) * config.rollout.prompts_per_step
        planned = config.planned_updates(min(most, stream.remaining))
        data = {"rows": len(prompts), "fingerprint": prompts.fingerprint}
        origin = Origin(date, planned, setup.model_identity(), data)
        evaluated = self._evaluator.fingerprints if self._evaluator else {}
        teacher = self._teacher.identity if self._teacher else None
        check_hosts_agree(config, origin.model, origin.data, evaluated, teacher)
        judging = [*(config.scorers if judge else ()), config.rollout.group_filter]
        judges = on_leader(lambda: digest_files(judging))
        self.state = RunState(0, 0, 0, {}, given, origin, self._optimizer.identity, judges, teacher)
        self._changes: list[str] = []
        if saved:
            self._resume(saved, stream)
        self._boundary = self.collector.state

    def _resume(self, saved: RunState, stream: PromptStream) -> None:
        self._changes = check_resume(saved, self.state)
        carried = stored.from_json(saved.collector, stream)
        if carried.ledger.pending and not judges_alike(saved, self.state):
            self._changes.append("how groups are judged, so the carried ones are scored anew")
            rollout = self.config.rollout
            carried = stored.reopened(carried, rollout.max_new_tokens, bool(rollout.agent))
        self.collector.restore(carried)
        kept = "step", "updates", "skipped_updates", "origin"
        self.state = dataclasses.replace(self.state, **{n: getattr(saved, n) for n in kept})

    def _make_roller(self, sampler: Sampler) -> Roller | EpisodeRoller:
        config, setup = self.config, self.setup
        # Distillation only logs rewards, and does without them if the rows have no answers.
        if needs_answers(config.scorers) and self.prompts[0].answer is None:
            self._judge = None
        size = config.rollout.samples_per_prompt
        return make_roller(
            setup,
            sampler,
            setup.rollout_params,
            size,
            self._judge,
            self.stop.check,
            self.progress.warn,
        )

    def _own(self, resource: T) -> T:
        self._stack.callback(resource.close)  # type: ignore[attr-defined]
        return resource

    def _last_step(self, step: int, groups_left: int) -> int:
        by_data = step + math.ceil(groups_left / self.config.rollout.prompts_per_step)
        return min(by_data, self.config.run.max_steps or by_data)

    @property
    def last_step(self) -> int:
        """Where the first limit will end the run, unless groups are dropped or fail."""
        return self._last_step(self.state.step, self.collector.remaining)

    @property
    def finished(self) -> bool:
        """Whether the workdir's run has ended, and no limit was raised since."""
        if self.summary is None or (self._saved and self._saved.step < self.summary["step"]):
            return False
        summary, ledger = self.summary, self.collector.state.ledger
        gone_since = summary["data/drawn"] - summary["data/pending"] - ledger.drawn + ledger.pending
        step = summary["step"]
        return self._last_step(step, max(0, self.collector.remaining - gone_since)) <= step

    def start(self) -> None:
        """Take over the workdir, and load the policy from its checkpoint or from the model."""
        setup, saved, path = self.setup, self._saved, self.workdir.path
        if self.summary and not saved:
            raise InputError(f"The run in {path} cannot continue: its checkpoints are gone.")
        self.workdir.claim()
        sampler = self._sampler
        self.progress.say(f"using {setup.describe(sampler)}")
        warnings.of_settings(self.progress, self.state.config)
        if not saved and is_leader():
            sets = self._evaluator.sets if self._evaluator else {}
            warnings.of_rows(self.progress, self._judge, self.prompts, sets)
        schedule = self.config.optimizer
        if schedule.decay != "constant" and schedule.decay_updates is None:
            length = max(1, self.state.origin.planned_updates - schedule.warmup_updates)
            schedule = dataclasses.replace(schedule, decay_updates=length)

        self.policy = self._resumed_policy(saved) if saved else self._new_policy()
        reference = None
        if self.config.algorithm.kl_weight:
            reference = Frozen(self._gradients, setup.starting_weights())
        teacher, seed = self._teacher.load() if self._teacher else None, self.config.run.seed
        self.learner = Learner(self._gradients, self._optimizer, schedule, reference, teacher, seed)
        self._ahead = None
        if sampler and setup.compiles_ahead:
            self._ahead = self._own(BackgroundCompile(self.learner.compiler(self.policy.weights)))
        updates_left = (self.last_step - self.state.step) * self.config.updates_per_step
        updates_left = min(updates_left, self.config.planned_updates(self.collector.remaining))
        warnings.of_schedule(self.progress, schedule, self.state.updates, updates_left)

        resolved = setup.resolved(sampler, self._gradients, schedule)
        description = dataclasses.asdict(resolved) | self._environment()
        self._evaluated = on_leader(
            lambda: self.workdir.open(saved.step if saved else None, description)
        )
        self.checkpoints = checkpoints.CheckpointWriter(path, self.config.checkpoint.keep)
        self._stack.push(self._close_checkpoints)
        self._saved_at = time.monotonic()
        if (project := self.config.log.wandb_project) and is_leader():
            folder = Path(tempfile.gettempdir()) if isinstance(path, BucketPath) else path
            name, run_id = str(path).rpartition("/")[2], self.workdir.lasting_id()
            writer = WandbWriter(project, run_id, name, description, folder, self.progress.say)
            self._wandb = self._own(writer)

    def _new_policy(self) -> Policy:
        model = self.setup.model
        self.progress.doing(f"loading {model.size:,} parameters", announce=True)
        weights = self.setup.starting_weights()
        return Policy(weights, self._optimizer.init(model.only_trained(weights)))

    def _resumed_policy(self, saved: RunState) -> Policy:
        setup, optimizer = self.setup, self._optimizer
        self.progress.doing(f"resuming: loading the checkpoint of step {saved.step}", announce=True)
        for change in self._changes:
            self.progress.say(f"changed {change}")
        wanted = {"weights": setup.model.only_trained(setup.abstract_weights)}
        if saved.optimizer != optimizer.identity:
            self.progress.warn("this is another optimizer, so its state starts anew")
        elif optimizer.abstract_state:
            wanted["optimizer"] = optimizer.abstract_state
        items = checkpoints.restore(self.workdir.path, saved.step, in_part=False, **wanted)
        state = items.optimizer if "optimizer" in wanted else optimizer.init(items.weights)
        weights = setup.frozen_weights | items.weights
        return Policy(weights, state, saved.updates, saved.skipped_updates)

    def _close_checkpoints(self, _: object, error: BaseException | None, __: object) -> None:
        """Closing waits for the other hosts, which after an error here may never come."""
        if isinstance(error, Interrupted | SharedRunError | None) or jax.process_count() == 1:
            self.checkpoints.close()

    def _environment(self) -> dict[str, Any]:
        versions = {}
        for library in _LIBRARIES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[library] = importlib.metadata.version(library)
        layout = {
            "processes": jax.process_count(),
            "devices": jax.device_count(),
            "device_kind": jax.devices()[0].device_kind,
            "kernels": str(self.setup.kernels),
            "sampler": self._sampler and dataclasses.asdict(self._sampler.sizes),
            "micro_batch": dataclasses.asdict(self._gradients.sizes),
        }
        return {"versions": versions, "layout": layout}

    def collect(self) -> tuple[Collection, Work]:
        """The sampler's caches end with this call, before the update needs their memory."""
        self._make_room()
        version = self.policy.updates
        if self._roller is None:
            demonstrations = Demonstrations(version)
            return self.collector.collect(demonstrations, version), demonstrations.work
        with self._roller.sampler.using(self.policy.weights, version):
            rounds = self._roller.rounds(self.config.rollout.round_tokens or 0)
            collection = self.collector.collect(rounds, version)
            warnings.of_recomputation(self.progress, rounds.work.sampler)
            return collection, rounds.work

    def update(self, groups: Sequence[Group]) -> tuple[dict[str, float], float]:
        if self._ahead:
            self._ahead.close()
        self._make_room()
        return self.learner.update(self.policy, groups, self.stop.check)

    def _make_room(self) -> None:
        if self.setup.fills_heap:
            release_freed_memory()

    def phase(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """Names what follows, on the terminal and in a trace."""
        self.progress.doing(name)
        return jax.profiler.TraceAnnotation(name)

    def profiling(self) -> contextlib.AbstractContextManager[None]:
        """For the coming step."""
        if is_leader() and (step := self.state.step + 1) in self.config.log.profile_steps:
            return traced(step, self.workdir.write_file)
        return contextlib.nullcontext()

    def finish_step(self, groups: Sequence[Group], trained: int, metrics: dict[str, float]) -> None:
        """Move the state to the next step boundary, and write the step's records."""
        self.state = dataclasses.replace(
            self.state,
            step=self.state.step + 1,
            updates=self.policy.updates,
            skipped_updates=self.policy.skipped_updates,
        )
        self._boundary = self.collector.state
        self.log_samples(f"{self.state.step:06d}", groups)
        self._write("metrics.jsonl", self.state.step, metrics)
        for message in self._diagnosis.observe(metrics):
            self.progress.warn(message)
        if trained < self.config.rollout.prompts_per_step and self.collector.remaining:
            warnings.of_short_step(self.progress)
        if metrics.get("train/staleness_max", 0) > (self.config.rollout.max_staleness_updates or 0):
            warnings.of_staleness(self.progress)
        self.progress.step(self.state.step, self.last_step, metrics)

    def _write(self, name: str, step: int, metrics: dict[str, float]) -> None:
        if is_leader():
            self.workdir.write_metrics(name, step, metrics)
        if self._wandb:
            self._wandb.write(step, metrics)

    def log_samples(self, name: str, groups: Sequence[Group]) -> None:
        if is_leader():
            ordered = sorted(groups, key=lambda group: group.draw.index)
            kept = ordered if self.config.log.samples else ordered[:_LOGGED_GROUPS]
            self.workdir.write_samples(name, kept)

    def evaluate(self) -> None:
        """Evaluate this step, and before it the starting model, unless that is on record."""
        if self._evaluator and not self._evaluated and self.state.step:
            self._evaluate_start()
        if self._evaluator and self.state.step not in self._evaluated:
            self._evaluate(
                self._evaluator, self.state.step, self.policy.weights, self.state.updates
            )

    def _evaluate_start(self) -> None:
        """The starting weights lie beside the trained ones, so their sampler has a smaller pool."""
        setup = self.setup
        extra_bytes = bytes_per_device(setup.model.only_trained(setup.abstract_weights))
        sampler = self._sampler and setup.sampler(self._demand, self._held_bytes + extra_bytes)
        self._evaluate(self._make_evaluator(sampler), 0, setup.starting_weights(), 0)

    def _evaluate(self, evaluator: Evaluator, step: int, weights: Params, version: int) -> None:
        self.progress.doing("evaluating")
        metrics = evaluator.evaluate(weights, version)
        self._evaluated.add(step)
        self._write("eval.jsonl", step, metrics)
        self.progress.evaluation(step, metrics)

    def is_time_to_save(self) -> bool:
        """By the clock, and so decided together."""
        seconds = self.config.checkpoint.every_seconds
        return seconds is not None and anywhere(time.monotonic() - self._saved_at >= seconds)

    def save(self, even_at_start: bool = False) -> None:
        """Save the last step boundary, unless it is saved or there is nothing to keep."""
        if (self.state.step or even_at_start) and not self.checkpoints.has(self.state.step):
            self.progress.doing("saving")
            on_leader(self.workdir.sync)  # records are never behind a checkpoint
            trained = self.setup.model.only_trained(self.policy.weights)
            state = dataclasses.replace(self.state, collector=stored.to_json(self._boundary))
            self.checkpoints.save(state, trained, self.policy.optimizer_state)
            self._saved_at = time.monotonic()
