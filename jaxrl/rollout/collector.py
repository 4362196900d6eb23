"""The collector: it decides what is drawn and what is trained on, the same on every host."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

from jaxrl.config.resolve import ResolvedConfig
from jaxrl.data.prompt_source import PromptSource, draw_on_all_hosts
from jaxrl.distributed.hosts import HostGroup
from jaxrl.rollout.base import Rollout
from jaxrl.types import CollectorState, Draw, Group, Ledger

GroupFilter = Callable[[Sequence[Group]], list[bool]]
"""Says of each of some finished groups whether to keep it."""


@dataclass(frozen=True)
class Collection:
    """The groups that left the collector together. They make a step if any was accepted."""

    accepted: list[Group] = field(default_factory=list)
    filtered: list[Group] = field(default_factory=list)
    """Dropped by dynamic sampling, or by the user's filter."""
    failed: list[Group] = field(default_factory=list)
    """With too few scored samples for a baseline."""

    @property
    def rejected(self) -> list[Group]:
        return self.filtered + self.failed


class Collector:
    """Keeps `prompts_in_flight` groups in the rollout until enough of them are finished.

    The others are carried over to the next step, half sampled. That is asynchronous collection,
    which is also called partial rollouts.
    """

    def __init__(
        self,
        source: PromptSource,
        config: ResolvedConfig,
        group_filter: GroupFilter | None = None,
        hosts: HostGroup | None = None,
    ) -> None:
        self.source = source
        self._config = config
        self._group_filter = group_filter
        self._hosts = hosts or HostGroup()
        self.state = CollectorState(source_state=source.get_state())

    def restore(self, state: CollectorState) -> None:
        self.state = state
        self.source.set_state(state.source_state)

    @property
    def remaining(self) -> int:
        """The groups that may yet be trained on."""
        return self.source.remaining + self.state.ledger.pending

    def last_step(self, step: int, groups_left: int | None = None) -> int:
        """Where the first limit will end a run that is at `step`, unless groups are rejected."""
        groups = self.remaining if groups_left is None else groups_left
        by_data = step + math.ceil(groups / self._config.rollout.prompts_per_step)
        return min(by_data, self._config.run.max_steps or by_data)

    def collect(self, rollout: Rollout, version: int, step: int) -> Collection:
        """Gather `prompts_per_step` groups, or fewer if the data or the refills run out.

        An accepted group keeps its place among those in flight until the step ends.
        """
        settings = self._config.rollout
        in_flight = settings.prompts_in_flight
        before = self.state.ledger
        skipped_before = self.source.skipped
        self.source.start_step(step)
        ready = list(self.state.ready)
        running = list(self.state.running)
        collection = Collection()
        draws_left = max(0, in_flight - before.pending) + in_flight * settings.max_refills
        chosen = self._choose(ready, running, version)
        while len(chosen) < settings.prompts_per_step:
            room = max(0, in_flight - len(ready) - len(running))
            draws = self._draw(min(room, draws_left))
            draws_left -= len(draws)
            running += [Group(draw) for draw in draws]
            if not running:
                break
            groups = rollout.advance(running, settings.round_tokens)
            running = [group for group in groups if not group.finished]
            finished = [group for group in groups if group.finished]
            self.source.observe(finished)
            ready += self._sift(finished, collection)
            chosen = self._choose(ready, running, version)
        if not chosen:
            self.source.check_step_has_rows()
        running = rollout.catch_up(running)

        collection.accepted.extend(chosen[index] for index in sorted(chosen))
        ready = [group for group in ready if group.draw.index not in chosen]
        skipped = self.source.skipped - skipped_before
        ledger = Ledger(
            drawn=self.source.drawn,
            trained=before.trained + len(collection.accepted),
            filtered=before.filtered + len(collection.filtered) + skipped,
            failed=before.failed + len(collection.failed),
            pending=len(ready) + len(running),
        )
        self.state = CollectorState(
            source_state=self.source.get_state(),
            ledger=ledger,
            ready=tuple(ready),
            running=tuple(running),
        )
        return collection

    def metrics(self) -> dict[str, int]:
        ledger = {f"data/{name}": count for name, count in asdict(self.state.ledger).items()}
        return self.source.metrics() | ledger

    def _draw(self, count: int) -> list[Draw]:
        if not count:
            return []
        return draw_on_all_hosts(self._hosts, functools.partial(self.source.take, count))

    def _sift(self, finished: Sequence[Group], collection: Collection) -> list[Group]:
        """Return the groups to keep, and put the others into the collection."""
        usable = []
        for group in finished:
            if len(group.rewards) < self._config.algorithm.min_scored:
                collection.failed.append(group)
            elif self._config.rollout.drop_uniform_groups and len(set(group.rewards)) == 1:
                collection.filtered.append(group)
            else:
                usable.append(group)
        if not (self._group_filter and usable):
            return usable
        kept: list[Group] = []
        for group, is_kept in zip(usable, self._group_filter(usable), strict=True):
            (kept if is_kept else collection.filtered).append(group)
        return kept

    def _choose(self, ready: list[Group], running: list[Group], version: int) -> dict[int, Group]:
        """The first ready groups by draw index, leaving room for older ones that are unfinished.

        A group must be trained on within `max_staleness_updates`. Take the groups that can wait at
        most w more steps: those steps have room for w steps' worth of them. The rest need a place
        in this step, so groups that can wait longer must leave that many places free.
        """
        if not ready:
            return {}
        size = self._config.rollout.prompts_per_step
        waits = {group.draw.index: self._can_wait(group, version) for group in ready + running}
        room = {-1: size}  # the places for the groups that can wait longer than the key
        urgent = 0
        for wait, count in sorted(Counter(waits.values()).items()):
            urgent += count
            room[wait] = size - (urgent - wait * size)
        chosen = {}
        for group in ready:
            shorter_waits = [wait for wait in room if wait < waits[group.draw.index]]
            if all(room[wait] > 0 for wait in shorter_waits):
                chosen[group.draw.index] = group
                for wait in shorter_waits:
                    room[wait] -= 1
        return chosen

    def _can_wait(self, group: Group, version: int) -> int:
        """How many steps later than this one the group may be trained on."""
        updates = self._config.updates_per_step
        started = (sample for sample in group.trajectories if len(sample.tokens))
        oldest = min((int(x.fields["policy_versions"][0]) for x in started), default=version)
        staleness_at_step_end = version - oldest + updates - 1
        slack = self._config.rollout.max_staleness_updates - staleness_at_step_end
        return max(0, slack // updates)
