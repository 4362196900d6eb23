"""The running agents of all hosts. Each host runs its share, and all learn what each one does."""

import functools
import queue
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.history import TokenHistory
from jaxrl.agents.runner import AgentRunner, EpisodeThread
from jaxrl.distributed.hosts import HostGroup
from jaxrl.rewards.on_demand import OnDemandRewards
from jaxrl.rollout.replay import EpisodeEvent, EpisodeLimits, EpisodeReplay
from jaxrl.types import Draw, Trajectory, Turn, shared_length

_INTERRUPT_SECONDS = 0.5
"""The longest wait for agents between two looks for a signal."""
_EXCHANGE_SECONDS = 0.005
"""How long an idle host waits for its own eager agents before it asks the other hosts."""
_CLOCK_SECONDS = 0.1
"""How often the clocks of silent agents are read, for their timeout."""


class _Message(NamedTuple):
    """An event on its way to all hosts. A new turn's prompt lacks what the turn before holds."""

    event: EpisodeEvent
    shared_tokens: int = 0


class AgentPool:
    """Gives agents their responses, and reports what they do next.

    An agent is *busy* from its start or its response until `listen` has reported its next event.
    All hosts agree on which are busy. If the pool is not `eager`, no clock has a say in that.
    """

    def __init__(
        self,
        *,
        agent: AgentRunner,
        rewards: OnDemandRewards,
        chat: ChatFormat,
        limits: EpisodeLimits,
        hosts: HostGroup,
        eager: bool,
    ) -> None:
        self._agent = agent
        self._rewards = rewards
        self._chat = chat
        self._limits = limits
        self._hosts = hosts
        self._eager = eager
        self._live: dict[int, EpisodeReplay | None] = {}
        """By sample index, with None for the agents of other hosts."""
        self._busy: dict[int, Trajectory] = {}
        self._silent: dict[int, EpisodeReplay] = {}
        """This host's busy agents that have not yet asked for a turn or ended."""
        self._stirred: queue.SimpleQueue[int] = queue.SimpleQueue()
        """Those that are worth a look, so that no look goes through all agents."""
        self._unsent: list[_Message] = []
        self._clocks_read_at = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def is_running(self, sample_index: int) -> bool:
        return sample_index in self._live

    def start(self, episode: Trajectory, draw: Draw) -> None:
        """Start an episode's agent. It first gets the responses that are on record."""
        index = episode.sample_index
        self._live[index] = None
        if self._hosts.owns(index):
            notify = functools.partial(self._stirred.put, index)
            score_text = functools.partial(
                self._rewards.score,
                draw=draw,
                sample_index=index,
                tokenizer=self._chat.tokenizer,
            )
            thread = EpisodeThread(self._agent, draw, index, score_text, notify)
            self._live[index] = EpisodeReplay(index, thread, TokenHistory(self._chat), self._limits)
        self.answer(episode)

    def answer(self, episode: Trajectory) -> None:
        """Let an agent go on from its episode's finished turns."""
        index = episode.sample_index
        self._busy[index] = episode
        replay = self._live[index]
        if replay:
            self._silent[index] = replay
            self._stirred.put(index)

    def listen(self, is_idle: bool) -> list[EpisodeEvent]:
        """The events that are due, in index order. Only with an idle sampler does it wait a moment.

        An eager pool reports each event at once. Otherwise all are due together, once the sampler
        is idle and every busy agent has had its say.
        """
        if not self._busy:
            return []
        shares_at_once = self._eager and self._hosts.count > 1
        patience = _EXCHANGE_SECONDS if shares_at_once else _INTERRUPT_SECONDS
        self._poll(patience if is_idle else 0)
        if self._eager:
            is_due = self._hosts.any(bool(self._unsent))
        else:
            is_due = is_idle and not self._hosts.any(bool(self._silent))
        if not is_due:
            return []
        messages = [message for own in self._hosts.all_gather(self._unsent) for message in own]
        self._unsent = []
        messages.sort(key=lambda message: message.event.sample_index)
        return [self._receive(message) for message in messages]

    def _poll(self, seconds: float) -> None:
        """Look at this host's agents, and wait up to `seconds` for events that could be due."""
        deadline = time.monotonic() + seconds
        self._look(self._stirred_agents(0))
        while self._silent and not (self._eager and self._unsent):
            left = deadline - time.monotonic()
            if left <= 0:
                return
            self._look(self._stirred_agents(min(left, _CLOCK_SECONDS)))

    def _stirred_agents(self, seconds: float) -> list[int]:
        """Those that have news within `seconds`, and now and then all the silent ones."""
        try:
            indices = [self._stirred.get(timeout=seconds)]
        except queue.Empty:
            indices = []
        indices += [self._stirred.get() for _ in range(self._stirred.qsize())]
        if time.monotonic() >= self._clocks_read_at + _CLOCK_SECONDS:
            self._clocks_read_at = time.monotonic()
            indices += self._silent
        return indices

    def _look(self, indices: Sequence[int]) -> None:
        for index in indices:
            if index not in self._silent:
                continue
            episode = self._busy[index]
            logprobs = episode.fields["sampled_logprobs"]
            event = self._silent[index].advance(episode.turns, logprobs, seconds=0)
            if event:
                del self._silent[index]
                self._unsent.append(_as_message(event, episode.turns))

    def _receive(self, message: _Message) -> EpisodeEvent:
        event = message.event
        turns = self._busy.pop(event.sample_index).turns
        if event.score:
            del self._live[event.sample_index]
        if event.opened is None:
            return event
        # The turns of an episode then also share their tokens' objects, which take most memory.
        prompt = _history(event, turns)[: message.shared_tokens] + event.opened.prompt_tokens
        return replace(event, opened=replace(event.opened, prompt_tokens=prompt))


def _as_message(event: EpisodeEvent, turns: Sequence[Turn]) -> _Message:
    if event.opened is None:
        return _Message(event)
    shared = shared_length(_history(event, turns), event.opened.prompt_tokens)
    shortened = replace(event.opened, prompt_tokens=event.opened.prompt_tokens[shared:])
    return _Message(replace(event, opened=shortened), shared_tokens=shared)


def _history(event: EpisodeEvent, turns: Sequence[Turn]) -> list[int]:
    """The tokens of the last turn that the event keeps."""
    return turns[event.kept_turns - 1].sequence if event.kept_turns else []
