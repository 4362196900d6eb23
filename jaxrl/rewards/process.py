"""The pool's side of one reward process. `worker` is the program that the process runs."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from jaxrl.config.schema import RewardConfig
from jaxrl.errors import InputError, RunError
from jaxrl.rewards.tasks import Loaded, Outcome, Reply, Task, TrainerState, failed, timed_out
from jaxrl.types import Submission

_IMPORT_SECONDS = 600
_GRACE_SECONDS = 1
_EXIT_SECONDS = 5
_LONGEST_POLL_SECONDS = 2e6
"""About the most that the system call takes."""


class _WrongReply(Exception):
    """What came from a reward process is no reply to a task that it has in hand."""


class WorkerProcess:
    """One reward process, which is replaced after a hang or a crash."""

    def __init__(self, config: RewardConfig, pickled_functions: bytes) -> None:
        self._config = config
        self._pickled_functions = pickled_functions
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self.is_async = False
        """Whether a function has been seen to return something to await."""
        self._lock = threading.RLock()

    def start(self) -> list[Loaded]:
        """Start the process, and wait until it has loaded the functions."""
        self._connection, worker_end = multiprocessing.Pipe()
        arguments = [str(worker_end.fileno()), str(os.getpid())]
        search_path = [*sys.path, os.getcwd()]
        with self._lock, worker_end:
            if self._closed:
                raise RuntimeError("The reward pool is closed.")
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "jaxrl.rewards.worker", *arguments],
                stdin=subprocess.PIPE,  # to its supervisor
                stdout=2,  # what a reward prints must not land in a command's result
                pass_fds=[worker_end.fileno()],
                start_new_session=True,
                env=os.environ
                | {
                    "JAX_PLATFORMS": "cpu",
                    "CUDA_VISIBLE_DEVICES": "",
                    "PYTHONPATH": os.pathsep.join(search_path),
                },
            )
        try:
            self._connection.send((self._config, self._pickled_functions))
            ready = self._connection.poll(_IMPORT_SECONDS)
            loaded = self._connection.recv() if ready else "reward.functions: the import hangs."
        except (EOFError, OSError):
            loaded = "reward.functions: the process that imports them died."
        if isinstance(loaded, str):
            self._kill()
            raise InputError(loaded)
        return loaded

    def run(
        self, tasks: Mapping[Task, Sequence[Submission]], state: TrainerState
    ) -> dict[Task, list[Outcome]]:
        """The outcomes of all the tasks. A hang or a crash costs only the task at fault."""
        outcomes: dict[Task, list[Outcome]] = {}
        pickled = {}
        for task, submissions in tasks.items():
            try:
                pickled[task] = pickle.dumps(list(submissions))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                outcomes[task] = failed(task, f"the row cannot be sent to a reward: {error}")
        while len(outcomes) < len(tasks):
            remaining = {task: pickled[task] for task in pickled if task not in outcomes}
            for suspect in self._attempt(remaining, state, outcomes):
                self._attempt({suspect: pickled[suspect]}, state, outcomes)
        return outcomes

    def _attempt(
        self, tasks: dict[Task, bytes], state: TrainerState, outcomes: dict[Task, list[Outcome]]
    ) -> list[Task]:
        """Add to `outcomes` until the tasks are done, or the process hangs or dies.

        If one task was in progress then, it fails. If several were being awaited, they are
        returned, to be tried again one at a time.
        """
        if self._process is None or self._process.poll() is not None:
            self._restart()
        uncalled = list(tasks)
        awaited: list[Task] = []
        try:
            self._connection.send((tasks, state))
            while in_progress := uncalled[:1] or awaited:
                # While it awaits, the process keeps the time itself, unless its loop is blocked.
                seconds = max(task.seconds(self._config) for task in in_progress)
                reply = self._receive(in_progress, seconds + (0 if uncalled else _GRACE_SECONDS))
                (uncalled or awaited).remove(reply.task)
                if reply.outcomes is None:
                    self.is_async = True
                    awaited.append(reply.task)
                else:
                    outcomes[reply.task] = reply.outcomes
        except (EOFError, OSError, _WrongReply) as error:
            status = self._kill()
            suspects = uncalled[:1] or awaited
            if len(suspects) > 1:
                return suspects
            (task,) = suspects
            if isinstance(error, TimeoutError):
                outcomes[task] = timed_out(task, self._config)
            elif isinstance(error, _WrongReply):
                outcomes[task] = failed(task, "the reward's process did not answer for this sample")
            else:
                outcomes[task] = failed(task, f"the reward's process died with status {status}")
        return []

    def _restart(self) -> None:
        self._kill()
        try:
            self.start()
        except InputError as error:
            raise RunError(f"A reward process has ended, and a new one fails: {error}") from error

    def _receive(self, expected: Sequence[Task], seconds: float) -> Reply:
        """The next reply, which must be to one of the `expected` tasks."""
        if not self._connection.poll(min(seconds, _LONGEST_POLL_SECONDS)):
            raise TimeoutError
        try:
            reply = self._connection.recv()
        except pickle.UnpicklingError as error:
            raise _WrongReply from error
        if not isinstance(reply, Reply) or reply.task not in expected:
            raise _WrongReply
        return reply

    def _kill(self) -> int | None:
        """End the process and whatever it started, and return its exit status."""
        with self._lock:
            process = self._process
            self._process = None
            if process is None:
                return None
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(b"end", timeout=_EXIT_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # in case the supervisor itself was killed
            return process.wait()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._kill()
