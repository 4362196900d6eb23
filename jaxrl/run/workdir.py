"""A run's folder: the claim on it, and every file in it but the checkpoints.

Only the leader writes here.
"""

import contextlib
import itertools
import json
import math
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxrl.distributed.processes import exchange, on_leader, together
from jaxrl.errors import InputError
from jaxrl.metrics import tensorboard
from jaxrl.run.state import FORMAT_VERSION, check_format
from jaxrl.storage.bucket import BucketPath
from jaxrl.storage.paths import Location, names_in, read_json, read_or_nothing
from jaxrl.storage.stores import BucketStore, DiskStore
from jaxrl.types import Group, Trajectory

_OURS = {"config.json", "metrics.jsonl", "eval.jsonl", "summary.json", "samples", "checkpoints"}


class Workdir:
    def __init__(self, path: Location) -> None:
        self.path = path
        self._store = BucketStore(path) if isinstance(path, BucketPath) else DiskStore(path)
        self._claimed = False
        self.sync, self.close = self._store.sync, self._store.close
        self.write_file = self._store.replace

    @contextlib.contextmanager
    def _usable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot use {self.path} as a workdir: {error.strerror}.") from error

    def inspect(self) -> dict[str, Any] | None:
        """Claim the folder if it holds anything, and return the summary of a finished run."""
        with self._usable():
            if not names_in(self.path):
                return None
            self._store.claim()
            self._claimed, found = True, self._present()
        stored = read_json(self.path / "config.json")
        if "format_version" in stored:
            check_format(stored, self.path)
        elif found:
            raise InputError(
                f"{self.path} is not a jaxrl run, and its {found[0]} would be overwritten. "
                "Use another workdir."
            )
        return read_json(self.path / "summary.json") or None

    def _present(self) -> list[str]:
        return sorted(_OURS.intersection(names_in(self.path)))

    def claim(self) -> None:
        """Claim the folder, and check that it is the same one on all hosts. All call this."""
        on_leader(self._claim_if_new)
        names = exchange(f".probe-{secrets.token_hex(8)}")
        if len(names) == 1:
            return
        probe = self.path / names[0]
        on_leader(lambda: self._store.replace(names[0], b""))
        with together(), self._usable():
            seen = exchange(probe.is_file())
        on_leader(probe.unlink)
        with together():
            if not all(seen):
                raise InputError(
                    f"The hosts do not share the workdir {self.path}: process {seen.index(False)} "
                    "cannot see what process 0 writes. Use a gs:// path or a shared mount."
                )

    def _claim_if_new(self) -> None:
        if not self._claimed:
            with self._usable():
                self._store.claim()
                if self._present():
                    raise InputError(f"Another run has just used the workdir {self.path}.")

    def open(self, step: int | None, description: Mapping[str, Any]) -> set[int]:
        """Drop the records after the checkpoint at `step`, and return the evaluated steps."""
        self._replace("config.json", {"format_version": FORMAT_VERSION, **description})
        (self.path / "summary.json").unlink(missing_ok=True)
        last = -1 if step is None else step
        for name in names_in(self.path / "samples"):
            stem = name.removesuffix(".jsonl")
            if stem != name and (stem == "final" or (stem.isdecimal() and int(stem) > last)):
                (self.path / "samples" / name).unlink()
        starts = len(names_in(self.path / "tensorboard"))
        self._events = f"tensorboard/{tensorboard.file_name(starts)}"
        self._store.append(self._events, tensorboard.start(last + 1))
        self._truncate("metrics.jsonl", last)
        return self._truncate("eval.jsonl", last)

    def lasting_id(self) -> str:
        """A random name that stays with the folder, for Weights & Biases."""
        if not (stored := read_json(self.path / "wandb.json")):
            self._replace("wandb.json", stored := {"id": secrets.token_hex(8)})
        return stored["id"]

    def _truncate(self, name: str, last_step: int) -> set[int]:
        """Also drops a line that a kill cut short."""
        content, size = read_or_nothing(self.path / name), 0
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
            size += len(line)
        if size < len(content):
            self._store.replace(name, content[:size])
        return steps

    def write_metrics(self, name: str, step: int, metrics: Mapping[str, float]) -> None:
        """JSON has no NaN or infinity, so those are written as null."""
        self._store.append(self._events, tensorboard.scalars(step, metrics))
        finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        self._append(name, [{"step": step, **finite}])

    def write_samples(self, name: str, groups: Sequence[Group]) -> None:
        records = (_sample_record(group, r) for group in groups for r in group.trajectories)
        self._append(f"samples/{name}.jsonl", records)

    def _append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        self._store.append(name, "".join(json.dumps(record) + "\n" for record in records).encode())

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.sync()
        self._replace("summary.json", summary)

    def _replace(self, name: str, content: Mapping[str, Any]) -> None:
        self._store.replace(name, f"{json.dumps(content, indent=2)}\n".encode())


def _sample_record(group: Group, response: Trajectory) -> dict[str, Any]:
    draw, score = group.draw, response.score
    status = "filtered" if score.failure is None else "unscored"
    return {
        "sample_index": response.sample_index,
        "draw_index": draw.index,
        "epoch": draw.epoch,
        "row_index": draw.row_index,
        "prompt": draw.prompt.content,
        "answer": draw.prompt.answer,
        "completion": response.completion,
        "prompt_tokens": draw.prompt.tokens,
        "tokens": response.tokens.tolist(),
        "logprobs": response.logprobs.tolist(),
        "policy_versions": response.policy_versions.tolist(),
        "stop_reason": response.stop_reason,
        "reward": score.reward,
        "advantage": response.advantage,
        "status": status if response.advantage is None else "trained",
        **_turn_records(response),
        **({"failure": score.failure} if score.failure else {}),
    }


def _turn_records(response: Trajectory) -> dict[str, Any]:
    turns = response.turns
    records: list[Any] = [{"prompt_tokens": t.prompt_tokens, "tokens": t.tokens} for t in turns]
    if not response.is_episode:
        return {"turns": records, "logprobs": None} if turns else {}
    logprobs = iter(response.logprobs.tolist())
    for number, (record, turn) in enumerate(zip(records, turns, strict=True)):
        record |= {
            "logprobs": list(itertools.islice(logprobs, len(turn.tokens))),
            "observation": turn.observation,
            "completion": turn.completion,
            "stop_reason": turn.stop_reason,
            "continues": number > 0 and turn.continues(turns[number - 1]),
        }
    return {"prompt_tokens": turns[0].prompt_tokens if turns else [], "turns": records}
