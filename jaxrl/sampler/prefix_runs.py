"""Split the pages that a decode batch reads into runs, so that shared pages are read once."""

import itertools
import math
from collections import Counter
from typing import NamedTuple

from jaxrl.sampler.block_manager import PageTable

SHARED_LEVELS = 3
"""The most shared prefixes of one row, such as a system prompt, a group's prompt and a history."""

_SHORTEST_PIECE = 16
"""In pages. A shorter piece of a run costs more to start and to merge than it saves."""
_TILE_PAGES = 4
"""The kernel that wants pieces reads this many pages at a time."""


class Run(NamedTuple):
    """Consecutive pages of a sequence, and the rows of the batch that read them."""

    rows: list[int]
    first: int
    """How many pages of the sequence come before these."""
    pages: list[int]


class _Branch(NamedTuple):
    """A branch of the prefix tree: the sorted tables from `low` to before `high` agree on it."""

    low: int
    high: int
    start: int
    end: int


def split_by_sharing(
    tables: list[PageTable], seats: int, max_shared_runs: int
) -> tuple[list[Run], list[Run]]:
    """The shared runs, with up to `seats` rows each, and the private run of each row.

    If there are too many shared prefixes, those that save the least are read by each of their rows.
    """
    order = sorted(range(len(tables)), key=lambda row: (tables[row].first, tables[row].pages))
    tables = [tables[row] for row in order]
    branches = _branches([_common_pages(*pair) for pair in itertools.pairwise(tables)])
    branches = _worth_sharing(branches, len(tables), seats)
    branches.sort(key=lambda branch: (branch.high - branch.low - 1) * (branch.start - branch.end))

    chosen = []
    levels = [0] * len(tables)
    for branch in branches:
        run_count = math.ceil((branch.high - branch.low) / seats)
        if run_count <= max_shared_runs and max(levels[branch.low : branch.high]) < SHARED_LEVELS:
            chosen.append(branch)
            max_shared_runs -= run_count
            for index in range(branch.low, branch.high):
                levels[index] += 1

    shared = []
    covered = [0] * len(tables)
    for low, high, _, end in sorted(chosen, key=lambda branch: branch.end):
        first = tables[low].first + covered[low]
        pages = tables[low].pages[covered[low] : end]
        for start in range(low, high, seats):
            shared.append(Run(order[start : min(start + seats, high)], first, pages))
        covered[low:high] = [end] * (high - low)
    private = [
        Run([row], table.first + start, table.pages[start:])
        for row, table, start in zip(order, tables, covered, strict=True)
    ]
    return shared, private


def cut_runs(runs: list[Run], max_runs: int, max_parts: int) -> list[Run]:
    """Cut long runs into pieces that a device can read side by side.

    The result has at most `max_runs` runs, and no row is in more than `max_parts` of them.
    """
    if len(runs) == max_runs:
        return runs
    total_pages = sum(len(run.pages) for run in runs)
    piece_pages = max(_SHORTEST_PIECE, math.ceil(total_pages / (max_runs - len(runs))))
    pieces = [run for run in runs if len(run.pages) < piece_pages]
    if len(pieces) == len(runs):
        return runs
    parts = Counter(row for run in runs for row in run.rows)
    long_runs = (run for run in runs if len(run.pages) >= piece_pages)
    for run in sorted(long_runs, key=lambda run: -len(run.pages)):
        cuts = min(len(run.pages) // piece_pages, max_parts - max(parts[row] for row in run.rows))
        for row in run.rows:
            parts[row] += cuts
        size = _TILE_PAGES * math.ceil(len(run.pages) / (cuts + 1) / _TILE_PAGES)
        for start in range(0, len(run.pages), size):
            pieces.append(Run(run.rows, run.first + start, run.pages[start : start + size]))
    return pieces


def _common_pages(left: PageTable, right: PageTable) -> int:
    if left.first != right.first:
        return 0
    pairs = zip(left.pages, right.pages, strict=False)
    # A sequence's last page is its own, so two tables always come to differ.
    return next(index for index, (a, b) in enumerate(pairs) if a != b)


def _branches(common: list[int]) -> list[_Branch]:
    """The branches of the prefix tree, from the pages that each table shares with the next."""
    branches = []
    open_branches = [(0, 0)]  # Each is the first of its tables, and the page at which it ends.
    for index, length in enumerate([*common, 0]):
        low = index
        while open_branches[-1][1] > length:
            low, end = open_branches.pop()
            start = max(length, open_branches[-1][1])
            branches.append(_Branch(low=low, high=index + 1, start=start, end=end))
        if open_branches[-1][1] < length:
            open_branches.append((low, length))
    return branches


def _worth_sharing(branches: list[_Branch], table_count: int, seats: int) -> list[_Branch]:
    """Leave a branch to its children if they fill their runs, so that it would save no read.

    Children come before their parent.
    """
    kept: list[_Branch] = []
    reads = [1] * table_count  # The runs of a branch count at its first table.
    for branch in branches:
        low, high, start, end = branch
        run_count = math.ceil((high - low) / seats)
        if run_count < sum(reads[low:high]):
            reads[low:high] = [run_count] + [0] * (high - low - 1)
            kept.append(branch)
            continue
        for index, other in enumerate(kept):
            if low <= other.low < high and other.start == end:
                kept[index] = other._replace(start=start)
    return kept
