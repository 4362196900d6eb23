"""End the processes that the `jaxrl` program leaves behind, also if it is killed.

Each program that it starts inherits a mark in its environment, so even one whose parent has gone
is found. This file is also the program of the reaper, a process that waits for the end of `jaxrl`.
It imports nothing from the package, so that the reaper is small.
"""

import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import Iterable

import psutil

_TERMINATE_SECONDS = 1


class Reaper:
    """Starts the reaper, and marks every process that is started from then on."""

    def __init__(self) -> None:
        self._mark = f"JAXRL_STARTED_BY_{secrets.token_hex(8)}"
        self._owner = os.getpid()
        self._inherited = set(psutil.Process().children())
        """A shell that becomes this program may leave it children, such as a `tee` for its log."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, self._mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # A signal to the program's whole group must spare it.
        )
        os.environ[self._mark] = "1"
        os.register_at_fork(after_in_child=self._report_fork)

    def reap(self) -> None:
        """End the other processes now. The reaper goes last, and takes over if this is cut off."""
        if os.getpid() != self._owner:  # A fork of the user's has run on to the program's end.
            return
        children = set(psutil.Process().children()) - self._inherited
        others = [child for child in children if child.pid != self._process.pid]
        _end_all([*others, *_marked(self._mark)])
        self._process.kill()
        self._process.wait()

    def _report_fork(self) -> None:
        """A fork shows its parent's first environment, with no mark, so it reports its own id."""
        pipe = self._process.stdin
        if pipe and not pipe.closed:
            with contextlib.suppress(BrokenPipeError), pipe:
                pipe.write(b"%d\n" % os.getpid())


def _marked(mark: str) -> list[psutil.Process]:
    """The processes that have the mark. None is older than this one."""
    start_time = psutil.Process().create_time()
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):  # It has ended, or is another user's.
            is_candidate = process.pid != os.getpid() and process.create_time() >= start_time
            if is_candidate and mark in process.environ():
                found.append(process)
    return found


def _end_all(ancestors: Iterable[psutil.Process]) -> None:
    """Ask these processes and their descendants to end, and kill those that do not."""
    processes = set()
    for ancestor in ancestors:
        with contextlib.suppress(psutil.Error):
            processes |= {ancestor, *ancestor.children(recursive=True)}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    _, survivors = psutil.wait_procs(list(processes), _TERMINATE_SECONDS)
    for process in survivors:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(survivors, _TERMINATE_SECONDS)


def _watch(mark: str) -> None:
    """Note the forks of `jaxrl` until its end closes the pipe, and then end what is left."""
    forks: list[psutil.Process] = []
    for line in sys.stdin:
        forks = [fork for fork in forks if fork.is_running()]
        with contextlib.suppress(psutil.NoSuchProcess):
            forks.append(psutil.Process(int(line)))
    _end_all([*forks, *_marked(mark)])


if __name__ == "__main__":
    _watch(mark=sys.argv[1])
