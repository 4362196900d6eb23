"""Decide which sample decodes in which slot. Pure bookkeeping, the same on every host."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.kernels.decode_attention import Sharing
from jaxrl.records import StopReason
from jaxrl.sampling.programs import DISPATCH_TOKENS, Slots, Status
from jaxrl.sampling.sizes import SamplerSizes

_REFILL_TOKENS = 16
"""While samples wait, dispatches are this short, so that a finished slot idles little."""
_NONE = np.zeros(0, np.int32)
_POSITIONS_PER_CALL = 1 << 20
"""Part of what a seed means. An episode's first turn has the random keys of a single answer."""


class Call(NamedTuple):
    """A turn of an episode. Its counts are of the tokens after the request's."""

    number: int
    first_token: int
    """This sample's own, in place of the request's last."""
    start: int
    end: int
    """The turn is cut off here."""
    unchanged: int
    """The tokens, from `first_token` on, that the sample had in the round before."""
    settings: tuple[float, float] = (1, 1)
    """Temperature and top-p, for a sampler that has none of its own."""


@dataclass(frozen=True)
class Request:
    """A prompt and all its unfinished samples."""

    tokens: Sequence[int]
    sample_indices: Sequence[int]
    so_far: Mapping[int, np.ndarray] = field(default_factory=dict)
    """The tokens of those that are half sampled."""
    calls: Mapping[int, Call] = field(default_factory=dict)
    """For episodes."""


class Cached(NamedTuple):
    """A prompt that has just got an entry of the prompt cache."""

    replica: int
    entry: int
    tokens: Sequence[int]


class Resumed(NamedTuple):
    """A response with tokens that its slot has yet to read."""

    replica: int
    slot: int
    entry: int
    prompt: Sequence[int]
    tokens: np.ndarray
    read: int = 0


class Ended(NamedTuple):
    """A sample that has stopped, or has gained all that it was to."""

    replica: int
    slot: int
    sample_index: int
    gained: slice
    stop_reason: StopReason | None


class Scheduler:
    """A group lives on one replica. Any free slot there goes to any waiting sample.

    A half-sampled response, or an episode between turns, keeps its slot for the next round, unless
    another has to have it.
    """

    def __init__(self, sizes: SamplerSizes, replicas: int) -> None:
        self._sizes, self._round_tokens = sizes, 0
        self._queue: deque[Request] = deque()
        # Samples whose prompt is cached, as (sample index, entry, request).
        self._waiting: list[deque[tuple[int, int, Request]]] = [deque() for _ in range(replicas)]
        slots, entries = (replicas, sizes.slots), (replicas, sizes.prompts)
        self.sample_index = np.full(slots, -1, np.int32)
        """The sample in each slot of each replica; -1 for none."""
        self.length, self._start, self._goal = np.zeros((3, *slots), np.int32)
        self._token, self._entry, self._seat = np.zeros((3, *slots), np.int32)
        self.turn_start, self._end, self._key_offset = np.zeros((3, *slots), np.int32)
        self._is_turn, self._settings = np.zeros(slots, bool), np.ones((*slots, 2), np.float32)
        self._resumed: list[Resumed] = []
        # Of each entry's group: the samples that have not stopped, and those that have work left.
        self._group, self._unfinished, self._busy = np.zeros((3, *entries), np.int32)
        self._prompt_length = np.zeros(entries, np.int32)
        self._seated = np.zeros((*entries, sizes.seats), np.int32)

    @property
    def done(self) -> bool:
        return not self._queue and not self._busy.any()

    def start_round(self, requests: Iterable[Request], tokens: int) -> None:
        """Each sample is to gain this many tokens, or stop."""
        self._round_tokens = tokens
        slots = {self.sample_index[r, s]: (r, s) for r, s in np.argwhere(self.sample_index >= 0)}
        entries = {self._group[r, e]: (r, e) for r, e in np.argwhere(self._unfinished)}
        self.sample_index[:], self._unfinished[:] = -1, 0  # what no request claims is free
        for request in requests:
            cached = entries.get(self._group_of(request))
            if not cached or self._prompt_length[cached] != len(request.tokens) - 1:
                self._queue.append(request)
                continue
            self._unfinished[cached] = self._busy[cached] = len(request.sample_indices)
            for index in request.sample_indices:
                if at := slots.get(index):
                    self._place(at, index, cached[1], request, int(self.length[at]))
                else:
                    self._waiting[cached[0]].append((index, cached[1], request))

    def _group_of(self, request: Request) -> int:
        return request.sample_indices[0] // self._sizes.seats

    def _place(
        self, at: tuple[int, int], index: int, entry: int, request: Request, held: int
    ) -> None:
        """The slot's cache has `held` tokens of this sample, as it was in the round before."""
        so_far, limit = request.so_far.get(index, _NONE), self._sizes.max_new_tokens
        call = request.calls.get(index) or Call(0, request.tokens[-1], 0, limit, held)
        self.sample_index[at], self._is_turn[at] = index, index in request.calls
        self.length[at] = self._start[at] = length = len(so_far)
        self._token[at] = so_far[-1] if length else call.first_token
        self._entry[at], self._seat[at] = entry, index % self._sizes.seats
        self._seated[at[0], entry, index % self._sizes.seats] = at[1]
        self._goal[at], self._end[at] = min(length + self._round_tokens, call.end), call.end
        self.turn_start[at], self._settings[at] = call.start, call.settings
        self._key_offset[at] = call.number * _POSITIONS_PER_CALL - call.start
        if (read := min(held, call.unchanged)) < length:
            prompt = [*request.tokens[:-1], call.first_token]
            self._resumed.append(Resumed(*at, entry, prompt, so_far, read))

    def admit(self) -> tuple[list[Cached], list[Resumed]]:
        """Fill the idle slots, and return what must be in the caches before they decode."""
        idle = self.length == self._goal
        starved = any(len(w) < n for w, n in zip(self._waiting, idle.sum(1), strict=True))
        cached = self._cache_prompts() if starved else []
        for replica, waiting in enumerate(self._waiting):
            slots = np.flatnonzero(idle[replica])
            empty_first = np.argsort(self.sample_index[replica, slots] >= 0, kind="stable")
            for slot in slots[empty_first][: len(waiting)].tolist():
                self._place((replica, slot), *waiting.popleft(), held=0)
        resumed, self._resumed = self._resumed, []
        return cached, resumed

    def _cache_prompts(self) -> list[Cached]:
        """Deal requests to the entries of all replicas in turn, the empty ones first."""
        ranked = sorted(
            (is_held, rank - len(entries), replica, entry)  # the replica with the fewest is next
            for is_held in (False, True)
            for replica, row in enumerate((self._busy == 0) & ((self._unfinished > 0) == is_held))
            for entries in [np.flatnonzero(row).tolist()]
            for rank, entry in enumerate(entries)
        )
        cached = []
        for is_held, _, replica, entry in ranked[: len(self._queue)]:
            request, at = self._queue.popleft(), (replica, entry)
            if is_held:
                self.sample_index[replica, self._entry[replica] == entry] = -1
            self._group[at] = self._group_of(request)
            self._prompt_length[at] = len(request.tokens) - 1
            self._unfinished[at] = self._busy[at] = len(request.sample_indices)
            self._waiting[replica].extend((i, entry, request) for i in request.sample_indices)
            cached.append(Cached(replica, entry, request.tokens))
        return cached

    def slots(self, short: bool = False) -> Slots:
        """The input of the next dispatch, with the replicas one after another."""
        steps = _REFILL_TOKENS if short or self._queue or any(self._waiting) else DISPATCH_TOKENS
        budget = np.minimum(self._goal - self.length, steps)
        lengths = np.where(self._busy > 0, self._prompt_length, 0)
        own: Any = self.sample_index, self._token, self.length, budget
        own += self._key_offset, self._settings
        shared: Any = self._entry, self._seat, self._seated, lengths
        return jax.tree.map(np.concatenate, Slots._make([*own, Sharing(*shared)]))

    def advance(self, status: Status) -> list[Ended]:
        """Take note of a dispatch, and free the slots of the samples that it finished."""
        token, gained, stopped = (np.asarray(x).reshape(self.length.shape) for x in status)
        self._token[:] = token
        self.length += gained
        ended = []
        for replica, slot in np.argwhere((gained > 0) & (stopped | (self.length == self._goal))):
            at, entry = (replica, slot), (replica, self._entry[replica, slot])
            is_full = self.length[at] == self._end[at]
            reason: StopReason | None = "stop" if stopped[at] else "length" if is_full else None
            span = slice(self._start[at], self.length[at])
            ended.append(Ended(int(replica), int(slot), int(self.sample_index[at]), span, reason))
            self._busy[entry] -= 1
            self._goal[at] = self.length[at]
            if reason and not self._is_turn[at]:
                self._unfinished[entry] -= 1
                self.sample_index[at] = -1
        return ended
