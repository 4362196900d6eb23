"""A layout with the model's files and the data: all checked, and no weight loaded."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxrl.config.parse import updated
from jaxrl.config.schema import Config, Paths
from jaxrl.data.conversations import ConversationSet
from jaxrl.data.prompts import PromptSet
from jaxrl.data.tasks import TaskSet
from jaxrl.distributed.mesh import platform
from jaxrl.distributed.processes import exchange
from jaxrl.errors import InputError
from jaxrl.kernels.backends import PagedKernel
from jaxrl.kernels.checks import Heads, find_faults, without_faulty
from jaxrl.models.hf.hub import find_folder, read_config, read_tokenizer
from jaxrl.models.hf.load import TensorFiles, base_tensors
from jaxrl.models.lora import adapter_tensors
from jaxrl.models.network import Params
from jaxrl.models.spec import ModelSpec
from jaxrl.rewards.functions import needs_answers
from jaxrl.run import checkpoints
from jaxrl.run.layout import Layout, row_limit
from jaxrl.run.snapshot import Snapshot, first_model
from jaxrl.run.state import model_differences
from jaxrl.storage.paths import locate
from jaxrl.tokenization.tokenizer import Tokenizer

Abstract = Mapping[str, jax.ShapeDtypeStruct]


def read_prompts(
    paths: Paths, config: Config, architecture: ModelSpec, tokenizer: Tokenizer, held_out: bool
) -> PromptSet:
    """`config` is a resolved one."""
    limit, arguments = row_limit(config, architecture), config.model.template_arguments
    if config.algorithm.supervised:
        return ConversationSet(paths, config.data, tokenizer, limit, arguments)
    if config.rollout.agent:
        return TaskSet(paths, config.data, tokenizer, limit, needs_answers=False)
    needs_rewards = held_out or config.algorithm.min_scored > 0
    answers = needs_rewards and needs_answers(config.reward.functions)
    return PromptSet(paths, config.data, tokenizer, limit, answers, arguments)


class Setup(Layout):
    def __init__(self, config: Config, date: datetime.date, *, needs_start: bool = True) -> None:
        """`date` is what chat templates see. Without `needs_start`, weight files are not read."""
        # The small files first: a mistake should not wait for the download of the weights.
        path = first_model(config.model.path)
        if path != config.model.path and config.model.random_weights:
            raise InputError(
                f"model.random_weights would discard what the run in {config.model.path} learned; "
                "set it to false."
            )
        self.folder = folder = find_folder(path, with_weights=False)
        architecture = read_config(folder)
        self.tokenizer = read_tokenizer(folder, date, architecture)
        super().__init__(config, architecture, self.tokenizer, jax.devices())
        row_limit(self.config, architecture)
        self._needs_start = needs_start

    @classmethod
    def of_run(cls, config: Config, snapshot: Snapshot) -> "Setup":
        """For the weights of a checkpoint."""
        origin = snapshot.state.origin
        setup = cls(config, datetime.date.fromisoformat(origin.date), needs_start=False)
        if differences := model_differences(origin.model, setup.model_identity()):
            listed = "\n  ".join(differences)
            raise InputError(f"{snapshot.workdir} holds another model:\n  {listed}")
        return setup

    def check_kernels(self, warn: Callable[[str], None], samples: bool = True) -> None:
        """Replace a kernel that is wrong on any host by the reference. All hosts call this.

        A CPU's kernels are plain XLA, which the tests cover.
        """
        if platform(self.mesh) == "cpu":
            return
        architecture = self.model.spec
        heads = Heads(
            query_group=architecture.num_attention_heads // architecture.num_key_value_heads,
            dim=architecture.head_dim,
            dtype=self.dtype,
            has_window=bool(architecture.sliding_layers and architecture.sliding_window),
            soft_cap=architecture.attn_logit_softcapping,
        )
        used = self.kernels if samples else dataclasses.replace(self.kernels, paged=PagedKernel())
        faults: dict[str, str] = {}
        for of_one_host in exchange(find_faults(used, heads)):
            faults |= of_one_host
        self.kernels = without_faulty(self.kernels, faults, warn)

    @functools.cached_property
    def _base(self) -> "TensorFiles | TrainedModel | None":
        model = self.config.model
        if model.random_weights or not (self._needs_start or self.model.frozen):
            return None
        if snapshot := Snapshot.named_by(model.path):
            config = dataclasses.replace(snapshot.state.config, mesh=self.config.mesh)
            return TrainedModel(config, snapshot)
        return base_tensors(find_folder(model.path, with_weights=True), self.model)

    @functools.cached_property
    def _adapter(self) -> TensorFiles | None:
        path = self.config.model.lora_path
        return adapter_tensors(locate(path), self.model) if path and self._needs_start else None

    def prompts(self, paths: Paths, *, held_out: bool = False) -> PromptSet:
        return read_prompts(paths, self.config, self.model.spec, self.tokenizer, held_out)

    def load(self, names: Sequence[str], dtype: str | None = None) -> Params:
        """Starting weights, all of the base or all of the adapter."""
        files = self._adapter if set(names).intersection(self.model.adapter) else self._base
        held = self.abstract_weights
        abstract = {name: held[name].update(dtype=dtype or held[name].dtype) for name in names}
        if files is None:
            return self.model.random_weights(abstract, self.config.run.seed)
        return files.load(abstract)

    @functools.cached_property
    def frozen_weights(self) -> Params:
        """Loaded once, and shared by the policy and the reference."""
        return self.load(self.model.frozen) if self.model.frozen else {}

    def starting_weights(self) -> Params:
        return self.frozen_weights | self.load(self.model.trained)

    def model_identity(self) -> dict[str, Any]:
        """What the model is, wherever its files lie. The weights appear only if they are needed."""
        identity = dataclasses.asdict(self.model.spec)
        identity["tokenizer or chat template"] = self.tokenizer.fingerprint
        identity["template arguments"] = self.config.model.template_arguments or {}
        identity["LoRA settings"] = self.model.lora and dataclasses.asdict(self.model.lora)
        if self.model.frozen and self.config.model.random_weights:
            identity["run.seed of the random base"] = self.config.run.seed
        if self._base:
            identity["starting weights"] = self._base.fingerprint()
        if self._needs_start:
            identity["starting adapter"] = self._adapter.fingerprint() if self._adapter else ""
        return json.loads(json.dumps(identity))  # as a checkpoint gives it back


class TrainedModel:
    """A checkpoint's weights, with any adapter merged into them."""

    def __init__(self, config: Config, snapshot: Snapshot) -> None:
        self.setup = Setup.of_run(updated(config, {"model.dtype": "float32"}), snapshot)
        self._snapshot, self.fingerprint = snapshot, snapshot.fingerprint

    def restore(self, abstract: Abstract) -> Params:
        """Some of the trained weights, as they are."""
        workdir, step = self._snapshot.workdir, self._snapshot.state.step
        return checkpoints.restore(workdir, step, in_part=True, weights=dict(abstract)).weights

    def load(self, abstract: Abstract) -> Params:
        model = self.setup.model
        if not model.lora:
            return self.restore(abstract)
        adapter = self.restore(model.only_trained(self.setup.abstract_weights))
        weights, scale = self.setup.load(list(abstract)), model.lora.alpha / model.lora.rank
        for name, like in abstract.items():
            a, b = (adapter.get(f"{name.removesuffix('.weight')}.lora_{x}.weight") for x in "AB")
            if a is not None and b is not None:
                weights[name] += scale * jax.numpy.matmul(b, a, precision="highest")
            weights[name] = jax.device_put(weights[name].astype(like.dtype), like.sharding)
        return weights
