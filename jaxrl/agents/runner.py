"""Run a user's agent. Each episode has a thread and an event loop, so none waits for another."""

import asyncio
import contextlib
import copy
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

from jaxrl.agents.episode import Episode
from jaxrl.agents.open_files import raise_open_file_limit
from jaxrl.agents.requests import ChatRequest, ChatResponse, Ended
from jaxrl.agents.reward import EpisodeReward, ScoreText
from jaxrl.agents.threads import GRACE_SECONDS, Threads
from jaxrl.config.functions import find_function, users_traceback
from jaxrl.config.schema import RolloutConfig
from jaxrl.errors import LimitReached
from jaxrl.types import Draw, Score

_NO_REQUEST = (
    "No request came to this episode's base_url. If episodes share a client, or set a global one "
    "or OPENAI_BASE_URL, their requests go to each other: give each its own client."
)
_STALL_SECONDS = 0.5
"""The most that an episode is charged between two polls, beyond the poll's own wait.

A longer gap means that the whole process stood still, as when a tool holds the GIL.
"""


class AgentRunner:
    """The user's agent function, with what its episodes on this host share.

    Constructing it imports the function, so that a wrong name is reported at once.
    """

    def __init__(self, spec: str, config: RolloutConfig) -> None:
        self.spec = spec
        self.timeout_seconds = config.agent_timeout_seconds
        self.limit_reward = config.limit_reward
        self.function = find_function("rollout.agent", self.spec, "episode")
        self.episode_threads: set[EpisodeThread] = set()
        self.endpoint = None
        if config.endpoint:
            from jaxrl.agents.endpoint import Endpoint

            self.endpoint = Endpoint("policy")
        raise_open_file_limit()

    def close(self) -> None:
        """Cancel the unfinished episodes, and give them a moment to clean up."""
        unfinished = list(self.episode_threads)
        deadline = time.monotonic() + GRACE_SECONDS
        for episode_thread in unfinished:
            episode_thread.end()
        for episode_thread in unfinished:
            episode_thread.threads.join(deadline)
        if self.endpoint:
            self.endpoint.close()


class EpisodeThread:
    """One episode's agent on its own thread. The rollout polls it for requests, and then a score.

    The episode's clock, which its timeout goes by, runs from each response until the agent's next
    request. It does not run while the agent waits for the policy.
    """

    def __init__(
        self,
        agent: AgentRunner,
        draw: Draw,
        sample_index: int,
        score_text: ScoreText | None = None,
        notify: Callable[[], object] = lambda: None,
    ) -> None:
        """`notify` is called, on any thread, whenever `poll` has something new to give."""
        self._agent = agent
        self._reward = EpisodeReward(agent.spec, score_text)
        self._notify = notify
        self.threads = Threads()
        """The agent's thread, and those of its tools."""
        self._events: queue.SimpleQueue[tuple[float, ChatRequest | Score]] = queue.SimpleQueue()
        """What the agent has done, each with the time at which it did so."""
        self._lock = threading.Lock()
        self._is_over = False
        self._has_returned = False
        self._was_refused = False
        """Whether a limit has refused the agent's last request."""
        self._open_requests: list[ChatRequest] = []
        self._task: asyncio.Task[Any] | None = None
        self._address = agent.endpoint.admit(self._submit) if agent.endpoint else None
        self._seconds_spent = 0.0
        self._charged_until = time.monotonic()
        agent.episode_threads.add(self)
        self._episode = Episode(
            row=copy.deepcopy(draw.prompt.row),
            sample_index=sample_index,
            submit=self._submit,
            address=self._address,
            reward=self._reward,
            step=draw.step,
            source=draw.source,
            is_eval=draw.is_eval,
        )
        self.threads.submit(self._run, self._episode)

    def poll(self, seconds: float) -> ChatRequest | Score | None:
        """The agent's next request or its score; None if neither comes within `seconds`."""
        event: ChatRequest | Score | None
        try:
            event_time, event = self._events.get(timeout=seconds)
        except queue.Empty:
            event_time = time.monotonic()
            event = None
        elapsed = max(0, event_time - self._charged_until)
        self._seconds_spent += min(elapsed, seconds + _STALL_SECONDS)
        self._charged_until = max(event_time, self._charged_until)
        limit = self._agent.timeout_seconds
        if self._seconds_spent > limit:
            event = Score(
                reward=None, failure=f"no reward in rollout.agent_timeout_seconds={limit}"
            )
        if isinstance(event, Score) and self._address and not self._open_requests:
            failure = event.failure or "the agent returned without a reply from the policy"
            return Score(reward=None, failure=f"{failure}\n{_NO_REQUEST}")
        return event

    def respond(self, request: ChatRequest, response: ChatResponse | Exception) -> None:
        """Answer a request. The episode's clock runs from now on."""
        self._charged_until = time.monotonic()
        self._was_refused = isinstance(response, LimitReached)
        if isinstance(response, ChatResponse):
            self._episode.finish_reason = response.finish_reason
            self._reward.note_reply(response.message["content"], response.opening)
        request.answer(response)

    def score_failure(self, error: BaseException, failure: str) -> Score:
        """The score of an episode that an error ends: `rollout.limit_reward`, or none."""
        reward = self._agent.limit_reward
        # An HTTP client turns a refusal into an error of its own.
        is_limit = _comes_from_limit(error) or (self._was_refused and self._address is not None)
        has_response = self._episode.finish_reason is not None
        if reward is None or not (is_limit and has_response):
            return Score(reward=None, failure=failure)
        return Score(reward=reward, parts=(reward,))

    def end(self) -> None:
        """Stop the agent if it still runs, fail its open requests and close its URL."""
        with self._lock:
            self._is_over = True
        if not self._has_returned:
            if self._task:
                with contextlib.suppress(RuntimeError):  # its loop has just closed
                    self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            self.threads.interrupt_soon()
        for request in self._open_requests:
            request.answer(Ended("The episode has ended."))
        if self._agent.endpoint and self._address:
            self._agent.endpoint.dismiss(self._address)
        self._agent.episode_threads.discard(self)

    def _submit(self, request: ChatRequest) -> None:
        with self._lock:
            if self._is_over:
                raise Ended("The episode has ended.")
            still_open = [earlier for earlier in self._open_requests if not earlier.response.done()]
            self._open_requests = [*still_open, request]
            self._events.put((time.monotonic(), request))
        self._notify()

    def _run(self, episode: Episode) -> None:
        try:
            result = self._agent.function(episode)
            if not inspect.isawaitable(result):
                self._finish(self._reward.score(result))
                return
            with asyncio.Runner() as runner:
                runner.get_loop().set_default_executor(self.threads)
                returned = runner.run(self._await_as_task(result))
                self._finish(self._reward.score(returned))
        except BaseException as error:  # the user's own code, which may raise anything
            failure = f"{self._agent.spec} raised:\n{users_traceback(error)}"
            if _comes_from_limit(error):
                failure += "\nrollout.limit_reward gives such an episode a reward."
            self._finish(self.score_failure(error, failure))
        finally:
            self.threads.interrupt_soon()

    async def _await_as_task(self, result: Awaitable[Any]) -> Any:
        """Await the agent's result, in a task that `end` can cancel."""
        self._task = asyncio.current_task()
        return await result

    def _finish(self, score: Score) -> None:
        with self._lock:
            if not self._is_over:
                self._is_over = True
                self._has_returned = True
                self._events.put((time.monotonic(), score))
        self._notify()


def _comes_from_limit(error: BaseException) -> bool:
    """Whether an error is a `LimitReached`, was raised while handling one, or holds one."""
    chain = [error]
    for link in chain:  # The list grows as it is read.
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        earlier = [link.__cause__, link.__context__, *members]
        chain += [other for other in earlier if other is not None and other not in chain]
    return any(isinstance(link, LimitReached) for link in chain)
