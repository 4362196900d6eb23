"""The supervisor of a reward process, which sees that nothing of it outlives the trainer.

A thread could not do that: a reward that holds the GIL, as `9**9**9` does, stops all threads.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import threading
from collections.abc import Iterable
from typing import NoReturn

import psutil

_POLL_SECONDS = 0.5
_PR_SET_CHILD_SUBREAPER = 36


def fork_supervised(trainer_pid: int, own_descriptors: Iterable[int]) -> None:
    """Return in a new child process. This one stays to supervise it, and exits when it has ended.

    The supervisor kills the child and all that it started when the trainer has gone, or writes to
    standard input. Only the child keeps `own_descriptors` open.
    """
    if sys.platform == "linux":  # Orphans then come to this process, even from another session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = os.fork()
    if not child:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), sys.stdin.fileno())
        return
    for descriptor in own_descriptors:
        os.close(descriptor)
    threading.Thread(target=_kill_when_due, args=(child, trainer_pid), daemon=True).start()
    _exit_after(child)


def _kill_when_due(child: int, trainer_pid: int) -> None:
    is_asked = False
    while not is_asked and os.getppid() == trainer_pid:
        readable, _, _ = select.select([sys.stdin], [], [], _POLL_SECONDS)
        is_asked = bool(readable)
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)


def _exit_after(child: int) -> NoReturn:
    """Wait for the child, kill what it has left, and exit with its status as a shell gives it."""
    ended = None
    while ended != child:
        ended, wait_status = os.wait()
    with contextlib.suppress(ChildProcessError):
        while True:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            os.wait()
    status = os.waitstatus_to_exitcode(wait_status)
    os._exit(status if status >= 0 else 128 - status)
