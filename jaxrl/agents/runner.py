"""Run a user's agent. Each episode has a thread and an event loop, so none waits for another."""

import asyncio
import contextlib
import copy
import inspect
import math
import queue
import resource
import threading
import time
import traceback
from collections.abc import Awaitable
from typing import Any

from jaxrl.agents.episode import Episode
from jaxrl.agents.requests import ChatRequest, Ended
from jaxrl.agents.threads import GRACE_SECONDS, Threads
from jaxrl.config.functions import find_function
from jaxrl.config.schema import RolloutConfig
from jaxrl.types import Score, as_reward

_OPEN_FILES = 65536
_STALL_SECONDS = 0.5
"""Polls are closer than this unless the whole process stands, as when a tool holds the GIL."""


class AgentRunner:
    """Constructing it imports the function, so that a wrong name is reported at once."""

    def __init__(self, config: RolloutConfig) -> None:
        self.spec, self.seconds = config.agent or "", config.agent_timeout_seconds
        self.function = find_function("rollout.agent", self.spec, "episode")
        self.running: set[EpisodeThread] = set()
        self.endpoint = None
        if config.endpoint:
            from jaxrl.agents.endpoint import Endpoint

            self.endpoint = Endpoint("policy")
        # A loop takes three files and a connection two, and the usual limit is 1,024.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < (wanted := _OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES)):
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

    def close(self) -> None:
        """Cancel the unfinished episodes, and give them a moment to clean up."""
        unfinished, deadline = list(self.running), time.monotonic() + GRACE_SECONDS
        for episode in unfinished:
            episode.end()
        for episode in unfinished:
            episode.threads.join(deadline)
        if self.endpoint:
            self.endpoint.close()


class EpisodeThread:
    """One episode as the trainer sees it: questions, and at last a score.

    Its clock runs only while the trainer waits for it, and not while it waits for the policy.
    """

    def __init__(self, agent: AgentRunner, row: dict[str, Any], sample_index: int) -> None:
        self._agent, self.threads = agent, Threads()
        self._events: queue.SimpleQueue[tuple[float, ChatRequest | Score]] = queue.SimpleQueue()
        self._lock, self._is_over, self._has_returned = threading.Lock(), False, False
        self._questions: list[ChatRequest] = []
        self._task: asyncio.Task[Any] | None = None
        self._address = agent.endpoint.admit(self._ask) if agent.endpoint else None
        self._spent, self._since = 0.0, time.monotonic()
        agent.running.add(self)
        episode = Episode(copy.deepcopy(row), sample_index, self._ask, self._address)
        self.threads.submit(self._run, episode)

    def poll(self, seconds: float) -> ChatRequest | Score | None:
        """What the agent does next, if it does so within `seconds`."""
        event: ChatRequest | Score | None
        try:
            at, event = self._events.get(timeout=seconds)
        except queue.Empty:
            at, event = time.monotonic(), None
        self._spent += min(max(0, at - self._since), seconds + _STALL_SECONDS)
        self._since = max(at, self._since)
        if self._spent > (limit := self._agent.seconds):
            return Score(None, failure=f"no reward in rollout.agent_timeout_seconds={limit}")
        return event

    def start_clock(self) -> None:
        self._since = time.monotonic()

    def end(self) -> None:
        with self._lock:
            self._is_over = True
        if not self._has_returned:
            if task := self._task:
                with contextlib.suppress(RuntimeError):  # its loop has just closed
                    task.get_loop().call_soon_threadsafe(task.cancel)
            self.threads.interrupt_soon()
        for question in self._questions:
            question.answer(Ended("The episode has ended."))
        if self._agent.endpoint and self._address:
            self._agent.endpoint.dismiss(self._address)
        self._agent.running.discard(self)

    def _ask(self, question: ChatRequest) -> None:
        with self._lock:
            if self._is_over:
                raise Ended("The episode has ended.")
            self._questions = [q for q in self._questions if not q.reply.done()] + [question]
            self._events.put((time.monotonic(), question))

    def _run(self, episode: Episode) -> None:
        try:
            result = self._agent.function(episode)
            if not inspect.isawaitable(result):
                self._returned(result)
                return
            with asyncio.Runner() as runner:
                runner.get_loop().set_default_executor(self.threads)
                self._returned(runner.run(self._awaited(result)))
        except BaseException:  # the user's own code, which may raise anything
            failure = f"{self._agent.spec} raised:\n{traceback.format_exc().rstrip()}"
            self._finish(Score(None, failure=failure))
        finally:
            self.threads.interrupt_soon()

    async def _awaited(self, result: Awaitable[Any]) -> Any:
        self._task = asyncio.current_task()
        return await result

    def _returned(self, value: Any) -> None:
        if math.isfinite(reward := as_reward(value)):
            self._finish(Score(reward, (reward,)))
        else:
            self._finish(Score(None, failure=f"{self._agent.spec} returned {value!r:.200}"))

    def _finish(self, score: Score) -> None:
        with self._lock:
            if not self._is_over:
                self._is_over = self._has_returned = True
                self._events.put((time.monotonic(), score))
