"""What earlier starts of a run left in its workdir, and whether a new start can trust it."""

import itertools
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrl.checkpoint.folders import unfinished_folders
from jaxrl.storage.paths import Location, read_or_nothing

SAVED_MARK = ".saved"
"""A JSON file whose `step` is null, or that of the run's first checkpoint.

It lies outside `checkpoints/`, so it stays if that goes.
"""


@dataclass(frozen=True, kw_only=True)
class StepLines:
    """A file with one JSON line for each of some steps, as far as a resume keeps it."""

    original: bytes
    by_step: dict[int, bytes]
    is_damaged: bool
    """Whether a line is unreadable, and is not just what a kill left after the kept ones."""

    @property
    def kept(self) -> bytes:
        return b"".join(self.by_step.values())


def read_step_lines(path: Location, last_step: float) -> StepLines:
    """The readable lines up to `last_step`."""
    original = read_or_nothing(path)
    by_step: dict[int, bytes] = {}
    is_damaged = False
    follows_unreadable = False
    for line in original.splitlines():
        step = (_json_object(line) or {}).get("step")
        if not isinstance(step, int):
            follows_unreadable = follows_unreadable or bool(line.strip())
        elif step <= last_step and step not in by_step:
            by_step[step] = line + b"\n"
            is_damaged = is_damaged or follows_unreadable
    return StepLines(original=original, by_step=by_step, is_damaged=is_damaged)


def read_own_json(path: Location) -> dict[str, Any] | None:
    """The object in a JSON file that the run can write anew. None if it is missing or damaged."""
    return _json_object(read_or_nothing(path))


def had_saved(workdir: Location) -> bool:
    """Whether the run in a workdir that has no checkpoint once had one."""
    if (workdir / "summary.json").is_file():
        return True
    mark = read_own_json(workdir / SAVED_MARK)
    unfinished = [folder.name.partition(".")[0] for folder in unfinished_folders(workdir)]
    if mark:  # A power cut may undo the rename that finished the first save, and spare the mark.
        return mark.get("step") is not None and str(mark["step"]) not in unfinished
    # Version 0.1.0 wrote no mark. It made `checkpoints/` before its first step, and a first save
    # that it began and did not finish is still there.
    steps = read_step_lines(workdir / "metrics.jsonl", float("inf")).by_step
    if not steps:
        return False
    if isinstance(workdir, Path) and not (workdir / "checkpoints").is_dir():
        return True
    config = read_own_json(workdir / "config.json") or {}
    every_steps = config.get("checkpoint", {}).get("every_steps")
    if not every_steps or max(steps) <= every_steps:
        return False
    return str(every_steps) not in unfinished


def describe_steps(steps: Collection[int]) -> str:
    """Some steps in a few words, such as "steps 2 to 4, 7"."""
    spans = [f"{x[0]} to {x[-1]}" if len(x) > 1 else str(x[0]) for x in _consecutive(steps)]
    more = " and more" if len(spans) > 5 else ""
    return f"step{'s' if len(steps) > 1 else ''} {', '.join(spans[:5])}{more}"


def _consecutive(steps: Iterable[int]) -> list[list[int]]:
    runs = itertools.groupby(enumerate(sorted(steps)), key=lambda pair: pair[1] - pair[0])
    return [[step for _, step in run] for _, run in runs]


def _json_object(text: bytes) -> dict[str, Any] | None:
    try:
        content = json.loads(text)
    except ValueError:
        return None
    return content if isinstance(content, dict) else None
