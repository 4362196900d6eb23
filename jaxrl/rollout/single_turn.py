"""The single-turn rollout: one response for each sample. Each host scores its share of them."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import NamedTuple

import jax

from jaxrl.distributed.hosts import HostGroup
from jaxrl.rollout.base import SampledRollout, Scorer
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import Output, Request, SamplingParams
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import NOT_YET_SCORED, Draw, Group, Score, Trajectory, all_trajectories


class SingleTurnRollout(SampledRollout):
    """Samples responses to the rows' prompts, and scores each as soon as it is finished."""

    def __init__(
        self,
        *,
        sampler: Sampler,
        sampling: SamplingParams,
        group_size: int,
        hosts: HostGroup,
        tokenizer: Tokenizer,
        scorer: Scorer | None,
    ) -> None:
        super().__init__(sampler=sampler, sampling=sampling, group_size=group_size, hosts=hosts)
        self._tokenizer = tokenizer
        self._scorer = scorer

    def complete(self, draws: Sequence[Draw]) -> list[Group]:
        return self.advance([Group(draw) for draw in draws], self._sampling.max_new_tokens)

    def advance(self, groups: Sequence[Group], tokens: int) -> list[Group]:
        size = self._group_size
        draws = {index: group.draw for group in groups for index in group.draw.sample_indices(size)}
        samples = {sample.sample_index: sample for sample in all_trajectories(groups)}
        requests = [
            Request(
                sample_index=index,
                prompt=draw.prompt.tokens,
                params=self._sampling,
                reply=samples[index].tokens.tolist() if index in samples else (),
                budget=tokens,
                group=draw.index,
            )
            for index, draw in draws.items()
            if index not in samples or not samples[index].stop_reason
        ]
        scoring = _Scoring(draws, self._tokenizer, self._scorer, self._hosts)
        if self._scorer:  # A resume with other rewards leaves finished samples unscored.
            scoring.start(sample for sample in samples.values() if sample.score == NOT_YET_SCORED)
        for outputs in self._sampler.generate(requests):
            grown = [_grown(samples.get(output.sample_index), output) for output in outputs]
            samples |= {sample.sample_index: sample for sample in grown}
            scoring.start(grown)
            self._hosts.check_interrupt()
        for index, scored in scoring.finish().items():
            samples[index] = replace(
                samples[index], completion=scored.completion, score=scored.score
            )
        return [
            Group(group.draw, tuple(samples[index] for index in group.draw.sample_indices(size)))
            for group in groups
        ]


class _Scored(NamedTuple):
    """What the host that scored a sample tells the others."""

    sample_index: int
    completion: str
    score: Score


class _Scoring:
    """The scoring of one round."""

    def __init__(
        self, draws: dict[int, Draw], tokenizer: Tokenizer, scorer: Scorer | None, hosts: HostGroup
    ) -> None:
        """`draws` has each sample's draw, by sample index."""
        self._draws = draws
        self._tokenizer = tokenizer
        self._scorer = scorer
        self._hosts = hosts
        self._finished: list[int] = []
        self._own_completions: dict[int, str] = {}
        self._futures: list[Future[dict[int, Score]]] = []

    def start(self, trajectories: Iterable[Trajectory]) -> None:
        """Start to score those that are finished and are this host's."""
        samples = []
        for trajectory in trajectories:
            index = trajectory.sample_index
            if not trajectory.stop_reason:
                continue
            self._finished.append(index)
            if self._hosts.owns(index):
                completion = self._tokenizer.completion(trajectory.tokens.tolist())
                self._own_completions[index] = completion
                with_text = replace(trajectory, completion=completion)
                samples.append(with_text.as_sample(self._draws[index].prompt))
        if self._scorer:
            self._futures += self._scorer.submit(samples)

    def finish(self) -> dict[int, _Scored]:
        """Wait for the rewards of all hosts, and return them by sample index."""
        with jax.profiler.TraceAnnotation("waiting for rewards"):
            while self._hosts.any(bool(wait(self._futures, timeout=1).not_done)):
                self._hosts.check_interrupt()
        scores: dict[int, Score] = {}
        for future in self._futures:
            scores |= future.result()
        own = [
            _Scored(sample_index=index, completion=text, score=scores.get(index, NOT_YET_SCORED))
            for index, text in self._own_completions.items()
        ]
        return self._hosts.gather_by_index(own, self._finished)


def _grown(before: Trajectory | None, output: Output) -> Trajectory:
    """A trajectory with the tokens that it has gained. `before` is None in its first round."""
    if before is None:
        return Trajectory(
            sample_index=output.sample_index,
            tokens=output.tokens,
            fields=output.fields,
            stop_reason=output.stop_reason,
        )
    grown = before.extended(output.tokens, output.fields)
    return replace(grown, stop_reason=output.stop_reason, completion="")
