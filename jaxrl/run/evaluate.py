"""When a run evaluates which of its held-out sets, and what it records of that."""

from collections.abc import Callable, Sequence

from jaxrl.config.schema import Config
from jaxrl.errors import InputError, suggest
from jaxrl.metrics.best import metric_name
from jaxrl.metrics.progress import Progress
from jaxrl.models.network import Params
from jaxrl.run.evaluators import Evaluator
from jaxrl.run.workdir import Workdir
from jaxrl.trainer.trainer import Trainer

_LOGGED_ROWS = 8
"""How many rows of each set have their samples written, unless `log.samples` asks for all."""


class Evaluation:
    """Decides when a run evaluates, and records the results. No step has two records."""

    def __init__(
        self,
        *,
        config: Config,
        evaluator: Evaluator | None,
        make_late_evaluator: Callable[[], Evaluator],
        trainer: Trainer,
        workdir: Workdir,
        progress: Progress,
    ) -> None:
        """`make_late_evaluator` gives one that leaves room for a second copy of the parameters."""
        self._config = config
        self._evaluator = evaluator
        self._make_late_evaluator = make_late_evaluator
        self._intervals = {
            name: config.eval.of_set(name).every_steps for name in config.data.eval_sets
        }
        self._trainer = trainer
        self._workdir = workdir
        self._progress = progress

    def run_if_due(self, step: int) -> None:
        due = [
            name
            for name, every_steps in self._intervals.items()
            if step == 0 or (every_steps and step % every_steps == 0)
        ]
        if due and step not in self._workdir.evaluations:
            self._run(step, due)

    def run_last(self, step: int) -> None:
        """Evaluate all sets. That replaces a record of only some, made before the end was known."""
        if self._intervals and "eval/prompts" not in self._workdir.evaluations.get(step, {}):
            self._run(step, list(self._intervals))

    def is_best(self, step: int) -> bool:
        """Whether `checkpoint.keep_best` asks for this step's checkpoint."""
        return self._workdir.best_steps[:1] == [step]

    def _run(self, step: int, names: Sequence[str]) -> None:
        """Evaluate the present step, and first the starting model if a resume added the sets."""
        assert self._evaluator is not None
        if step and not self._workdir.evaluations:
            start = self._trainer.model.starting_params()
            self._evaluate(self._make_late_evaluator(), 0, list(self._intervals), start, 0)
            del start
        self._evaluate(self._evaluator, step, names, self._trainer.params, self._trainer.version)

    def _evaluate(
        self, evaluator: Evaluator, step: int, names: Sequence[str], params: Params, version: int
    ) -> None:
        self._progress.doing("evaluating")
        result = evaluator.evaluate(params, version, step, names)
        rows = None if self._config.log.samples else _LOGGED_ROWS
        logged = [group for groups in result.groups.values() for group in groups[:rows]]
        self._workdir.write_evaluation(step, result.metrics, logged)
        self._progress.evaluation(step, result.metrics)
        best = metric_name(self._config.checkpoint.keep_best or "")
        if best and len(names) == len(self._intervals) and best not in result.metrics:
            self._progress.warn(f"checkpoint.keep_best passes over evaluations that lack {best}")


def check_best_metric(metric: str, evaluator: Evaluator) -> None:
    """Refuse a `checkpoint.keep_best` that no evaluation can have."""
    name = metric_name(metric)
    known = evaluator.metric_names
    functions = tuple(each.removesuffix("mean") for each in known if each.endswith("/mean"))
    if name not in known and not name.startswith(functions):
        hint = suggest(name, known) or suggest(f"eval/{name}", known)
        raise InputError(
            f"checkpoint.keep_best: {name} is no metric of this run's evaluations.{hint} They have "
            f"{', '.join(dict.fromkeys(known))}."
        )
