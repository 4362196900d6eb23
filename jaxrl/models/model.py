"""A model laid out on devices: what the sampler and the trainer are made from."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jaxrl.checkpoint.state import Fingerprint, HubCommit
from jaxrl.config.schema import MeshConfig, ModelConfig
from jaxrl.distributed.fallback import cpu_fallback_warning
from jaxrl.distributed.heap import release_freed_memory
from jaxrl.distributed.hosts import HostGroup
from jaxrl.distributed.mesh import platform, sampling_mesh, training_mesh
from jaxrl.errors import InputError
from jaxrl.kernels.backends import PagedKernel, choose_kernels, plain_kernels
from jaxrl.kernels.checks import find_faults, without_faulty
from jaxrl.kernels.logprobs import Distribution
from jaxrl.kernels.shapes import ExpertShape, Heads, KernelShapes
from jaxrl.models.hf.export import export_model
from jaxrl.models.lora import read_lora
from jaxrl.models.network import Network, Params
from jaxrl.models.spec import ModelSpec
from jaxrl.storage.paths import Location, locate_workdir
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import Messages

AbstractParams = dict[str, jax.ShapeDtypeStruct]

_LARGE_PARAMETERS = 10**7
"""A smaller model compiles at once, and its memory does not matter."""


class Vocabulary(Protocol):
    """The part of a tokenizer that the programs depend on. A plan may have no more than this."""

    size: int
    stop_ids: tuple[int, ...]

    def decode(self, ids: Sequence[int]) -> str: ...


class ModelFiles(Protocol):
    """Where a model's description and its starting parameters come from."""

    folder: Location
    """The Hugging Face folder that has the config and the tokenizer."""
    hub_commit: HubCommit | None
    """The commit that the folder holds, if it came from the hub."""

    def load(self, model: "Model", abstract: AbstractParams) -> Params: ...

    def fingerprint(self, model: "Model") -> Fingerprint: ...


class Model:
    """A language model's spec, tokenizer and files, with its mesh, compute type and kernels.

    `jaxrl.load_model` makes one. It holds no trained parameters: a `Trainer` does. Making one
    touches no device, so a plan can give it those of a pod that is not there.
    """

    def __init__(
        self,
        *,
        spec: ModelSpec,
        vocabulary: Vocabulary,
        settings: ModelConfig,
        mesh_settings: MeshConfig,
        devices: Sequence[Any],
        hosts: HostGroup,
        files: ModelFiles | None = None,
        seed: int = 0,
        trainable: bool = True,
    ) -> None:
        """A model that is not `trainable` holds all its parameters in the compute type."""
        self.vocabulary = vocabulary
        self.settings = settings
        self.hosts = hosts
        self.seed = seed
        self.trainable = trainable
        self._files = files
        self._base_owner: Model | None = None

        # A teacher shares the policy's mesh, whatever its own experts are. So does a dense critic.
        if trainable and (spec.expert_layers or not spec.has_value_head):
            _check_expert_axis(spec, mesh_settings.expert)
        self.mesh = training_mesh(mesh_settings, devices)
        spec.check_tensor_axis("mesh.tensor", self.mesh.shape["tensor"])
        _check_sequence_axis(spec, mesh_settings.sequence, self.mesh.shape["tensor"])
        self.sampler_mesh = None
        """The sampler's mesh if the user has chosen it. Otherwise the sampler chooses."""
        if mesh_settings.sampler_tensor:
            self.sampler_mesh = sampling_mesh(self.mesh, mesh_settings.sampler_tensor)
            spec.check_tensor_axis("mesh.sampler_tensor", mesh_settings.sampler_tensor)

        self.dtype = settings.dtype or ("float32" if platform(self.mesh) == "cpu" else "bfloat16")
        self._set_spec(spec)
        self._kernel_shapes = _kernel_shapes(spec, self.dtype)
        self.kernels = plain_kernels(self._kernel_shapes)
        if settings.kernels == "auto":
            self.kernels = choose_kernels(devices[0], self._kernel_shapes)

    def with_value_head(self) -> "Model":
        """A critic that starts from this model's files, with a value head for its output head.

        With LoRA it has an adapter of its own, and the two share the memory of the frozen base.
        """
        critic = copy.copy(self)
        for cached in ("fingerprint", "frozen_params"):
            vars(critic).pop(cached, None)
        critic._base_owner = self
        critic._set_spec(dataclasses.replace(self.spec, has_value_head=True))
        return critic

    def encode(self, prompt: str | Messages) -> list[int]:
        """The tokens of a prompt, up to where the model's response begins.

        A string becomes a user's message if the model has a chat template.
        """
        is_chat = isinstance(prompt, list) and prompt and all(isinstance(m, dict) for m in prompt)
        if not (isinstance(prompt, str) or is_chat):
            raise InputError(f"A prompt is text or a list of messages, not {prompt!r:.100}.")
        text = self.tokenizer.render(prompt, self.settings.template_arguments)
        return self.tokenizer.encode([text])[0]

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens, special ones included."""
        return self.tokenizer.decode(self.check_tokens(tokens, "tokens").tolist())

    def export(
        self,
        params: Params,
        folder: str | os.PathLike[str],
        *,
        dtype: str | None = None,
        adapter: bool = False,
    ) -> None:
        """Write `params` to a folder, as a model that transformers can load.

        The folder must be new or empty, but for what `Trainer.save` wrote. `dtype` is by default
        the compute type. A LoRA adapter is merged into the model, or with `adapter` is written
        alone, for PEFT.
        """
        placed = self.place(params)
        export_model(
            self,
            lambda names: {name: placed[name] for name in names},
            locate_workdir(folder),
            dtype=dtype or self.dtype,
            as_adapter=adapter,
        )

    @property
    def tokenizer(self) -> Tokenizer:
        assert isinstance(self.vocabulary, Tokenizer), "A planned model has no tokenizer."
        return self.vocabulary

    @property
    def files(self) -> ModelFiles:
        assert self._files is not None, "A planned model has no files."
        return self._files

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """What the model is, wherever its files lie. Finding it checks the parameters' files."""
        return self.files.fingerprint(self)

    def check_files(self) -> Fingerprint:
        """Check the parameters' files now, and not when they are first needed."""
        return self.fingerprint

    @property
    def is_large(self) -> bool:
        return self.network.size >= _LARGE_PARAMETERS

    @property
    def is_large_on_cpu(self) -> bool:
        """Whether memory is worth some work to save: a CPU takes fresh pages for every program."""
        return self.is_large and platform(self.mesh) == "cpu"

    @property
    def abstract_trained(self) -> AbstractParams:
        """The shapes, types and shardings of the parameters that training changes."""
        return self.network.only_trained(self.abstract_params)

    @property
    def abstract_own(self) -> AbstractParams:
        """The same for the parameters that it does not share with the model it was made from."""
        return self.abstract_trained if self._base_owner else self.abstract_params

    @functools.cached_property
    def frozen_params(self) -> Params:
        """The base under a LoRA adapter. It is loaded once, for policy, reference and critic."""
        if self._base_owner:
            return {name: self._base_owner.frozen_params[name] for name in self.network.frozen}
        return self.load_params(self.network.frozen) if self.network.frozen else {}

    def starting_params(self) -> Params:
        """All parameters as the model's files have them."""
        return self.frozen_params | self.load_params(self.network.trained)

    def load_params(self, names: Sequence[str]) -> Params:
        """Some starting parameters."""
        return self.files.load(self, {name: self.abstract_params[name] for name in names})

    def place(self, params: Mapping[str, Any]) -> Params:
        """A user's parameters, checked, with the types and shardings that the programs take."""
        if not isinstance(params, Mapping):
            raise InputError(
                f"params must be a dict of arrays, such as trainer.params, not {params!r:.60}."
            )
        differing = sorted(map(str, params.keys() ^ self.abstract_params.keys()))
        if differing:
            raise InputError(
                f"These params are another model's: only one of the two has {differing[0]}."
            )
        return {name: _placed(name, params[name], x) for name, x in self.abstract_params.items()}

    def check_tokens(self, tokens: Any, name: str, *, is_prompt: bool = False) -> np.ndarray:
        """A user's token ids as an array. `name` says in an error which they are.

        A prompt may use the rows by which an embedding exceeds the tokenizer; a response may not.
        """
        if isinstance(tokens, str):
            raise InputError(f"{name} must be token ids, not text; use model.encode.")
        try:
            ids = np.asarray(tokens)
        except ValueError:  # lists of different lengths
            ids = None
        if ids is None or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError(f"{name} must be a list of token ids, not {tokens!r:.60}.")
        if is_prompt and not ids.size:
            raise InputError(f"{name} is empty, and a response needs a token before it.")
        size = self.spec.vocab_size if is_prompt else self.vocabulary.size
        outside = ids[(ids < 0) | (ids >= size)]
        if outside.size:
            raise InputError(
                f"{name} has the token {outside[0]}, out of the vocabulary's range 0 to {size - 1}."
            )
        return ids.astype(np.int32, copy=False)

    def distribution(self, temperature: float) -> Distribution:
        """How logits become probabilities at this temperature."""
        return Distribution(
            vocabulary=self.vocabulary.size,
            temperature=temperature,
            soft_cap=self.spec.final_logit_softcapping,
        )

    def check_kernels(self, warn: Callable[[str], None], *, samples: bool = True) -> None:
        """Replace a kernel that is wrong on any host by the next best. All hosts call this.

        A CPU's kernels are plain XLA, which the tests cover. There the one thing to warn of is an
        accelerator that JAX could not use.
        """
        if platform(self.mesh) == "cpu":
            if warning := cpu_fallback_warning():
                warn(warning)
            return
        used = self.kernels if samples else dataclasses.replace(self.kernels, paged=PagedKernel())
        faults: dict[str, str] = {}
        for of_one_host in self.hosts.all_gather(find_faults(used, self._kernel_shapes)):
            faults |= of_one_host
        self.kernels = without_faulty(self.kernels, self._kernel_shapes, faults, warn)
        if self.kernels.packed_attention is not used.packed_attention:
            self.check_kernels(warn, samples=samples)  # The replacement may be wrong too.

    def make_room(self) -> None:
        """On a CPU, give freed memory back to the system before a large allocation."""
        if self.is_large_on_cpu:
            release_freed_memory()

    def _set_spec(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.network = Network(spec, read_lora(self.settings))
        param_specs = self.network.param_specs
        self.abstract_params: AbstractParams = {
            name: like if self.trainable else like.update(dtype=param_specs[name].dtype(self.dtype))
            for name, like in self.network.abstract(self.mesh, self.dtype).items()
        }


def refuse_path(caller: str, model: Any) -> None:
    """Explain the mistake of giving a model's path in the place of the model."""
    if isinstance(model, str | os.PathLike):
        raise InputError(f"{caller} takes a model from jaxrl.load_model, not the path {model}.")


def _check_expert_axis(spec: ModelSpec, size: int) -> None:
    if size == 1:
        return
    if not spec.experts or not spec.expert_layers:
        raise InputError(
            f"mesh.expert={size} needs a mixture of experts, and this {spec.model_type} model has "
            "none; use mesh.fsdp."
        )
    if spec.experts.count % size:
        raise InputError(
            f"mesh.expert={size} does not divide the model's {spec.experts.count} experts."
        )


def _check_sequence_axis(spec: ModelSpec, size: int, tensor: int) -> None:
    for name, heads in spec.head_counts().items():
        if heads % (size * tensor):
            times_tensor = f" times mesh.tensor={tensor}" if tensor > 1 else ""
            raise InputError(
                f"mesh.sequence={size}{times_tensor} does not divide the model's {name}={heads}. "
                "Each of these devices attends over whole rows with its share of the heads."
            )


def _kernel_shapes(spec: ModelSpec, dtype: str) -> KernelShapes:
    """Layers that differ only in their windows count as one kind, which has a window."""
    has_window: dict[tuple[int, int], bool] = {}
    for attention in spec.attentions:
        kind = (attention.heads // attention.kv_heads, attention.head_dim)
        has_window[kind] = has_window.get(kind, False) or bool(attention.window)
    soft_cap = spec.attn_logit_softcapping
    heads = tuple(
        Heads(query_group=query_group, dim=dim, has_window=windowed, soft_cap=soft_cap)
        for (query_group, dim), windowed in has_window.items()
    )
    experts = None
    if spec.experts and spec.expert_layers:
        experts = ExpertShape(embed=spec.hidden_size, size=spec.experts.size)
    return KernelShapes(dtype=dtype, heads=heads, experts=experts)


def _placed(name: str, param: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    if np.shape(param) != like.shape:
        raise InputError(
            f"{name} has the shape {np.shape(param)}, and the model's is {like.shape}."
        )
    is_typed = isinstance(param, jax.Array) and param.dtype == like.dtype
    if is_typed and param.sharding.is_equivalent_to(like.sharding, like.ndim) and param.committed:
        return param
    return jax.device_put(param.astype(like.dtype), like.sharding)
