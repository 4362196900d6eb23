"""How a config and an architecture are laid out on devices: meshes, kernels and programs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from jaxrl.config.parse import updated
from jaxrl.config.presets import resolve
from jaxrl.config.schema import Config, OptimizerConfig
from jaxrl.errors import InputError
from jaxrl.kernels.backends import Kernels, choose_kernels
from jaxrl.kernels.logprobs import Distribution
from jaxrl.learning import sizes as batch_sizes
from jaxrl.learning.gradients import Gradients
from jaxrl.models.adapter import read_lora
from jaxrl.models.architecture import Architecture
from jaxrl.models.model import Model
from jaxrl.parallel.mesh import platform, sampling_mesh, training_mesh
from jaxrl.parallel.randomness import Purpose, root_key
from jaxrl.sampling import sizes as sampler_sizes
from jaxrl.sampling.choice import Choice
from jaxrl.sampling.programs import Programs
from jaxrl.sampling.sampler import Sampler
from jaxrl.sampling.stop_strings import StopStrings

_LARGE = 10**7
"""Parameters. A smaller model compiles at once, and its memory does not matter."""
_CONTEXT_TOKENS, _SHARED_ON_CPU = 4096, 512


class Vocabulary(Protocol):
    size: int
    stop_ids: tuple[int, ...]

    def decode(self, ids: Sequence[int]) -> str: ...


class Layout:
    """Touches no device, so a plan can use those of a pod that is not there."""

    def __init__(
        self,
        config: Config,
        architecture: Architecture,
        vocabulary: Vocabulary,
        devices: Sequence[Any],
    ) -> None:
        self.config = fit_context(resolve(config), architecture)
        self._vocabulary, self.devices = vocabulary, devices
        self.model = Model(architecture, read_lora(config.model))
        self.mesh = training_mesh(config.mesh, devices)
        on_cpu = platform(self.mesh) == "cpu"
        self.dtype = config.model.dtype or ("float32" if on_cpu else "bfloat16")
        self.abstract_weights = self.model.abstract(self.mesh, self.dtype)

        architecture.check_tensor_axis("mesh.tensor", self.mesh.shape["tensor"])
        tensor = config.mesh.sampler_tensor
        tensor = tensor or sampler_sizes.choose_tensor_axis(self.model, self.mesh, self.dtype)
        self.sampling_mesh = sampling_mesh(self.mesh, tensor)
        architecture.check_tensor_axis("mesh.sampler_tensor", tensor)
        self.kernels = Kernels()
        if config.model.kernels == "auto":
            capped, dim = bool(architecture.attn_logit_softcapping), architecture.head_dim
            heads = architecture.split_kv_heads(tensor) // tensor
            self.kernels = choose_kernels(devices[0], self.dtype, dim, capped, heads)

    def __str__(self) -> str:
        training, sampling = (
            " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
            for mesh in (self.mesh, self.sampling_mesh)
        )
        kind = self.mesh.devices.flat[0].device_kind
        return (
            f"{self.mesh.size} x {kind} in {self.dtype}: training on {training}, sampling on "
            f"{sampling}; attention by {self.kernels}"
        )

    @property
    def in_rounds(self) -> bool:
        """Whether training's samples may be left unfinished by a round."""
        rollout = self.config.rollout
        return bool(rollout.agent) or (rollout.round_tokens or 0) < rollout.max_new_tokens

    @property
    def context_tokens(self) -> int:
        return context_limit(self.config, self.model.architecture)

    @property
    def compiles_ahead(self) -> bool:
        """Whether to compile the update during the first collection.

        A GPU's compiler times kernels on the device, which must be idle for that. And processes on
        CPUs must compile in one order.
        """
        kind, processes = platform(self.mesh), {device.process_index for device in self.devices}
        is_safe = kind == "tpu" or (kind == "cpu" and len(processes) == 1)
        return is_safe and self.model.size >= _LARGE

    @property
    def fills_heap(self) -> bool:
        return platform(self.mesh) == "cpu" and self.model.size >= _LARGE

    def sampler(
        self,
        purpose: Purpose,
        choice: Choice,
        lengths: np.ndarray | None,
        groups: int,
        group_size: int,
    ) -> Sampler:
        """A sampler shaped for `groups` prompts at a time, out of prompts of these lengths.

        Without lengths it is for turns, which may be of any that the context allows.
        """
        rollout, longest = self.config.rollout, self.config.rollout.max_new_tokens
        if lengths is None:
            # Every prefill costs a whole row, and a CPU cannot afford a long one.
            longest, on_cpu = self.context_tokens, platform(self.mesh) == "cpu"
            lengths = np.array([min(longest, _SHARED_ON_CPU) if on_cpu else longest])
        sizes = sampler_sizes.choose_sizes(
            self.model,
            self.sampling_mesh,
            self.dtype,
            lengths,
            groups=groups,
            group_size=group_size,
            max_new_tokens=longest,
            slots=rollout.slots_per_replica,
            in_rounds=purpose == Purpose.TRAIN and self.in_rounds,
        )
        programs = Programs(
            self.model,
            self.abstract_weights,
            self.sampling_mesh,
            self.dtype,
            self.kernels,
            sizes,
            self._distribution(choice.temperature),
            choice,
            self._vocabulary.stop_ids,
        )
        strings = rollout.stop_strings
        if "" in strings:
            raise InputError("rollout.stop_strings holds an empty string.")
        stop = StopStrings(strings, self._vocabulary.decode) if strings else None
        return Sampler(programs, root_key(self.config.run.seed, purpose), stop)

    def _distribution(self, temperature: float) -> Distribution:
        cap = self.model.architecture.final_logit_softcapping
        return Distribution(self._vocabulary.size, temperature, cap)

    def rollout_sampler(self, lengths: np.ndarray | None, groups: int, group_size: int) -> Sampler:
        rollout = self.config.rollout
        choice = Choice(rollout.temperature, rollout.top_p, rollout.top_k)
        return self.sampler(Purpose.TRAIN, choice, lengths, groups, group_size)

    def training_sampler(self, lengths: np.ndarray) -> Sampler:
        rollout = self.config.rollout
        groups = rollout.prompts_in_flight or rollout.prompts_per_step
        return self.rollout_sampler(
            None if rollout.agent else lengths, groups, rollout.samples_per_prompt
        )

    def eval_sampler(self, sets: Sequence[np.ndarray]) -> Sampler:
        """For evaluation sets with these prompt lengths."""
        rollout, size = self.config.rollout, self.config.eval.samples_per_prompt
        choice, groups = Choice(self.config.eval.temperature), max(map(len, sets))
        if rollout.agent:
            groups = min(groups, rollout.groups_at_once(size))
        lengths = None if rollout.agent else np.concatenate(sets)
        return self.sampler(Purpose.EVAL, choice, lengths, groups, size)

    def serving_sampler(self) -> Sampler:
        rollout, mesh = self.config.rollout, self.sampling_mesh
        slots = rollout.slots_per_replica or (4 if platform(mesh) == "cpu" else 64)
        choice = Choice(1.0, top_k=rollout.top_k, per_slot=True)
        return self.sampler(Purpose.EVAL, choice, None, slots * mesh.shape["replica"], 1)

    def gradients(self, lengths: np.ndarray, like: Gradients | None = None) -> Gradients:
        """With `like`, for the micro-batches of another model."""
        config, model, algorithm = self.config, self.model, self.config.algorithm
        lengths = np.ones(1, int) if config.rollout.agent else lengths
        sizes = batch_sizes.choose_sizes(
            config, model, self.mesh, self.dtype, self.kernels, lengths
        )
        return Gradients(
            model,
            self.mesh,
            self.dtype,
            self.kernels,
            dataclasses.replace(like.sizes, scan_layers=sizes.scan_layers) if like else sizes,
            self._distribution(1.0 if algorithm.supervised else config.rollout.temperature),
            algorithm,
            config.model.remat,
        )

    def resolved(
        self, sampler: Sampler | None, gradients: Gradients, optimizer: OptimizerConfig
    ) -> Config:
        """The config with each automatic choice written out."""
        config, replace, sizes = self.config, dataclasses.replace, gradients.sizes
        return replace(
            config,
            run=replace(config.run, max_epochs=config.run.epoch_limit),
            model=replace(config.model, dtype=self.dtype),
            data=replace(config.data, max_prompt_tokens=row_limit(config, self.model.architecture)),
            rollout=replace(
                config.rollout, slots_per_replica=sampler.sizes.slots if sampler else None
            ),
            optimizer=replace(
                optimizer, micro_batch_tokens_per_shard=sizes.rows_per_shard * sizes.row_tokens
            ),
            mesh=replace(
                config.mesh, **self.mesh.shape, sampler_tensor=self.sampling_mesh.shape["tensor"]
            ),
        )


def context_limit(config: Config, architecture: Architecture) -> int:
    """The most tokens that one turn reads and writes."""
    context, rollout = architecture.max_position_embeddings, config.rollout
    if (limit := rollout.max_context_tokens) and limit > context:
        raise InputError(
            f"rollout.max_context_tokens={limit} exceeds the model's context of {context} tokens."
        )
    return limit or min(context, max(_CONTEXT_TOKENS, 2 * rollout.max_new_tokens))


def fit_context(config: Config, architecture: Architecture) -> Config:
    """With an agent's `rollout.max_context_tokens` written out."""
    if not config.rollout.agent:
        return config
    return updated(config, {"rollout.max_context_tokens": context_limit(config, architecture)})


def prompt_limit(config: Config, architecture: Architecture) -> int:
    context, response = architecture.max_position_embeddings, config.rollout.max_new_tokens
    limit = config.data.max_prompt_tokens or max(1, context - response)
    if limit + response > context:
        raise InputError(
            f"rollout.max_new_tokens={response} and a prompt of {limit} "
            f"(data.max_prompt_tokens) exceed the model's context of {context} tokens."
        )
    return limit


def row_limit(config: Config, architecture: Architecture) -> int:
    """The most tokens in a row of data: a prompt, or for supervised training a conversation."""
    if config.rollout.agent:
        return context_limit(config, architecture)
    if not config.algorithm.supervised:
        return prompt_limit(config, architecture)
    limit, context = config.data.max_prompt_tokens, architecture.max_position_embeddings
    if limit and limit > context:
        raise InputError(
            f"data.max_prompt_tokens={limit} exceeds the model's context of {context} tokens."
        )
    return limit or context
