"""Reads a run's folder without taking its lease. The run may be writing meanwhile."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jaxrl.errors import InputError
from jaxrl.storage.paths import Location, read_json, read_or_nothing, read_range

NEWEST_FORMAT = 1
_CHUNK_BYTES = 1 << 18

Metrics = dict[str, float]


@dataclass(frozen=True)
class Folder:
    """A run's config, summary and metrics. A value stored as null (not finite) is NaN here."""

    path: Location
    config: dict[str, Any]
    summary: dict[str, Any]
    steps: list[Metrics]
    evaluations: list[Metrics]

    @classmethod
    def read(cls, path: Location) -> "Folder":
        config = read_json(path / "config.json")
        if "format_version" not in config:
            raise InputError(
                f"{path} is not a jaxrl run: it has no config.json with a format_version. "
                "A new run writes that once its model is loaded."
            )
        version = config.pop("format_version")
        if version not in range(1, NEWEST_FORMAT + 1):
            raise InputError(
                f"{path} has the format version {version!r}, and this jaxrl reads {NEWEST_FORMAT}. "
                "Upgrade jaxrl."
            )
        # The summary first: it is written last, so with it the records are complete.
        summary = read_json(path / "summary.json")
        steps = _metrics(path / "metrics.jsonl")
        evaluations = _metrics(path / "eval.jsonl")
        return cls(path=path, config=config, summary=summary, steps=steps, evaluations=evaluations)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings by dotted name, with the library versions and the device layout."""
        sections = {name: part for name, part in self.config.items() if isinstance(part, dict)}
        return {f"{name}.{key}": part[key] for name, part in sections.items() for key in part}


def _metrics(path: Location) -> list[Metrics]:
    return [
        {
            name: math.nan if value is None else value
            for name, value in record.items()
            if isinstance(value, int | float | None)
        }
        for record in records(path, read_or_nothing(path).splitlines(keepends=True), "step")
    ]


def records(path: Location, lines: Iterable[bytes], key: str) -> Iterator[dict[str, Any]]:
    """The JSON object on each line, which must have an integer at `key`.

    A last line that is still being written is left out.
    """
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and isinstance(record.get(key), int):
            yield record
        elif line.strip() and line.endswith(b"\n"):
            raise InputError(f"{path}:{number} is damaged: expected JSON with an integer {key}.")


class FirstLines:
    """The lines within a file's first `limit` bytes, fetched only as far as they are asked for."""

    def __init__(self, path: Location, limit: int) -> None:
        self._path = path
        self._limit = limit
        self.hit_limit = False

    def __iter__(self) -> Iterator[bytes]:
        start = 0
        rest = b""
        for doublings in itertools.count():
            size = min(_CHUNK_BYTES << doublings, self._limit - start)
            chunk = self._read(start, size)
            *whole, rest = (rest + chunk).split(b"\n")
            yield from (line + b"\n" for line in whole)
            start += size
            self.hit_limit = len(chunk) == size and start == self._limit
            if self.hit_limit or len(chunk) < size:
                break
        yield rest

    def _read(self, start: int, size: int) -> bytes:
        try:
            return read_range(self._path, start, start + size)
        except FileNotFoundError:  # a resume removes files
            return b""
