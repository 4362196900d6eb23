"""The single-turn rollout: one response for each sample. Each host scores its share of them."""

from collections.abc import Sequence
from dataclasses import replace

from jaxrl.distributed.hosts import HostGroup
from jaxrl.rollout.base import SampledRollout, Scorer
from jaxrl.rollout.scoring import RoundScoring
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import Output, Request, SamplingParams
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import Draw, Group, Trajectory, all_trajectories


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
        groups = [Group(draw) for draw in draws]
        return self.advance(groups, self._sampling.max_new_tokens, keeps_routes=False)

    def advance(
        self, groups: Sequence[Group], tokens: int, *, keeps_routes: bool = True
    ) -> list[Group]:
        size = self.group_size
        draws = {index: group.draw for group in groups for index in group.draw.sample_indices(size)}
        samples = {sample.sample_index: sample for sample in all_trajectories(groups)}
        requests = [
            Request(
                sample_index=index,
                prompt=draw.prompt.tokens,
                params=self._sampling,
                reply=samples[index].tokens.tolist() if index in samples else (),
                routes=samples[index].routes if index in samples else None,
                budget=tokens,
                group=draw.index,
            )
            for index, draw in draws.items()
            if index not in samples or not samples[index].stop_reason
        ]
        scoring = RoundScoring(draws, size, self._tokenizer, self._scorer, self._hosts)
        scoring.resume(samples.values())
        for outputs in self._sampler.generate(requests):
            grown = [_grown(samples.get(output.sample_index), output) for output in outputs]
            if not keeps_routes:
                grown = [sample.without_routes() for sample in grown]
            samples |= {sample.sample_index: sample for sample in grown}
            scoring.start(grown)
            self._hosts.check_interrupt()
        with self._waiting_for("rewards"):
            all_scored = scoring.finish()
        for index, scored in all_scored.items():
            samples[index] = replace(
                samples[index], completion=scored.completion, score=scored.score
            )
        return [
            Group(group.draw, tuple(samples[index] for index in group.draw.sample_indices(size)))
            for group in groups
        ]


def _grown(before: Trajectory | None, output: Output) -> Trajectory:
    """A trajectory with the tokens that it has gained. `before` is None in its first round."""
    if before is None:
        return Trajectory(
            sample_index=output.sample_index,
            tokens=output.tokens,
            fields=output.fields,
            stop_reason=output.stop_reason,
            routes=output.routes,
        )
    grown = before.extended(output.tokens, output.fields)
    return replace(grown, stop_reason=output.stop_reason, completion="", routes=output.routes)
