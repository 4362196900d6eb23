"""Let the processes of a run agree."""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.errors import InputError, SharedInputError, SharedRunError

T = TypeVar("T")


def is_leader() -> bool:
    """Whether this is the one process that writes logs."""
    return jax.process_index() == 0


def exchange(value: T) -> list[T]:
    """Every process's value, in process order. All processes must call this together."""
    if jax.process_count() == 1:
        return [value]
    payload = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = np.asarray(multihost_utils.process_allgather(np.int32(payload.size)))
    # A size is a compilation, so use few of them.
    padded = np.zeros(1 << max(16, int(sizes.max()).bit_length()), np.uint8)
    padded[: payload.size] = payload
    rows = np.asarray(multihost_utils.process_allgather(padded))
    values = [pickle.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]
    if failed := [i for i, value in enumerate(values) if isinstance(value, InputError)]:
        where = "" if failed[0] == 0 else f"On process {failed[0]}: "
        raise SharedInputError(f"{where}{values[failed[0]]}")
    return values


def anywhere(flag: bool) -> bool:
    """Whether the flag is set on any process. All processes must call this together."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.int32(flag)).any())


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Raise an `InputError` of any process on all. The body may communicate by `exchange` only."""
    try:
        yield
    except InputError as error:
        if not isinstance(error, SharedInputError):
            exchange(error)  # meets whichever exchange the others reach next
        raise
    exchange(None)


def on_leader(function: Callable[[], T]) -> T:
    """Run on the leader alone. Every process gets its result, or its `InputError`."""
    with together():
        return exchange(function() if is_leader() else None)[0]  # type: ignore[return-value]


def ask_user_code(setting: str, function: Callable[[], T]) -> T:
    """Only the leader runs it, so that hosts agree even if it is random, or fails."""

    def attempt() -> T | SharedRunError:
        try:
            return function()
        except Exception:  # the user's own code, which may raise anything
            return SharedRunError(f"{setting} failed.\n{traceback.format_exc().rstrip()}")

    if isinstance(result := on_leader(attempt), SharedRunError):
        raise result
    return result
