"""Evaluate a policy on the held-out sets. Every row of every set counts exactly once."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from jaxrl.algorithms.sequences import train_sequences
from jaxrl.data.prompt_source import draw_on_all_hosts
from jaxrl.data.prompts import PromptSet
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import SharedRunError
from jaxrl.metrics.progress import Progress
from jaxrl.metrics.samples import eval_metrics
from jaxrl.models.network import Params
from jaxrl.rollout.base import SampledRollout
from jaxrl.rollout.offline import given_trajectory
from jaxrl.run.workdir import Workdir
from jaxrl.trainer.trainer import Trainer
from jaxrl.types import Draw, failures

EvalSets = Mapping[str, PromptSet]
"""By name. A set that the user has not named has the empty name."""

_ROWS_AT_A_TIME = 1024


class Evaluator(Protocol):
    """Measures one version of the parameters."""

    def evaluate(self, params: Params, version: int) -> dict[str, float]: ...


@dataclass(frozen=True, kw_only=True)
class SamplingEvaluator:
    """Measures the rewards of sampled responses or episodes."""

    sets: EvalSets
    rollout: SampledRollout
    needs_scores: bool
    """Whether it is an error if no sample at all is scored."""
    progress: Progress
    hosts: HostGroup = field(default_factory=HostGroup)

    def evaluate(self, params: Params, version: int) -> dict[str, float]:
        all_groups = []
        by_name: dict[str, float] = {}
        for name, prompts in self.sets.items():
            draws = _draws(prompts, range(len(prompts)), self.hosts)
            self.rollout.set_params(params, version)
            groups = self.rollout.complete(draws)
            self.rollout.release()
            all_groups += groups
            if name:
                by_name |= eval_metrics(groups, f"eval/{name}")
        if self.needs_scores and not any(group.rewards for group in all_groups):
            cause = failures(all_groups)[0]
            raise SharedRunError(f"The evaluation scored no sample. The first cause: {cause}")
        self.progress.unscored(all_groups)
        return eval_metrics(all_groups, "eval") | by_name


@dataclass(frozen=True, kw_only=True)
class _LossSums:
    prompts: int
    tokens: int
    loss: float


@dataclass(frozen=True, kw_only=True)
class LossEvaluator:
    """Measures the cross-entropy per token of the rows' own responses, and no other term."""

    sets: EvalSets
    trainer: Trainer

    def evaluate(self, params: Params, version: int) -> dict[str, float]:
        by_set = {name: self._sums(params, prompts) for name, prompts in self.sets.items()}
        by_prefix = {"eval": list(by_set.values())}
        by_prefix |= {f"eval/{name}": [by_set[name]] for name in sorted(by_set) if name}
        metrics: dict[str, float] = {}
        for prefix, parts in by_prefix.items():
            tokens = sum(part.tokens for part in parts)
            metrics[f"{prefix}/prompts"] = sum(part.prompts for part in parts)
            metrics[f"{prefix}/tokens"] = tokens
            metrics[f"{prefix}/loss"] = sum(part.loss for part in parts) / tokens
        return metrics

    def _sums(self, params: Params, prompts: PromptSet) -> _LossSums:
        tokens = 0
        loss = 0.0
        for start in range(0, len(prompts), _ROWS_AT_A_TIME):
            sequences = []
            indices = range(len(prompts))[start : start + _ROWS_AT_A_TIME]
            for draw in _draws(prompts, indices, self.trainer.model.hosts):
                trajectory = given_trajectory(draw, version=0)
                tokens += len(trajectory.tokens)
                sequences += train_sequences(draw.prompt.tokens, trajectory, {})
            logprobs = np.concatenate(self.trainer.forward(sequences, params))
            loss -= float(logprobs.sum(dtype=np.float64))
        return _LossSums(prompts=len(prompts), tokens=tokens, loss=loss)


class Evaluation:
    """Decides when a run evaluates, and records the results. No step is evaluated twice."""

    def __init__(
        self,
        *,
        evaluator: Evaluator | None,
        make_late_evaluator: Callable[[], Evaluator],
        every_steps: int | None,
        trainer: Trainer,
        workdir: Workdir,
        progress: Progress,
    ) -> None:
        """`make_late_evaluator` gives one that leaves room for a second copy of the parameters."""
        self._evaluator = evaluator
        self._make_late_evaluator = make_late_evaluator
        self._every_steps = every_steps
        self._trainer = trainer
        self._workdir = workdir
        self._progress = progress
        self._evaluated = set(workdir.evaluated_steps)

    def run_if_due(self, step: int) -> None:
        if step == 0 or (self._every_steps and step % self._every_steps == 0):
            self.run(step)

    def run(self, step: int) -> None:
        """Evaluate the present step, and first the starting model if a resume added the sets."""
        if self._evaluator is None:
            return
        if step and not self._evaluated:
            self._evaluate(self._make_late_evaluator(), 0, self._trainer.model.starting_params(), 0)
        if step not in self._evaluated:
            self._evaluate(self._evaluator, step, self._trainer.params, self._trainer.version)

    def _evaluate(self, evaluator: Evaluator, step: int, params: Params, version: int) -> None:
        self._progress.doing("evaluating")
        metrics = evaluator.evaluate(params, version)
        self._evaluated.add(step)
        self._workdir.write_metrics("eval.jsonl", step, metrics)
        self._progress.evaluation(step, metrics)


def _draws(prompts: PromptSet, indices: Iterable[int], hosts: HostGroup) -> list[Draw]:
    def draw(index: int) -> Draw:
        return Draw(index=index, epoch=0, row_index=prompts.row_index(index), prompt=prompts[index])

    return draw_on_all_hosts(hosts, lambda: list(map(draw, indices)))
