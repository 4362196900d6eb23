"""Use a model without training it: a run's checkpoint, or a config's starting model."""

import contextlib
import datetime
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl.checkpoint.ref import CheckpointRef
from jaxrl.config.parse import flatten, updated
from jaxrl.config.resolve import resolve
from jaxrl.config.schema import Config
from jaxrl.data.framing import frame
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError
from jaxrl.metrics.performance import Compilations
from jaxrl.metrics.progress import Progress
from jaxrl.models.hf.export import export_model
from jaxrl.models.loading import TrainedModel, open_model
from jaxrl.models.network import Params
from jaxrl.run import build, warnings
from jaxrl.run.limits import prompt_limit
from jaxrl.run.resume import check_hosts_agree
from jaxrl.storage.paths import Location, read_json


class InferenceModel:
    """The model that a command is asked to use, checked but with no parameter loaded yet."""

    def __init__(self, config: Config, checkpoint: CheckpointRef | None, hosts: HostGroup) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._trained = None
        seed = config.run.seed
        if checkpoint:
            self._trained = TrainedModel(
                config.model, config.mesh, hosts, seed=seed, checkpoint=checkpoint
            )
            self.model = self._trained.model
        else:
            today = datetime.date.today()
            self.model = open_model(config.model, config.mesh, hosts, seed=seed, date=today)

    def check(self, progress: Progress, contents: Mapping[str, Any]) -> None:
        """Check the kernels, and that all hosts have this model and these other `contents`."""
        contents = {"model.path": self.model.fingerprint, **contents}
        check_hosts_agree(self._config, contents, self.model.hosts)
        self.model.check_kernels(progress.warn)

    def load(self, progress: Progress) -> tuple[Params, int]:
        """The parameters, and their version."""
        if not (self._trained and self._checkpoint):
            progress.doing("loading the starting model", announce=True)
            return self.model.starting_params(), 0
        state = self._checkpoint.state
        progress.doing(f"loading the checkpoint of step {state.step}", announce=True)
        return self._trained.params(), state.trainer.updates


def evaluate(given: Config, checkpoint: CheckpointRef | None, hosts: HostGroup) -> dict[str, float]:
    config = resolve(given)
    if not config.data.eval_sets:
        raise InputError("data.eval is not set; give --config.data.eval=FILE.")
    with showing_progress(hosts) as progress, contextlib.ExitStack() as stack:
        with hosts.sync_errors():
            rewards = build.open_rewards(config, stack)
            policy = InferenceModel(config, checkpoint, hosts)
            model = policy.model
            sets = build.read_eval_sets(config, model)
            fingerprints = [(name, prompts.fingerprint) for name, prompts in sets.items()]
            policy.check(progress, {"data.eval": fingerprints})
            sampler = build.eval_sampler(config, model, [each.lengths for each in sets.values()])
            evaluator = build.build_evaluator(config, model, sampler, rewards, progress, sets)
        if hosts.is_leader:
            warnings.warn_of_rows(progress, rewards.scorer, None, sets)
        params, version = policy.load(progress)
        progress.doing("evaluating")
        metrics = evaluator.evaluate(params, version)
    return {"step": checkpoint.state.step if checkpoint else 0, **metrics}


def sample(
    config: Config, checkpoint: CheckpointRef | None, hosts: HostGroup, prompt: str, count: int
) -> list[str]:
    """Completions of one prompt, sampled with the `rollout` settings."""
    with showing_progress(hosts) as progress:
        with hosts.sync_errors():
            policy = InferenceModel(config, checkpoint, hosts)
            policy.check(progress, {"--prompt": prompt, "--count": count})
        model = policy.model
        tokens = model.encode(frame(prompt, config.data, model.tokenizer.has_template))
        limit = prompt_limit(config, model.spec)
        if not 0 < len(tokens) <= limit:
            raise InputError(f"The prompt has {len(tokens)} tokens and may have 1 to {limit}.")
        demand = build.sampler_demand(config, model, 1, count, longest_prompt=len(tokens))
        sampler = build.build_sampler(config, model, demand)
        sampler.set_params(*policy.load(progress))
        progress.doing("sampling")
        (completions,) = sampler.sample(
            [tokens],
            n=count,
            max_new_tokens=config.rollout.max_new_tokens,
            temperature=config.rollout.temperature,
            top_p=config.rollout.top_p,
            top_k=config.rollout.top_k,
            seed=config.run.seed,
        )
    return [completion.text for completion in completions]


def export(
    config: Config,
    checkpoint: CheckpointRef,
    hosts: HostGroup,
    output: Location,
    *,
    dtype: str | None,
    as_adapter: bool,
) -> None:
    """Write a checkpoint as a Hugging Face folder, reading only one file's parameters at a time."""
    stored = flatten(checkpoint.state.config)
    for name, value in flatten(config).items():
        if value != stored[name] and name != "model.path" and not name.startswith("mesh."):
            raise InputError(f"export reads no setting but model.path, so not {name}; see --help.")
    if as_adapter and not config.model.lora_rank:
        raise InputError(f"{checkpoint.workdir} trained all weights, so it has no adapter.")
    # The run's compute type depends on its machine, so only its config.json knows it.
    compute_type = read_json(checkpoint.workdir / "config.json").get("model", {}).get("dtype")
    config = updated(config, {"model.dtype": "float32"})
    trained = TrainedModel(
        config.model, config.mesh, hosts, seed=config.run.seed, checkpoint=checkpoint
    )
    dtype = dtype or compute_type or "float32"
    export_model(trained.model, trained.read, output, dtype=dtype, as_adapter=as_adapter)


@contextlib.contextmanager
def showing_progress(hosts: HostGroup) -> Iterator[Progress]:
    with (
        contextlib.closing(Progress(hosts.is_leader)) as progress,
        contextlib.closing(Compilations(progress.compiling)),
    ):
        progress.doing("checking the model")
        yield progress
