"""Advance groups by a round. All hosts get all samples, and each scores its share."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxrl.distributed.gather import gather_by_index
from jaxrl.distributed.processes import anywhere
from jaxrl.rewards.pool import RewardPool
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import Request, SamplingParams
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import NOT_YET_SCORED, Draw, Group, Score, Trajectory, Work


@dataclass(frozen=True)
class Roller:
    sampler: Sampler
    params: SamplingParams
    group_size: int
    tokenizer: Tokenizer
    rewards: RewardPool | None
    pause: Callable[[], None] = lambda: None
    """Called often, on all hosts together. It may raise to abandon the work."""

    def rounds(self, tokens: int) -> "Rounds":
        return Rounds(self, tokens)

    def roll(self, draws: Sequence[Draw]) -> list[Group]:
        """One finished group for each draw, in order."""
        return self.rounds(self.params.max_new_tokens)([Group(draw, ()) for draw in draws])


class _Verdict(NamedTuple):
    """What the host that scored a sample tells the others."""

    sample_index: int
    completion: str
    score: Score


class Rounds:
    """The rounds of one collection. The sampler must have its weights."""

    def __init__(self, roller: Roller, tokens: int) -> None:
        self._roller = roller
        self._tokens = tokens

    @property
    def work(self) -> Work:
        counts = self._roller.sampler.counts
        return Work(new_tokens=counts.decoded_tokens, sampler=counts)

    def __call__(self, groups: Sequence[Group]) -> list[Group]:
        """Each sample gains a round's tokens or stops. Scoring overlaps with decoding."""
        roller = self._roller
        draws = {i: g.draw for g in groups for i in g.draw.sample_indices(roller.group_size)}
        responses = {r.sample_index: r for group in groups for r in group.trajectories}
        requests = [
            Request(
                sample_index=index,
                prompt=draw.prompt.tokens,
                params=roller.params,
                reply=responses[index].tokens.tolist() if index in responses else (),
                budget=self._tokens,
                group=draw.index,
            )
            for index, draw in draws.items()
            if index not in responses or not responses[index].stop_reason
        ]
        finished: list[int] = []
        completions: dict[int, str] = {}
        scoring: list[Future[dict[int, Score]]] = []

        def score(new: Sequence[Trajectory]) -> None:
            samples = []
            for response in new:
                index = response.sample_index
                finished.append(index)
                if index % jax.process_count() == jax.process_index():
                    completions[index] = roller.tokenizer.completion(response.tokens.tolist())
                    with_text = replace(response, completion=completions[index])
                    samples.append(with_text.as_sample(draws[index].prompt))
            if roller.rewards:
                scoring.extend(roller.rewards.submit(samples))

        if roller.rewards:  # A resume with other rewards leaves finished samples unscored.
            score([r for r in responses.values() if r.stop_reason and r.score == NOT_YET_SCORED])
        for outputs in roller.sampler.generate(requests):
            grown = [_joined(responses.get(o.sample_index), o.as_response()) for o in outputs]
            responses |= {response.sample_index: response for response in grown}
            score([response for response in grown if response.stop_reason])
            roller.pause()
        with jax.profiler.TraceAnnotation("waiting for rewards"):
            while anywhere(bool(wait(scoring, timeout=1).not_done)):
                roller.pause()

        scores = {index: score for future in scoring for index, score in future.result().items()}
        own = [_Verdict(i, text, scores.get(i, NOT_YET_SCORED)) for i, text in completions.items()]
        for index, verdict in gather_by_index(own, finished).items():
            responses[index] = replace(
                responses[index], completion=verdict.completion, score=verdict.score
            )
        return [
            Group(g.draw, tuple(responses[i] for i in g.draw.sample_indices(roller.group_size)))
            for g in groups
        ]


def _joined(before: Trajectory | None, gain: Trajectory) -> Trajectory:
    if before is None:
        return gain
    arrays = map(np.concatenate, zip(before.arrays, gain.arrays, strict=True))
    return gain.with_arrays(arrays)


class Demonstrations:
    """What supervised training has in place of `Rounds`: each response is in its row."""

    def __init__(self, version: int) -> None:
        self._version, self.work = version, Work()

    def __call__(self, groups: Sequence[Group]) -> list[Group]:
        return [Group(group.draw, (self._response(group.draw),)) for group in groups]

    def _response(self, draw: Draw) -> Trajectory:
        turns, text = draw.prompt.turns, draw.prompt.answer or ""
        tokens = np.concatenate([turn.tokens for turn in turns], dtype=np.int32)
        self.work.new_tokens += len(tokens)
        zeros, versions = np.zeros(len(tokens), np.float32), np.full_like(tokens, self._version)
        return Trajectory(draw.index, tokens, zeros, zeros, versions, "stop", text, turns=turns)
