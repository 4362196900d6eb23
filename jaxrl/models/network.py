"""A model's parameters as a flat dict, which is how all other packages handle them."""

import functools
import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax.sharding import Mesh, NamedSharding

from jaxrl.config.schema import ModelConfig
from jaxrl.distributed.mesh import Axes, sharding
from jaxrl.distributed.randomness import Purpose, root_key
from jaxrl.errors import InputError
from jaxrl.models.layers import Lora, Section, targets_of
from jaxrl.models.spec import ModelSpec
from jaxrl.models.transformer import Transformer

T = TypeVar("T")
Params = dict[str, jax.Array]
"""Parameters by their Hugging Face names. Checkpoints use the same names."""


@dataclass(frozen=True)
class ParamSpec:
    """Everything about a parameter but its value."""

    path: tuple[Any, ...]
    """Where it is in the `Transformer`'s tree of modules."""
    shape: tuple[int, ...]
    axes: Axes
    """The logical axis of each dimension."""
    init_mean: float
    init_std: float
    """A random value is drawn from the normal distribution with this mean and deviation."""
    sections: tuple[Section, ...]
    """The heads along the first dimension, where the tensor axis must keep them whole."""
    keeps_float32: bool
    """Whether it stays float32 in any compute type."""
    is_buffer: bool
    """Whether training must leave it as it is. It is stored with the trained parameters."""

    def dtype(self, compute_type: str) -> str:
        return "float32" if self.keeps_float32 else compute_type


class Network:
    """A transformer without values: the names, shapes and shardings of its parameters.

    Initialising, loading, restoring and compiling ahead of time all follow `param_specs`.

    Attributes:
        param_specs: The `ParamSpec` of each parameter, by name.
        adapter: The names of the LoRA parameters.
        value_head: The names of the value head's parameters.
        base: The names of all other parameters.
        trained: The names of the parameters that training changes: the adapter if there is one, or
            else the base, and any value head.
        frozen: The names of the parameters that it leaves as they are.
        size: The number of scalars in all parameters.
    """

    def __init__(self, spec: ModelSpec, lora: Lora | None = None) -> None:
        self.spec = spec
        self.lora = lora
        self._graph, state = nnx.split(Transformer(spec, lora or Lora()))
        self.param_specs = {
            _name(path): ParamSpec(
                path=path,
                shape=param.get_value().shape,
                axes=param.axes,
                init_mean=param.init_mean,
                init_std=param.init_std,
                sections=param.sections,
                keeps_float32=param.keeps_float32,
                is_buffer=param.is_buffer,
            )
            for path, param in nnx.to_flat_state(state)
        }
        self.adapter = [name for name in self.param_specs if ".lora_" in name]
        self.value_head = [name for name in self.param_specs if name.startswith("score.")]
        added = {*self.adapter, *self.value_head}
        self.base = [name for name in self.param_specs if name not in added]
        self.trained = (self.adapter if lora else self.base) + self.value_head
        self.frozen = self.base if lora else []
        self.size = self.count(self.param_specs)
        if lora:
            _check_targets(lora, self.adapter)

    def count(self, names: Iterable[str]) -> int:
        """The number of scalars in the named parameters."""
        return sum(math.prod(self.param_specs[name].shape) for name in names)

    def only_trained(self, by_name: Mapping[str, T]) -> dict[str, T]:
        """The entries that have gradients and optimizer state, and that checkpoints hold."""
        return {name: by_name[name] for name in self.trained}

    def bind(self, params: Params) -> Transformer:
        """The transformer with these values for its parameters, ready to be called."""
        by_path = {param_spec.path: params[name] for name, param_spec in self.param_specs.items()}
        return nnx.merge(self._graph, traverse_util.unflatten_dict(by_path))

    def shardings(self, mesh: Mesh) -> dict[str, NamedSharding]:
        """How each parameter is split over `mesh`."""
        return {
            name: sharding(mesh, param_spec.shape, param_spec.axes)
            for name, param_spec in self.param_specs.items()
        }

    def abstract(self, mesh: Mesh, dtype: str = "float32") -> dict[str, jax.ShapeDtypeStruct]:
        """The shape, type and sharding of each parameter in training.

        Trained parameters are float32, and frozen ones have the compute type `dtype`.
        """
        trained = set(self.trained)
        return {
            name: jax.ShapeDtypeStruct(
                shape=self.param_specs[name].shape,
                dtype="float32" if name in trained else self.param_specs[name].dtype(dtype),
                sharding=param_sharding,
            )
            for name, param_sharding in self.shardings(mesh).items()
        }

    def for_sampling(self, params: Params, mesh: Mesh, dtype: str) -> Params:
        """Some or all parameters as the sampler needs them, in the compute type `dtype`.

        Each device of the tensor axis gets its own heads of every section side by side. For that,
        key-value heads are repeated until they divide by the axis.
        """
        if self.value_head:
            raise InputError("A model with a value head predicts no tokens, so it cannot sample.")
        result = {}
        for name, param in params.items():
            param_spec = self.param_specs[name]
            param = param.astype(param_spec.dtype(dtype))
            if self.is_rearranged(name, mesh):
                param = _by_shard(param, param_spec.sections, mesh.shape["tensor"])
            result[name] = param
        return result

    def is_rearranged(self, name: str, mesh: Mesh) -> bool:
        """Whether `for_sampling` repeats or reorders a parameter's rows."""
        sections = self.param_specs[name].sections
        tensor = mesh.shape["tensor"]
        is_repeated = any(section.heads % tensor for section in sections)
        return is_repeated or (len(sections) > 1 and tensor > 1)

    @property
    def passes_per_gradient(self) -> int:
        """The cost of a gradient, in forward passes. Frozen parameters save one of the three."""
        return 2 if self.lora else 3

    def forward_flops(self, tokens: int, targets: int) -> float:
        """The FLOPs of a forward pass over `tokens`, of which `targets` reach the output head.

        Products with parameters count, and of the experts only those that a token takes. So does a
        delta net's recurrence. Attention's scores do not.
        """
        per_token = self._active_size
        if delta_net := self.spec.delta_net:
            # A token reads the state with its key, adds to it, and reads it with its query.
            state_size = delta_net.value_heads * delta_net.key_dim * delta_net.value_dim
            per_token += 3 * state_size * len(self.spec.linear_layers)
        return 2.0 * (per_token * tokens + self._head_size * targets)

    @property
    def weights_per_token(self) -> float:
        """The number of parameters that a token is multiplied by, with the output head."""
        return self._active_size + self._head_size

    @property
    def _head_size(self) -> int:
        return 0 if self.value_head else self.spec.vocab_size * self.spec.hidden_size

    @functools.cached_property
    def _active_size(self) -> float:
        """The number of parameters that a token is multiplied by, without the output head."""
        size = 0.0
        for name, param_spec in self.param_specs.items():
            if param_spec.axes[0] == "experts":
                assert self.spec.experts is not None
                size += self.count([name]) * self.spec.experts.active / self.spec.experts.count
            elif param_spec.axes[0] != "vocab":
                size += self.count([name])
        return size

    def random_params(self, abstract: Mapping[str, jax.ShapeDtypeStruct], seed: int) -> Params:
        """Random values for the parameters in `abstract`, made on the devices that will hold them.

        A value depends on the seed and the parameter's name, and not on the mesh.
        """
        key = root_key(seed, Purpose.WEIGHTS)
        params = {}
        for name, like in abstract.items():
            param_spec = self.param_specs[name]
            name_hash = np.uint32(zlib.crc32(name.encode()))
            params[name] = _initial(key, name_hash, like, param_spec.init_mean, param_spec.init_std)
        return params


def _check_targets(lora: Lora, adapter: Iterable[str]) -> None:
    """Refuse a target that gave nothing an adapter. The default targets suit every model."""
    matched = {target for name in adapter for target in targets_of(name.split(".")[-3])}
    unmatched = [target for target in lora.targets if target not in matched]
    if unmatched and set(lora.targets) != set(ModelConfig().lora_targets):
        raise InputError(
            f"model.lora_targets: this model has no {', '.join(unmatched)} that takes an adapter. "
            "Routed experts and routers take none."
        )


def _by_shard(param: jax.Array, sections: Iterable[Section], shards: int) -> jax.Array:
    """The rows in the order of the shards, and for each shard in the order of the sections."""
    parts = []
    start = 0
    for section in sections:
        rows = param[start : start + section.heads * section.width]
        copies = section.heads_per_shard(shards) * shards // section.heads
        repeated = jnp.repeat(rows.reshape(section.heads, -1), copies, axis=0)
        parts.append(repeated.reshape(shards, -1, *param.shape[1:]))
        start += len(rows)
    return jnp.concatenate(parts, axis=1).reshape(-1, *param.shape[1:])


def _name(path: tuple[Any, ...]) -> str:
    """The Hugging Face name of the parameter at `path`."""
    name = ".".join(map(str, path))
    return name if path[0] in ("lm_head", "score") else f"model.{name}"


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _initial(
    key: np.ndarray, name_hash: np.uint32, like: jax.ShapeDtypeStruct, mean: float, std: float
) -> jax.Array:
    """A random parameter with the shape, type and sharding of `like`."""
    value = jnp.full(like.shape, mean, jnp.float32)
    if std:
        value += std * jax.random.normal(jax.random.fold_in(key, name_hash), like.shape)
    return jax.lax.with_sharding_constraint(value.astype(like.dtype), like.sharding)
