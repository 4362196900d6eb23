"""The prompt source: the order in which rows are drawn. Only it knows the epoch limit."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import grain

from jaxrl.distributed.hosts import HostGroup
from jaxrl.distributed.randomness import Purpose, root_key
from jaxrl.errors import InputError, RunError, SharedRunError
from jaxrl.types import Draw, Prompt


class Prompts(Protocol):
    """Random access to tokenized rows."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Prompt: ...

    def row_index(self, index: int, /) -> int:
        """The row's position in the files, which differs if rows were dropped."""


class PromptSource:
    """A Grain iterator over the draws of all epochs. Its state is what a checkpoint stores."""

    def __init__(self, prompts: Prompts, *, seed: int, shuffle: bool, epochs: int | None) -> None:
        rows = len(prompts)
        if not rows:
            raise InputError("The training data has no rows.")
        order = grain.MapDataset.range(rows)
        if shuffle:
            # Grain adds the epoch to the seed. Unhashed, seed 1 would be seed 0 an epoch later.
            order = order.shuffle(seed=int(root_key(seed, Purpose.SHUFFLE)[0]))

        def as_draw(index: int, position: int) -> Draw:
            return Draw(
                index=index,
                epoch=index // rows,
                row_index=prompts.row_index(int(position)),
                prompt=prompts[int(position)],
            )

        self._rows = rows
        self._draws = order.repeat().map_with_index(as_draw)
        self._limit = rows * epochs if epochs else len(self._draws)
        # Nothing is read ahead, so a row's error comes when the row is drawn.
        without_threads = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        self._iterator = iter(self._draws.to_iter_dataset(without_threads))

    @property
    def drawn(self) -> int:
        return self.get_state()["next_index"]

    @property
    def remaining(self) -> int:
        """The draws left before the epoch limit; without a limit, more than any run can use."""
        return max(0, self._limit - self.drawn)

    @property
    def cursor(self) -> tuple[int, int]:
        """The epoch of the last draw, and the number of rows drawn in that epoch."""
        epoch = max(0, self.drawn - 1) // self._rows
        return epoch, self.drawn - epoch * self._rows

    def take(self, count: int) -> list[Draw]:
        """The next `count` draws, across epochs; at the epoch limit, those that are left."""
        return [next(self._iterator) for _ in range(min(count, self.remaining))]

    def get(self, index: int) -> Draw:
        """The draw of this number, whatever the epoch limit is by now."""
        return self._draws[index]

    def get_state(self) -> dict[str, Any]:
        return self._iterator.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._iterator.set_state(dict(state))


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
