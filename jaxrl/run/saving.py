"""When a run saves, and what. A checkpoint is always of the moment between two steps."""

import dataclasses
import time

from jaxrl.checkpoint import format_v1
from jaxrl.checkpoint.carried_arrays import CarriedArrays
from jaxrl.checkpoint.checksums import checksums
from jaxrl.checkpoint.faults import WriteFailed
from jaxrl.checkpoint.state import RunState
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
        collector: Collector,
        workdir: Workdir,
        settings: CheckpointConfig,
        progress: Progress,
        hosts: HostGroup,
    ) -> None:
        self.state = state
        self._trainer = trainer
        self._collector = collector
        self._collector_state = collector.state
        self._workdir = workdir
        self._settings = settings
        self._progress = progress
        self._hosts = hosts
        self._saved_at = time.monotonic()
        checksums(checkpoint_items(trainer.load(), trainer.model))  # No later step then compiles.

    def mark_step_end(self, step: int) -> None:
        """Note that `step` has ended."""
        trained = self._trainer.load()
        counters = dataclasses.replace(
            self.state.trainer, updates=trained.updates, skipped_updates=trained.skipped_updates
        )
        self.state = dataclasses.replace(self.state, step=step, trainer=counters)
        self._collector_state = self._collector.state

    def can_save(self) -> bool:
        """Whether the parameters are still those of the last step's end."""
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
        items = checkpoint_items(self._trainer.load(), self._trainer.model)
        self._workdir.save_checkpoint(state, items)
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

    def _is_time(self) -> bool:
        """The hosts' clocks differ, so they decide together."""
        seconds = self._settings.every_seconds
        return seconds is not None and self._hosts.any(time.monotonic() - self._saved_at >= seconds)
