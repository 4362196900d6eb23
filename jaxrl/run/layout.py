"""How a config and an architecture are laid out on devices: meshes, kernels and programs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from jax.sharding import Mesh

from jaxrl.config.parse import updated
from jaxrl.config.presets import resolve
from jaxrl.config.schema import Config, OptimizerConfig
from jaxrl.distributed.mesh import bytes_per_device, platform, sampling_mesh, training_mesh
from jaxrl.distributed.randomness import Purpose, root_key
from jaxrl.errors import InputError
from jaxrl.kernels.backends import Kernels, choose_kernels
from jaxrl.kernels.logprobs import Distribution
from jaxrl.learning import sizes as batch_sizes
from jaxrl.learning.gradients import Gradients
from jaxrl.models.lora import read_lora
from jaxrl.models.network import Network
from jaxrl.models.spec import ModelSpec
from jaxrl.sampler.runner import ModelRunner
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sampling import Truncation
from jaxrl.sampler.sequence import SamplingParams
from jaxrl.sampler.sizes import Demand, Sizer
from jaxrl.sampler.stop_strings import StopStrings

_LARGE = 10**7
"""Parameters. A smaller model compiles at once, and its memory does not matter."""
_CONTEXT_TOKENS = 4096


class Vocabulary(Protocol):
    size: int
    stop_ids: tuple[int, ...]

    def decode(self, ids: Sequence[int]) -> str: ...


class Layout:
    """Touches no device, so a plan can use those of a pod that is not there."""

    def __init__(
        self,
        config: Config,
        architecture: ModelSpec,
        vocabulary: Vocabulary,
        devices: Sequence[Any],
    ) -> None:
        self.config = fit_context(resolve(config), architecture)
        self._vocabulary, self.devices = vocabulary, devices
        self.model = Network(architecture, read_lora(config.model))
        self.mesh = training_mesh(config.mesh, devices)
        on_cpu = platform(self.mesh) == "cpu"
        self.dtype = config.model.dtype or ("float32" if on_cpu else "bfloat16")
        self.abstract_weights = self.model.abstract(self.mesh, self.dtype)

        architecture.check_tensor_axis("mesh.tensor", self.mesh.shape["tensor"])
        self._sampling_mesh = None
        if config.mesh.sampler_tensor:
            self._sampling_mesh = sampling_mesh(self.mesh, config.mesh.sampler_tensor)
            architecture.check_tensor_axis("mesh.sampler_tensor", config.mesh.sampler_tensor)
        self.kernels = Kernels()
        if config.model.kernels == "auto":
            self.kernels = choose_kernels(
                devices[0],
                self.dtype,
                architecture.head_dim,
                bool(architecture.attn_logit_softcapping),
                architecture.num_attention_heads // architecture.num_key_value_heads,
            )

    def describe(self, sampler: Sampler | None) -> str:
        def axes(mesh: Mesh) -> str:
            return " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items())

        kind = self.mesh.devices.flat[0].device_kind
        sampling = f", sampling on {axes(sampler.runner.mesh)}" if sampler else ""
        return (
            f"{self.mesh.size} x {kind} in {self.dtype}: training on {axes(self.mesh)}{sampling}; "
            f"attention by {self.kernels}"
        )

    @property
    def context_tokens(self) -> int:
        return context_limit(self.config, self.model.spec)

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

    def held_in_training(self, optimizer_state: Any, teacher_weights: Any) -> dict[str, int]:
        """The bytes that stay on each device for the whole run, by what they hold."""
        trained = self.model.only_trained(self.abstract_weights)
        return {
            "weights": bytes_per_device(self.abstract_weights),
            "optimizer": bytes_per_device(optimizer_state),
            "reference": bytes_per_device(trained) if self.config.algorithm.kl_weight else 0,
            **({"teacher": bytes_per_device(teacher_weights)} if teacher_weights else {}),
        }

    def demand(self, groups: int, group_size: int, longest_prompt: int | None) -> Demand:
        """Without a longest prompt it is for turns, which may fill the context."""
        if longest_prompt is None:
            tokens = self.context_tokens
            name = "a turn of rollout.max_context_tokens"
        else:
            tokens = longest_prompt + self.config.rollout.max_new_tokens
            name = "the longest prompt with rollout.max_new_tokens"
        return Demand(
            groups=groups, group_size=group_size, longest_tokens=tokens, longest_name=name
        )

    def eval_demand(self, sets: Sequence[np.ndarray]) -> Demand:
        """For evaluation sets with these prompt lengths."""
        rollout = self.config.rollout
        size = self.config.eval.samples_per_prompt
        groups = max(map(len, sets))
        if rollout.agent:
            return self.demand(min(groups, rollout.groups_at_once(size)), size, None)
        return self.demand(groups, size, max(int(lengths.max()) for lengths in sets))

    def training_demand(self, lengths: np.ndarray, sets: Sequence[np.ndarray]) -> Demand:
        """Evaluation shares this sampler, and widens it only up to a given number of slots."""
        rollout = self.config.rollout
        size = rollout.samples_per_prompt
        groups = rollout.prompts_in_flight or rollout.prompts_per_step
        if sets and rollout.slots_per_replica:
            held_out = self.eval_demand(sets)
            groups = max(groups, math.ceil(held_out.groups * held_out.group_size / size))
        longest = max(int(prompts.max()) for prompts in (lengths, *sets))
        return self.demand(groups, size, None if rollout.agent else longest)

    def sampler(
        self,
        demand: Demand,
        held_bytes: int | None = None,
        *,
        any_top_p: bool = False,
        must_fit: bool = True,
    ) -> Sampler:
        """`held_bytes` of each device are not the sampler's to use; by default the weights'."""
        rollout = self.config.rollout
        if "" in rollout.stop_strings:
            raise InputError("rollout.stop_strings holds an empty string.")
        sizer = Sizer(
            model=self.model,
            weights=self.abstract_weights,
            dtype=self.dtype,
            kernel=self.kernels.paged,
            demand=demand,
            held_bytes=held_bytes or bytes_per_device(self.abstract_weights),
            slots=rollout.slots_per_replica,
            cache_tokens=rollout.cache_tokens_per_replica,
        )
        mesh = self._sampling_mesh or sizer.choose_mesh(self.mesh)
        if must_fit:
            sizer.check_memory(mesh)
        params = self.rollout_params
        runner = ModelRunner(
            self.model,
            self.abstract_weights,
            mesh,
            self.dtype,
            self.kernels.paged,
            sizer.choose_sizes(mesh),
            self._distribution(1.0),
            Truncation(top_p=any_top_p or params.top_p < 1, max_top_k=params.top_k),
            self._vocabulary.stop_ids,
        )
        if not rollout.stop_strings:
            return Sampler(runner)
        return Sampler(runner, StopStrings(rollout.stop_strings, self._vocabulary.decode))

    @property
    def rollout_params(self) -> SamplingParams:
        rollout = self.config.rollout
        return SamplingParams(
            key=self._key(Purpose.TRAIN),
            max_new_tokens=rollout.max_new_tokens,
            temperature=rollout.temperature,
            top_p=rollout.top_p or 1.0,
            top_k=rollout.top_k or 0,
        )

    @property
    def eval_params(self) -> SamplingParams:
        return SamplingParams(
            key=self._key(Purpose.EVAL),
            max_new_tokens=self.config.rollout.max_new_tokens,
            temperature=self.config.eval.temperature,
        )

    def _key(self, purpose: Purpose) -> tuple[int, int]:
        return tuple(root_key(self.config.run.seed, purpose).tolist())

    def _distribution(self, temperature: float) -> Distribution:
        cap = self.model.spec.final_logit_softcapping
        return Distribution(self._vocabulary.size, temperature, cap)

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
            data=replace(config.data, max_prompt_tokens=row_limit(config, self.model.spec)),
            rollout=replace(
                config.rollout,
                slots_per_replica=sampler.sizes.slots if sampler else None,
                cache_tokens_per_replica=sampler.sizes.cache_tokens if sampler else None,
            ),
            optimizer=replace(
                optimizer, micro_batch_tokens_per_shard=sizes.rows_per_shard * sizes.row_tokens
            ),
            mesh=replace(
                config.mesh,
                **self.mesh.shape,
                sampler_tensor=(sampler.runner.mesh if sampler else self.mesh).shape["tensor"],
            ),
        )


def context_limit(config: Config, architecture: ModelSpec) -> int:
    """The most tokens that one turn reads and writes."""
    context, rollout = architecture.max_position_embeddings, config.rollout
    if (limit := rollout.max_context_tokens) and limit > context:
        raise InputError(
            f"rollout.max_context_tokens={limit} exceeds the model's context of {context} tokens."
        )
    return limit or min(context, max(_CONTEXT_TOKENS, 2 * rollout.max_new_tokens))


def fit_context(config: Config, architecture: ModelSpec) -> Config:
    """With an agent's `rollout.max_context_tokens` written out."""
    if not config.rollout.agent:
        return config
    return updated(config, {"rollout.max_context_tokens": context_limit(config, architecture)})


def prompt_limit(config: Config, architecture: ModelSpec) -> int:
    context, response = architecture.max_position_embeddings, config.rollout.max_new_tokens
    limit = config.data.max_prompt_tokens or max(1, context - response)
    if limit + response > context:
        raise InputError(
            f"rollout.max_new_tokens={response} and a prompt of {limit} "
            f"(data.max_prompt_tokens) exceed the model's context of {context} tokens."
        )
    return limit


def row_limit(config: Config, architecture: ModelSpec) -> int:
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
