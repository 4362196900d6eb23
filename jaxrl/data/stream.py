"""The order in which prompts are drawn. This is the only place that knows the epoch limit."""

from typing import Protocol

import grain

from jaxrl.distributed.randomness import Purpose, root_key
from jaxrl.errors import InputError
from jaxrl.types import Draw, Prompt


class Prompts(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Prompt: ...


class PromptStream:
    """A Grain dataset read by position, so that its whole state is the number of draws."""

    def __init__(self, prompts: Prompts, *, seed: int, shuffle: bool, epochs: int | None) -> None:
        if not len(prompts):
            raise InputError("The training data has no rows.")
        order = grain.MapDataset.range(len(prompts))
        if shuffle:
            # Grain adds the epoch to the seed. Unhashed, seed 1 would be seed 0 an epoch later.
            order = order.shuffle(seed=int(root_key(seed, Purpose.SHUFFLE)[0]))
        self._prompts = prompts
        self._row_index = getattr(prompts, "row_index", int)  # a set that drops rows renumbers them
        self._order = order.repeat()
        self._limit = len(order) * epochs if epochs else len(self._order)
        self.drawn = 0

    @property
    def remaining(self) -> int:
        """The draws left before the epoch limit; without a limit, more than any run can use."""
        return max(0, self._limit - self.drawn)

    @property
    def cursor(self) -> tuple[int, int]:
        """The epoch of the last draw, and the number of rows drawn in that epoch."""
        epoch = max(0, self.drawn - 1) // len(self._prompts)
        return epoch, self.drawn - epoch * len(self._prompts)

    def take(self, count: int) -> list[Draw]:
        """The next `count` draws, across epochs; at the epoch limit, those that are left."""
        draws = [self.at(self.drawn + offset) for offset in range(min(count, self.remaining))]
        self.drawn += len(draws)
        return draws

    def at(self, index: int) -> Draw:
        """The draw of this number, whatever the epoch limit is by now."""
        at, epoch = int(self._order[index]), index // len(self._prompts)
        return Draw(index, epoch, self._row_index(at), self._prompts[at])

    def get_state(self) -> dict[str, int]:
        return {"drawn": self.drawn}

    def set_state(self, state: dict[str, int]) -> None:
        self.drawn = state["drawn"]
