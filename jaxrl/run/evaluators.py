"""Measure a policy on the held-out sets. Every row of every set counts exactly once."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from jaxrl.algorithms.sequences import train_sequences
from jaxrl.data.named_sets import NamedSets, label
from jaxrl.data.prompt_source import draw_on_all_hosts
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import SharedRunError
from jaxrl.metrics.progress import Progress
from jaxrl.metrics.samples import EVAL_METRICS, RewardNames, eval_metrics, pass_sizes
from jaxrl.models.network import Params
from jaxrl.rollout.base import SampledRollout
from jaxrl.rollout.offline import given_trajectory
from jaxrl.trainer.trainer import Trainer
from jaxrl.types import Draw, Group, failures

_ROWS_AT_A_TIME = 1024


@dataclass(frozen=True, kw_only=True)
class EvalResult:
    """What one evaluation gives."""

    metrics: dict[str, float]
    groups: Mapping[str, Sequence[Group]] = field(default_factory=dict)
    """What was sampled for each set, in the order of its rows."""


class Evaluator(Protocol):
    """Measures one version of the parameters."""

    @property
    def metric_names(self) -> list[str]:
        """The metrics that it gives, but for those that reward functions return."""

    def evaluate(
        self, params: Params, version: int, step: int, names: Collection[str]
    ) -> EvalResult:
        """Evaluate the sets that have these names."""


def by_prefix(sets: NamedSets, names: Collection[str]) -> dict[str, list[str]]:
    """The sets that each prefix of the metrics covers, in an evaluation of those in `names`.

    The plain prefix is there only if all sets are, so that its values can be compared.
    """
    pooled = {"eval": list(sets)} if len(names) == len(sets) else {}
    return pooled | {f"eval/{name}": [name] for name in sets if name and name in names}


def eval_draws(
    sets: NamedSets, name: str, indices: Iterable[int], hosts: HostGroup, step: int = 0
) -> list[Draw]:
    prompts = sets[name]

    def draw(index: int) -> Draw:
        return Draw(
            index=index,
            epoch=0,
            row_index=prompts.row_index(index),
            prompt=prompts[index],
            source=name or None,
            step=step,
            is_eval=True,
        )

    return draw_on_all_hosts(hosts, lambda: list(map(draw, indices)))


@dataclass(frozen=True, kw_only=True)
class SamplingEvaluator:
    """Measures the rewards of sampled responses or episodes."""

    sets: NamedSets
    rollouts: Mapping[str, SampledRollout]
    """Each set has its own, with its own settings. They share a sampler."""
    reward_names: RewardNames
    further_functions: Sequence[str]
    """The names of the functions that an agent may have its texts scored by."""
    needs_scores: bool
    """Whether it is an error if no sample of any set is scored."""
    progress: Progress
    hosts: HostGroup

    @property
    def metric_names(self) -> list[str]:
        metrics = []
        for prefix, names in by_prefix(self.sets, self.sets).items():
            size = min(self.rollouts[name].group_size for name in names)
            functions = [function for name in names for function in self.reward_names(name)]
            own = [*EVAL_METRICS, *(f"pass@{k}" for k in pass_sizes(size))]
            own += [f"reward/{each}/mean" for each in (*functions, *self.further_functions)]
            metrics += [f"{prefix}/{metric}" for metric in own]
        return metrics

    def evaluate(
        self, params: Params, version: int, step: int, names: Collection[str]
    ) -> EvalResult:
        groups = {name: self._sample(params, version, step, name) for name in names}
        self._check_scores(groups, step)
        metrics: dict[str, float] = {}
        for prefix, covered in by_prefix(self.sets, names).items():
            own = [group for name in covered for group in groups[name]]
            metrics |= eval_metrics(own, prefix, self.reward_names)
        return EvalResult(metrics=metrics, groups=groups)

    def _check_scores(self, groups: Mapping[str, Sequence[Group]], step: int) -> None:
        """A set without any score is a warning, also when it alone is due. All are an error."""
        causes = {
            name: failures(own)[0]
            for name, own in groups.items()
            if not any(group.rewards for group in own)
        }
        if self.needs_scores and len(causes) == len(self.sets):
            cause = next(iter(causes.values()))
            raise SharedRunError(f"The evaluation scored no sample. The first cause: {cause}")
        for name, own in groups.items():
            if name in causes:
                self.progress.warn(
                    f"{label('data.eval', name)} has no scored sample at step {step}, so its "
                    f"accuracy is 0. The first cause: {causes[name]}"
                )
            else:
                self.progress.unscored(own)

    def _sample(self, params: Params, version: int, step: int, name: str) -> list[Group]:
        draws = eval_draws(self.sets, name, range(len(self.sets[name])), self.hosts, step)
        rollout = self.rollouts[name]
        rollout.set_params(params, version)
        groups = rollout.complete(draws)
        rollout.release()
        return groups


@dataclass(frozen=True, kw_only=True)
class _LossSums:
    prompts: int
    tokens: int
    loss: float


@dataclass(frozen=True, kw_only=True)
class LossEvaluator:
    """Measures the cross-entropy per token of the rows' own responses, and no other term."""

    sets: NamedSets
    trainer: Trainer

    @property
    def metric_names(self) -> list[str]:
        prefixes = by_prefix(self.sets, self.sets)
        return [f"{prefix}/{name}" for prefix in prefixes for name in ("prompts", "tokens", "loss")]

    def evaluate(
        self, params: Params, version: int, step: int, names: Collection[str]
    ) -> EvalResult:
        by_set = {name: self._sums(params, name) for name in names}
        metrics: dict[str, float] = {}
        for prefix, covered in by_prefix(self.sets, names).items():
            parts = [by_set[name] for name in covered]
            tokens = sum(part.tokens for part in parts)
            metrics[f"{prefix}/prompts"] = sum(part.prompts for part in parts)
            metrics[f"{prefix}/tokens"] = tokens
            metrics[f"{prefix}/loss"] = sum(part.loss for part in parts) / tokens
        return EvalResult(metrics=metrics)

    def _sums(self, params: Params, name: str) -> _LossSums:
        rows = range(len(self.sets[name]))
        tokens = 0
        loss = 0.0
        for start in rows[::_ROWS_AT_A_TIME]:
            sequences = []
            indices = rows[start : start + _ROWS_AT_A_TIME]
            for draw in eval_draws(self.sets, name, indices, self.trainer.model.hosts):
                trajectory = given_trajectory(draw, version=0)
                tokens += len(trajectory.tokens)
                sequences += train_sequences(draw.prompt.tokens, trajectory, {})
            logprobs = np.concatenate(self.trainer.forward(sequences, params))
            loss -= float(logprobs.sum(dtype=np.float64))
        return _LossSums(prompts=len(rows), tokens=tokens, loss=loss)
