"""Open a model: a Hugging Face folder, a hub name, or a run's checkpoint."""

import dataclasses
import datetime
import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from jaxrl.checkpoint import format_v1
from jaxrl.checkpoint.manager import restore_items
from jaxrl.checkpoint.ref import (
    CheckpointRef,
    chat_template_path,
    checkpoint_named_by,
    first_model,
    has_long_rope,
)
from jaxrl.checkpoint.state import Fingerprint, HubCommit, model_differences
from jaxrl.config.keywords import parse_keywords, settings_of
from jaxrl.config.schema import MeshConfig, ModelConfig
from jaxrl.distributed.compilation import configure_cache
from jaxrl.distributed.gpu_memory import raise_gpu_memory_share
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError
from jaxrl.models.hf.export import merged_params
from jaxrl.models.hf.hub import find_folder, read_config, read_tokenizer
from jaxrl.models.hf.load import TensorFiles, base_tensors
from jaxrl.models.lora import adapter_tensors
from jaxrl.models.model import AbstractParams, Model
from jaxrl.models.network import Params
from jaxrl.models.revision import choose_commit, inherited_commit
from jaxrl.storage.paths import Location, locate


def load_model(
    path: str | os.PathLike[str],
    *,
    trainable: bool = True,
    value_head: bool = False,
    **settings: Any,
) -> Model:
    """Open a model and check its files. Its parameters are read when a `Trainer` first needs them.

    `path` is a Hugging Face folder, a hub name, or a run's workdir or checkpoint. The keywords are
    the settings of the `model` and `mesh` sections, such as `revision`, `lora_rank` or `tensor`,
    and the `seed` of random parameters. A model that is not `trainable`, such as a teacher, is held
    in the compute type and not in float32. With `value_head` it is a critic, whose head is new
    unless the files have one. On several hosts, call `jax.distributed.initialize` first.
    """
    accepted = [*settings_of("model", "mesh"), "run.seed"]
    config = parse_keywords("load_model", settings | {"path": path}, accepted)
    raise_gpu_memory_share()
    configure_cache()
    hosts = HostGroup()
    with hosts.sync_errors():
        date = hosts.broadcast(datetime.date.today)
        model = open_model(
            config.model,
            config.mesh,
            hosts,
            seed=config.run.seed,
            date=date,
            trainable=trainable,
            value_head=value_head,
        )
        model.check_kernels(warnings.warn)
        leaders, *others = hosts.all_gather(model.fingerprint)
        if any(fingerprint != leaders for fingerprint in others):
            raise InputError(f"The hosts have different models at {path}.")
    return model


def open_model(
    settings: ModelConfig,
    mesh_settings: MeshConfig,
    hosts: HostGroup,
    *,
    seed: int,
    date: datetime.date,
    trainable: bool = True,
    value_head: bool = False,
    from_checkpoint: bool = False,
    stored_commit: HubCommit | None = None,
) -> Model:
    """Read a model's small files, so that a mistake does not wait for the download of the rest.

    `date` is the day that the chat template sees. `from_checkpoint` says that the trained
    parameters will come from a checkpoint, so that their starting values are not needed.
    `stored_commit` is the one that the run has used so far.
    """
    path = first_model(settings.path)
    if path != settings.path and settings.random_weights:
        raise InputError(
            f"model.random_weights would discard what the run in {settings.path} learned; "
            "set it to false."
        )
    if not (stored_commit or from_checkpoint):
        stored_commit = inherited_commit(settings.path, hosts)
    hub_commit = choose_commit(settings, stored_commit, hosts)
    revision = hub_commit.commit if hub_commit else None
    folder = find_folder(path, with_weights=False, revision=revision)
    spec = read_config(folder, long_rope=has_long_rope(settings), commit=hub_commit)
    return Model(
        spec=dataclasses.replace(spec, has_value_head=value_head),
        vocabulary=read_tokenizer(folder, date, spec, chat_template_path(settings)),
        settings=settings,
        mesh_settings=mesh_settings,
        devices=jax.devices(),
        hosts=hosts,
        files=_StartingFiles(folder, hub_commit, mesh_settings, from_checkpoint),
        seed=seed,
        trainable=trainable,
    )


class TrainedModel:
    """A model with the parameters of a run's checkpoint."""

    def __init__(
        self,
        settings: ModelConfig,
        mesh_settings: MeshConfig,
        hosts: HostGroup,
        *,
        seed: int,
        checkpoint: CheckpointRef,
    ) -> None:
        self._checkpoint = checkpoint
        identity = checkpoint.state.identity
        stored = checkpoint.state.config.model
        if settings.path != stored.path and settings.revision == stored.revision:
            settings = dataclasses.replace(settings, revision=None)  # It was the other path's.
        self.model = open_model(
            settings,
            mesh_settings,
            hosts,
            seed=seed,
            date=datetime.date.fromisoformat(identity.date),
            from_checkpoint=True,
            stored_commit=identity.hub_commit,
        )
        differences = model_differences(checkpoint.state.trainer.model, self.model.fingerprint)
        if differences:
            listed = "\n  ".join(differences)
            raise InputError(f"{checkpoint.workdir} holds another model:\n  {listed}")

    def params(self) -> Params:
        return self.model.frozen_params | self.read(self.model.network.trained)

    def read(self, names: Sequence[str]) -> Params:
        """Some parameters: the checkpoint's, or those of the base under its adapter."""
        if names[0] in self.model.network.frozen:
            return self.model.load_params(names)
        abstract = {name: self.model.abstract_params[name] for name in names}
        items = restore_items(
            self._checkpoint.workdir,
            self._checkpoint.state.step,
            {format_v1.PARAMS_ITEM: abstract},
            in_part=True,
        )
        return items[format_v1.PARAMS_ITEM]


class _CheckpointAsBase:
    """A run's checkpoint, with any adapter merged in, in the place of a model's tensor files."""

    def __init__(self, checkpoint: CheckpointRef, mesh_settings: MeshConfig, model: Model) -> None:
        """`model` is the one that starts from the checkpoint."""
        config = checkpoint.state.config
        settings = dataclasses.replace(config.model, dtype="float32")
        template = chat_template_path(settings)
        if template and not locate(template).is_file():  # The new model may say where it went.
            moved = model.settings.chat_template or template
            settings = dataclasses.replace(settings, chat_template=moved)
        self._checkpoint = checkpoint
        self._trained = TrainedModel(
            settings, mesh_settings, model.hosts, seed=config.run.seed, checkpoint=checkpoint
        )

    def __contains__(self, name: str) -> bool:
        return name in self._trained.model.network.base

    def fingerprint(self) -> str:
        return self._checkpoint.fingerprint

    def load(self, abstract: AbstractParams) -> Params:
        network = self._trained.model.network
        if not network.lora:  # Orbax converts the type, so no float32 copy is needed.
            item = format_v1.PARAMS_ITEM
            step = self._checkpoint.state.step
            return restore_items(self._checkpoint.workdir, step, {item: abstract}, in_part=True)[
                item
            ]
        params = merged_params(network, self._trained.read, list(abstract))
        for name, like in abstract.items():
            params[name] = jax.device_put(params[name].astype(like.dtype), like.sharding)
        return params


class _StartingFiles:
    """The files of one model. Those of the parameters are opened when they are first needed."""

    def __init__(
        self,
        folder: Location,
        hub_commit: HubCommit | None,
        mesh_settings: MeshConfig,
        from_checkpoint: bool,
    ) -> None:
        self.folder = folder
        self.hub_commit = hub_commit
        self._mesh_settings = mesh_settings
        self._from_checkpoint = from_checkpoint
        self._is_open = False
        self._base: TensorFiles | _CheckpointAsBase | None = None
        self._adapter: TensorFiles | None = None

    def load(self, model: Model, abstract: AbstractParams) -> Params:
        self._open(model)
        params: Params = {}
        for tensors in filter(None, (self._base, self._adapter)):
            if stored := {name: like for name, like in abstract.items() if name in tensors}:
                params |= tensors.load(stored)
        # The files may lack a value head, or the adapters that only stand in for a target.
        fresh = {name: like for name, like in abstract.items() if name not in params}
        params |= model.network.random_params(fresh, model.seed)
        return {name: params[name] for name in abstract}

    def fingerprint(self, model: Model) -> Fingerprint:
        self._open(model)
        adapter = self._adapter.fingerprint() if self._adapter else ""
        return format_v1.encode_model(
            model,
            tokenizer=model.tokenizer.fingerprint,
            base=self._base.fingerprint() if self._base else None,
            adapter=None if self._from_checkpoint else adapter,
        )

    def _open(self, model: Model) -> None:
        if self._is_open:
            return
        settings = model.settings
        needs_base = model.network.frozen or not self._from_checkpoint
        if needs_base and not settings.random_weights:
            checkpoint = checkpoint_named_by(settings.path, model.hosts)
            if checkpoint:
                self._base = _CheckpointAsBase(checkpoint, self._mesh_settings, model)
            else:
                revision = self.hub_commit.commit if self.hub_commit else None
                folder = find_folder(settings.path, with_weights=True, revision=revision)
                self._base = base_tensors(folder, model.network)
        if settings.lora_path and not self._from_checkpoint:
            self._adapter = adapter_tensors(locate(settings.lora_path), model.network)
        self._is_open = True
