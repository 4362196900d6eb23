"""Score samples in worker processes, which can be killed when a reward hangs or crashes."""

import collections
import contextlib
import os
import queue
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from jaxrl.config.schema import RewardConfig
from jaxrl.rewards.adapters import TrainerState
from jaxrl.rewards.choice import gold_letter
from jaxrl.rewards.notation import is_number
from jaxrl.rewards.process import WorkerProcess
from jaxrl.types import Sample, Score

_BATCH_SAMPLES = 16
_AWAITED_SAMPLES = 64
_GOLD_SECONDS = 10

_Job = tuple[Sequence[Sample], Future[dict[int, Score]]]


class RewardPool:
    """Starting the pool imports the functions, so that a wrong name is reported at once."""

    def __init__(self, config: RewardConfig) -> None:
        count = config.workers_per_host or max(1, min(8, (os.cpu_count() or 1) // 2))
        self._config, self._state = config, TrainerState()
        self._workers = [WorkerProcess(config) for _ in range(count)]
        self._idle: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        self._jobs: collections.deque[_Job] = collections.deque()
        self._jobs_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="reward")
        try:
            for worker in self._threads.map(WorkerProcess.start, self._workers):
                self._idle.put(worker)
        except BaseException:
            self.close()
            raise

    def set_progress(self, steps_done: int, last_step: int) -> None:
        """What TRL's functions see as `trainer_state` from now on."""
        self._state = TrainerState(steps_done, last_step)

    def submit(self, samples: Sequence[Sample]) -> list[Future[dict[int, Score]]]:
        """Start scoring in the background. Each future holds some scores by sample index."""
        size = max(1, min(_BATCH_SAMPLES, len(samples) // len(self._workers)))
        jobs: list[_Job] = [(samples[i : i + size], Future()) for i in range(0, len(samples), size)]
        self._jobs.extend(jobs)
        for _ in jobs:
            self._threads.submit(self._work)
        return [future for _, future in jobs]

    def _work(self) -> None:
        worker = self._idle.get()
        jobs = self._take(_AWAITED_SAMPLES if worker.is_async else 0)
        try:
            scores = iter(worker.score([s for samples, _ in jobs for s in samples], self._state))
        except Exception as error:  # raised again by whoever reads the future
            for _, future in jobs:
                future.set_exception(error)
        else:
            for samples, future in jobs:
                future.set_result({sample.sample_index: next(scores) for sample in samples})
        finally:
            self._idle.put(worker)

    def _take(self, room: int) -> list[_Job]:
        """The next job if there is one, and further ones while all their samples fit in `room`."""
        jobs: list[_Job] = []
        with self._jobs_lock:
            while self._jobs and (not jobs or len(self._jobs[0][0]) <= room):
                samples, future = self._jobs.popleft()
                if future.set_running_or_notify_cancel():
                    jobs.append((samples, future))
                    room -= len(samples)
        return jobs

    def unreadable_answers(self, answers: Iterable[tuple[str, str | None]]) -> list[str]:
        """A line for each (where, gold answer) that a built-in reward in use cannot read."""
        math, choice = (name in self._config.functions for name in ("math", "choice"))
        if not math and not choice:
            return []
        doubtful = []
        for where, answer in answers:
            if choice and not gold_letter(answer or ""):
                doubtful.append((where, "choice", answer or ""))
            elif math and not is_number(answer or ""):
                doubtful.append((where, "math", answer or ""))
        readable = self._readable_maths({gold for _, name, gold in doubtful if name == "math"})
        return [
            f"{where}: {name} cannot read {gold[:60] + '...' * (len(gold) > 60)!r}"
            for where, name, gold in doubtful
            if name != "math" or gold not in readable
        ]

    def _readable_maths(self, answers: set[str]) -> set[str]:
        """Those that score 1 against themselves, in a pool that runs none of the user's code."""
        if not answers:
            return set()
        golds = list(answers)
        config = replace(
            self._config,
            functions=("math",),
            weights=None,
            timeout_seconds=min(self._config.timeout_seconds, _GOLD_SECONDS),
            workers_per_host=min(len(self._workers), 1 + len(golds) // 100),
        )
        samples = [
            Sample(completion=f"<answer>{gold}</answer>", answer=gold, sample_index=i)
            for i, gold in enumerate(golds)
        ]
        with contextlib.closing(RewardPool(config)) as pool:
            futures = pool.submit(samples)
            return {golds[i] for f in futures for i, score in f.result().items() if score.correct}

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._jobs_lock:
            while self._jobs:
                self._jobs.popleft()[1].cancel()
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()
