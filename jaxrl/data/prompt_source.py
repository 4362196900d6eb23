"""The prompt source: the order in which rows are drawn. Only it knows the epoch limit."""

import sys
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any

from jaxrl.data.mixing import RoundRobin, Weights, WeightSchedule, as_fractions
from jaxrl.data.named_sets import label
from jaxrl.data.row_stream import Prompts, RowStream
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError, RunError, SharedRunError
from jaxrl.types import Draw, DrawRef, Group


class PromptSource:
    """Gives the draws of all epochs, from one training source or from a mixture of several.

    Each source is a stream of its own. Without `weights` they take turns in proportion to their
    rows, so an epoch has every row once. A source without a name has the empty one.
    """

    def __init__(
        self,
        sources: Mapping[str, Prompts],
        *,
        seed: int,
        shuffle: bool,
        epochs: int | None,
        weights: Weights | WeightSchedule | None = None,
        solved_count: int | None = None,
    ) -> None:
        """A row is skipped once a group of it has had `solved_count` correct samples."""
        for name, prompts in sources.items():
            if not len(prompts):
                raise InputError(f"{label('data.train', name)} has no rows.")
        self._streams = {
            name: RowStream(prompts, seed=seed, shuffle=shuffle, solved_count=solved_count)
            for name, prompts in sources.items()
        }
        self._epochs = epochs
        self._has_curriculum = solved_count is not None
        self._has_weights = weights is not None
        self._schedule = weights if callable(weights) else None
        self._weights = {name: Fraction(len(prompts)) for name, prompts in sources.items()}
        if isinstance(weights, Mapping):
            self._weights = as_fractions(weights)
        self._may_be_drawn = list(self._weights)
        self._turns = RoundRobin(dict.fromkeys(sources, Fraction(0)))
        self._step = 0
        self._next_index = 0
        self.skipped = 0
        """The solved rows that were passed over since the run began. They take no draw index."""

    @property
    def drawn(self) -> int:
        """The rows since the run began, the skipped ones included."""
        return self._next_index + self.skipped

    @property
    def remaining(self) -> int:
        """The rows left before the epoch limit; without a limit, more than any run can use."""
        if self.is_solved:
            return 0
        return sum(self._rows_left(name) for name in self._may_be_drawn)

    @property
    def solved_sources(self) -> list[str]:
        return [name for name, stream in self._streams.items() if stream.is_solved]

    @property
    def is_solved(self) -> bool:
        """Whether every row that may be drawn is solved."""
        return all(self._streams[name].is_solved for name in self._may_be_drawn)

    @property
    def cursor(self) -> tuple[int, int]:
        """The epoch of the last draw and the rows drawn in it, as if the sources were one."""
        streams = self._streams.values()
        return _cursor(sum(each.position for each in streams), sum(each.rows for each in streams))

    def metrics(self) -> dict[str, int]:
        epoch, offset = self.cursor
        metrics = {"data/epoch": epoch, "data/offset": offset}
        counts_skips = self._has_curriculum or self.skipped > 0
        if counts_skips:
            metrics["data/skipped"] = self.skipped
        for name, stream in self._streams.items():
            if name:
                metrics[f"source/{name}/drawn"] = stream.position
                metrics[f"source/{name}/epoch"], _ = _cursor(stream.position, stream.rows)
            if name and counts_skips:
                metrics[f"source/{name}/skipped"] = stream.skipped
        return metrics

    def start_step(self, step: int) -> None:
        """Make the next draws those of this step. All hosts call this together."""
        self._step = step
        if self._schedule is not None:
            self._weights = as_fractions(self._schedule(step))
            self.check_step_has_rows()

    def check_step_has_rows(self) -> None:
        """Raise if this step's weights ask only for solved sources, though others are left."""
        if set(self._weights) <= set(self.solved_sources) and not self.is_solved:
            raise SharedRunError(
                f"Step {self._step} has nothing to draw: data.weights gives it only "
                f"{', '.join(self._weights)}, where every row is solved. Change data.weights or "
                "data.skip_solved_above."
            )

    def take(self, count: int) -> list[Draw]:
        """The next `count` draws, across epochs; or fewer, if no more are left to draw."""
        draws: list[Draw] = []
        weights = self._open_weights()
        rows_left = self.remaining
        while weights and rows_left and len(draws) < count:
            name = self._turns.choose(weights)
            if not self._rows_left(name):  # Earlier weights have put it ahead of the others.
                continue
            rows_left -= 1
            stream = self._streams[name]
            skipped_before = stream.skipped
            row = stream.next_row()
            # A weight is a share of what is sampled, so a skipped row does not use up a turn.
            while row is None and self._has_weights:
                row = stream.next_row()
            self.skipped += stream.skipped - skipped_before
            if row is not None:
                ref = DrawRef(
                    index=self._next_index,
                    source=name or None,
                    position=stream.position - 1,
                    step=self._step,
                )
                draws.append(self._draw(ref, row))
                self._next_index += 1
        return draws

    def get(self, ref: DrawRef) -> Draw:
        """An earlier draw, whatever the epoch limit is by now."""
        return self._draw(ref, self._streams[ref.source or ""].row_at(ref.position))

    def observe(self, groups: Iterable[Group]) -> None:
        """Learn from finished groups which rows are solved."""
        for group in groups:
            stream = self._streams[group.draw.source or ""]
            stream.observe(group.draw.row_index, group.correct_count)

    def get_state(self) -> dict[str, Any]:
        """The state as JSON. Checkpoints store it, so its keys must stay."""
        sources = {
            name: stream.get_state() | {"credit": str(self._turns.credit(name))}
            for name, stream in self._streams.items()
        }
        return {"next_index": self._next_index, "skipped": self.skipped, "sources": sources}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.count_on_from(state)
        # A state without sources is that of the one source's iterator.
        sources = state.get("sources", {"": {"iterator": state}})
        for name, own in sources.items():
            self._streams[name].set_state(own)
        credits = {name: Fraction(own.get("credit", 0)) for name, own in sources.items()}
        self._turns = RoundRobin(credits)

    def count_on_from(self, state: Mapping[str, Any]) -> None:
        """Number the draws after those of a state, which may be one of other data."""
        self._next_index = state["next_index"]
        self.skipped = state.get("skipped", 0)

    def _rows_left(self, name: str) -> int:
        stream = self._streams[name]
        return max(0, stream.rows * self._epochs - stream.position) if self._epochs else sys.maxsize

    def _open_weights(self) -> dict[str, Fraction]:
        """The weights of the sources that take turns now."""
        # Without weights, a solved source goes on being skipped, and so stays in the same epoch.
        closed = self.solved_sources if self._has_weights else ()
        return {name: weight for name, weight in self._weights.items() if name not in closed}

    def _draw(self, ref: DrawRef, row: int) -> Draw:
        stream = self._streams[ref.source or ""]
        return Draw(
            index=ref.index,
            epoch=ref.position // stream.rows,
            row_index=stream.prompts.row_index(row),
            prompt=stream.prompts[row],
            source=ref.source,
            position=ref.position,
            step=ref.step,
        )


def _cursor(drawn: int, rows: int) -> tuple[int, int]:
    epoch = max(0, drawn - 1) // rows
    return epoch, drawn - epoch * rows


def draw_on_all_hosts(hosts: HostGroup, draw: Callable[[], list[Draw]]) -> list[Draw]:
    """Read rows during a run. If any host cannot, all raise its error, so that the run is saved."""
    draws = []
    cause = None
    try:
        draws = draw()
    except (InputError, RunError) as error:
        cause = str(error)
    if not hosts.any(cause is not None):
        return draws
    index, cause = next(pair for pair in enumerate(hosts.all_gather(cause)) if pair[1] is not None)
    raise SharedRunError(f"On process {index}: {cause}" if index else cause)
