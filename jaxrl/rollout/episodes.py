"""Advance groups of episodes by a round. Each host runs its share of the agents.

A round samples once every live episode has asked, ended or run out of time, and only in the order
of the sample indices. So no result depends on which agent was quicker.
"""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from jaxrl.agents.history import ChatFormat, TokenHistory
from jaxrl.agents.runner import AgentRunner, EpisodeThread
from jaxrl.config.schema import RolloutConfig
from jaxrl.distributed.gather import gather_by_index
from jaxrl.distributed.processes import anywhere
from jaxrl.rollout.replay import EpisodeEvent, EpisodeReplay, allowed_tokens
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import Request, SamplingParams
from jaxrl.types import Draw, Group, Trajectory, Turn, Work, shared_length

Episodes = dict[int, Trajectory]
_POLL_SECONDS, _PAUSE_SECONDS = 0.02, 0.5


@dataclass(frozen=True)
class EpisodeRoller:
    """Unfinished episodes live on in here from one collection to the next."""

    sampler: Sampler
    params: SamplingParams
    group_size: int
    chat: ChatFormat
    agent: AgentRunner
    limits: RolloutConfig
    pause: Callable[[], None]
    """Called often, on all hosts together. It may raise to abandon the work."""
    _live: dict[int, EpisodeReplay | None] = field(default_factory=dict)
    """None for those of other hosts."""

    def rounds(self, tokens: int) -> "EpisodeRounds":
        return EpisodeRounds(self, tokens)

    def roll(self, draws: Sequence[Draw]) -> list[Group]:
        """One finished group for each draw, in order.

        No more episodes run at once than have slots, or than training admits.
        """
        at_once = self.sampler.replicas * max(1, self.sampler.sizes.slots // self.group_size)
        at_once = min(at_once, self.limits.groups_at_once(self.group_size))
        rounds = self.rounds(self.limits.max_new_tokens)
        waiting = [Group(draw, ()) for draw in reversed(draws)]
        running: list[Group] = []
        done: dict[int, Group] = {}
        while waiting or running:
            running += [waiting.pop() for _ in range(min(len(waiting), at_once - len(running)))]
            groups = rounds(running)
            running = [group for group in groups if not group.finished]
            done |= {group.draw.index: group for group in groups if group.finished}
        return [done[draw.index] for draw in draws]

    def start(self, groups: Sequence[Group], episodes: Episodes) -> Episodes:
        """Start the agents that are not running: new ones, and after a resume the unfinished."""
        started = []
        for group in groups:
            for index in group.draw.sample_indices(self.group_size):
                if index not in self._live and not episodes[index].stop_reason:
                    self._live[index] = None
                    started.append(index)
                    if index % jax.process_count() == jax.process_index():
                        running = EpisodeThread(self.agent, group.draw.prompt.row, index)
                        dialogue = TokenHistory(self.chat)
                        self._live[index] = EpisodeReplay(index, running, dialogue, self.limits)
        return self.settle(episodes, started)

    def settle(self, episodes: Episodes, indices: Collection[int]) -> Episodes:
        """Give these agents their replies, and note what each does next."""
        if not indices:
            return episodes
        busy = {index: here for index in indices if (here := self._live[index])}
        moves: list[EpisodeEvent] = []
        with jax.profiler.TraceAnnotation("waiting for agents"):
            while True:
                until, wait = time.monotonic() + _PAUSE_SECONDS, 0.0
                while busy and time.monotonic() < until:
                    for index, conversation in list(busy.items()):
                        if move := conversation.advance(episodes[index].turns, wait):
                            moves.append(move)
                            del busy[index]
                        wait = 0.0
                    wait = _POLL_SECONDS
                if not anywhere(bool(busy)):
                    break
                self.pause()
        table = gather_by_index(moves, indices)
        for index in (index for index, move in table.items() if move.score):
            del self._live[index]
        return episodes | {index: _moved(episodes[index], move) for index, move in table.items()}


class EpisodeRounds:
    """The rounds of one collection. The sampler must have its weights."""

    def __init__(self, roller: EpisodeRoller, tokens: int) -> None:
        self._roller = roller
        self._tokens = tokens

    @property
    def work(self) -> Work:
        counts = self._roller.sampler.counts
        return Work(new_tokens=counts.decoded_tokens, sampler=counts)

    def __call__(self, groups: Sequence[Group]) -> list[Group]:
        """Each open turn gains a round's tokens or ends, and then its agent has its say."""
        roller = self._roller
        members = {g.draw.index: g.draw.sample_indices(roller.group_size) for g in groups}
        episodes = {r.sample_index: r for group in groups for r in group.trajectories}
        episodes |= {i: _unstarted(i) for ids in members.values() for i in ids if i not in episodes}
        episodes = roller.start(groups, episodes)

        requests = [
            self._request(index, group, turns)
            for group, indices in members.items()
            for index in indices
            if (turns := episodes[index].turns) and not turns[-1].stop_reason
        ]
        answered = []
        for outputs in roller.sampler.generate(requests):
            for output in outputs:
                index = output.sample_index
                episodes[index] = self._grown(episodes[index], output.as_response())
                if output.stop_reason:
                    answered.append(index)
            roller.pause()
        episodes = roller.settle(episodes, sorted(answered))
        return [Group(g.draw, tuple(episodes[i] for i in members[g.draw.index])) for g in groups]

    def _request(self, index: int, group: int, turns: Sequence[Turn]) -> Request:
        *earlier, turn = turns
        limit = allowed_tokens(self._roller.limits, turn)
        history = earlier[-1].sequence[:-1] if earlier else []
        return Request(
            sample_index=index,
            prompt=turn.prompt_tokens,
            params=replace(self._roller.params, max_new_tokens=limit),
            reply=turn.tokens,
            budget=self._tokens,
            group=group,
            turn=len(earlier),
            computed_before=shared_length(history, turn.prompt_tokens[:-1]),
            keeps_pages=True,
        )

    def _grown(self, episode: Trajectory, gain: Trajectory) -> Trajectory:
        *earlier, turn = episode.turns
        tokens = turn.tokens + gain.tokens.tolist()
        text = self._roller.chat.tokenizer.completion(tokens) if gain.stop_reason else ""
        turn = replace(turn, tokens=tokens, stop_reason=gain.stop_reason, completion=text)
        arrays = map(np.concatenate, zip(episode.arrays, gain.arrays, strict=True))
        return replace(episode.with_arrays(arrays), turns=(*earlier, turn))


def _unstarted(sample_index: int) -> Trajectory:
    ints, floats = np.zeros(0, np.int32), np.zeros(0, np.float32)
    return Trajectory(sample_index, ints, floats, floats, ints, None, is_episode=True)


def _moved(episode: Trajectory, move: EpisodeEvent) -> Trajectory:
    turns = episode.turns[: move.kept_turns]
    if (length := sum(len(turn.tokens) for turn in turns)) < len(episode.tokens):
        episode = episode.with_arrays(x[:length] for x in episode.arrays)
    if move.score is None:
        return replace(episode, turns=(*turns, move.opened) if move.opened else turns)
    is_cut = move.hit_limit or any(turn.stop_reason == "length" for turn in turns)
    return replace(
        episode,
        turns=turns,
        stop_reason="length" if is_cut else "stop",
        completion=turns[-1].completion if turns else "",
        score=move.score,
    )
