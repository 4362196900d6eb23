"""Score samples in worker processes, which can be killed when a reward hangs or crashes."""

import collections
import contextlib
import os
import queue
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from jaxrl.config.schema import RewardConfig
from jaxrl.rewards.adapters import TrainerState
from jaxrl.rewards.choice import gold_letter
from jaxrl.rewards.notation import is_number
from jaxrl.rewards.process import WorkerProcess
from jaxrl.rewards.transfer import pickle_functions
from jaxrl.types import Sample, Score

_BATCH_SAMPLES = 16
"""The most samples in one job."""
_AWAITED_SAMPLES = 64
"""The most samples that a worker with async functions awaits together."""
_GOLD_SECONDS = 10
"""The time that `math` has to read one gold answer, in the check at a run's start."""


class _Job(NamedTuple):
    """Samples that go to one worker together, and the future of their scores by sample index."""

    samples: Sequence[Sample]
    future: Future[dict[int, Score]]


class _DoubtfulAnswer(NamedTuple):
    """A gold answer that a built-in reward may be unable to read."""

    where: str
    reward: str
    gold: str


class RewardPool:
    """This host's reward processes, which score samples while decoding goes on.

    Starting the pool loads the functions, so that a wrong name is reported at once.
    """

    def __init__(self, config: RewardConfig) -> None:
        count = config.workers_per_host or max(1, min(8, (os.cpu_count() or 1) // 2))
        self._config = config
        self._state = TrainerState()
        pickled_functions = pickle_functions(config.functions)
        self._workers = [WorkerProcess(config, pickled_functions) for _ in range(count)]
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
        """Set what TRL's functions see as `trainer_state` from now on."""
        self._state = TrainerState(global_step=steps_done, max_steps=last_step)

    def submit(self, samples: Sequence[Sample]) -> list[Future[dict[int, Score]]]:
        """Start scoring in the background. Each future holds some scores by sample index."""
        size = max(1, min(_BATCH_SAMPLES, len(samples) // len(self._workers)))
        jobs = [
            _Job(samples=samples[start : start + size], future=Future())
            for start in range(0, len(samples), size)
        ]
        self._jobs.extend(jobs)
        for _ in jobs:
            self._threads.submit(self._work)
        return [job.future for job in jobs]

    def _work(self) -> None:
        """Wait for an idle worker, and have it score the next jobs."""
        worker = self._idle.get()
        jobs = self._take(room=_AWAITED_SAMPLES if worker.is_async else 0)
        samples = [sample for job in jobs for sample in job.samples]
        try:
            scores = iter(worker.score(samples, self._state))
        except Exception as error:  # raised again by whoever reads the future
            for job in jobs:
                job.future.set_exception(error)
        else:
            for job in jobs:
                job.future.set_result({sample.sample_index: next(scores) for sample in job.samples})
        finally:
            self._idle.put(worker)

    def _take(self, room: int) -> list[_Job]:
        """The next job if there is one, and further ones while all their samples fit in `room`."""
        jobs: list[_Job] = []
        with self._jobs_lock:
            while self._jobs and (not jobs or len(self._jobs[0].samples) <= room):
                job = self._jobs.popleft()
                if job.future.set_running_or_notify_cancel():
                    jobs.append(job)
                    room -= len(job.samples)
        return jobs

    def unreadable_answers(self, answers: Iterable[tuple[str, str | None]]) -> list[str]:
        """A line for each (where, gold answer) that a built-in reward in use cannot read."""
        uses_math = "math" in self._config.functions
        uses_choice = "choice" in self._config.functions
        if not uses_math and not uses_choice:
            return []
        doubtful = []
        for where, answer in answers:
            gold = answer or ""
            if uses_choice and not gold_letter(gold):
                doubtful.append(_DoubtfulAnswer(where=where, reward="choice", gold=gold))
            elif uses_math and not is_number(gold):
                doubtful.append(_DoubtfulAnswer(where=where, reward="math", gold=gold))
        readable = self._readable_maths({item.gold for item in doubtful if item.reward == "math"})
        lines = []
        for item in doubtful:
            if item.reward != "math" or item.gold not in readable:
                shown = f"{item.gold[:60]}..." if len(item.gold) > 60 else item.gold
                lines.append(f"{item.where}: {item.reward} cannot read {shown!r}")
        return lines

    def _readable_maths(self, answers: set[str]) -> set[str]:
        """The answers that `math` scores 1 against themselves, in a pool without user code."""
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
            scores: dict[int, Score] = {}
            for future in pool.submit(samples):
                scores |= future.result()
        return {golds[index] for index, score in scores.items() if score.correct}

    def close(self) -> None:
        """Cancel the waiting jobs and kill the processes."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._jobs_lock:
            while self._jobs:
                self._jobs.popleft().future.cancel()
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()
