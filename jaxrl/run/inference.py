"""Use a model without training it: a run's latest checkpoint, or a config's starting model."""

import contextlib
import datetime
from collections.abc import Iterator

import numpy as np

from jaxrl.config.schema import Config
from jaxrl.data.framing import frame
from jaxrl.errors import InputError
from jaxrl.metrics.performance import Compilations
from jaxrl.metrics.progress import Progress
from jaxrl.models.model import Weights
from jaxrl.parallel.gather import gather_by_index
from jaxrl.parallel.processes import is_leader, together
from jaxrl.run import checkpoints, warnings
from jaxrl.run.evaluation import make_evaluator
from jaxrl.run.judges import open_judge
from jaxrl.run.layout import prompt_limit
from jaxrl.run.setup import Setup
from jaxrl.run.snapshot import Snapshot
from jaxrl.run.state import check_hosts_agree
from jaxrl.sampling.scheduler import Request


def evaluate(config: Config, snapshot: Snapshot | None) -> dict[str, float]:
    if not config.data.eval_sets:
        raise InputError("data.eval is not set; give --config.data.eval=FILE.")
    with showing_progress() as progress, contextlib.ExitStack() as stack:
        with together():
            if judge := open_judge(config):
                stack.callback(judge.close)
            setup = checked_setup(config, snapshot)
            evaluator = make_evaluator(setup, judge, progress)
            check_hosts_agree(config, setup.model_identity(), None, evaluator.fingerprints)
        if is_leader():
            warnings.of_rows(progress, judge, None, evaluator.sets)
        weights, version = load_weights(setup, snapshot, progress)
        progress.doing("evaluating")
        metrics = evaluator.evaluate(weights, version)
    return {"step": snapshot.state.step if snapshot else 0, **metrics}


def sample(config: Config, snapshot: Snapshot | None, prompt: str, count: int) -> list[str]:
    """Completions of one prompt, sampled with the `rollout` settings."""
    with showing_progress() as progress:
        with together():
            setup = checked_setup(config, snapshot)
            check_hosts_agree(config, setup.model_identity(), None, {prompt: str(count)})
        framed = frame(prompt, config.data, setup.tokenizer.has_template)
        (tokens,) = setup.tokenizer.encode(
            [setup.tokenizer.render(framed, config.model.template_arguments)]
        )
        if not 0 < len(tokens) <= (limit := prompt_limit(config, setup.model.architecture)):
            raise InputError(f"The prompt has {len(tokens)} tokens and may have 1 to {limit}.")
        sampler = setup.rollout_sampler(np.array([len(tokens)]), groups=1, group_size=count)
        weights, version = load_weights(setup, snapshot, progress)
        progress.doing("sampling")
        dispatches = sampler.generate(weights, version, [Request(tokens, range(count))])
        table = gather_by_index([r for finished in dispatches for r in finished], range(count))
    return [setup.tokenizer.completion(response.tokens.tolist()) for response in table.values()]


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    with (
        contextlib.closing(Progress(is_leader())) as progress,
        contextlib.closing(Compilations(progress.compiling)),
    ):
        progress.doing("checking the model")
        yield progress


def checked_setup(config: Config, snapshot: Snapshot | None) -> Setup:
    return Setup.of_run(config, snapshot) if snapshot else Setup(config, datetime.date.today())


def load_weights(
    setup: Setup, snapshot: Snapshot | None, progress: Progress
) -> tuple[Weights, int]:
    if snapshot is None:
        progress.doing("loading the starting model", announce=True)
        return setup.starting_weights(), 0
    state = snapshot.state
    progress.doing(f"loading the checkpoint of step {state.step}", announce=True)
    abstract = setup.model.only_trained(setup.abstract_weights)
    items = checkpoints.restore(snapshot.workdir, state.step, weights=abstract)
    return setup.frozen_weights | items.weights, state.updates
