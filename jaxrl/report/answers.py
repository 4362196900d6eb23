"""Chooses the evaluation rows whose answers a report shows side by side across steps.

With `log.samples` an evaluation's file has gigabytes. Its sets follow one another, so the start of
each is found by a search, and only its first rows are read.
"""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from jaxrl.report.excerpts import numbered_files, shortened, shown, spread
from jaxrl.report.folder import Folder
from jaxrl.report.lines import LONGEST_LINE_BYTES, Lines, Record, records, skip_while
from jaxrl.storage.paths import Location

EVALUATIONS = 5
SETS = 16
ROWS = 64
"""Of all sets together."""
ROWS_OF_A_SET = 32
SAMPLES = 2
FILE_BYTES = 128 << 20
"""Of one evaluation, for all sets together."""


@dataclass
class Answers:
    """One row's samples in one evaluation. All that were read are counted, and the first kept."""

    samples: list[dict[str, Any]] = field(default_factory=list)
    count: int = 0
    correct: int = 0
    has_unread: bool = False

    def add(self, record: Record) -> None:
        """Count a sample. The first gets the room of a training sample, and the second half."""
        self.count += 1
        self.correct += record.get("correct") is True
        if self.count <= SAMPLES:
            self.samples.append(shown(record, sharing=self.count))


@dataclass
class SetAnswers:
    """The answers to the first rows of one evaluation set."""

    rows: dict[int, dict[int, Answers]] = field(default_factory=dict)
    """By the row's index, and then by step."""
    hit_row_limit: bool = False
    hit_byte_limit: bool = False


class Comparison:
    """The answers to the same rows in a few evaluations, the first, best and last among them."""

    def __init__(self, folder: Folder) -> None:
        directory = folder.path / "eval_samples"
        files = numbered_files(directory)
        self.file_count = len(files)
        self._partial = {
            row["step"]: row
            for row in folder.evaluations
            if "eval/prompts" not in row and any(name.endswith("/prompts") for name in row)
        }
        """By step, the metrics of the evaluations that had only some of the sets."""
        self.steps = _chosen_steps(list(files), self._partial, folder.best_step)
        self.sets: dict[str, SetAnswers] = {}
        """By name. A set that the user has not named has the empty name."""
        self._set_count = min(SETS, len(folder.set_names) or 1)
        self.rows_per_set = min(ROWS_OF_A_SET, ROWS // self._set_count)
        self.bytes_per_set = FILE_BYTES // self._set_count
        for step in self.steps:
            self._read_file(directory / files[step], step)
        self.sets_left_out = [name for name in folder.set_names if name not in self.sets]

    def passed_over(self, name: str, step: int) -> bool:
        """Whether the evaluation at this step had only other sets."""
        return step in self._partial and f"eval/{name}/prompts" not in self._partial[step]

    def _read_file(self, path: Location, step: int) -> None:
        end = 0
        unfinished = None
        for _ in range(self._set_count):
            start = end if unfinished is None else _end_of_set(path, end, unfinished)
            end, unfinished = self._read_set(path, start, step)
            if end == start:
                return

    def _read_set(self, path: Location, start: int, step: int) -> tuple[int, str | None]:
        """Keep the first rows of the set that begins at the byte `start`.

        Return the byte after its last record that was read, and its name if it may go on there.
        """
        lines = Lines(path, start=start, limit=self.bytes_per_set + LONGEST_LINE_BYTES)
        end = start
        name = None
        rows: dict[int, Answers] = {}
        for record in records(path, lines, "row_index", start):
            if name is not None and _set_name(record) != name:
                break
            name = _set_name(record)
            kept = self.sets.setdefault(name, SetAnswers())
            index = record["row_index"]
            if index not in rows and len(rows) == self.rows_per_set:
                kept.hit_row_limit = True
                return lines.position, name
            if end - start >= self.bytes_per_set:
                kept.hit_byte_limit = True
                if index in rows:
                    rows[index].has_unread = True
                return lines.position, name
            end = lines.position
            rows.setdefault(index, Answers()).add(record)
            kept.rows.setdefault(index, {})[step] = rows[index]
        return end, None


def _chosen_steps(steps: list[int], partial: Container[float], best: int | None) -> list[int]:
    """Steps spread evenly, with the best in place of the one nearest to it that is not an end.

    The `partial` evaluations, which lack some set, only fill the places that the others leave.
    """
    ends = steps[:1] + steps[-1:]
    chosen = spread([step for step in steps if step in ends or step not in partial], EVALUATIONS)
    for step in spread(steps, EVALUATIONS):
        if step not in chosen and len(chosen) < EVALUATIONS:
            chosen = sorted([*chosen, step])
    if best is not None and best in steps and best not in chosen:
        chosen.remove(min(chosen[1:-1], key=lambda step: abs(step - best)))
        chosen.append(best)
    return sorted(chosen)


def _end_of_set(path: Location, start: int, name: str) -> int:
    return skip_while(path, start, "row_index", lambda record: _set_name(record) == name)


def _set_name(record: Record) -> str:
    return shortened(record.get("source")) or ""
