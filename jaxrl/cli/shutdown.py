"""End the process with its status, whatever the user's code has left running.

Python's own exit waits without limit for threads, executors and exit handlers. This takes the same
steps in the same order, and gives each a limit.
"""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from jaxrl.cli.reaper import Reaper

GRACE_SECONDS = 5.0
"""The time for all threads together, and then for an exit handler."""
_GRACE_PERIODS = 6
"""After this many, the process ends even if a handler cannot be interrupted."""
_CLEAN_UP_SECONDS = 15.0
"""The time after that to end other processes, which may resist for 2 s, and to flush files."""


class _OutOfTime(BaseException):
    """Interrupts the wait for the threads, or an exit handler."""


def exit_process(status: int, reaper: Reaper) -> NoReturn:
    def exit_now() -> NoReturn:
        try:
            reaper.reap()
            _flush_files()
        finally:
            os._exit(status)

    patience = GRACE_SECONDS * _GRACE_PERIODS
    timers = [
        _start_timer(patience, exit_now),
        # A flush may block too, if a stuck thread is writing to that file.
        _start_timer(patience + _CLEAN_UP_SECONDS, lambda: os._exit(status)),
    ]
    _finish_threads_and_handlers()
    if set(threading.enumerate()) - {threading.main_thread(), *timers}:
        exit_now()  # A thread that is still running could block or abort the interpreter's end.
    reaper.reap()
    sys.exit(status)


def _start_timer(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def _finish_threads_and_handlers() -> None:
    """An alarm interrupts whichever blocks. Python then goes on with the next handler."""

    def interrupt(*_: Any) -> NoReturn:
        raise _OutOfTime

    def report(failure: Any) -> None:
        if failure.exc_type is _OutOfTime:
            _warn("an exit handler")
        else:
            sys.__unraisablehook__(failure)

    sys.unraisablehook = report
    signal.signal(signal.SIGALRM, interrupt)
    for step in (threading._shutdown, atexit._run_exitfuncs):  # type: ignore[attr-defined]
        try:
            signal.setitimer(signal.ITIMER_REAL, GRACE_SECONDS, GRACE_SECONDS)
            step()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except _OutOfTime:
            _warn("a thread")
    signal.setitimer(signal.ITIMER_REAL, 0)


def _warn(what: str) -> None:
    message = f"warning: {what} did not end in {GRACE_SECONDS:g} s, so jaxrl exits without it"
    print(message, file=sys.stderr, flush=True)


def _flush_files() -> None:
    """Write what the standard streams and the user's open files hold, as Python's exit would."""
    buffered = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    files = (each for each in gc.get_objects() if type(each) in buffered)
    for file in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(OSError, ValueError):  # It is closed, or nobody reads it.
            file.flush()
