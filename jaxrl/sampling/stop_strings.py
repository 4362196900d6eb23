"""End responses at stop strings, which only the host can see in the decoded text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxrl.parallel.processes import exchange
from jaxrl.sampling.programs import Status


@dataclass(frozen=True)
class StopStrings:
    strings: Sequence[str]
    decode: Callable[[Sequence[int]], str]

    def end(self, tokens: Sequence[int], checked: int) -> int | None:
        """The fewest tokens whose text holds a stop string, if the first `checked` hold none."""
        # A token has at least a byte, and a few more keep the window's edge from mattering.
        start = max(0, checked - max(len(string.encode()) for string in self.strings) - 4)

        def holds_one(end: int) -> bool:
            text = self.decode(tokens[start:end])
            return any(string in text for string in self.strings)

        if not holds_one(len(tokens)):
            return None
        return next(filter(holds_one, range(checked + 1, len(tokens) + 1)))

    def apply(
        self,
        status: Status,
        start: np.ndarray,
        before: np.ndarray,
        tokens: Mapping[int, np.ndarray],
    ) -> Status:
        """Cut a dispatch's gains at the stop strings, so that its length changes no sample.

        `tokens` has the slots of this host's replicas, with each reply from `start` on. All hosts
        must call this together.
        """
        gained, stopped = (np.array(x).reshape(before.shape) for x in status[1:])
        ends = {}
        for replica, slots in tokens.items():
            for slot in np.flatnonzero(gained[replica]):
                at = replica, int(slot)
                reply = slots[slot, start[at] : before[at] + gained[at]].tolist()
                if end := self.end(reply, before[at] - start[at]):
                    ends[at] = start[at] + end
        for of_one_host in exchange(ends):
            for at, end in of_one_host.items():
                gained[at], stopped[at] = end - before[at], True
        return Status(status.token, gained, stopped)  # type: ignore[arg-type]
