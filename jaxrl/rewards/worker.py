"""The program of a reward process. It loads the functions, and then runs the pool's tasks.

A batch of tasks is run in two passes. The first calls the functions for one task after another,
outside the event loop. The second awaits together whatever the async functions returned.
"""

import asyncio
import contextlib
import inspect
import math
import os
import pickle
import signal
import statistics
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from jaxrl.config.functions import users_traceback
from jaxrl.config.schema import RewardConfig
from jaxrl.errors import InputError
from jaxrl.rewards.functions import load_all
from jaxrl.rewards.supervisor import fork_supervised
from jaxrl.rewards.tasks import Loaded, Outcome, Reply, Task, TrainerState, failed, timed_out
from jaxrl.rewards.transfer import unpickle_functions
from jaxrl.types import as_metrics, as_reward

_CLOCK_TICKS = 20

Results = dict[int, Any]
"""What a task's functions returned, by their positions."""


class _Failed(Exception):
    """A user's function has raised, which fails its task."""


class _MetricLog:
    """TRL's `log_metric` for one call of a function. Each of its samples gets the means."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = {}

    def __call__(self, name: str, value: float) -> None:
        number = as_reward(value)
        if math.isfinite(number):
            self._values.setdefault(str(name), []).append(number)

    def means(self) -> dict[str, float]:
        return {name: statistics.mean(values) for name, values in self._values.items()}


class Worker:
    """The loaded reward functions. It gives its replies to `send`."""

    def __init__(
        self, config: RewardConfig, pickled_functions: bytes, send: Callable[[Reply], None]
    ) -> None:
        self._config = config
        self._send = send
        self._pid = os.getpid()
        # One loop for the process's life, set before the imports: async clients bind to it.
        self.loop = _new_loop()
        self._state = TrainerState()
        self._logs: dict[tuple[Task, int], _MetricLog] = {}
        """For the tasks in hand, what each function has given to `log_metric`."""
        specs = unpickle_functions(config.functions, pickled_functions)
        self._functions = load_all(specs, config, self._state)

    @property
    def loaded(self) -> list[Loaded]:
        return [
            Loaded(scope=each.scope, columns=each.columns, compares=each.style == "group")
            for each in self._functions
        ]

    def run(self, tasks: dict[Task, bytes], state: TrainerState) -> None:
        """Run tasks in order. Each comes with its pickled submissions."""
        vars(self._state).update(vars(state))  # in place: TRL's functions hold this object
        self._logs.clear()
        waiting: dict[Task, Results] = {}
        for task, submissions in tasks.items():
            results: Results = {}
            try:
                self._call(task, submissions, results)
                if any(map(inspect.isawaitable, results.values())):
                    waiting[task] = results
                outcomes = None if task in waiting else self._outcomes(task, results)
            except _Failed as failure:
                outcomes = _abandon(task, results, failure)
            self._send(Reply(task=task, outcomes=outcomes))
        if waiting:
            if self.loop.is_closed():  # A function took the loop for its own, and closed it.
                self.loop = _new_loop()
            self.loop.run_until_complete(self._await_all(waiting))

    def _call(self, task: Task, submissions: bytes, results: Results) -> None:
        """Call each of the task's functions on its own copy of the samples."""
        for position in task.positions:
            log = _MetricLog()
            self._logs[task, position] = log
            with self._users_code(position):
                results[position] = self._functions[position].run(pickle.loads(submissions), log)

    async def _await_all(self, waiting: dict[Task, Results]) -> None:
        """The second pass."""

        async def finish(task: Task, results: Results) -> None:
            try:
                for position, result in results.items():
                    with self._users_code(position):
                        results[position] = await result if inspect.isawaitable(result) else result
                outcomes = self._outcomes(task, results)
            except _Failed as failure:
                outcomes = _abandon(task, results, failure)
            if waiting.pop(task, None):
                self._send(Reply(task=task, outcomes=outcomes))

        running = {task: asyncio.create_task(finish(task, waiting[task])) for task in waiting}
        # The timeout is counted in ticks. A task that blocks the loop then costs the others one
        # tick, however long it blocks.
        ticks = 0
        while waiting:
            await asyncio.wait(
                [running[task] for task in waiting],
                timeout=self._config.timeout_seconds / _CLOCK_TICKS,
            )
            ticks += 1
            for task in list(waiting):
                if ticks >= _CLOCK_TICKS * len(task.sample_indices):
                    del waiting[task]
                    running[task].cancel()
                    self._send(Reply(task=task, outcomes=timed_out(task, self._config)))
        await asyncio.sleep(0)

    def _outcomes(self, task: Task, results: Results) -> list[Outcome]:
        """For each sample, the functions' values, or the first one's reason for having none."""
        parts: list[dict[int, float | None]] = [{} for _ in task.sample_indices]
        metrics: list[dict[str, float]] = [{} for _ in task.sample_indices]
        failures: dict[int, str] = {}
        for position, result in results.items():
            function = self._functions[position]
            with self._users_code(position):
                readings = function.read(result, len(parts))
            logged = as_metrics(function.name, self._logs[task, position].means())
            for member, reading in enumerate(readings):
                metrics[member] |= {**logged, **reading.metrics}
                if isinstance(reading.value, str):
                    failures.setdefault(member, reading.value)
                else:
                    parts[member][position] = reading.value
        return [
            Outcome(parts=own, metrics=metrics[member], failure=failures.get(member))
            for member, own in enumerate(parts)
        ]

    @contextlib.contextmanager
    def _users_code(self, position: int) -> Iterator[None]:
        """Turn whatever a function raises into `_Failed`.

        If the function forks, its child ends here, as it would at the end of a script.
        """
        try:
            yield
        except BaseException as error:  # the user's own code, which may raise anything
            if os.getpid() != self._pid:
                _exit_with(error)
            spec = self._functions[position].spec
            raise _Failed(f"{spec} raised:\n{users_traceback(error)}") from error
        if os.getpid() != self._pid:
            os._exit(0)


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _abandon(task: Task, results: Results, failure: _Failed) -> list[Outcome]:
    for unstarted in filter(inspect.iscoroutine, results.values()):
        unstarted.close()
    return failed(task, str(failure))


def _exit_with(error: BaseException) -> None:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        os._exit(error.code or 0)
    print(f"a reward's child process raised {error!r}", file=sys.stderr)
    os._exit(1)


def _serve(connection: Connection) -> None:
    pid = os.getpid()
    config, pickled_functions = connection.recv()
    try:
        worker = Worker(config, pickled_functions, connection.send)
        first_message: list[Loaded] | str = worker.loaded
    except InputError as error:
        first_message = str(error)
    if os.getpid() != pid:  # An import has forked.
        os._exit(0)
    connection.send(first_message)
    while isinstance(first_message, list):
        worker.run(*connection.recv())


def _main(descriptor: int, trainer_pid: int) -> None:
    # Schedulers signal every process of a job. The trainer decides when its workers end.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.set_inheritable(descriptor, False)
    fork_supervised(trainer_pid, own_descriptors=[descriptor])
    connection = Connection(descriptor)

    def become_ordinary() -> None:
        """A process that a reward forks cannot reply, and `terminate()` ends it."""
        connection.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=become_ordinary)
    with contextlib.suppress(EOFError, OSError):
        _serve(connection)
    os._exit(0)  # A thread that a reward has left would hold up an ordinary exit.


if __name__ == "__main__":
    _main(descriptor=int(sys.argv[1]), trainer_pid=int(sys.argv[2]))
