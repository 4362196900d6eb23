"""A reference to one checkpoint of a run, and the paths that name one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxrl.checkpoint import format_v1
from jaxrl.checkpoint.folders import finished_steps
from jaxrl.checkpoint.manager import read_state
from jaxrl.checkpoint.state import RunState
from jaxrl.config.schema import ModelConfig
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError
from jaxrl.storage.paths import Location, is_same_place, locate_workdir, read_json


@dataclass(frozen=True, kw_only=True)
class CheckpointRef:
    """A run's checkpoint as a source of parameters."""

    workdir: Location
    state: RunState
    """The run's state without its carried samples, which only a resume needs."""
    fingerprint: str
    """A digest of the whole state. Unlike the parameters' values, one host can read that."""


class RunPath(NamedTuple):
    """A path that names a run, or one of its checkpoints."""

    workdir: Location
    step: int | None
    """None stands for the newest checkpoint."""


def read_run(workdir: Location, step: int | None = None) -> dict[str, object] | None:
    """The stored state of a run's newest checkpoint, or of that of `step`, if there is one."""
    stored = read_state(workdir, step)
    if stored and not format_v1.is_run(stored.content):
        raise InputError(f"{workdir} is no run: Trainer.save wrote it. Read it by Trainer.restore.")
    return stored.content if stored else None


def find_checkpoint(workdir: Location, hosts: HostGroup, step: int | None = None) -> CheckpointRef:
    """The newest checkpoint of a run, or that of `step`."""

    def read() -> CheckpointRef:
        stored = read_run(workdir, step)
        if stored is None:
            which = "" if step is None else f" of step {step}"
            kept = ", ".join(map(str, finished_steps(workdir)))
            others = f" The steps that were kept are {kept}." if kept else ""
            raise InputError(f"There is no checkpoint{which} in {workdir}.{others}")
        state = replace(format_v1.decode_run(stored), collector={})
        return CheckpointRef(workdir=workdir, state=state, fingerprint=format_v1.digest(stored))

    return replace(hosts.broadcast(read), workdir=workdir)


def checkpoint_named_by(path: str | None, hosts: HostGroup) -> CheckpointRef | None:
    """The checkpoint that a `model.path` names, or None if it names a Hugging Face model."""
    run = _run_at(path)
    return find_checkpoint(run.workdir, hosts, run.step) if run else None


def own_checkpoint_named_by(path: str | None, workdir: Location) -> RunPath | None:
    """What a `model.path` names, if that is the run in `workdir` or one of its checkpoints."""
    run = _run_at(path)
    return run if run and is_same_place(run.workdir, workdir) else None


def first_model(path: str | None) -> str | None:
    """The Hugging Face model that a chain of runs began with. It has their spec and tokenizer."""
    return [path, *(settings["path"] for settings in _earlier_models(path))][-1]


def chat_template_path(settings: ModelConfig) -> str | None:
    """`model.chat_template`, or else the one that a run named by `model.path` was trained with."""
    inherited = (earlier.get("chat_template") for earlier in _earlier_models(settings.path))
    return settings.chat_template or next(filter(None, inherited), None)


def has_long_rope(settings: ModelConfig) -> bool:
    """Whether `model.long_rope` is set, or a run named by `model.path` was trained with it."""
    inherited = (earlier.get("long_rope") for earlier in _earlier_models(settings.path))
    return settings.long_rope or any(inherited)


def _earlier_models(path: str | None) -> Iterator[dict[str, Any]]:
    """The `model` section of the run at `path`, of the run that it started from, and so on."""
    seen = set()
    while run := _run_at(path):
        if path in seen:
            raise InputError(f"The run in {path} names itself as its starting model.")
        seen.add(path)
        settings = read_json(run.workdir / "config.json")["model"]
        yield settings
        path = settings["path"]


def _run_at(path: str | None) -> RunPath | None:
    if not path:
        return None
    location = locate_workdir(path)
    within = re.fullmatch(r"(.+)/checkpoints/([0-9]+)", str(location))
    workdir = locate_workdir(within[1]) if within else location
    if not {"format_version", "rollout"} <= read_json(workdir / "config.json").keys():
        return None
    return RunPath(workdir=workdir, step=int(within[2]) if within else None)
