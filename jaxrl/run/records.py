"""The leader's records of a run: adding to them, and taking them back to a checkpoint."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jaxrl.checkpoint.manager import read_notes
from jaxrl.checkpoint.state import RunState
from jaxrl.errors import InputError, RunError
from jaxrl.metrics import tensorboard
from jaxrl.run.history import describe_steps, read_step_lines
from jaxrl.storage.failures import reason
from jaxrl.storage.paths import Location, names_in, read_or_nothing, unused_path
from jaxrl.storage.stores import BucketStore, DiskStore

DAMAGED_FOLDER = "damaged"


class Records:
    """The files of metrics, evaluations, samples and traces.

    A write that fails raises nothing, so that the hosts can stop together and save first. The
    lines that it lost go into that checkpoint's notes, and the resume writes them.
    """

    def __init__(
        self, path: Location, store: BucketStore | DiskStore, warn: Callable[[str], None]
    ) -> None:
        self.failure: str | None = None
        """The message of the first write that failed."""
        self._path = path
        self._store = store
        self._warn = warn
        self._events_file = ""
        self._unwritten: dict[str, str] = {}
        self._replaceable: set[str] = set()
        """The files of evaluations' samples that may exist."""

    def notes(self, evaluated_steps: Iterable[int]) -> dict[str, Any]:
        """What a checkpoint must know for `rewind`."""
        return {"evaluated_steps": sorted(evaluated_steps), "unwritten": dict(self._unwritten)}

    def add_metrics(self, name: str, step: int, metrics: Mapping[str, float]) -> None:
        """Add a step's line to a file. JSON has no NaN or infinity, so those become null."""
        finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        self.add_lines(name, [{"step": step, **finite}])
        with self._noting_failure(self._events_file):
            self._store.append(self._events_file, tensorboard.scalars(step, metrics))

    def drop_evaluation(self, step: int) -> None:
        """Remove the record of the last evaluation, which is of this step."""
        with self._noting_failure("eval.jsonl"):
            self._store.sync()
            self._truncate("eval.jsonl", step - 1, expected=())

    def replace_lines(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Write a file of `eval_samples/` anew. These lines too outlast a write that fails.

        A new file takes no request to a bucket, which may be down until the next checkpoint.
        """
        if name in self._replaceable:
            with self._noting_failure(name):
                (self._path / name).unlink(missing_ok=True)
        self._replaceable.add(name)
        self.add_lines(name, records)

    def add_lines(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        lines = "".join(json.dumps(record) + "\n" for record in records)
        self._unwritten[name] = self._unwritten.get(name, "") + lines
        with self._noting_failure(name):
            self._store.append(name, self._unwritten[name].encode())
            del self._unwritten[name]

    def add_file(self, name: str, content: bytes) -> None:
        with self._noting_failure(name):
            self._store.replace(name, content)

    def rewind(self, saved: RunState | None) -> None:
        """Drop what is newer than a checkpoint."""
        last_step = saved.step if saved else -1
        notes = read_notes(self._path, saved.step) if saved else {}
        for folder in ("samples", "eval_samples"):
            for name in names_in(self._path / folder):
                stem = name.removesuffix(".jsonl")
                is_later = stem == "final" or (stem.isdecimal() and int(stem) > last_step)
                if stem != name and is_later:
                    (self._path / folder / name).unlink()
        for name, lines in notes.get("unwritten", {}).items():
            self._complete(name, lines.encode())
        kept_samples = names_in(self._path / "eval_samples")
        self._replaceable = {f"eval_samples/{name}" for name in kept_samples}
        self._truncate("metrics.jsonl", last_step, range(1, last_step + 1))
        evaluated = notes.get("evaluated_steps", _due_evaluations(saved))
        self._truncate("eval.jsonl", last_step, evaluated)

    def start_events(self, first_step: int) -> None:
        earlier_starts = len(names_in(self._path / "tensorboard"))
        self._events_file = f"tensorboard/{tensorboard.file_name(earlier_starts)}"
        self._store.append(self._events_file, tensorboard.start(first_step))

    def _complete(self, name: str, lines: bytes) -> None:
        content = read_or_nothing(self._path / name)
        if lines not in content and name != "samples/final.jsonl":
            whole_lines = content[: content.rfind(b"\n") + 1]
            self._store.replace(name, whole_lines + lines)

    def _truncate(self, name: str, last_step: int, expected: Iterable[int]) -> None:
        """Keep the readable lines up to `last_step`."""
        lines = read_step_lines(self._path / name, last_step)
        missing = set(expected) - lines.by_step.keys()
        is_changed = lines.kept != lines.original
        problems = []
        if missing:
            problems.append(f"has lost the records of {describe_steps(missing)}")
        if lines.is_damaged or (missing and is_changed):
            copy = unused_path(self._path / DAMAGED_FOLDER, name)
            self._store.replace(f"{DAMAGED_FOLDER}/{copy.name}", lines.original)
            problems.append(f"is kept as it was found in {copy}")
        if problems:
            self._warn(f"{self._path / name} {', and '.join(problems)}; training is not affected")
        if is_changed:
            self._store.replace(name, lines.kept)

    @contextlib.contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, InputError, RunError) as error:
            self.failure = self.failure or f"Cannot write {self._path / name}: {reason(error)}."


def _due_evaluations(saved: RunState | None) -> range:
    """The evaluations that its settings imply before a checkpoint that has no notes."""
    if not (saved and saved.config.data.eval_sets):
        return range(0)
    return range(0, saved.step, saved.config.eval.every_steps or saved.step or 1)
