"""The workdir: the folder that holds all records and checkpoints of a run."""

import contextlib
import json
import secrets
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl.checkpoint import format_v1
from jaxrl.checkpoint.faults import DamagedCheckpoint, WriteFailed
from jaxrl.checkpoint.folders import checkpoint_folder, finished_steps, remove_unfinished
from jaxrl.checkpoint.manager import CheckpointManager, read_state, restore_items
from jaxrl.checkpoint.ref import read_run
from jaxrl.checkpoint.state import RunState
from jaxrl.config.schema import CheckpointConfig
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError, RunError
from jaxrl.metrics.best import ranked_steps
from jaxrl.metrics.wandb_writer import WandbWriter
from jaxrl.run.best_step import BEST_NOTE, Evaluations, noted_best, read_evaluations
from jaxrl.run.history import SAVED_MARK, had_saved, read_own_json
from jaxrl.run.records import DAMAGED_FOLDER, Records
from jaxrl.run.sample_records import sample_records
from jaxrl.storage.failures import explaining, reason
from jaxrl.storage.gcs import GcsPath
from jaxrl.storage.paths import Location, is_in_bucket, move_folder, names_in, unused_path
from jaxrl.storage.stores import BucketStore, DiskStore
from jaxrl.types import Group

_OUR_NAMES = {
    "config.json",
    "metrics.jsonl",
    "eval.jsonl",
    "summary.json",
    "samples",
    "eval_samples",
    "checkpoints",
}
_SUMMARY_KEYS = {"end_reason", "step", "data/drawn", "data/pending"}


class Workdir:
    """A run's folder, for the length of a `with` block. All hosts make the same calls.

    Every host writes its part of a checkpoint. Only the leader holds the lease and writes records.
    """

    def __init__(
        self, path: Location, hosts: HostGroup, warn: Callable[[str], None] = warnings.warn
    ) -> None:
        self.path = path
        self.evaluations: Evaluations = {}
        """Those on record. All hosts have them."""
        self._best_metric: str | None = None
        self._candidates: Evaluations = {}
        """The evaluations of the steps that were still kept, or yet to come, at this start."""
        self._first_step = 0
        self._hosts = hosts
        self._warn = warn
        self._store = BucketStore(path) if isinstance(path, GcsPath) else DiskStore(path, warn)
        self._records = Records(path, self._store, warn)
        self._has_lease = False
        self._checkpoints: CheckpointManager | None = None
        self._wandb: WandbWriter | None = None

    def __enter__(self) -> "Workdir":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._store.close)
            if self._wandb:
                stack.callback(self._wandb.close)
            # Only an error leaves a save under way, and other hosts may then never come.
            if self._checkpoints and self._hosts.count == 1:
                with contextlib.suppress(WriteFailed):  # that error is the one to report
                    self._checkpoints.wait()

    def read_summary(self) -> dict[str, Any] | None:
        """The summary of a finished run. If the folder holds anything, this takes its lease."""
        return self._hosts.broadcast(self._inspect)

    def read_checkpoint(self) -> RunState | None:
        """The state of the newest checkpoint. The leader reads it, and each host gets it once."""
        stored = self._hosts.broadcast(self._read_newest_state)
        if not stored:
            return None
        arrays = format_v1.empty_carried_arrays(stored)
        if arrays:
            items = restore_items(self.path, stored["step"], format_v1.carried_items(arrays))
            arrays = {name: items[name][name] for name in arrays}
        return format_v1.decode_run(stored, arrays)

    def set_aside(self, damage: DamagedCheckpoint) -> None:
        """Move the newest checkpoint away. Raise `damage` if it is another's, or the only one."""
        if not self._hosts.broadcast(lambda: self._set_aside(damage)):
            raise damage

    def check_never_saved(self) -> None:
        """Refuse to start again a run whose checkpoints are gone, as that deletes its records."""

        def check() -> None:
            with self._explaining_errors():
                if self._has_lease and had_saved(self.path):
                    raise InputError(
                        f"The run in {self.path} cannot continue: its checkpoints are gone. Put "
                        f"them back in {self.path / 'checkpoints'}, or use a new workdir."
                    )

        self._hosts.broadcast(check)

    def acquire(self) -> None:
        """Take the lease, and check that all hosts see the same folder."""
        hosts = self._hosts
        hosts.broadcast(self._acquire_if_new)
        if hosts.count == 1:
            return
        probe = self.path / hosts.broadcast(self._write_probe)
        with hosts.sync_errors(), self._explaining_errors():
            is_seen = hosts.all_gather(probe.is_file())
            if hosts.is_leader:
                probe.unlink()
            if not all(is_seen):
                raise InputError(
                    f"The hosts do not share the workdir {self.path}: process "
                    f"{is_seen.index(False)} cannot see what process 0 writes. Use a gs:// path or "
                    "a shared mount."
                )

    def open(
        self, saved: RunState | None, description: Mapping[str, Any], settings: CheckpointConfig
    ) -> None:
        """Write `config.json`, and drop the records after the checkpoint `saved`, if any."""
        hosts = self._hosts
        self.evaluations, self._candidates = hosts.broadcast(
            lambda: self._rewind(saved, description)
        )
        self._best_metric = settings.keep_best
        self._first_step = saved.step if saved else 0
        self._checkpoints = CheckpointManager(self.path, settings.keep, hosts, self._mark)

    @property
    def best_steps(self) -> list[int]:
        """The steps that `checkpoint.keep_best` may keep, the best first."""
        metric = self._best_metric
        return ranked_steps(self._candidates.values(), metric) if metric else []

    def mirror_to_wandb(
        self, project: str, description: Mapping[str, Any], say: Callable[[str], None]
    ) -> None:
        """Also send the metrics to Weights & Biases, under an id that stays with the folder."""
        run_id = self._hosts.broadcast(self._wandb_id)
        if self._hosts.is_leader:
            folder = tempfile.gettempdir() if is_in_bucket(self.path) else self.path
            self._wandb = WandbWriter(project, run_id, self.path.name, description, folder, say)

    def write_metrics(self, name: str, step: int, metrics: Mapping[str, float]) -> None:
        if self._hosts.is_leader:
            self._records.add_metrics(name, step, metrics)
        if self._wandb:
            self._wandb.write(step, metrics)

    def write_samples(self, name: str, groups: Sequence[Group]) -> None:
        if self._hosts.is_leader:
            self._records.add_lines(f"samples/{name}.jsonl", sample_records(groups))

    def write_evaluation(
        self, step: int, metrics: Mapping[str, float], groups: Sequence[Group]
    ) -> None:
        """Record an evaluation, in the place of any earlier one of this step."""
        if self._hosts.is_leader:
            if step in self.evaluations:
                self._records.drop_evaluation(step)
            if groups:
                name = f"eval_samples/{step:06d}.jsonl"
                self._records.replace_lines(name, sample_records(groups))
        self.write_metrics("eval.jsonl", step, metrics)
        self.evaluations[step] = {"step": step, **metrics}
        if step >= self._first_step:
            self._candidates[step] = self.evaluations[step]

    def write_file(self, name: str, content: bytes) -> None:
        """Only the leader may call this."""
        self._records.add_file(name, content)

    def check_writes(self) -> None:
        """Raise `WriteFailed` if a record, or the save in the background, has failed."""
        self._manager.check()
        failure = self._hosts.broadcast(lambda: self._records.failure)
        if failure:
            raise WriteFailed(failure)

    def has_tried_to_save(self, step: int) -> bool:
        return self._manager.latest_step == step

    def save_checkpoint(self, state: RunState, items: Mapping[str, Any]) -> None:
        """Start to save in the background, once the records are safe: they never lag behind."""
        self._write_on_leader(self._store.sync)
        items = {**items, **format_v1.carried_items(state.carried_arrays)}
        notes = self._records.notes(self.evaluations)
        best_steps = self.best_steps
        if best_steps:
            notes[BEST_NOTE] = self._candidates[best_steps[0]]
        self._manager.save(state.step, format_v1.encode_run(state), items, notes, best_steps)

    def wait_for_checkpoint(self) -> None:
        self._manager.wait()

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Mark the run as finished, once all else is stored."""
        self.wait_for_checkpoint()
        self.check_writes()
        self._write_on_leader(self._store.sync)
        self._write_on_leader(lambda: self._write_json("summary.json", summary))

    @property
    def _manager(self) -> CheckpointManager:
        assert self._checkpoints is not None, "The workdir is not open."
        return self._checkpoints

    def _explaining_errors(self) -> contextlib.AbstractContextManager[None]:
        return explaining(f"Cannot use {self.path} as a workdir")

    def _write_on_leader(self, write: Callable[[], None]) -> None:
        def attempt() -> str | None:
            try:
                write()
            except (OSError, InputError, RunError) as error:
                return f"Cannot write to {self.path}: {reason(error)}."
            return None

        failure = self._hosts.broadcast(attempt)
        if failure:
            raise WriteFailed(failure)

    def _inspect(self) -> dict[str, Any] | None:
        with self._explaining_errors():
            if not names_in(self.path):
                return None
            self._take_lease()
            present = self._our_files()
            description = read_own_json(self.path / "config.json")
            if description and "format_version" in description:
                format_v1.check_version(description, self.path)
                return self._intact_summary() if "summary.json" in present else None
            if present and (description or not self._shows_a_run()):
                raise InputError(
                    f"{self.path} is not a jaxrl run, and its {present[0]} would be overwritten. "
                    "Use another workdir."
                )
        if present:
            self._warn(f"{self.path / 'config.json'} is missing or damaged, and is written anew")
        return None

    def _intact_summary(self) -> dict[str, Any] | None:
        summary = read_own_json(self.path / "summary.json")
        if summary and summary.keys() >= _SUMMARY_KEYS:
            return summary
        self._warn(f"{self.path / 'summary.json'} is damaged, so the run counts as unfinished")
        return None

    def _shows_a_run(self) -> bool:
        """Whether something other than `config.json` proves that the folder is a run's."""
        if (self.path / SAVED_MARK).is_file():
            return True
        with contextlib.suppress(DamagedCheckpoint):
            stored = read_state(self.path)
            return stored is not None and format_v1.is_run(stored.content)
        return False

    def _read_newest_state(self) -> dict[str, Any] | None:
        while True:
            try:
                return read_run(self.path)
            except DamagedCheckpoint as damage:
                if not self._set_aside(damage):
                    raise

    def _set_aside(self, damage: DamagedCheckpoint) -> bool:
        with self._explaining_errors():
            steps = finished_steps(self.path)
            if len(steps) < 2 or damage.folder != str(checkpoint_folder(self.path, steps[-1])):
                return False
            target = unused_path(self.path / DAMAGED_FOLDER, f"checkpoint-{steps[-1]}")
            move_folder(checkpoint_folder(self.path, steps[-1]), target)
        self._warn(
            f"the checkpoint {damage.folder} is damaged ({damage.cause}), and is set aside as "
            f"{target}; going back to step {steps[-2]}"
        )
        return True

    def _our_files(self) -> list[str]:
        return sorted(_OUR_NAMES.intersection(names_in(self.path)))

    def _take_lease(self) -> None:
        if not self._has_lease:
            self._store.acquire_lease()
            self._has_lease = True

    def _acquire_if_new(self) -> None:
        if self._has_lease:
            return
        with self._explaining_errors():
            self._take_lease()
            if self._our_files():
                raise InputError(f"Another run has just used the workdir {self.path}.")

    def _write_probe(self) -> str:
        name = f".probe-{secrets.token_hex(8)}"
        with self._explaining_errors():
            self._store.replace(name, b"")
        return name

    def _mark(self, saved_step: int | None) -> None:
        """Record whether the run has saved. The first step that is given stays."""
        mark = read_own_json(self.path / SAVED_MARK) or {}
        if saved_step is None or mark.get("step") is None:
            self._write_json(SAVED_MARK, {"step": saved_step})

    def _rewind(
        self, saved: RunState | None, description: Mapping[str, Any]
    ) -> tuple[Evaluations, Evaluations]:
        """Return the evaluations that remain, and those of the steps that have a checkpoint."""
        with self._explaining_errors():
            remove_unfinished(self.path)  # On a full disk, the rest needs their room.
            self._mark(saved.step if saved else None)
            versioned = {"format_version": format_v1.FORMAT_VERSION, **description}
            self._write_json("config.json", versioned)
            (self.path / "summary.json").unlink(missing_ok=True)
            self._records.rewind(saved)
            self._records.start_events(saved.step + 1 if saved else 0)
            if saved is None:
                return {}, {}
            evaluations = read_evaluations(self.path, saved.step)
            known = noted_best(self.path, saved.step) | evaluations
            kept = finished_steps(self.path)
        return evaluations, {step: known[step] for step in kept if step in known}

    def _wandb_id(self) -> str:
        with self._explaining_errors():
            stored = read_own_json(self.path / "wandb.json") or {}
            if "id" not in stored:
                if (self.path / "wandb.json").is_file():
                    self._warn(f"{self.path / 'wandb.json'} is damaged, so W&B gets a new run")
                stored = {"id": secrets.token_hex(8)}
                self._write_json("wandb.json", stored)
        return stored["id"]

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self._store.replace(name, f"{json.dumps(content, indent=2)}\n".encode())
