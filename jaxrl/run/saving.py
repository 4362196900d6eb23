"""When a run saves, and what. A checkpoint is always of the moment between two steps."""

import dataclasses
import time
from typing import Any

from jaxrl.algorithms.base import Critic
from jaxrl.checkpoint import format_v1
from jaxrl.checkpoint.carried_arrays import CarriedArrays
from jaxrl.checkpoint.checksums import checksums
from jaxrl.checkpoint.faults import WriteFailed
from jaxrl.checkpoint.state import CriticState, RunState, TrainerState
from jaxrl.config.schema import CheckpointConfig
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import Interrupted, SharedRunError
from jaxrl.metrics.progress import Progress
from jaxrl.rollout.collector import Collector
from jaxrl.run.workdir import Workdir
from jaxrl.trainer.state import checkpoint_items
from jaxrl.trainer.trainer import Trainer


class Checkpointer:
    """Remembers the end of the last step, so that it can still be saved during the next one."""

    def __init__(
        self,
        *,
        state: RunState,
        trainer: Trainer,
        critic: Critic | None,
        collector: Collector,
        workdir: Workdir,
        settings: CheckpointConfig,
        progress: Progress,
        hosts: HostGroup,
    ) -> None:
        self.state = state
        self._trainer = trainer
        self._critic = critic
        self._collector = collector
        self._collector_state = collector.state
        self._workdir = workdir
        self._settings = settings
        self._progress = progress
        self._hosts = hosts
        self._saved_at = time.monotonic()
        checksums(self._items())  # No later step then compiles.

    def mark_step_end(self, step: int) -> None:
        """Note that `step` has ended."""
        policy = _with_counters(self.state.trainer, self._trainer)
        critic = self.state.critic
        if critic and self._critic:
            counters = _with_counters(critic.trainer, self._critic.trainer)
            critic = CriticState(trainer=counters, steps=self._critic.steps)
        self.state = dataclasses.replace(self.state, step=step, trainer=policy, critic=critic)
        self._collector_state = self._collector.state

    def can_save(self) -> bool:
        """Whether the parameters, a critic's too, are still those of the last step's end."""
        critic = self.state.critic
        if critic and self._critic and self._critic.trainer.version != critic.trainer.updates:
            return False
        return self._trainer.version == self.state.trainer.updates

    def save_if_due(self) -> None:
        """Also raise if a write has failed since the last call."""
        self._workdir.check_writes()
        every_steps = self._settings.every_steps
        if (every_steps and self.state.step % every_steps == 0) or self._is_time():
            self.save()

    def save(self, *, even_at_start: bool = False) -> None:
        """Save the last step, unless that has been tried already or there has been none."""
        step = self.state.step
        if not (step or even_at_start) or self._workdir.has_tried_to_save(step):
            return
        self._progress.doing("saving")
        arrays = CarriedArrays()
        collector = format_v1.encode_collector(self._collector_state, arrays)
        state = dataclasses.replace(self.state, collector=collector, carried_arrays=arrays.joined())
        self._workdir.save_checkpoint(state, self._items())
        self._saved_at = time.monotonic()

    def save_before_stopping(
        self, cause: Interrupted | SharedRunError, *, even_at_start: bool
    ) -> None:
        """Save the last step and wait for it. A failure takes the place of the cause to stop."""
        try:
            try:
                self._workdir.wait_for_checkpoint()
            finally:  # If an earlier save has failed, this one is needed all the more.
                self.save(even_at_start=even_at_start)
                self._workdir.wait_for_checkpoint()
        except WriteFailed as failure:
            if isinstance(cause, Interrupted | WriteFailed):
                raise
            raise WriteFailed(f"{cause}\n{failure}") from failure

    def _items(self) -> dict[str, Any]:
        items = checkpoint_items(self._trainer.load(), self._trainer.model)
        if self._critic:
            items |= checkpoint_items(self._critic.trainer.load(), self._critic.trainer.model)
        return items

    def _is_time(self) -> bool:
        """The hosts' clocks differ, so they decide together."""
        seconds = self._settings.every_seconds
        return seconds is not None and self._hosts.any(time.monotonic() - self._saved_at >= seconds)


def _with_counters(state: TrainerState, trainer: Trainer) -> TrainerState:
    now = trainer.load()
    return dataclasses.replace(state, updates=now.updates, skipped_updates=now.skipped_updates)
