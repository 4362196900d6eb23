"""Use a model without training it: a run's checkpoint, or a config's starting model."""

import contextlib
import dataclasses
import datetime
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxrl.checkpoint.ref import CheckpointRef, first_model
from jaxrl.config.parse import flatten, updated
from jaxrl.config.paths import absolutize_paths
from jaxrl.config.resolve import resolve
from jaxrl.config.schema import Config
from jaxrl.config.set_names import unknown_names
from jaxrl.data.framing import frame
from jaxrl.data.named_sets import fingerprint
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError
from jaxrl.metrics.performance import Compilations
from jaxrl.metrics.progress import Progress
from jaxrl.models.hf.export import export_model
from jaxrl.models.loading import TrainedModel, open_model
from jaxrl.models.network import Params
from jaxrl.run import builder, warnings
from jaxrl.run.evaluators import EvalResult
from jaxrl.run.limits import prompt_limit
from jaxrl.run.resume import check_hosts_agree
from jaxrl.storage.paths import Location, locate, matching_files, read_json

_BASE_TRAIT = "starting weights"
"""The part of a model's stored fingerprint that stands for its parameters."""
_READ_BY_EXPORT = ("model.path", "model.revision", "model.chat_template")
"""They say where the run's files lie now."""


class InferenceModel:
    """The model that a command is asked to use, checked but with no parameter loaded yet."""

    def __init__(self, config: Config, checkpoint: CheckpointRef | None, hosts: HostGroup) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._trained = None
        seed = config.run.seed
        if checkpoint:
            _check_starting_model(config, checkpoint, hosts)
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
        if self._config.model.lora_path != absolutize_paths(state.config).model.lora_path:
            progress.warn("model.lora_path has no effect: the adapter is that of the checkpoint")
        progress.doing(f"loading the checkpoint of step {state.step}", announce=True)
        return self._trained.params(), state.trainer.updates


def evaluate(given: Config, checkpoint: CheckpointRef | None, hosts: HostGroup) -> EvalResult:
    """An evaluation of all sets. Its metrics have the `step` too."""
    config = resolve(given)
    if not config.data.eval_sets:
        raise InputError("data.eval is not set; give --config.data.eval=FILE.")
    with showing_progress(hosts) as progress, contextlib.ExitStack() as stack:
        with hosts.sync_errors():
            rewards = builder.open_rewards(config, stack)
            policy = InferenceModel(config, checkpoint, hosts)
            model = policy.model
            sets = builder.read_eval_sets(config, model)
            policy.check(progress, {"data.eval": fingerprint(sets)})
            sampler = builder.eval_sampler(config, model, [each.lengths for each in sets.values()])
            reference = builder.eval_reference(config, model, checkpoint)
            evaluator = builder.build_evaluator(
                config, model, sampler, rewards, progress, sets, reference
            )
        if hosts.is_leader:
            warnings.warn_of_rows(progress, rewards.scorer, "data.eval", sets)
        for problem in unknown_names(config):  # They may be meant for the run's own sets.
            progress.warn(problem)
        params, version = policy.load(progress)
        progress.doing("evaluating")
        step = checkpoint.state.step if checkpoint else 0
        result = evaluator.evaluate(params, version, step, list(sets))
    return dataclasses.replace(result, metrics={"step": step, **result.metrics})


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
        demand = builder.sampler_demand(config, model, 1, count, longest_prompt=len(tokens))
        sampler = builder.build_sampler(config, model, demand)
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
    warn: Callable[[str], None],
) -> None:
    """Write a checkpoint as a Hugging Face folder, reading only one file's parameters at a time."""
    stored = flatten(absolutize_paths(checkpoint.state.config))
    for name, value in flatten(config).items():
        is_read = name in (*_READ_BY_EXPORT, "checkpoint.keep_best") or name.startswith("mesh.")
        if value != stored[name] and not is_read:
            raise InputError(
                f"export reads no setting but {', '.join(_READ_BY_EXPORT)}, so not {name}; "
                "see --help."
            )
    if as_adapter and not config.model.lora_rank:
        raise InputError(f"{checkpoint.workdir} trained all weights, so it has no adapter.")
    _check_starting_model(config, checkpoint, hosts)
    dtype = dtype or config.model.dtype or _compute_type(checkpoint)
    config = updated(config, {"model.dtype": "float32"})
    trained = TrainedModel(
        config.model, config.mesh, hosts, seed=config.run.seed, checkpoint=checkpoint
    )
    export_model(trained.model, trained.read, output, dtype=dtype, as_adapter=as_adapter, warn=warn)


def _compute_type(checkpoint: CheckpointRef) -> str:
    """The default compute type depends on a run's machine, so only its config.json knows it."""
    settings = read_json(checkpoint.workdir / "config.json").get("model", {})
    return settings.get("dtype") or "float32"


def _check_starting_model(config: Config, checkpoint: CheckpointRef, hosts: HostGroup) -> None:
    """Refuse a `model.path` whose weights the checkpoint's would replace in silence.

    Beside a workdir, that setting only says where the run's starting model lies now. The base under
    an adapter is loaded, and so is compared anyway.
    """
    path = config.model.path
    before = absolutize_paths(checkpoint.state.config).model.path
    if path is None or path == before or config.model.lora_rank:
        return
    if first_model(path) == path and not matching_files(locate(path) / "*.safetensors"):
        return
    is_own_revision = config.model.revision != checkpoint.state.config.model.revision
    revision = config.model.revision if is_own_revision else None
    settings = dataclasses.replace(config.model, random_weights=False, revision=revision)
    named = open_model(settings, config.mesh, hosts, seed=0, date=datetime.date.today())
    if named.fingerprint[_BASE_TRAIT] != checkpoint.state.trainer.model.get(_BASE_TRAIT):
        raise InputError(
            f"--workdir and model.path name different weights: the run in {checkpoint.workdir} did "
            f"not start from {path}. Give only one of the two."
        )


@contextlib.contextmanager
def showing_progress(hosts: HostGroup) -> Iterator[Progress]:
    with (
        contextlib.closing(Progress(hosts.is_leader)) as progress,
        contextlib.closing(Compilations(progress.compiling)),
    ):
        progress.doing("checking the model")
        yield progress
