"""The multi-turn rollout: each sample is an episode of a user's agent.

A round gives each episode a budget of tokens, which it spends across its turns. By default the
turns go in *lockstep*: the sampler takes the next ones once it is idle and every agent has asked,
ended or run out of time. So no result depends on which agent was quicker. With
`rollout.eager_turns`, it takes each turn as soon as the agent asks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.runner import AgentRunner
from jaxrl.config.schema import RolloutConfig
from jaxrl.distributed.hosts import HostGroup
from jaxrl.models.network import Params
from jaxrl.rewards.on_demand import OnDemandRewards
from jaxrl.rollout.agent_pool import AgentPool
from jaxrl.rollout.base import SampledRollout
from jaxrl.rollout.replay import EpisodeEvent, EpisodeLimits
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import Output, Request, SamplingParams
from jaxrl.types import Draw, Group, Trajectory, Turn, first_routes, shared_length


@dataclass
class _Progress:
    """Where the unfinished groups of one collection stand. Episodes go by their sample index."""

    episodes: dict[int, Trajectory] = field(default_factory=dict)
    budgets: dict[int, int] = field(default_factory=dict)
    """The tokens that each episode has left from the rounds so far."""
    asking: set[int] = field(default_factory=set)
    """The episodes with an open turn and some budget, which the sampler has yet to get."""
    paused: set[int] = field(default_factory=set)
    """Those with an open turn and no budget."""
    replaying: set[int] = field(default_factory=set)
    """Those whose agents were started again, and may yet depart from the record."""
    undecided: set[int] = field(default_factory=set)
    """The draw indices of the groups that have not finished, and still may in this round."""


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
        self._eager = settings.eager_turns
        self._most_groups = settings.groups_at_once(group_size)
        self._limits = EpisodeLimits(
            max_turns=settings.max_turns,
            max_new_tokens=sampling.max_new_tokens,
            max_context_tokens=chat.context_tokens,
        )
        self._agents = AgentPool(
            agent=agent,
            rewards=rewards,
            chat=chat,
            limits=self._limits,
            hosts=hosts,
            eager=self._eager,
        )
        self._progress = _Progress()

    def set_params(self, params: Params, version: int) -> None:
        super().set_params(params, version)
        self._progress = _Progress()

    def complete(self, draws: Sequence[Draw]) -> list[Group]:
        """No more episodes run at once than training admits, or in lockstep than have a slot."""
        at_once = self._most_groups
        if not self._eager:
            groups_per_replica = max(1, self._sampler.sizes.slots // self.group_size)
            at_once = min(at_once, self._sampler.replicas * groups_per_replica)
        whole_episode = self._limits.max_turns * self._limits.max_new_tokens
        undecided = self._progress.undecided
        waiting = list(reversed(draws))
        running: dict[int, Draw] = {}
        done: dict[int, Group] = {}
        while waiting or running:
            while waiting and len(running) < at_once:
                draw = waiting.pop()
                running[draw.index] = draw
                self._enter_round(Group(draw), whole_episode)
            self._run_until(lambda: len(undecided) < len(running))
            for index in running.keys() - undecided:
                group = self._take_group(running.pop(index))
                episodes = tuple(episode.without_routes() for episode in group.trajectories)
                done[index] = Group(group.draw, episodes)
        return [done[draw.index] for draw in draws]

    def advance(self, groups: Sequence[Group], tokens: int) -> list[Group]:
        """Each episode's budget grows by `tokens`. An agent has its say after every turn.

        Once an episode has used up its budget, its group cannot finish in this round. So the round
        does not wait for that group's other episodes, which keep their budgets for later.
        """
        progress = self._progress
        progress.asking |= progress.paused
        progress.paused.clear()
        for group in groups:
            self._enter_round(group, tokens)
        self._run_until(lambda: not (progress.undecided or progress.replaying))
        return [self._take_group(group.draw) for group in groups]

    def catch_up(self, groups: Sequence[Group]) -> list[Group]:
        progress = self._progress
        if not progress.episodes:
            return list(groups)
        self._run_until(lambda: self._is_quiet and not progress.asking)
        return [self._take_group(group.draw) for group in groups]

    @property
    def _is_quiet(self) -> bool:
        return not (self._agents.is_busy or self._sampler.has_work)

    def _enter_round(self, group: Group, tokens: int) -> None:
        """Add to the budgets of a group's episodes, and start the agents that are not running."""
        progress = self._progress
        progress.undecided.add(group.draw.index)
        recorded = {episode.sample_index: episode for episode in group.trajectories}
        for index in group.draw.sample_indices(self.group_size):
            progress.budgets[index] = progress.budgets.get(index, 0) + tokens
            if index in progress.episodes:
                continue
            episode = recorded.get(index) or _unstarted(index)
            progress.episodes[index] = episode
            if self._agents.is_running(index):
                progress.asking.add(index)
            elif not episode.stop_reason:
                self._agents.start(episode, group.draw)
                if episode.turns:
                    progress.replaying.add(index)

    def _take_group(self, draw: Draw) -> Group:
        """A group as it stands. If it is finished, it leaves the rollout."""
        progress = self._progress
        indices = draw.sample_indices(self.group_size)
        group = Group(draw, tuple(progress.episodes[index] for index in indices))
        for index in indices if group.finished else ():
            del progress.episodes[index]
            del progress.budgets[index]
        return group

    def _run_until(self, is_done: Callable[[], bool]) -> None:
        """Pass turns between the agents and the sampler. In lockstep, stop only when both rest."""
        asking = self._progress.asking
        while not (is_done() and (self._eager or self._is_quiet)):
            if asking and (self._eager or self._is_quiet):
                self._sampler.submit([self._request(index) for index in sorted(asking)])
                asking.clear()
            if self._sampler.has_work:
                for output in self._sampler.step():
                    self._note_output(output)
                events = self._agents.listen(is_idle=False)
            else:
                with self._waiting_for("agents"):
                    events = self._agents.listen(is_idle=True)
            for event in events:
                self._note_event(event)
            self._hosts.check_interrupt()

    def _note_output(self, output: Output) -> None:
        progress = self._progress
        index = output.sample_index
        progress.episodes[index] = self._grown(progress.episodes[index], output)
        progress.budgets[index] -= len(output.tokens)
        if output.stop_reason:
            self._agents.answer(progress.episodes[index])
        else:
            self._note_open_turn(index)

    def _note_event(self, event: EpisodeEvent) -> None:
        progress = self._progress
        index = event.sample_index
        progress.episodes[index] = _after_event(progress.episodes[index], event)
        progress.replaying.discard(index)
        if event.score is None:
            self._note_open_turn(index)
            return
        first = index - index % self.group_size
        members = range(first, first + self.group_size)
        if all(progress.episodes[member].stop_reason for member in members):
            progress.undecided.discard(index // self.group_size)
            self._sampler.forget(index // self.group_size)

    def _note_open_turn(self, index: int) -> None:
        progress = self._progress
        if progress.budgets[index]:
            progress.asking.add(index)
        else:
            progress.paused.add(index)
            progress.undecided.discard(index // self.group_size)

    def _request(self, index: int) -> Request:
        episode = self._progress.episodes[index]
        *earlier, turn = episode.turns
        inherited = _inherited_positions(episode.turns)
        routes = first_routes(episode.turns) if turn.tokens else first_routes(earlier, inherited)
        params = replace(
            self._sampling,
            max_new_tokens=self._limits.allowed_tokens(turn),
            stop_strings=turn.stop_strings,
        )
        return Request(
            sample_index=index,
            prompt=turn.prompt_tokens,
            params=params,
            reply=turn.tokens,
            routes=routes,
            budget=self._progress.budgets[index],
            group=index // self.group_size,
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
