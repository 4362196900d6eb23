"""The trainer's end of one scoring process, which it replaces after a hang or a crash."""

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
    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self.is_async = False
        """Whether a function has been seen to return something to await."""
        self._lock = threading.RLock()

    def start(self) -> "WorkerProcess":
        self._connection, theirs = multiprocessing.Pipe()
        arguments = [str(theirs.fileno()), str(os.getpid())]
        search_path = [*sys.path, os.getcwd()]
        with self._lock, theirs:
            if self._closed:
                raise RuntimeError("The reward pool is closed.")
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "jaxrl.rewards.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a reward prints must not land in a command's result
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ
                | {
                    "JAX_PLATFORMS": "cpu",
                    "CUDA_VISIBLE_DEVICES": "",
                    "PYTHONPATH": os.pathsep.join(search_path),
                },
            )
        try:
            self._connection.send(self._config)
            ready = self._connection.poll(_IMPORT_SECONDS)
            problem = self._connection.recv() if ready else "reward.functions: the import hangs."
        except (EOFError, OSError):
            problem = "reward.functions: the process that imports them died."
        if problem:
            self._kill()
            raise InputError(problem)
        return self

    def score(self, samples: Sequence[Sample], state: TrainerState) -> list[Score]:
        scores: dict[int, Score] = {}
        packed = {}
        for i, sample in enumerate(samples):
            try:
                packed[i] = pickle.dumps(sample)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                scores[i] = Score(None, failure=f"the row cannot be sent to a reward: {error}")
        while rest := {i: sample for i, sample in packed.items() if i not in scores}:
            for suspect in self._attempt(rest, state, scores):
                self._attempt({suspect: packed[suspect]}, state, scores)
        return [scores[i] for i in range(len(samples))]

    def _attempt(
        self, samples: dict[int, bytes], state: TrainerState, scores: dict[int, Score]
    ) -> list[int]:
        """Add to `scores` until the batch is done, or the process hangs or dies.

        The sample that was running takes the blame. If several were, they are returned instead.
        """
        if self._process is None or self._process.poll() is not None:
            self.start()
        keys, called = list(samples), 0

        def running() -> list[int]:
            return [keys[called]] if called < len(keys) else [k for k in keys if k not in scores]

        try:
            self._connection.send((list(samples.values()), state))
            while running():
                # While it awaits, the process keeps the time itself, unless its loop is blocked.
                grace = _GRACE_SECONDS if called == len(keys) else 0
                if not self._connection.poll(self._config.timeout_seconds + grace):
                    raise TimeoutError
                position, score = self._connection.recv()
                called = max(called, position + 1)
                if score is None:
                    self.is_async = True
                else:
                    scores[keys[position]] = score
        except (EOFError, OSError) as error:
            died = Score(None, failure=f"the reward's process died with status {self._kill()}")
            first, *others = running()
            if others:
                return running()
            scores[first] = timed_out(self._config) if isinstance(error, TimeoutError) else died
        return []

    def _kill(self) -> int | None:
        """End the process and whatever it started, and return its exit status."""
        with self._lock:
            process, self._process = self._process, None
            if process is None:
                return None
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            return process.wait()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._kill()
