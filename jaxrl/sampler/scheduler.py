"""The scheduler: which sequences run in the next dispatch, and on which replica.

It is pure bookkeeping, reads no clock, and is the same on every host. It admits a sequence when
the pool has pages for it, and preempts the newest when the pool runs out. A preempted sequence is
computed again later, and gets the same tokens, because their random keys are the same.
"""

import itertools
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from jaxrl.sampler.block_manager import Allocation, BlockManager, PageTable
from jaxrl.sampler.route_tree import Branch, Routes, RouteTree
from jaxrl.sampler.schedule import Decoded, Extension, Row, Schedule
from jaxrl.sampler.sequence import Output, Request, Sequence
from jaxrl.sampler.sizes import SamplerSizes
from jaxrl.sampler.state_manager import StateManager, Stretch
from jaxrl.sampler.stop_strings import StopStrings
from jaxrl.types import StopReason, TokenCounts, shared_length

_RESERVED_SHARE = 0.7
"""Of the expected length of a reply. Pages for that much are kept back for each that runs."""
_GUESS_WEIGHT = 16
"""The first guess at that length counts as much as this many finished replies."""
_FIRST_BATCH = 128
"""The guess is small enough for this many sequences to start, however high their limit is."""
_REWRITTEN_TOKENS = 8
"""The end of a prompt that the next turn may lack, such as an opened thinking block."""


@dataclass
class _Replica:
    blocks: BlockManager
    states: StateManager | None
    """None for a model without linear layers."""
    routes: RouteTree | None
    waiting: deque[Sequence] = field(default_factory=deque)
    running: dict[Sequence, Allocation] = field(default_factory=dict)
    """In the order of their admission."""
    groups: int = 0
    """How many it has been given that have not been forgotten."""
    free_slots: int = 0
    reserved_pages: int = 0


def _new_replica(sizes: SamplerSizes) -> _Replica:
    pool_positions = sizes.pages * sizes.page_tokens
    return _Replica(
        blocks=BlockManager(sizes.pages, sizes.page_tokens, sizes.windows),
        states=StateManager(sizes.states.slots, sizes.page_tokens) if sizes.states else None,
        routes=RouteTree(sizes.routes.zeros(0), pool_positions) if sizes.routes else None,
    )


def _load(replica: _Replica, request: Request) -> tuple[int, int]:
    """A new group goes where this is least. An episode holds no slot while its tool runs."""
    return replica.groups if request.keeps_pages else 0, -replica.free_slots


class Scheduler:
    """The sequences and pages of all replicas, for one version of the parameters."""

    def __init__(
        self, sizes: SamplerSizes, replicas: int, stop_strings: StopStrings | None = None
    ) -> None:
        self.counts = TokenCounts()
        self._sizes = sizes
        self._stop_strings = stop_strings
        self._replicas = [_new_replica(sizes) for _ in range(replicas)]
        self._sequences: dict[int, Sequence] = {}
        self._new_groups: deque[list[Sequence]] = deque()
        self._replica_of_group: dict[int, _Replica] = {}
        self._ended = 0

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    @property
    def has_waiting(self) -> bool:
        return bool(self._new_groups) or any(replica.waiting for replica in self._replicas)

    def submit(self, requests: Iterable[Request]) -> None:
        """Queue requests. Those of one group must follow one another."""
        sequences: dict[int, Sequence] = {}
        for request in requests:
            if request.sample_index in sequences or request.sample_index in self._sequences:
                raise ValueError(f"Sample {request.sample_index} is being sampled already.")
            sequences[request.sample_index] = self._new_sequence(request)
        self._sequences |= sequences
        returning = []
        unplaced = {members[0].request.group: members for members in self._new_groups}
        for group, members in itertools.groupby(sequences.values(), lambda s: s.request.group):
            if group is None:
                self._new_groups.extend([member] for member in members)
            elif group in self._replica_of_group:
                returning += [(self._replica_of_group[group], member) for member in members]
            elif group in unplaced:
                unplaced[group].extend(members)
            else:
                self._new_groups.append(list(members))
        for replica, sequence in returning:
            sequence.is_returning = True
            sequence.was_cached = self._claim_cache(replica, sequence)
            replica.waiting.append(sequence)
        # Those whose pages are still there go first, before the others can evict them.
        for replica in self._replicas if returning else ():
            in_order = sorted(replica.waiting, key=lambda s: not (s.was_cached or s.was_preempted))
            replica.waiting = deque(in_order)

    def cancel(self, sample_index: int) -> None:
        """Drop a request, if it has not ended. It gives no further output."""
        sequence = self._sequences.get(sample_index)
        if sequence is None:
            return
        for replica in self._replicas:
            if sequence in replica.running or sequence in replica.waiting:
                keeps_pages = sequence.request.keeps_pages
                self._end(replica, sequence, keeps_pages, has_overrun=sequence.in_flight > 0)
                return
        groups = ([s for s in group if s is not sequence] for group in self._new_groups)
        self._new_groups = deque(filter(None, groups))
        del self._sequences[sample_index]

    def forget(self, group: int) -> None:
        """Note that a group whose requests have all ended will make no more."""
        replica = self._replica_of_group.pop(group, None)
        if replica:
            replica.groups -= 1
            if replica.states:
                replica.states.give_up(group)

    def schedule(self) -> list[Schedule] | None:
        """Plan the next dispatch of each replica, or return None if no sequence can advance.

        The dispatch before it may still be running: its sequences are assumed not to stop.
        """
        schedules = [Schedule() for _ in self._replicas]
        has_room = []
        for replica, schedule in zip(self._replicas, schedules, strict=True):
            if self._grow_running(replica) and self._admit_waiting(replica, schedule):
                has_room.append((replica, schedule))
        while self._new_groups and has_room:
            request = self._new_groups[0][0].request
            emptiest = min(range(len(has_room)), key=lambda at: _load(has_room[at][0], request))
            replica, schedule = has_room[emptiest]
            replica.waiting.extend(self._new_groups.popleft())
            if request.group is not None:
                self._replica_of_group[request.group] = replica
                replica.groups += 1
            if not self._admit_waiting(replica, schedule):
                del has_room[emptiest]
        for replica, schedule in zip(self._replicas, schedules, strict=True):
            self._fill_rows(replica, schedule)
        return schedules if any(schedule.rows for schedule in schedules) else None

    def record_routes(self, schedules: list[Schedule], extended: list[Routes]) -> None:
        """Before `update`, take in the routes of each replica's extensions, laid end to end."""
        for schedule, routes in zip(schedules, extended, strict=True):
            for extension in schedule.extensions:
                assert extension.branch is not None
                extension.branch.record(extension.start, routes[: len(extension.tokens)])
                routes = routes[len(extension.tokens) :]

    def update(self, schedules: list[Schedule], decoded: Decoded) -> list[Output]:
        """Take in the tokens of a dispatch, and return the outputs that are due."""
        outputs = []
        self.counts.decode_steps += int(decoded.counts.max())
        for number, replica in enumerate(self._replicas):
            all_tokens = decoded.tokens[number].tolist()
            counts = decoded.counts[number].tolist()
            for index, row in enumerate(schedules[number].rows):
                sequence = row.sequence
                sequence.in_flight -= row.steps
                if sequence.has_ended:
                    continue
                stopped = decoded.stopped[number, index]
                tokens, stop_reason = self._cut(
                    sequence, all_tokens[index][: counts[index]], stopped
                )
                fields = {
                    name: values[number, index, : len(tokens)]
                    for name, values in decoded.fields.items()
                }
                sequence.append(tokens, fields)
                if sequence.request.params.keeps_mask:
                    assert decoded.masks is not None
                    first = index * self._sizes.dispatch_steps
                    sequence.append_masks(decoded.masks[number][first : first + len(tokens)])
                self.counts.decoded_tokens += len(tokens)
                if sequence.branch and decoded.routes is not None:
                    sequence.branch.record(
                        row.position, decoded.routes[number, index, : len(tokens)]
                    )
                routes = None
                if stop_reason or len(sequence.tokens) == sequence.goal:
                    routes = self._all_routes(sequence)
                    keeps_pages = sequence.request.keeps_pages or not stop_reason
                    # A row goes on past a stop string, but is idle after a stop token.
                    goes_on = sequence.in_flight > 0 and not stopped
                    has_overrun = goes_on or len(tokens) < counts[index]
                    self._end(replica, sequence, keeps_pages, has_overrun)
                if sequence.has_ended or sequence.request.streams:
                    outputs.append(sequence.take_output(stop_reason, like=fields, routes=routes))
        return outputs

    def _new_sequence(self, request: Request) -> Sequence:
        name = f"sample {request.sample_index}"
        tokens = len(request.prompt) + len(request.reply)
        routes = self._sizes.routes
        given = routes.as_rows(request.routes, tokens, name) if routes else None
        sequence = Sequence(request, given)
        if not request.prompt or sequence.goal <= sequence.start:
            raise ValueError(f"Sample {request.sample_index} has no prompt, or no token to gain.")
        self._sizes.check_holds(sequence.limit, name)
        return sequence

    def _all_routes(self, sequence: Sequence) -> np.ndarray | None:
        sizes = self._sizes.routes
        if sizes is None or sequence.branch is None:
            return None
        positions = len(sequence.tokens) - 1
        return sequence.branch.routes(0, positions).reshape(positions, sizes.layers, sizes.active)

    def _claim_cache(self, replica: _Replica, sequence: Sequence) -> bool:
        """Have a returning sequence's snapshot kept. Return whether half of it is still cached."""
        page_tokens = self._sizes.page_tokens
        branch, _ = self._new_branch(replica, sequence)
        content = branch.content(sequence.tokens) if branch else sequence.tokens
        digests = replica.blocks.digests(content)
        pages = replica.blocks.cached_pages(digests)
        if replica.states:
            limit = min(sequence.position, (pages + 1) * page_tokens - 1)
            snapshot = replica.states.find(content, digests, limit)
            replica.states.want(snapshot)
            pages = snapshot.position // page_tokens
        return 2 * pages >= len(digests)

    def _new_branch(self, replica: _Replica, sequence: Sequence) -> tuple[Branch | None, int]:
        """The branch that a sequence needs, if any, and how far it agrees with earlier ones."""
        given = sequence.given_routes
        if replica.routes is None or given is None or sequence.branch:
            return None, 0
        matched, agreed = replica.routes.match(sequence.tokens, given)
        branch = replica.routes.new_branch(matched, agreed, sequence.tokens, given)
        # Pending routes cannot be replayed, so the tokens that it computes again must be its own.
        while branch.known_end < branch.start:
            first = self._first_to_compute(replica, branch.content(sequence.tokens)[:-1])
            if first >= branch.start:
                break
            start = max(first, branch.known_end)
            branch = replica.routes.new_branch(matched, start, sequence.tokens, given)
        return branch, agreed

    def _first_to_compute(self, replica: _Replica, known: array) -> int:
        digests = replica.blocks.digests(known)
        cached = replica.blocks.cached_tokens(known, digests)
        return replica.states.find(known, digests, cached).position if replica.states else cached

    def _steps(self, sequence: Sequence) -> int:
        return min(self._sizes.dispatch_steps, sequence.unscheduled)

    def _grow_running(self, replica: _Replica) -> bool:
        """Give the running sequences their next pages. Return whether none had to be preempted."""
        all_fit = True
        for sequence, allocation in list(replica.running.items()):
            length = sequence.position + self._steps(sequence)
            while sequence in replica.running and not replica.blocks.grow(allocation, length):
                newest = next(reversed(replica.running))
                self._free(replica, newest, keeps_pages=True, has_overrun=newest.in_flight > 0)
                replica.waiting.appendleft(newest)
                newest.was_preempted = True
                self.counts.preemptions += 1
                all_fit = False
        active = [sequence for sequence in replica.running if sequence.unscheduled]
        replica.free_slots = self._sizes.slots - len(active)
        if replica.waiting or self._new_groups:
            replica.reserved_pages = sum(self._reserve(replica, sequence) for sequence in active)
        return all_fit

    def _reserve(self, replica: _Replica, sequence: Sequence) -> int:
        """The pages to keep back for a sequence's growth, so that preemption stays rare.

        The expected length is the tokens sampled so far over the replies that have ended, which
        allows for those that are still going on.
        """
        most = sequence.goal - sequence.start
        guess = min(most / 4, self._sizes.cache_tokens / _FIRST_BATCH)
        sampled = _RESERVED_SHARE * self.counts.decoded_tokens + _GUESS_WEIGHT * guess
        final_length = sequence.start + min(most, int(sampled / (self._ended + _GUESS_WEIGHT)))
        length = sequence.position + self._steps(sequence)
        return replica.blocks.growth(length, final_length) if final_length > length else 0

    def _admit_waiting(self, replica: _Replica, schedule: Schedule) -> bool:
        """Start waiting sequences in their order. Return whether there is room for more."""
        while replica.waiting and replica.free_slots:
            sequence = replica.waiting[0]
            if sequence.in_flight:  # It was preempted, and its last tokens are not back yet.
                return False
            if replica.states and not replica.states.has_room:
                return False
            branch, agreed = self._new_branch(replica, sequence)
            content = branch.content(sequence.tokens) if branch else sequence.content()
            reserved_pages = replica.reserved_pages + self._reserve(replica, sequence)
            allocation = replica.blocks.allocate(
                content[:-1],
                length=sequence.position + self._steps(sequence),
                spare_pages=reserved_pages if replica.running else 0,
            )
            if allocation is None:
                return False
            replica.running[replica.waiting.popleft()] = allocation
            replica.free_slots -= 1
            replica.reserved_pages = reserved_pages
            if replica.routes and branch:
                replica.routes.add(branch)
                sequence.branch = branch

            stretches = self._stretches(replica, sequence, allocation, agreed)
            schedule.copies += allocation.copies
            for start, end, move in stretches:
                extension = Extension(
                    tokens=np.asarray(sequence.tokens[start:end]),
                    start=start,
                    tables=[PageTable(list(t.pages), t.first) for t in allocation.tables],
                    cached_tokens=allocation.cached_tokens,
                    state=move,
                    branch=sequence.branch,
                    routes=sequence.branch.routes(start, end) if sequence.branch else None,
                )
                schedule.extensions.append(extension)
            if stretches:
                self._count_prefill(sequence, stretches[0].start)
        return replica.free_slots > 0

    def _stretches(
        self, replica: _Replica, sequence: Sequence, allocation: Allocation, agreed: int
    ) -> list[Stretch]:
        """What must be computed of a sequence that has just got its pages."""
        cached = allocation.cached_tokens
        known = sequence.position
        if replica.states is None:
            return [Stretch(start=cached, end=known, move=None)] if cached < known else []
        origin = replica.states.find(sequence.content(), allocation.digests, limit=cached)
        if origin.position < known and allocation.copies:
            replica.blocks.forgo_copies(allocation)  # They would be made after `extend` reads them.
            return self._stretches(replica, sequence, allocation, agreed)
        positions = []
        if origin.position < known:
            positions = self._snapshot_positions(replica, sequence, max(cached, agreed))
        return replica.states.admit(sequence, allocation.digests, origin, positions)

    def _snapshot_positions(self, replica: _Replica, sequence: Sequence, shared: int) -> list[int]:
        """Where later sequences will probably part from this one."""
        known = sequence.tokens[:-1].tolist()
        prompt = len(sequence.request.prompt) - 1
        forks = []
        if sequence.request.keeps_pages:  # The next turn may rewrite this one.
            forks.append(max(0, prompt - _REWRITTEN_TOKENS))
        if not (sequence.is_returning or sequence.was_preempted):
            forks.append(shared)  # It parts from an earlier sequence here, and so may others.
        queues = replica.waiting, self._new_groups[0] if self._new_groups else ()
        following = [queue[0].tokens[:-1].tolist() for queue in queues if queue]
        forks += [min(prompt, shared_length(known, x)) for x in following if x != known]
        # Only whole pages are shared, but between equal sequences.
        positions = [fork - fork % self._sizes.page_tokens for fork in forks]
        return [*positions, len(known)] if known in following else positions

    def _count_prefill(self, sequence: Sequence, start: int) -> None:
        count = sequence.position - start
        self.counts.prefill_tokens += count
        if sequence.was_preempted:
            self.counts.preempted_tokens += count
            self.counts.recomputed_tokens += count
        else:
            recomputed = max(0, sequence.computed_before - start)
            self.counts.recomputed_tokens += recomputed
            self.counts.evicted_tokens += recomputed if sequence.is_returning else 0

    def _fill_rows(self, replica: _Replica, schedule: Schedule) -> None:
        page_tokens = self._sizes.page_tokens
        unused_tokens = 0
        for sequence, allocation in replica.running.items():
            replica.blocks.settle(allocation, len(sequence.tokens) - 1)
            steps = self._steps(sequence)
            unused_tokens += allocation.tables[0].end * page_tokens - sequence.position - steps // 2
            unused_tokens += allocation.copied_tokens
            if not steps:
                continue
            row = Row(
                sequence=sequence,
                position=sequence.position,
                steps=steps,
                previous_row=sequence.row if sequence.in_flight else -1,
                tables=allocation.tables,
                state=replica.states.next_move(sequence) if replica.states else None,
            )
            sequence.row = len(schedule.rows)
            sequence.in_flight += steps
            schedule.rows.append(row)
        if replica.states:
            replica.states.settle(has_waiting=bool(replica.waiting))
        if schedule.rows:
            held_tokens = replica.blocks.held * page_tokens
            self.counts.held_tokens += held_tokens
            self.counts.live_tokens += held_tokens - unused_tokens * len(self._sizes.windows)

    def _cut(
        self, sequence: Sequence, tokens: list[int], has_stop_token: bool
    ) -> tuple[list[int], StopReason | None]:
        """The new tokens up to any stop string, and the reason if they finish the reply."""
        own_strings = sequence.request.params.stop_strings
        stops = self._stop_strings and self._stop_strings.including(own_strings)
        if stops and stops.strings:
            reply_start = len(sequence.request.prompt)
            start = max(reply_start, len(sequence.tokens) - stops.context_tokens)
            count = stops.find(sequence.tokens[start:].tolist(), tokens)
            if count is not None:
                return tokens[:count], "stop"
        if has_stop_token:
            return tokens, "stop"
        return tokens, "length" if len(sequence.tokens) + len(tokens) == sequence.limit else None

    def _free(
        self, replica: _Replica, sequence: Sequence, keeps_pages: bool, has_overrun: bool
    ) -> None:
        """`has_overrun` says that the device reads tokens that the sequence does not keep."""
        allocation = replica.running.pop(sequence)
        replica.blocks.free(allocation, sequence.content()[:-1] if keeps_pages else None)
        if replica.states:
            keeps_state = keeps_pages and not has_overrun
            replica.states.free(sequence, allocation.digests, keeps_state)

    def _end(
        self, replica: _Replica, sequence: Sequence, keeps_pages: bool, has_overrun: bool
    ) -> None:
        if sequence in replica.running:
            self._free(replica, sequence, keeps_pages, has_overrun)
        else:
            replica.waiting.remove(sequence)
        if replica.routes and sequence.branch:
            replica.routes.end(sequence.branch, sequence.tokens if keeps_pages else None)
        sequence.has_ended = True
        self._ended += 1
        del self._sequences[sequence.request.sample_index]
