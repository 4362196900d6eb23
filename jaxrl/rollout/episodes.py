"""Advance groups of episodes by a round. Each host runs its share of the agents.

A round samples once every live episode has asked, ended or run out of time, and only in the order
of the sample indices. So no result depends on which agent was quicker.
"""

import functools
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from jaxrl.agents.dialogue import ChatFormat, Dialogue
from jaxrl.agents.running import Agent, Running
from jaxrl.config.schema import RolloutConfig
from jaxrl.models.model import Weights
from jaxrl.parallel.gather import gather_by_index
from jaxrl.parallel.processes import anywhere
from jaxrl.records import Draw, Group, Response, Work
from jaxrl.rollout.conversation import Conversation, Move, allowed_tokens
from jaxrl.sampling.sampler import Decoding, Sampler
from jaxrl.sampling.turns import turn_request

Episodes = dict[int, Response]
_POLL_SECONDS, _PAUSE_SECONDS = 0.02, 0.5


@dataclass(frozen=True)
class EpisodeRoller:
    """Unfinished episodes live on in here from one collection to the next."""

    sampler: Sampler
    chat: ChatFormat
    agent: Agent
    limits: RolloutConfig
    pause: Callable[[], None]
    """Called often, on all hosts together. It may raise to abandon the work."""
    _live: dict[int, Conversation | None] = field(default_factory=dict)
    """None for those of other hosts."""

    def rounds(self, weights: Weights, version: int, tokens: int) -> "EpisodeRounds":
        return EpisodeRounds(self, weights, version, tokens)

    def roll(self, weights: Weights, version: int, draws: Sequence[Draw]) -> list[Group]:
        """One finished group for each draw, in order.

        No more episodes run at once than have slots, or than training admits.
        """
        sizes, replicas = self.sampler.sizes, self.sampler.programs.mesh.shape["replica"]
        at_once = replicas * max(1, sizes.slots // sizes.seats)
        at_once = min(at_once, self.limits.groups_at_once(sizes.seats))
        rounds = self.rounds(weights, version, self.limits.max_new_tokens)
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
            for index in group.draw.sample_indices(self.sampler.sizes.seats):
                if index not in self._live and not episodes[index].stop_reason:
                    self._live[index] = None
                    started.append(index)
                    if index % jax.process_count() == jax.process_index():
                        running = Running(self.agent, group.draw.prompt.row, index)
                        dialogue = Dialogue(self.chat)
                        self._live[index] = Conversation(index, running, dialogue, self.limits)
        return self.settle(episodes, started)

    def settle(self, episodes: Episodes, indices: Collection[int]) -> Episodes:
        """Give these agents their replies, and note what each does next."""
        if not indices:
            return episodes
        busy = {index: here for index in indices if (here := self._live[index])}
        moves: list[Move] = []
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
    """The rounds of one collection. The caches are made for the first, and go with this object."""

    def __init__(self, roller: EpisodeRoller, weights: Weights, version: int, tokens: int) -> None:
        self._roller, self._tokens = roller, tokens
        self._decoding = functools.cache(lambda: Decoding(roller.sampler, weights, version))
        self.work = Work()

    def __call__(self, groups: Sequence[Group]) -> list[Group]:
        """Each open turn gains a round's tokens or ends, and then its agent has its say."""
        roller, sizes, work = self._roller, self._roller.sampler.sizes, self.work
        members = [group.draw.sample_indices(sizes.seats) for group in groups]
        episodes = {r.sample_index: r for group in groups for r in group.responses}
        episodes |= {i: _unstarted(i) for ids in members for i in ids if i not in episodes}
        episodes = roller.start(groups, episodes)

        allowed, requests = functools.partial(allowed_tokens, roller.limits), []
        for group, ids in zip(groups, members, strict=True):
            if request := turn_request({i: episodes[i].turns for i in ids}, sizes, allowed):
                requests.append(request)
                work.prefilled_tokens += 0 if group.responses else len(request.tokens) - 1
                work.prefilled_tokens += sum(
                    max(0, call.start - call.unchanged) for call in request.calls.values()
                )
        gains: list[Response] = []
        for new in self._decoding().round(requests, self._tokens):
            gains += new
            roller.pause()
        table = gather_by_index(gains, (i for request in requests for i in request.sample_indices))
        work.decoded_tokens += sum(len(gain.tokens) for gain in table.values())
        work.new_tokens, work.decode_steps = work.decoded_tokens, self._decoding().steps

        episodes |= {index: self._grown(episodes[index], gain) for index, gain in table.items()}
        episodes = roller.settle(episodes, [i for i, gain in table.items() if gain.stop_reason])
        pairs = zip(groups, members, strict=True)
        return [Group(group.draw, tuple(episodes[i] for i in ids)) for group, ids in pairs]

    def _grown(self, episode: Response, gain: Response) -> Response:
        *earlier, turn = episode.turns
        tokens = turn.tokens + gain.tokens.tolist()
        text = self._roller.chat.tokenizer.completion(tokens) if gain.stop_reason else ""
        turn = replace(turn, tokens=tokens, stop_reason=gain.stop_reason, completion=text)
        arrays = map(np.concatenate, zip(episode.arrays, gain.arrays, strict=True))
        return replace(episode.with_arrays(arrays), turns=(*earlier, turn))


def _unstarted(sample_index: int) -> Response:
    ints, floats = np.zeros(0, np.int32), np.zeros(0, np.float32)
    return Response(sample_index, ints, floats, floats, ints, None, is_episode=True)


def _moved(episode: Response, move: Move) -> Response:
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
