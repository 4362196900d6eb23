"""The state manager: who holds which slot of a replica's pool of recurrent states.

It is pure bookkeeping, like the block manager. A running sequence has a slot of its own. Its state
cannot be rewound, so cached pages spare a sequence work only up to a *snapshot*: a slot that holds
the state after some prefix. A snapshot stays until its room is needed.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from jaxrl.sampler.sequence import Request, Sequence

NO_STATE = -1
"""The source of a sequence's first token. It stands for a state of zeros."""


class StateMove(NamedTuple):
    """The slot from which a stretch of tokens reads its state, and the one in which it leaves it.

    So a fork needs no copy: its first tokens read the snapshot, and write a slot of their own.
    """

    source: int
    target: int


class Stretch(NamedTuple):
    """Positions of a sequence that must be computed."""

    start: int
    end: int
    move: StateMove | None


class Snapshot(NamedTuple):
    """A slot with the state after the tokens before `position`."""

    position: int
    slot: int


class _Key(NamedTuple):
    """A prefix: the digest of its full pages, and the tokens after them."""

    digest: bytes
    tail: bytes


class _Owner(NamedTuple):
    """The episode for whose next turn a snapshot is kept."""

    group: int
    sample_index: int | None
    """None for a first turn's prompt, which the whole group may share."""


class StateManager:
    """Gives out the slots of one pool, and finds snapshots by their tokens.

    The caller must compute stretches in the order in which it got them, and then decode. `digests`
    are always those of the tokens' full pages, from the block manager.
    """

    def __init__(self, slots: int, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._empty = list(reversed(range(slots)))
        self._moves: dict[Sequence, StateMove] = {}  # Of each running sequence's next row.
        self._keys: OrderedDict[int, _Key] = OrderedDict()  # The first is the first to be evicted.
        self._slots_by_digest: dict[bytes, dict[bytes, int]] = {}
        self._final: set[int] = set()  # Left by a sequence, probably for its own next request.
        self._wanted: Counter[int] = Counter()  # By so many waiting sequences.
        self._owners: dict[int, _Owner] = {}
        self._read: set[int] = set()  # By rows of the dispatch that is being planned.

    @property
    def has_room(self) -> bool:
        return bool(self._empty) or len(self._keys) > len(self._read)

    def find(self, tokens: array, digests: list[bytes], limit: int) -> Snapshot:
        """The latest snapshot of these tokens that is not beyond the position `limit`."""
        for page in reversed(range(limit // self._page_tokens + 1)):
            tails = self._slots_by_digest.get(digests[page - 1] if page else b"")
            if not tails:
                continue
            start = page * self._page_tokens
            for end in reversed(range(start, min(limit + 1, start + self._page_tokens))):
                slot = tails.get(tokens[start:end].tobytes())
                if slot is not None:
                    return Snapshot(position=end, slot=slot)
        return Snapshot(position=0, slot=NO_STATE)

    def want(self, snapshot: Snapshot) -> None:
        """Keep a snapshot for a waiting sequence, unless one before it has no other slot."""
        if snapshot.slot != NO_STATE:
            self._wanted[snapshot.slot] += 1
            self._keys.move_to_end(snapshot.slot)

    def give_up(self, group: int, sample_index: int | None = None) -> None:
        """Let the snapshots of a group, or of one of its episodes, be the first to be evicted.

        Otherwise those that quick episodes leave behind would push out a slow one's.
        """
        for slot, owner in self._owners.items():
            is_theirs = owner.group == group and sample_index in (None, owner.sample_index)
            if is_theirs and slot not in self._wanted:
                self._keys.move_to_end(slot, last=False)

    def admit(
        self,
        sequence: Sequence,
        digests: list[bytes],
        origin: Snapshot,
        snapshot_positions: Iterable[int],
    ) -> list[Stretch]:
        """Give a sequence a slot, and return the stretches from `origin` to its last token.

        They leave snapshots at those of the `snapshot_positions` for which there is room.
        """
        known = sequence.position
        content = sequence.content()
        request = sequence.request
        is_new_turn = request.turn > 0 and not (len(request.reply) or sequence.was_preempted)
        if is_new_turn and request.group is not None:
            self.give_up(request.group, request.sample_index)
        own = self._take_own(origin.slot)
        stretches = []
        start, source = origin
        for position in sorted(set(snapshot_positions)):
            key = self._key(content, digests, position)
            if position <= start or self._has(key):
                continue
            slot = self._take(spares_wanted=True)
            if slot is None:
                break
            self._publish(slot, key, _owner(request, is_shared=request.turn == 0))
            stretches.append(Stretch(start, position, StateMove(source=source, target=slot)))
            start = position
            source = slot
        is_superseded = sequence.is_returning and stretches and origin.slot not in self._wanted
        if is_superseded and origin.slot in self._keys and origin.slot != source:
            self._keys.move_to_end(origin.slot, last=False)
        if start < known:
            stretches.append(Stretch(start, known, StateMove(source=source, target=own)))
            source = own
        if source not in (own, NO_STATE):
            self._read.add(source)
        self._moves[sequence] = StateMove(source=source, target=own)
        return stretches

    def next_move(self, sequence: Sequence) -> StateMove:
        """That of the sequence's row in this dispatch. From then on it stays in its own slot."""
        move = self._moves[sequence]
        if move.source != move.target:
            self._moves[sequence] = StateMove(source=move.target, target=move.target)
        return move

    def settle(self, has_waiting: bool) -> None:
        """The dispatch is planned, so later ones may overwrite the snapshots that it reads."""
        self._read.clear()
        if not has_waiting:
            self._wanted.clear()

    def free(self, sequence: Sequence, digests: list[bytes], keeps_state: bool) -> None:
        """Give the slot back. To be kept, it must hold the state before the last token."""
        slot = self._moves.pop(sequence).target
        position = len(sequence.tokens) - 1
        key = self._key(sequence.content(), digests, position) if keeps_state else None
        if key is None or self._has(key):
            self._empty.append(slot)
        else:
            self._publish(slot, key, _owner(sequence.request, is_shared=False))
            self._final.add(slot)

    def _key(self, tokens: array, digests: list[bytes], position: int) -> _Key:
        page = position // self._page_tokens
        tail = tokens[page * self._page_tokens : position].tobytes()
        return _Key(digest=digests[page - 1] if page else b"", tail=tail)

    def _has(self, key: _Key) -> bool:
        return key.tail in self._slots_by_digest.get(key.digest, ())

    def _publish(self, slot: int, key: _Key, owner: _Owner | None) -> None:
        self._keys[slot] = key
        if owner:
            self._owners[slot] = owner
        self._slots_by_digest.setdefault(key.digest, {})[key.tail] = slot

    def _forget(self, slot: int) -> None:
        key = self._keys.pop(slot)
        tails = self._slots_by_digest[key.digest]
        del tails[key.tail]
        if not tails:
            del self._slots_by_digest[key.digest]
        self._final.discard(slot)
        self._owners.pop(slot, None)
        self._wanted.pop(slot, None)

    def _take_own(self, origin: int) -> int:
        """A slot for a sequence that starts from `origin`. It takes over what was left for it."""
        if origin != NO_STATE:
            self._keys.move_to_end(origin)
            self._wanted[origin] -= 1
            if self._wanted[origin] <= 0:
                del self._wanted[origin]
        if origin in self._final and origin not in self._wanted and origin not in self._read:
            self._forget(origin)
            return origin
        slot = self._take(spares_wanted=False)
        assert slot is not None
        return slot

    def _take(self, spares_wanted: bool) -> int | None:
        """An empty slot, or else the oldest snapshot, or else the one that is wanted last."""
        if self._empty:
            return self._empty.pop()
        unwanted = (s for s in self._keys if s not in self._wanted and s not in self._read)
        slot = next(unwanted, None)
        if slot is None and not spares_wanted:
            slot = next(s for s in reversed(self._keys) if s not in self._read)
        if slot is not None:
            self._forget(slot)
        return slot


def _owner(request: Request, is_shared: bool) -> _Owner | None:
    if request.group is None or not request.keeps_pages:
        return None
    return _Owner(group=request.group, sample_index=None if is_shared else request.sample_index)
