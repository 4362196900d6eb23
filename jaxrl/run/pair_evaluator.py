"""Evaluate a policy on held-out preference pairs, against the model that it started from."""

import datetime
from collections.abc import Callable, Collection, Iterator

import numpy as np

from jaxrl.algorithms.dpo import PAIR_METRICS, BySide, Comparison, pair_metrics, sum_by_side
from jaxrl.checkpoint.ref import CheckpointRef
from jaxrl.checkpoint.state import model_differences
from jaxrl.config.schema import MeshConfig
from jaxrl.data.named_sets import NamedSets
from jaxrl.errors import InputError
from jaxrl.metrics.samples import standard_error
from jaxrl.models.loading import open_model
from jaxrl.models.model import Model
from jaxrl.models.network import Params
from jaxrl.run.evaluators import EvalResult, by_prefix, eval_draws
from jaxrl.trainer.sequence import TrainSequence
from jaxrl.trainer.trainer import Trainer

ReferenceParams = Callable[[], Params]
"""Gives the reference's parameters, and loads them if they are not on the devices."""

_PAIRS_AT_A_TIME = 512


class PairEvaluator:
    """Measures DPO's loss, accuracy and margin. Every pair of every set counts exactly once."""

    def __init__(
        self,
        *,
        sets: NamedSets,
        trainer: Trainer,
        reference_params: ReferenceParams,
        beta: float,
    ) -> None:
        """`trainer` runs both models, so that equal parameters give a margin of exactly 0."""
        self._sets = sets
        self._trainer = trainer
        self._reference_params = reference_params
        self._beta = beta
        self._of_reference: dict[str, BySide] | None = None

    @property
    def metric_names(self) -> list[str]:
        names = ("prompts", "accuracy_stderr", *PAIR_METRICS)
        return [
            f"{prefix}/{name}" for prefix in by_prefix(self._sets, self._sets) for name in names
        ]

    def evaluate(
        self, params: Params, version: int, step: int, names: Collection[str]
    ) -> EvalResult:
        if self._of_reference is None:  # The reference never changes, so it runs only once.
            self._of_reference = self._logprobs(self._reference_params(), self._sets)
        by_set = {
            name: Comparison.of(logprobs, self._of_reference[name], self._beta)
            for name, logprobs in self._logprobs(params, names).items()
        }
        metrics: dict[str, float] = {}
        for prefix, covered in by_prefix(self._sets, names).items():
            parts = [by_set[name] for name in covered]
            accuracies = [float(margin > 0) for part in parts for margin in part.margins]
            metrics[f"{prefix}/prompts"] = len(accuracies)
            metrics |= pair_metrics(parts, prefix)
            metrics |= standard_error(f"{prefix}/accuracy_stderr", accuracies)
        return EvalResult(metrics=metrics)

    def _logprobs(self, params: Params, names: Collection[str]) -> dict[str, BySide]:
        """For each of these sets, the log-probabilities of its pairs."""
        return {
            name: np.concatenate(
                [sum_by_side(self._trainer.forward(part, params)) for part in self._parts(name)]
            )
            for name in names
        }

    def _parts(self, name: str) -> Iterator[list[TrainSequence]]:
        rows = range(len(self._sets[name]))
        for start in rows[::_PAIRS_AT_A_TIME]:
            indices = rows[start : start + _PAIRS_AT_A_TIME]
            yield [
                TrainSequence(prompt_tokens=side.prompt_tokens, tokens=side.tokens)
                for draw in eval_draws(self._sets, name, indices, self._trainer.model.hosts)
                for side in draw.prompt.pair
            ]


def open_reference(
    policy: Model, mesh: MeshConfig, checkpoint: CheckpointRef | None
) -> ReferenceParams:
    """The reference of a policy that is not being trained. Its files are checked at once.

    A model that is opened for a checkpoint does not read the files that its run started from.
    """
    if checkpoint is None:
        return policy.starting_params
    state = checkpoint.state
    try:
        start = open_model(
            policy.settings,
            mesh,
            policy.hosts,
            seed=state.config.run.seed,
            date=datetime.date.fromisoformat(state.identity.date),
            stored_commit=state.identity.hub_commit,
        )
        differences = model_differences(state.trainer.model, start.fingerprint)
        if differences:
            raise InputError("\n  ".join(differences))
    except InputError as error:
        raise InputError(
            f"The evaluation of pairs needs the model that {checkpoint.workdir} started from, as "
            f"its reference. Say where that lies with model.path or model.lora_path:\n  {error}"
        ) from error
    # The base under an adapter is the policy's own.
    return lambda: policy.frozen_params | start.load_params(start.network.trained)
