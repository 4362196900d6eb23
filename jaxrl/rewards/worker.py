"""The program of a reward process. It loads the functions, then gives each sample a `Score`.

A batch is scored in two passes. The first calls every function on one sample after another, outside
the event loop. The second awaits together whatever the async functions returned. Each message to
the pool is a position in the batch with its score, or with None if the second pass is to score it.
"""

import asyncio
import contextlib
import inspect
import math
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from jaxrl.config.schema import RewardConfig
from jaxrl.errors import InputError
from jaxrl.rewards.adapters import TrainerState
from jaxrl.rewards.built_in import READ_ANSWERS
from jaxrl.rewards.functions import load
from jaxrl.rewards.transfer import unpickle_functions
from jaxrl.types import Score, as_reward

_CLOCK_TICKS = 20


def timed_out(config: RewardConfig) -> Score:
    """The score of a sample that ran out of time."""
    return Score(
        reward=None, failure=f"no reward in reward.timeout_seconds={config.timeout_seconds}"
    )


class _Scorer:
    """The loaded reward functions, and the connection on which their scores go to the pool."""

    def __init__(
        self, config: RewardConfig, pickled_functions: bytes, connection: Connection
    ) -> None:
        self._config = config
        self._connection = connection
        # One loop for the process's life, set before the imports: async clients bind to it.
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._state = TrainerState()
        specs = unpickle_functions(config.functions, pickled_functions)
        self._functions = [(spec, load(spec, config, self._state)) for spec in specs]

    def score(self, samples: list[bytes], state: TrainerState) -> None:
        vars(self._state).update(vars(state))  # in place: TRL's functions hold this object
        waiting = {}
        for position, sample in enumerate(samples):
            values = self._call(sample)
            if isinstance(values, Score):
                self._connection.send((position, values))
            elif any(map(inspect.isawaitable, values)):
                waiting[position] = values
                self._connection.send((position, None))
            else:
                self._connection.send((position, self._total(values)))
        if waiting:
            self._loop.run_until_complete(self._await_all(waiting))

    def _call(self, sample: bytes) -> list[Any] | Score:
        """What each function returns for its own copy of the sample; a failure if one raises."""
        values: list[Any] = []
        for spec, function in self._functions:
            try:
                values.append(function(pickle.loads(sample)))
            except BaseException:  # the user's own code, which may raise anything
                for unstarted in filter(inspect.iscoroutine, values):
                    unstarted.close()
                return _raised(spec)
        return values

    async def _await_all(self, waiting: dict[int, list[Any]]) -> None:
        """The second pass. `waiting` holds the functions' results by position in the batch."""

        async def finish(position: int, values: list[Any]) -> None:
            score = await self._await_one(values)
            if waiting.pop(position, None):
                self._connection.send((position, score))

        tasks = [asyncio.create_task(finish(*item)) for item in waiting.items()]
        # The timeout is counted in ticks. A sample that blocks the loop then costs the others one
        # tick, however long it blocks.
        for _ in range(_CLOCK_TICKS):
            if waiting:
                await asyncio.wait(tasks, timeout=self._config.timeout_seconds / _CLOCK_TICKS)
        while waiting:
            position, _ = waiting.popitem()
            self._connection.send((position, timed_out(self._config)))
        for task in tasks:
            task.cancel()
        await asyncio.sleep(0)

    async def _await_one(self, values: list[Any]) -> Score:
        for i, value in enumerate(values):
            try:
                values[i] = await value if inspect.isawaitable(value) else value
            except BaseException:  # the user's own code, which may raise anything
                for unstarted in filter(inspect.iscoroutine, values):
                    unstarted.close()
                return _raised(self._config.functions[i])
        return self._total(values)

    def _total(self, values: list[Any]) -> Score:
        """The weighted sum, or the first reason why there is none."""
        specs = self._config.functions
        parts = []
        total = 0.0
        weights = self._config.weights or [1.0] * len(specs)
        for spec, value, weight in zip(specs, values, weights, strict=True):
            if value is None and spec in READ_ANSWERS:
                return Score(reward=None, failure=f"{spec} cannot read the row's answer")
            part = as_reward(value)
            parts.append(part)
            total += weight * part
            if not math.isfinite(total):
                return Score(reward=None, failure=f"{spec} returned {value!r:.200}")
        return Score(reward=total, parts=tuple(parts))


def _raised(spec: str) -> Score:
    return Score(reward=None, failure=f"{spec} raised:\n{traceback.format_exc().rstrip()}")


def _serve(connection: Connection) -> None:
    config, pickled_functions = connection.recv()
    try:
        scorer = _Scorer(config, pickled_functions, connection)
    except InputError as error:
        connection.send(str(error))
        return
    connection.send(None)
    while True:
        scorer.score(*connection.recv())


def _die_with(parent: int) -> None:
    """Kill this process and its children once the parent has gone.

    Waiting for the connection to close is not enough: a reward that hangs never reads it.
    """
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    # Schedulers signal every process of a job. The trainer decides when its workers end.
    signal.signal(signal.SIGTERM, lambda *_: None)
    descriptor = int(sys.argv[1])
    parent = int(sys.argv[2])
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        os.set_inheritable(descriptor, False)
        _serve(Connection(descriptor))
