"""Decide what is drawn and what is trained on. A state machine, the same on every host."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace

from jaxrl.config.schema import Config
from jaxrl.data.stream import PromptStream
from jaxrl.types import Group

Round = Callable[[Sequence[Group]], list[Group]]
"""Advances every sample of the groups, and scores those that finish."""
Filter = Callable[[Sequence[Group]], list[bool]]
"""Whether to keep each of some finished groups."""


@dataclass(frozen=True)
class Ledger:
    """Where every drawn group went, since the run began."""

    drawn: int = 0
    trained: int = 0
    filtered: int = 0
    failed: int = 0
    pending: int = 0

    def __post_init__(self) -> None:
        if self.drawn != self.trained + self.filtered + self.failed + self.pending:
            raise RuntimeError(f"Groups went missing: {self}.")


@dataclass(frozen=True)
class CollectorState:
    """All that lasts from one collection to the next."""

    ledger: Ledger = Ledger()
    ready: tuple[Group, ...] = ()
    """Finished and kept, in the order (finishing round, draw)."""
    running: tuple[Group, ...] = ()
    """In the order of their draws."""


@dataclass(frozen=True)
class Collection:
    """The groups that left the collector. It makes a step if any was accepted."""

    accepted: list[Group] = field(default_factory=list)
    filtered: list[Group] = field(default_factory=list)
    failed: list[Group] = field(default_factory=list)

    @property
    def rejected(self) -> list[Group]:
        return self.filtered + self.failed


class Collector:
    def __init__(self, stream: PromptStream, config: Config, keep: Filter | None = None) -> None:
        """`config` is a resolved one."""
        self._stream, self._config, self._keep = stream, config, keep
        self.state = CollectorState()

    def restore(self, state: CollectorState) -> None:
        self.state = state
        self._stream.set_state({"drawn": state.ledger.drawn})

    @property
    def remaining(self) -> int:
        """The groups that may yet be trained on."""
        return self._stream.remaining + self.state.ledger.pending

    def collect(self, advance: Round, version: int) -> Collection:
        """Gather `prompts_per_step` groups, or fewer if the data or the refills run out.

        An accepted group keeps its place among those in flight until the step ends.
        """
        rollout, collection = self._config.rollout, Collection()
        in_flight, ledger = rollout.prompts_in_flight or 0, self.state.ledger
        ready, running = list(self.state.ready), list(self.state.running)
        draws_left = max(0, in_flight - ledger.pending) + in_flight * rollout.max_refills
        while len(chosen := self._choose(ready, running, version)) < rollout.prompts_per_step:
            room = max(0, in_flight - len(ready) - len(running))
            draws = self._stream.take(min(room, draws_left))
            draws_left -= len(draws)
            if not running and not draws:
                break
            groups = advance(running + [Group(draw, ()) for draw in draws])
            running = [group for group in groups if not group.finished]
            ready += self._sift([group for group in groups if group.finished], collection)

        collection.accepted.extend(sorted(chosen.values(), key=lambda group: group.draw.index))
        ready = [group for group in ready if group.draw.index not in chosen]
        ledger = Ledger(
            self._stream.drawn,
            ledger.trained + len(collection.accepted),
            ledger.filtered + len(collection.filtered),
            ledger.failed + len(collection.failed),
            len(ready) + len(running),
        )
        self.state = replace(self.state, ledger=ledger, ready=tuple(ready), running=tuple(running))
        return collection

    def _sift(self, finished: Sequence[Group], collection: Collection) -> list[Group]:
        """Return the groups to keep, and put the others in the collection."""
        usable = []
        for group in finished:
            if len(group.rewards) < self._config.algorithm.min_scored:
                collection.failed.append(group)
            elif self._config.rollout.drop_uniform_groups and len(set(group.rewards)) == 1:
                collection.filtered.append(group)
            else:
                usable.append(group)
        if not (self._keep and usable):
            return usable
        verdicts = list(zip(usable, self._keep(usable), strict=True))
        collection.filtered.extend(group for group, keep in verdicts if not keep)
        return [group for group, keep in verdicts if keep]

    def _choose(self, ready: list[Group], running: list[Group], version: int) -> dict[int, Group]:
        """The first ready groups, but for places that are kept for older ones.

        Of the groups that can wait at most w more steps, those steps take w steps' worth. The rest
        need places in this one, or they would outstay the staleness limit.
        """
        if not ready:
            return {}
        size = self._config.rollout.prompts_per_step
        waits = {group.draw.index: self._can_wait(group, version) for group in ready + running}
        room, urgent = {-1: size}, 0  # the places for groups that can wait longer than the key
        for wait, count in sorted(Counter(waits.values()).items()):
            urgent += count
            room[wait] = size - (urgent - wait * size)
        chosen = {}
        for group in ready:
            passed = [wait for wait in room if wait < waits[group.draw.index]]
            if all(room[wait] > 0 for wait in passed):
                chosen[group.draw.index] = group
                room |= {wait: room[wait] - 1 for wait in passed}
        return chosen

    def _can_wait(self, group: Group, version: int) -> int:
        """How many steps later than this one the group may be trained on."""
        updates, limit = self._config.updates_per_step, self._config.rollout.max_staleness_updates
        firsts = (int(r.policy_versions[0]) for r in group.trajectories if len(r.tokens))
        age = version - min(firsts, default=version)
        return max(0, ((limit or 0) - (updates - 1) - age) // updates)

    def metrics(self) -> dict[str, int]:
        epoch, offset = self._stream.cursor
        counts = {"epoch": epoch, "offset": offset, **asdict(self.state.ledger)}
        return {f"data/{name}": count for name, count in counts.items()}
