"""Advance groups by a round. Each host samples and scores its share; then all have all."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxrl.models.model import Weights
from jaxrl.parallel.gather import gather_by_index
from jaxrl.parallel.processes import anywhere
from jaxrl.records import NOT_YET_SCORED, Draw, Group, Response, Score, Work
from jaxrl.rewards.pool import RewardPool
from jaxrl.sampling.sampler import Decoding, Sampler
from jaxrl.sampling.scheduler import Request
from jaxrl.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Roller:
    sampler: Sampler
    tokenizer: Tokenizer
    rewards: RewardPool | None
    pause: Callable[[], None] = lambda: None
    """Called often, on all hosts together. It may raise to abandon the work."""

    def rounds(self, weights: Weights, version: int, tokens: int) -> "Rounds":
        return Rounds(self, weights, version, tokens)

    def roll(self, weights: Weights, version: int, draws: Sequence[Draw]) -> list[Group]:
        """One finished group for each draw, in order."""
        rounds = self.rounds(weights, version, self.sampler.sizes.max_new_tokens)
        return rounds([Group(draw, ()) for draw in draws])


class Rounds:
    """The rounds of one collection. The caches are made for the first, and go with this object."""

    def __init__(self, roller: Roller, weights: Weights, version: int, tokens: int) -> None:
        self._roller, self._tokens = roller, tokens
        self._decoding = functools.cache(lambda: Decoding(roller.sampler, weights, version))
        self.work = Work()

    def __call__(self, groups: Sequence[Group]) -> list[Group]:
        """Each sample gains a round's tokens or stops. Scoring overlaps with decoding."""
        size = self._roller.sampler.sizes.seats
        prompts = {i: g.draw.prompt for g in groups for i in g.draw.sample_indices(size)}
        before = {r.sample_index: r for group in groups for r in group.responses}
        wanted = {i for i in prompts if i not in before or not before[i].stop_reason}
        requests = [
            Request(g.draw.prompt.tokens, ids, {i: before[i].tokens for i in ids if i in before})
            for g in groups
            if (ids := [i for i in g.draw.sample_indices(size) if i in wanted])
        ]
        gains: list[Response] = []
        scoring: list[Future[dict[int, Score]]] = []

        def take(new: Sequence[Response]) -> None:
            samples = []
            for gain in new:
                if gain.stop_reason:
                    whole = _joined(before.get(gain.sample_index), gain)
                    text = self._roller.tokenizer.completion(whole.tokens.tolist())
                    gain, whole = replace(gain, completion=text), replace(whole, completion=text)
                    samples.append(whole.as_sample(prompts[gain.sample_index]))
                gains.append(gain)
            if self._roller.rewards:
                scoring.extend(self._roller.rewards.submit(samples))

        # A resume with other rewards leaves finished samples to be scored again.
        again = [r for r in before.values() if r.stop_reason and r.score == NOT_YET_SCORED]
        again = again if self._roller.rewards else []
        take([_no_gain(r) for r in again[jax.process_index() :: jax.process_count()]])
        for new in self._decoding().round(requests, self._tokens):
            take(new)
            self._roller.pause()
        with jax.profiler.TraceAnnotation("waiting for rewards"):
            while anywhere(bool(wait(scoring, timeout=1).not_done)):
                self._roller.pause()

        scores = {index: score for future in scoring for index, score in future.result().items()}
        scored = [replace(r, score=scores.get(r.sample_index, NOT_YET_SCORED)) for r in gains]
        table = gather_by_index(scored, [*wanted, *(r.sample_index for r in again)])
        work, new_groups = self.work, (group for group in groups if not group.responses)
        work.prefilled_tokens += sum(len(group.draw.prompt.tokens) - 1 for group in new_groups)
        work.decoded_tokens += sum(len(gain.tokens) for gain in table.values())
        work.new_tokens, work.decode_steps = work.decoded_tokens, self._decoding().steps
        now = before | {index: _joined(before.get(index), gain) for index, gain in table.items()}
        return [Group(g.draw, tuple(now[i] for i in g.draw.sample_indices(size))) for g in groups]


def _joined(before: Response | None, gain: Response) -> Response:
    if before is None:
        return gain
    arrays = map(np.concatenate, zip(before.arrays, gain.arrays, strict=True))
    return gain.with_arrays(arrays)


def _no_gain(response: Response) -> Response:
    return response.with_arrays(x[:0] for x in response.arrays)


class Demonstrations:
    """What supervised training has in place of `Rounds`: each response is in its row."""

    def __init__(self, version: int) -> None:
        self._version, self.work = version, Work()

    def __call__(self, groups: Sequence[Group]) -> list[Group]:
        return [Group(group.draw, (self._response(group.draw),)) for group in groups]

    def _response(self, draw: Draw) -> Response:
        turns, text = draw.prompt.turns, draw.prompt.answer or ""
        tokens = np.concatenate([turn.tokens for turn in turns], dtype=np.int32)
        self.work.new_tokens += len(tokens)
        zeros, versions = np.zeros(len(tokens), np.float32), np.full_like(tokens, self._version)
        return Response(draw.index, tokens, zeros, zeros, versions, "stop", text, turns=turns)
