"""Evaluate a policy: every row of every set counts exactly once."""

import abc
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.data.prompts import PromptSet
from jaxrl.errors import SharedRunError
from jaxrl.learning.advantages import Advantages
from jaxrl.learning.packing import pack
from jaxrl.metrics.progress import Progress
from jaxrl.metrics.samples import eval_metrics
from jaxrl.models.network import Params
from jaxrl.rollout.roller import Demonstrations
from jaxrl.run.judges import Judge, make_roller
from jaxrl.run.setup import Setup
from jaxrl.sampler.sampler import Sampler
from jaxrl.types import Draw, Group, failures

Pause = Callable[[], None]
_ROWS_AT_A_TIME = 1024


def held_out_sets(setup: Setup) -> dict[str, PromptSet]:
    named = setup.config.data.eval_sets.items()
    return {name: setup.prompts(paths, held_out=True) for name, paths in named}


def make_evaluator(
    setup: Setup,
    sets: dict[str, PromptSet],
    sampler: Sampler | None,
    judge: Judge | None,
    progress: Progress,
    pause: Pause = lambda: None,
) -> "Evaluator":
    """Supervised training has no sampler, and is evaluated by its loss."""
    if sampler is None:
        return _ByLoss(setup, sets, pause)
    return _BySampling(setup, sets, sampler, judge, progress, pause)


class Evaluator(abc.ABC):
    """Measures weights on the held-out sets."""

    def __init__(self, sets: dict[str, PromptSet]) -> None:
        self.sets = sets
        self.fingerprints = {name: prompts.fingerprint for name, prompts in sets.items()}

    @abc.abstractmethod
    def evaluate(self, weights: Params, version: int) -> dict[str, float]: ...


def _draws(prompts: PromptSet, indices: Iterable[int]) -> list[Draw]:
    return [Draw(i, 0, prompts.row_index(i), prompts[i]) for i in indices]


class _BySampling(Evaluator):
    def __init__(
        self,
        setup: Setup,
        sets: dict[str, PromptSet],
        sampler: Sampler,
        judge: Judge | None,
        progress: Progress,
        pause: Pause,
    ) -> None:
        super().__init__(sets)
        self._needs_scores = setup.config.reward.max_unscored_share < 1
        size = setup.config.eval.samples_per_prompt
        self._roller = make_roller(
            setup, sampler, setup.eval_params, size, judge, pause, progress.warn
        )
        self._progress = progress

    def evaluate(self, weights: Params, version: int) -> dict[str, float]:
        everything = []
        by_name: dict[str, float] = {}
        for name, prompts in self.sets.items():
            with self._roller.sampler.using(weights, version):
                groups = self._roller.roll(_draws(prompts, range(len(prompts))))
            everything += groups
            if name:
                by_name |= eval_metrics(groups, f"eval/{name}")
        if self._needs_scores and not any(group.rewards for group in everything):
            cause = failures(everything)[0]
            raise SharedRunError(f"The evaluation scored no sample. The first cause: {cause}")
        self._progress.unscored(everything)
        return eval_metrics(everything, "eval") | by_name


@jax.jit
def _summed_loss(logprobs: jax.Array) -> jax.Array:
    """Positions without a loss hold 0."""
    return -jnp.sum(logprobs)


class _ByLoss(Evaluator):
    """The cross-entropy per token of the assistant's turns, whatever else training adds."""

    def __init__(self, setup: Setup, sets: dict[str, PromptSet], pause: Pause) -> None:
        super().__init__(sets)
        self._programs = setup.gradients(np.concatenate([s.lengths for s in self.sets.values()]))
        self._advantages, self._pause = Advantages(setup.config), pause

    def evaluate(self, weights: Params, version: int) -> dict[str, float]:
        sums = {f"eval/{name}": self._sums(weights, rows) for name, rows in self.sets.items()}
        sums["eval"] = np.sum(list(sums.values()), axis=0)
        sums.pop("eval/", None)
        metrics: dict[str, float] = {}
        for prefix, (rows, tokens, loss) in sorted(sums.items()):
            values = {"prompts": int(rows), "tokens": int(tokens), "loss": float(loss / tokens)}
            metrics |= {f"{prefix}/{name}": value for name, value in values.items()}
        return metrics

    def _sums(self, weights: Params, prompts: PromptSet) -> np.ndarray:
        programs, tokens, loss = self._programs, 0, 0.0
        for start in range(0, len(prompts), _ROWS_AT_A_TIME):
            draws = _draws(prompts, range(len(prompts))[start : start + _ROWS_AT_A_TIME])
            groups = self._advantages(Demonstrations(0)([Group(draw, ()) for draw in draws]))
            tokens += sum(len(group.trajectories[0].tokens) for group in groups)
            for batch in programs.put(
                pack(groups, programs.algorithm, programs.sizes.row_tokens), 0
            ):
                loss += float(_summed_loss(programs.logprobs(weights, batch)))
                self._pause()
        return np.array([len(prompts), tokens, loss])
