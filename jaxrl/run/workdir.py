"""The workdir: the folder that holds all records and checkpoints of a run."""

import contextlib
import json
import math
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxrl.checkpoint import format_v1
from jaxrl.checkpoint.manager import CheckpointManager
from jaxrl.checkpoint.ref import read_run
from jaxrl.checkpoint.state import RunState
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError, Interrupted, SharedRunError
from jaxrl.metrics import tensorboard
from jaxrl.metrics.wandb_writer import WandbWriter
from jaxrl.run.sample_records import sample_record
from jaxrl.storage.gcs import GcsPath
from jaxrl.storage.paths import Location, is_in_bucket, names_in, read_json, read_or_nothing
from jaxrl.storage.stores import BucketStore, DiskStore
from jaxrl.types import Group

_OUR_NAMES = {
    "config.json",
    "metrics.jsonl",
    "eval.jsonl",
    "summary.json",
    "samples",
    "checkpoints",
}


class Workdir:
    """A run's folder, for the length of a `with` block. All hosts make the same calls.

    Every host writes its part of a checkpoint. Only the leader holds the lease and writes records.
    """

    def __init__(self, path: Location, hosts: HostGroup) -> None:
        self.path = path
        self.evaluated_steps: set[int] = set()
        """The steps that had an evaluation on record when the folder was opened."""
        self._hosts = hosts
        self._store = BucketStore(path) if isinstance(path, GcsPath) else DiskStore(path)
        self._has_lease = False
        self._events_file = ""
        self._checkpoints: CheckpointManager | None = None
        self._wandb: WandbWriter | None = None

    def __enter__(self) -> "Workdir":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Closing the checkpoints waits for the other hosts, which after an error may never come.
        is_shared = isinstance(error, Interrupted | SharedRunError | None)
        with contextlib.ExitStack() as stack:
            stack.callback(self._store.close)
            if self._checkpoints and (is_shared or self._hosts.count == 1):
                stack.callback(self._checkpoints.close)
            if self._wandb:
                stack.callback(self._wandb.close)

    def read_summary(self) -> dict[str, Any] | None:
        """The summary of a finished run. If the folder holds anything, this takes its lease."""
        return self._hosts.broadcast(self._inspect)

    def read_checkpoint(self) -> RunState | None:
        """The state of the newest checkpoint. The leader reads it, and each host gets it once."""
        stored = self._hosts.broadcast(lambda: read_run(self.path))
        return format_v1.decode_run(stored) if stored else None

    def acquire(self) -> None:
        """Take the lease, and check that all hosts see the same folder."""
        hosts = self._hosts
        hosts.broadcast(self._acquire_if_new)
        if hosts.count == 1:
            return
        probe = self.path / hosts.broadcast(self._write_probe)
        with hosts.sync_errors(), self._reporting_errors():
            is_seen = hosts.all_gather(probe.is_file())
        hosts.broadcast(probe.unlink)
        with hosts.sync_errors():
            if not all(is_seen):
                raise InputError(
                    f"The hosts do not share the workdir {self.path}: process "
                    f"{is_seen.index(False)} cannot see what process 0 writes. Use a gs:// path or "
                    "a shared mount."
                )

    def open(self, step: int | None, description: Mapping[str, Any], keep: int | None) -> None:
        """Write `config.json`, and drop the records after the checkpoint of `step`, if any."""
        last_step = -1 if step is None else step
        self.evaluated_steps = self._hosts.broadcast(lambda: self._rewind(last_step, description))
        self._checkpoints = CheckpointManager(self.path, keep)

    def mirror_to_wandb(
        self, project: str, description: Mapping[str, Any], say: Callable[[str], None]
    ) -> None:
        """Also send the metrics to Weights & Biases, under an id that stays with the folder."""
        if not self._hosts.is_leader:
            return
        stored = read_json(self.path / "wandb.json")
        if not stored:
            stored = {"id": secrets.token_hex(8)}
            self._write_json("wandb.json", stored)
        folder = tempfile.gettempdir() if is_in_bucket(self.path) else self.path
        self._wandb = WandbWriter(project, stored["id"], self.path.name, description, folder, say)

    def write_metrics(self, name: str, step: int, metrics: Mapping[str, float]) -> None:
        """Add a step's line to a file. JSON has no NaN or infinity, so those become null."""
        if not self._hosts.is_leader:
            return
        self._store.append(self._events_file, tensorboard.scalars(step, metrics))
        finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        self._append(name, [{"step": step, **finite}])
        if self._wandb:
            self._wandb.write(step, metrics)

    def write_samples(self, name: str, groups: Sequence[Group]) -> None:
        if self._hosts.is_leader:
            records = (sample_record(g.draw, sample) for g in groups for sample in g.trajectories)
            self._append(f"samples/{name}.jsonl", records)

    def write_file(self, name: str, content: bytes) -> None:
        """Only the leader may call this."""
        self._store.replace(name, content)

    def has_checkpoint(self, step: int) -> bool:
        return self._manager.latest_step == step

    def save_checkpoint(self, state: RunState, items: Mapping[str, Any]) -> None:
        """Start to save in the background, once the records are safe: they never lag behind."""
        self._hosts.broadcast(self._store.sync)
        self._manager.save(state.step, format_v1.encode_run(state), items)

    def wait_for_checkpoint(self) -> None:
        self._manager.wait()

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Mark the run as finished, once all else is stored."""

        def write() -> None:
            self._store.sync()
            self._write_json("summary.json", summary)

        self.wait_for_checkpoint()
        self._hosts.broadcast(write)

    @property
    def _manager(self) -> CheckpointManager:
        assert self._checkpoints is not None, "The workdir is not open."
        return self._checkpoints

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot use {self.path} as a workdir: {error.strerror}.") from error

    def _inspect(self) -> dict[str, Any] | None:
        with self._reporting_errors():
            if not names_in(self.path):
                return None
            self._store.acquire_lease()
            self._has_lease = True
            present = self._our_files()
        description = read_json(self.path / "config.json")
        if "format_version" in description:
            format_v1.check_version(description, self.path)
        elif present:
            raise InputError(
                f"{self.path} is not a jaxrl run, and its {present[0]} would be overwritten. "
                "Use another workdir."
            )
        return read_json(self.path / "summary.json") or None

    def _our_files(self) -> list[str]:
        return sorted(_OUR_NAMES.intersection(names_in(self.path)))

    def _acquire_if_new(self) -> None:
        if self._has_lease:
            return
        with self._reporting_errors():
            self._store.acquire_lease()
            if self._our_files():
                raise InputError(f"Another run has just used the workdir {self.path}.")

    def _write_probe(self) -> str:
        name = f".probe-{secrets.token_hex(8)}"
        self._store.replace(name, b"")
        return name

    def _rewind(self, last_step: int, description: Mapping[str, Any]) -> set[int]:
        """Return the steps whose evaluations remain."""
        self._write_json("config.json", {"format_version": format_v1.FORMAT_VERSION, **description})
        (self.path / "summary.json").unlink(missing_ok=True)
        for name in names_in(self.path / "samples"):
            stem = name.removesuffix(".jsonl")
            is_later = stem == "final" or (stem.isdecimal() and int(stem) > last_step)
            if stem != name and is_later:
                (self.path / "samples" / name).unlink()
        earlier_starts = len(names_in(self.path / "tensorboard"))
        self._events_file = f"tensorboard/{tensorboard.file_name(earlier_starts)}"
        self._store.append(self._events_file, tensorboard.start(last_step + 1))
        self._truncate("metrics.jsonl", last_step)
        return self._truncate("eval.jsonl", last_step)

    def _truncate(self, name: str, last_step: int) -> set[int]:
        """Drop the lines after `last_step` and any that a kill cut. Return the steps that stay."""
        content = read_or_nothing(self.path / name)
        kept_bytes = 0
        steps: set[int] = set()
        for line in content.splitlines(keepends=True):
            try:
                step = json.loads(line)["step"] if line.endswith(b"\n") else None
            except (ValueError, KeyError, TypeError) as error:
                if last_step < 0 or last_step in steps:
                    break
                raise InputError(f"{self.path / name}:{len(steps) + 1} is damaged.") from error
            if step is None or step > last_step:
                break
            steps.add(step)
            kept_bytes += len(line)
        if kept_bytes < len(content):
            self._store.replace(name, content[:kept_bytes])
        return steps

    def _append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        self._store.append(name, "".join(json.dumps(record) + "\n" for record in records).encode())

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self._store.replace(name, f"{json.dumps(content, indent=2)}\n".encode())
