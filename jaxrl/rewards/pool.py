"""Score samples in worker processes, which can be killed when a reward hangs or crashes."""

import collections
import contextlib
import itertools
import os
import queue
import threading
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from jaxrl.config.schema import RewardConfig
from jaxrl.errors import InputError, suggest
from jaxrl.rewards.built_in import is_tag
from jaxrl.rewards.choice import gold_letter
from jaxrl.rewards.notation import is_number
from jaxrl.rewards.process import WorkerProcess
from jaxrl.rewards.table import RewardTable, setting_of
from jaxrl.rewards.tasks import Outcome, Scope, Task, TrainerState, total
from jaxrl.rewards.transfer import pickle_functions
from jaxrl.types import Sample, Score, Submission

_BATCH_SAMPLES = 16
"""The most samples in one job, unless a group has more."""
_AWAITED_SAMPLES = 64
"""The most samples that a worker with async functions awaits together."""
_GOLD_SECONDS = 10
"""The time that `math` has to read one gold answer, in the check at a run's start."""


class _Job(NamedTuple):
    """Samples that go to one worker together, and the future of their scores by sample index."""

    submissions: Sequence[Submission]
    future: Future[dict[int, Score]]

    @property
    def sample_indices(self) -> list[int]:
        return [submission.sample.sample_index for submission in self.submissions]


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
        self._table = RewardTable(config)
        worker_config = self._table.worker_config
        pickled_functions = pickle_functions(worker_config.functions, config.by_source)
        self._workers = [WorkerProcess(worker_config, pickled_functions) for _ in range(count)]
        self._idle: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        self._jobs: collections.deque[_Job] = collections.deque()
        self._jobs_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="reward")
        try:
            self._loaded, *_ = self._threads.map(WorkerProcess.start, self._workers)
        except BaseException:
            self.close()
            raise
        for worker in self._workers:
            self._idle.put(worker)

    @property
    def needs_groups(self) -> bool:
        """Whether a function scores whole groups, which `submit` must then be given."""
        return any(function.scope == "group" for function in self._loaded)

    def comparing(self, source: str | None) -> list[str]:
        """A source's functions that are written for a whole group."""
        entries = self._table.entries(source)
        return [entry.spec for entry in entries if self._loaded[entry.position].compares]

    def keeps_token(self, token: str) -> bool:
        """Whether a special token stays in the text that built-in rewards read."""
        return is_tag(token, self._config)

    def check_columns(
        self, setting: str, columns: Collection[str], source: str | None = None
    ) -> None:
        """Refuse the data of a setting if it lacks a column that one of its functions takes."""
        for entry in self._table.entries(source):
            for name in self._loaded[entry.position].columns:
                if name not in columns:
                    listed_in = setting_of(entry.spec, self._config.by_source)
                    raise InputError(
                        f"{listed_in}: {entry.spec} takes `{name}`, which is no column of "
                        f"{setting} and is not in reward.arguments.{suggest(name, columns)}"
                    )

    def set_progress(self, steps_done: int, last_step: int) -> None:
        """Set what TRL's functions see as `trainer_state` from now on."""
        self._state = TrainerState(global_step=steps_done, max_steps=last_step)

    def submit(self, submissions: Sequence[Submission]) -> list[Future[dict[int, Score]]]:
        """Start scoring in the background. Each future holds some scores by sample index."""
        if self.needs_groups:
            batches = _by_group(submissions)
        else:
            size = max(1, min(_BATCH_SAMPLES, len(submissions) // len(self._workers)))
            batches = [submissions[at : at + size] for at in range(0, len(submissions), size)]
        jobs = [_Job(submissions=batch, future=Future()) for batch in batches]
        self._jobs.extend(jobs)
        for _ in jobs:
            self._threads.submit(self._work)
        return [job.future for job in jobs]

    def _work(self) -> None:
        """Wait for an idle worker, and have it score the next jobs."""
        worker = self._idle.get()
        jobs = self._take(room=_AWAITED_SAMPLES if worker.is_async else 0)
        try:
            scores = self._score(worker, [one for job in jobs for one in job.submissions])
        except Exception as error:  # raised again by whoever reads the future
            for job in jobs:
                job.future.set_exception(error)
        else:
            for job in jobs:
                job.future.set_result({index: scores[index] for index in job.sample_indices})
        finally:
            self._idle.put(worker)

    def _score(self, worker: WorkerProcess, submissions: Sequence[Submission]) -> dict[int, Score]:
        tasks: dict[Task, Sequence[Submission]] = {}
        units: list[tuple[Scope, Sequence[Submission]]] = [("sample", [one]) for one in submissions]
        units += [("group", group) for group in _by_group(submissions)]
        for scope, unit in units:
            positions = [entry.position for entry in self._table.entries(unit[0].sample.source)]
            in_scope = [position for position in positions if self._loaded[position].scope == scope]
            if in_scope:
                tasks[Task.of(in_scope, unit)] = unit
        outcomes = worker.run(tasks, self._state)
        by_sample: dict[int, list[Outcome]] = collections.defaultdict(list)
        for task in tasks:
            for index, outcome in zip(task.sample_indices, outcomes[task], strict=True):
                by_sample[index].append(outcome)
        sources = {one.sample.sample_index: one.sample.source for one in submissions}
        return {
            index: total(own, self._table.entries(sources[index]))
            for index, own in by_sample.items()
        }

    def _take(self, room: int) -> list[_Job]:
        """The next job if there is one, and further ones while all their samples fit in `room`.

        No index comes twice, though an episode may have several texts scored at once.
        """
        jobs: list[_Job] = []
        taken: set[int] = set()
        with self._jobs_lock:
            while self._jobs and (not jobs or len(self._jobs[0].submissions) <= room):
                if not taken.isdisjoint(self._jobs[0].sample_indices):
                    break
                job = self._jobs.popleft()
                if job.future.set_running_or_notify_cancel():
                    jobs.append(job)
                    taken.update(job.sample_indices)
                    room -= len(job.submissions)
        return jobs

    def unreadable_answers(
        self, answers: Iterable[tuple[str, str | None]], source: str | None = None
    ) -> list[str]:
        """A line for each (where, gold answer) that a source's built-in rewards cannot read."""
        uses_math = "math" in self._config.functions_of(source)
        uses_choice = "choice" in self._config.functions_of(source)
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
            by_source=None,
            weights=None,
            arguments=None,
            timeout_seconds=min(self._config.timeout_seconds, _GOLD_SECONDS),
            workers_per_host=min(len(self._workers), 1 + len(golds) // 100),
        )
        samples = [
            Sample(completion=f"<answer>{gold}</answer>", answer=gold, sample_index=i)
            for i, gold in enumerate(golds)
        ]
        with contextlib.closing(RewardPool(config)) as pool:
            scores: dict[int, Score] = {}
            for future in pool.submit([Submission.of(sample) for sample in samples]):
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


def _by_group(submissions: Sequence[Submission]) -> list[Sequence[Submission]]:
    return [list(group) for _, group in itertools.groupby(submissions, lambda one: one.group)]
