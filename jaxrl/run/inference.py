"""Use a model without training it: a run's latest checkpoint, or a config's starting model."""

import contextlib
import datetime
from collections.abc import Iterator

from jaxrl.config.schema import Config
from jaxrl.data.framing import frame
from jaxrl.distributed.processes import is_leader, together
from jaxrl.errors import InputError
from jaxrl.metrics.performance import Compilations
from jaxrl.metrics.progress import Progress
from jaxrl.models.network import Params
from jaxrl.run import checkpoints, warnings
from jaxrl.run.evaluation import held_out_sets, make_evaluator
from jaxrl.run.judges import open_judge
from jaxrl.run.layout import prompt_limit
from jaxrl.run.setup import Setup
from jaxrl.run.snapshot import Snapshot
from jaxrl.run.state import check_hosts_agree
from jaxrl.sampler.sequence import Request


def evaluate(config: Config, snapshot: Snapshot | None) -> dict[str, float]:
    if not config.data.eval_sets:
        raise InputError("data.eval is not set; give --config.data.eval=FILE.")
    with showing_progress() as progress, contextlib.ExitStack() as stack:
        with together():
            if judge := open_judge(config):
                stack.callback(judge.close)
            setup = checked_setup(config, snapshot)
            setup.check_kernels(progress.warn)
            sets = held_out_sets(setup)
            sampler = None
            if not config.algorithm.supervised:
                sampler = setup.sampler(setup.eval_demand([s.lengths for s in sets.values()]))
            evaluator = make_evaluator(setup, sets, sampler, judge, progress)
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
            setup.check_kernels(progress.warn)
        framed = frame(prompt, config.data, setup.tokenizer.has_template)
        (tokens,) = setup.tokenizer.encode(
            [setup.tokenizer.render(framed, config.model.template_arguments)]
        )
        if not 0 < len(tokens) <= (limit := prompt_limit(config, setup.model.spec)):
            raise InputError(f"The prompt has {len(tokens)} tokens and may have 1 to {limit}.")
        sampler = setup.sampler(setup.demand(1, count, longest_prompt=len(tokens)))
        sampler.set_params(*load_weights(setup, snapshot, progress))
        progress.doing("sampling")
        requests = [
            Request(sample_index=index, prompt=tokens, params=setup.rollout_params, group=0)
            for index in range(count)
        ]
        replies = {o.sample_index: o.tokens for new in sampler.generate(requests) for o in new}
    return [setup.tokenizer.completion(replies[index].tolist()) for index in range(count)]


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


def load_weights(setup: Setup, snapshot: Snapshot | None, progress: Progress) -> tuple[Params, int]:
    if snapshot is None:
        progress.doing("loading the starting model", announce=True)
        return setup.starting_weights(), 0
    state = snapshot.state
    progress.doing(f"loading the checkpoint of step {state.step}", announce=True)
    abstract = setup.model.only_trained(setup.abstract_weights)
    items = checkpoints.restore(snapshot.workdir, state.step, weights=abstract)
    return setup.frozen_weights | items.weights, state.updates
