"""The pool's side of one reward process. `worker` is the program that the process runs."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence

from jaxrl.config.schema import RewardConfig
from jaxrl.errors import InputError
from jaxrl.rewards.adapters import TrainerState
from jaxrl.rewards.worker import timed_out
from jaxrl.types import Sample, Score

_IMPORT_SECONDS = 600
_GRACE_SECONDS = 1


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

    def start(self) -> "WorkerProcess":
        """Start the process, and wait until it has loaded the functions."""
        self._connection, worker_end = multiprocessing.Pipe()
        arguments = [str(worker_end.fileno()), str(os.getpid())]
        search_path = [*sys.path, os.getcwd()]
        with self._lock, worker_end:
            if self._closed:
                raise RuntimeError("The reward pool is closed.")
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "jaxrl.rewards.worker", *arguments],
                stdin=subprocess.DEVNULL,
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
            problem = self._connection.recv() if ready else "reward.functions: the import hangs."
        except (EOFError, OSError):
            problem = "reward.functions: the process that imports them died."
        if problem:
            self._kill()
            raise InputError(problem)
        return self

    def score(self, samples: Sequence[Sample], state: TrainerState) -> list[Score]:
        """A score for each sample, in order. A hang or a crash costs only the sample at fault."""
        scores: dict[int, Score] = {}
        pickled = {}
        for index, sample in enumerate(samples):
            try:
                pickled[index] = pickle.dumps(sample)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                failure = f"the row cannot be sent to a reward: {error}"
                scores[index] = Score(reward=None, failure=failure)
        while len(scores) < len(samples):
            remaining = {index: pickled[index] for index in pickled if index not in scores}
            for suspect in self._attempt(remaining, state, scores):
                self._attempt({suspect: pickled[suspect]}, state, scores)
        return [scores[index] for index in range(len(samples))]

    def _attempt(
        self, samples: dict[int, bytes], state: TrainerState, scores: dict[int, Score]
    ) -> list[int]:
        """Add to `scores` until the batch is done, or the process hangs or dies.

        If one sample was in progress then, it is left unscored. If several were being awaited,
        their indices are returned, to be tried again one at a time.
        """
        if self._process is None or self._process.poll() is not None:
            self.start()
        indices = list(samples)
        called = 0  # how many samples the worker's first pass has finished

        def in_progress() -> list[int]:
            if called < len(indices):
                return [indices[called]]
            return [index for index in indices if index not in scores]

        try:
            self._connection.send((list(samples.values()), state))
            while in_progress():
                # While it awaits, the process keeps the time itself, unless its loop is blocked.
                grace = _GRACE_SECONDS if called == len(indices) else 0
                if not self._connection.poll(self._config.timeout_seconds + grace):
                    raise TimeoutError
                position, score = self._connection.recv()
                called = max(called, position + 1)
                if score is None:
                    self.is_async = True
                else:
                    scores[indices[position]] = score
        except (EOFError, OSError) as error:
            status = self._kill()
            suspects = in_progress()
            if len(suspects) > 1:
                return suspects
            died = Score(reward=None, failure=f"the reward's process died with status {status}")
            scores[suspects[0]] = (
                timed_out(self._config) if isinstance(error, TimeoutError) else died
            )
        return []

    def _kill(self) -> int | None:
        """End the process and whatever it started, and return its exit status."""
        with self._lock:
            process = self._process
            self._process = None
            if process is None:
                return None
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            return process.wait()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._kill()
