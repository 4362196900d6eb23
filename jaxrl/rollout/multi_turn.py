"""The multi-turn rollout: each sample is an episode of a user's agent. Each host runs its share.

A round samples once every live episode has asked, ended or run out of time, and only in the order
of the sample indices. So no result depends on which agent was quicker.
"""

import functools
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.history import TokenHistory
from jaxrl.agents.runner import AgentRunner, EpisodeThread
from jaxrl.config.schema import RolloutConfig
from jaxrl.distributed.hosts import HostGroup
from jaxrl.rewards.on_demand import OnDemandRewards
from jaxrl.rollout.base import SampledRollout
from jaxrl.rollout.replay import EpisodeEvent, EpisodeLimits, EpisodeReplay
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import Output, Request, SamplingParams
from jaxrl.types import Draw, Group, Trajectory, Turn, all_trajectories, first_routes, shared_length

Episodes = dict[int, Trajectory]
"""By sample index."""

_POLL_SECONDS = 0.02
_INTERRUPT_SECONDS = 0.5
"""While it waits for agents, the rollout looks for a signal this often."""


class MultiTurnRollout(SampledRollout):
    """Runs agents, and samples the turns that they ask for.

    The agents of unfinished episodes live on in here from one collection to the next.
    """

    def __init__(
        self,
        *,
        sampler: Sampler,
        sampling: SamplingParams,
        group_size: int,
        hosts: HostGroup,
        chat: ChatFormat,
        agent: AgentRunner,
        rewards: OnDemandRewards,
        settings: RolloutConfig,
    ) -> None:
        super().__init__(sampler=sampler, sampling=sampling, group_size=group_size, hosts=hosts)
        chat.check_tool_format()
        self._chat = chat
        self._agent = agent
        self._rewards = rewards
        self._most_groups = settings.groups_at_once(group_size)
        self._limits = EpisodeLimits(
            max_turns=settings.max_turns,
            max_new_tokens=sampling.max_new_tokens,
            max_context_tokens=chat.context_tokens,
        )
        self._live: dict[int, EpisodeReplay | None] = {}
        """The episodes whose agents are running, with None for those of other hosts."""

    def complete(self, draws: Sequence[Draw]) -> list[Group]:
        """No more episodes run at once than the sampler has slots, or than training admits."""
        groups_per_replica = max(1, self._sampler.sizes.slots // self._group_size)
        at_once = min(self._sampler.replicas * groups_per_replica, self._most_groups)
        waiting = [Group(draw) for draw in reversed(draws)]
        running: list[Group] = []
        done: dict[int, Group] = {}
        while waiting or running:
            while waiting and len(running) < at_once:
                running.append(waiting.pop())
            groups = self.advance(running, self._limits.max_new_tokens)
            running = [group for group in groups if not group.finished]
            for group in groups:
                if group.finished:
                    episodes = tuple(episode.without_routes() for episode in group.trajectories)
                    done[group.draw.index] = Group(group.draw, episodes)
        return [done[draw.index] for draw in draws]

    def advance(self, groups: Sequence[Group], tokens: int) -> list[Group]:
        """Each open turn gains `tokens` tokens or ends, and then its agent has its say."""
        size = self._group_size
        draws = {index: group.draw for group in groups for index in group.draw.sample_indices(size)}
        episodes = {index: _unstarted(index) for index in draws}
        episodes |= {episode.sample_index: episode for episode in all_trajectories(groups)}
        episodes = self._wait_for_agents(episodes, self._start_agents(episodes, draws))

        requests = [
            self._request(episode, draws[index], tokens)
            for index, episode in episodes.items()
            if episode.turns and not episode.turns[-1].stop_reason
        ]
        answered = []
        for outputs in self._sampler.generate(requests):
            for output in outputs:
                index = output.sample_index
                episodes[index] = self._grown(episodes[index], output)
                if output.stop_reason:
                    answered.append(index)
            self._hosts.check_interrupt()
        episodes = self._wait_for_agents(episodes, sorted(answered))
        return [
            Group(group.draw, tuple(episodes[index] for index in group.draw.sample_indices(size)))
            for group in groups
        ]

    def _start_agents(self, episodes: Episodes, draws: dict[int, Draw]) -> list[int]:
        """Start the agents of new episodes, and after a resume those of the unfinished ones."""
        started = []
        for index, episode in episodes.items():
            if index in self._live or episode.stop_reason:
                continue
            started.append(index)
            self._live[index] = None
            if self._hosts.owns(index):
                prompt = draws[index].prompt
                score_text = functools.partial(
                    self._rewards.score,
                    prompt=prompt,
                    sample_index=index,
                    tokenizer=self._chat.tokenizer,
                )
                thread = EpisodeThread(self._agent, prompt.row, index, score_text)
                history = TokenHistory(self._chat)
                self._live[index] = EpisodeReplay(index, thread, history, self._limits)
        return started

    def _wait_for_agents(self, episodes: Episodes, indices: Collection[int]) -> Episodes:
        """Give these agents their responses, and note what each does next."""
        if not indices:
            return episodes
        replays = {index: self._live[index] for index in indices}
        busy = {index: replay for index, replay in replays.items() if replay}
        own_events: list[EpisodeEvent] = []
        with jax.profiler.TraceAnnotation("waiting for agents"):
            own_events += _poll(busy, episodes)
            while self._hosts.any(bool(busy)):
                self._hosts.check_interrupt()
                own_events += _poll(busy, episodes)
        episodes = dict(episodes)
        for index, event in self._hosts.gather_by_index(own_events, indices).items():
            episodes[index] = _after_event(episodes[index], event)
            if event.score:
                del self._live[index]
        return episodes

    def _request(self, episode: Trajectory, draw: Draw, tokens: int) -> Request:
        *earlier, turn = episode.turns
        inherited = _inherited_positions(episode.turns)
        routes = first_routes(episode.turns) if turn.tokens else first_routes(earlier, inherited)
        params = replace(
            self._sampling,
            max_new_tokens=self._limits.allowed_tokens(turn),
            stop_strings=turn.stop_strings,
        )
        return Request(
            sample_index=episode.sample_index,
            prompt=turn.prompt_tokens,
            params=params,
            reply=turn.tokens,
            routes=routes,
            budget=tokens,
            group=draw.index,
            turn=len(earlier),
            computed_before=inherited,
            keeps_pages=True,
        )

    def _grown(self, episode: Trajectory, output: Output) -> Trajectory:
        *earlier, turn = episode.turns
        tokens = turn.tokens + output.tokens.tolist()
        text = self._chat.tokenizer.completion(tokens) if output.stop_reason else ""
        turn = replace(
            turn,
            tokens=tokens,
            stop_reason=output.stop_reason,
            completion=text,
            routes=_own_routes(episode.turns, output.routes),
        )
        return replace(episode.extended(output.tokens, output.fields), turns=(*earlier, turn))


def _inherited_positions(turns: Sequence[Turn]) -> int:
    """How many of the last turn's first positions the turn before it has computed."""
    *earlier, turn = turns
    history = earlier[-1].sequence[:-1] if earlier else []
    return shared_length(history, turn.prompt_tokens[:-1])


def _own_routes(turns: Sequence[Turn], routes: np.ndarray | None) -> np.ndarray | None:
    """Of the routes of all the last turn's positions, those that no earlier turn holds.

    If each turn kept them all, an episode's memory would grow with the square of its turns.
    """
    if routes is None:
        return None
    is_history_known = all(turn.routes is not None for turn in turns[:-1])
    return routes[_inherited_positions(turns) :].copy() if is_history_known else routes


def _poll(busy: dict[int, EpisodeReplay], episodes: Episodes) -> list[EpisodeEvent]:
    """Look at the busy agents for a moment. Those that ask for a turn or end leave `busy`."""
    events = []
    deadline = time.monotonic() + _INTERRUPT_SECONDS
    seconds = 0.0
    while busy and time.monotonic() < deadline:
        for index, replay in list(busy.items()):
            episode = episodes[index]
            event = replay.advance(episode.turns, episode.fields["sampled_logprobs"], seconds)
            if event:
                events.append(event)
                del busy[index]
            seconds = 0.0  # Only the first agent of a sweep is waited for.
        seconds = _POLL_SECONDS
    return events


def _unstarted(sample_index: int) -> Trajectory:
    integers = np.zeros(0, np.int32)
    floats = np.zeros(0, np.float32)
    return Trajectory(
        sample_index=sample_index,
        tokens=integers,
        fields={"sampled_logprobs": floats, "entropies": floats, "policy_versions": integers},
        stop_reason=None,
        is_episode=True,
    )


def _after_event(episode: Trajectory, event: EpisodeEvent) -> Trajectory:
    turns: tuple[Turn, ...] = episode.turns[: event.kept_turns]
    episode = episode.truncated(sum(len(turn.tokens) for turn in turns))
    if event.score is None:
        return replace(episode, turns=(*turns, event.opened) if event.opened else turns)
    is_cut = event.hit_limit or any(turn.is_truncated for turn in turns)
    return replace(
        episode,
        turns=turns,
        stop_reason="length" if is_cut else "stop",
        completion=turns[-1].completion if turns else "",
        score=event.score,
    )
