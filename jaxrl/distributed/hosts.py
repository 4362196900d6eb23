"""The host group: the processes of one run, and how they agree."""

import contextlib
import pickle
import signal
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.errors import InputError, Interrupted, RunError, SharedInputError, SharedRunError

T = TypeVar("T")

_SMALL_BYTES = 2**15
"""A broadcast of up to this size travels in the all-gather that would otherwise announce it."""
_PIECE_BYTES = 2**24
"""A larger one is sent in pieces of this size, which bounds its memory on a device."""


class _Indexed(Protocol):
    @property
    def sample_index(self) -> int: ...


Record = TypeVar("Record", bound=_Indexed)


class HostGroup:
    """All the processes that JAX has joined, of which the first is the leader.

    A method that communicates is collective: every host must call it at the same point. Creating a
    group does not start JAX, so it can catch signals while the processes are still joining.
    """

    def __init__(self) -> None:
        self._was_signalled = False
        self._may_interrupt: Callable[[], bool] = lambda: True

    @property
    def count(self) -> int:
        return jax.process_count()

    @property
    def index(self) -> int:
        return jax.process_index()

    @property
    def is_leader(self) -> bool:
        """Whether this is the one host that writes records and prints."""
        return self.index == 0

    def owns(self, sample_index: int) -> bool:
        """Whether this host scores the sample, or runs its agent."""
        return sample_index % self.count == self.index

    def all_gather(self, value: T) -> list[T]:
        """Every host's value, in host order. All raise any `InputError` or `RunError` there."""
        if self.count == 1:
            return [value]
        values = [pickle.loads(data) for data in self._all_gather_bytes(pickle.dumps(value))]
        for index, gathered in enumerate(values):
            if isinstance(gathered, InputError | RunError):
                where = f"On process {index}: " if index else ""
                shared = SharedInputError if isinstance(gathered, InputError) else SharedRunError
                raise shared(f"{where}{gathered}")
        return values

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any host."""
        if self.count == 1:
            return flag
        return bool(multihost_utils.process_allgather(np.int32(flag)).any())

    def broadcast(self, function: Callable[[], T]) -> T:
        """Call `function` on the leader alone, and give every host its result.

        All raise its `InputError` or `RunError`.
        """
        if self.count == 1:
            return function()
        data = b""
        announcement: bytes | int | InputError | RunError | None = None
        if self.is_leader:
            try:
                data = pickle.dumps(function())
                announcement = data if len(data) <= _SMALL_BYTES else len(data)
            except (InputError, RunError) as error:
                announcement = error
        announced: Any = self.all_gather(announcement)[0]
        if isinstance(announced, int):
            announced = self._broadcast_bytes(data, size=announced)
        return pickle.loads(announced)

    def gather_by_index(self, own: Sequence[Record], expected: Iterable[int]) -> dict[int, Record]:
        """The records of all hosts by sample index, in order. Each must come exactly once."""
        records = [record for of_host in self.all_gather(list(own)) for record in of_host]
        seen = Counter(record.sample_index for record in records)
        wanted = Counter(list(expected))
        if seen != wanted:
            raise RuntimeError(
                "Samples were lost or repeated between shards: "
                f"missing {sorted(wanted - seen)[:10]}, surplus {sorted(seen - wanted)[:10]}."
            )
        records.sort(key=lambda record: record.sample_index)
        return {record.sample_index: record for record in records}

    def call_user_code(self, setting: str, function: Callable[[], T]) -> T:
        """Call a user's function on the leader, so hosts agree even if it is random or fails."""

        def attempt() -> T | SharedRunError:
            try:
                return function()
            except Exception:  # the user's own code, which may raise anything
                return SharedRunError(f"{setting} failed.\n{traceback.format_exc().rstrip()}")

        result = self.broadcast(attempt)
        if isinstance(result, SharedRunError):
            raise result
        return result

    @contextlib.contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Make one host's `InputError` or `RunError` end the block on all, so that none hangs.

        The host that fails sends its error in whichever all-gather the others reach next. So the
        block may communicate only by methods that start with one, which `any` does not.
        """
        try:
            yield
        except (InputError, RunError) as error:
            if not isinstance(error, SharedInputError | SharedRunError):
                self.all_gather(error)
            raise
        self.all_gather(None)

    def check_interrupt(self) -> None:
        """Raise `Interrupted` on all hosts if any has caught a signal."""
        if self._may_interrupt() and self.any(self._was_signalled):
            raise Interrupted

    @contextlib.contextmanager
    def catch_signals(self, may_interrupt: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Note SIGTERM and SIGINT, for the first `check_interrupt` at which `may_interrupt` holds.

        Only the main thread can handle signals. In another, the caller's handlers stay.
        """

        def note(*_: Any) -> None:
            self._was_signalled = True

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        previous_handlers = {number: signal.signal(number, note) for number in numbers}
        previous_condition = self._may_interrupt
        self._may_interrupt = may_interrupt
        try:
            yield
        finally:
            self._may_interrupt = previous_condition
            for number, handler in previous_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _all_gather_bytes(self, data: bytes) -> list[bytes]:
        sizes = np.asarray(multihost_utils.process_allgather(np.int32(len(data))))
        # Each size is a compilation, so use few of them.
        width = 1 << max(16, int(sizes.max()).bit_length())
        padded = np.frombuffer(data.ljust(width, b"\0"), np.uint8)
        rows = np.asarray(multihost_utils.process_allgather(padded))
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]

    def _broadcast_bytes(self, data: bytes, size: int) -> bytes:
        """The leader's `data`, which has `size` bytes. Each host receives it once."""
        width = min(_PIECE_BYTES, 1 << size.bit_length())
        pieces = []
        for start in range(0, size, width):
            words = np.frombuffer(data[start : start + width].ljust(width, b"\0"), np.uint32)
            received = multihost_utils.broadcast_one_to_all(words)
            pieces.append(np.asarray(received).tobytes()[: size - start])
        return b"".join(pieces)
