"""The scoring of one round: which host scores a sample, when, and which texts rewards get."""

import collections
from collections.abc import Iterable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import NamedTuple

from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import RunError, SharedRunError
from jaxrl.rollout.base import Scorer
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import NOT_YET_SCORED, Draw, Score, Submission, Trajectory


class Scored(NamedTuple):
    """What the host that scored a sample tells the others."""

    sample_index: int
    completion: str
    score: Score


class RoundScoring:
    """Scores each sample as soon as it is finished, or if a reward needs that, its whole group."""

    def __init__(
        self,
        draws: dict[int, Draw],
        group_size: int,
        tokenizer: Tokenizer,
        scorer: Scorer | None,
        hosts: HostGroup,
    ) -> None:
        """`draws` has each sample's draw, by sample index."""
        self._draws = draws
        self._tokenizer = tokenizer
        self._scorer = scorer
        self._hosts = hosts
        self._unit_size = group_size if scorer and scorer.needs_groups else 1
        """The samples that are scored together, on one host."""
        self._units: dict[int, list[Trajectory]] = collections.defaultdict(list)
        self._started: list[int] = []
        self._own_completions: dict[int, str] = {}
        self._futures: list[Future[dict[int, Score]]] = []
        self._not_tags = {
            index: token
            for index, token in tokenizer.special_tokens.items()
            if scorer and not scorer.keeps_token(token)
        }
        """The special tokens that built-in rewards do not see."""

    def resume(self, trajectories: Iterable[Trajectory]) -> None:
        """Take the samples of earlier rounds.

        A finished one has no score if it waits for its group, or if a resume changed the rewards.
        """
        if self._scorer:
            is_by_group = self._unit_size > 1
            self.start(one for one in trajectories if is_by_group or one.score == NOT_YET_SCORED)

    def start(self, trajectories: Iterable[Trajectory]) -> None:
        """Start to score what these samples complete, if it is this host's."""
        own: list[Trajectory] = []
        for trajectory in trajectories:
            if not trajectory.stop_reason:
                continue
            number = trajectory.sample_index // self._unit_size
            unit = self._units[number]
            unit.append(trajectory)
            if len(unit) == self._unit_size:
                self._started += [member.sample_index for member in unit]
                if self._hosts.owns(number):
                    own += sorted(unit, key=lambda member: member.sample_index)
        for trajectory in own:
            completion = self._tokenizer.completion(trajectory.tokens.tolist())
            self._own_completions[trajectory.sample_index] = completion
        if self._scorer:
            self._futures += self._scorer.submit([self._submission(member) for member in own])

    def finish(self) -> dict[int, Scored]:
        """Wait for the rewards of all hosts, and return them by sample index."""
        while self._hosts.any(bool(wait(self._futures, timeout=1).not_done)):
            self._hosts.check_interrupt()
        scores: dict[int, Score] = {}
        try:
            for future in self._futures:
                scores |= future.result()
        except RunError as error:  # The other hosts get it in their gather, and all save first.
            self._hosts.all_gather(error)
            raise SharedRunError(str(error)) from error
        own = [
            Scored(sample_index=index, completion=text, score=scores.get(index, NOT_YET_SCORED))
            for index, text in self._own_completions.items()
        ]
        return self._hosts.gather_by_index(own, self._started)

    def _submission(self, trajectory: Trajectory) -> Submission:
        draw = self._draws[trajectory.sample_index]
        prompt = draw.prompt
        completion = self._own_completions[trajectory.sample_index]
        sample = replace(trajectory, completion=completion).as_sample(draw)
        text = completion
        tagged_text = completion
        special = self._tokenizer.special_tokens
        if not special.keys().isdisjoint(set(sample.tokens) - set(self._tokenizer.stop_ids)):
            text = self._tokenizer.completion(sample.tokens, skipped=special)
            tagged_text = self._tokenizer.completion(sample.tokens, skipped=self._not_tags)
        opening = prompt.opening
        for token in self._not_tags.values() if opening else ():
            opening = opening.replace(token, "")
        return Submission(
            sample=sample,
            group=draw.index,
            prompt=prompt.content if prompt.framed is None else prompt.framed,
            text=text,
            tagged_text=tagged_text,
            opening=opening,
            columns=prompt.columns,
        )
