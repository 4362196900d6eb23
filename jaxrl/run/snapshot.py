"""A run's checkpoint as a source of weights, and paths that name one."""

import re
from dataclasses import dataclass

from jaxrl.distributed.processes import on_leader
from jaxrl.errors import InputError
from jaxrl.run import checkpoints
from jaxrl.run.state import RunState
from jaxrl.storage.paths import Location, locate, read_json


@dataclass(frozen=True)
class Snapshot:
    workdir: Location
    state: RunState

    @classmethod
    def latest(cls, workdir: Location, step: int | None = None) -> "Snapshot":
        """Or the one of `step`."""
        if (state := on_leader(lambda: checkpoints.latest_state(workdir, step))) is None:
            which = "" if step is None else f" of step {step}"
            raise InputError(f"There is no checkpoint{which} in {workdir}.")
        return cls(workdir, state)

    @classmethod
    def named_by(cls, path: str | None) -> "Snapshot | None":
        """None if `path` is not a run's."""
        return cls.latest(*run) if (run := _run_at(path)) else None

    def fingerprint(self) -> str:
        """Of what made the weights, which unlike their values can be read on one host."""
        return self.state.digest


def _run_at(path: str | None) -> tuple[Location, int | None] | None:
    """A workdir, with the step if `path` is one of its checkpoints."""
    if not path:
        return None
    within = re.fullmatch(r"(.+)/checkpoints/(\d+)/*", path)
    workdir = locate(within[1] if within else path)
    if {"format_version", "rollout"} <= read_json(workdir / "config.json").keys():
        return workdir, int(within[2]) if within else None
    return None


def first_model(path: str | None) -> str | None:
    """The model that a run began with, which has the architecture and the tokenizer."""
    seen = set()
    while run := _run_at(path):
        if path in seen:
            raise InputError(f"The run in {path} names itself as its starting model.")
        seen.add(path)
        path = read_json(run[0] / "config.json")["model"]["path"]
    return path
