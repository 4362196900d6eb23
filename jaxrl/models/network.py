"""The decoder's weights as a flat dict, which everything outside this package works with."""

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

from jaxrl.distributed.mesh import Axes, sharding
from jaxrl.distributed.randomness import Purpose, root_key
from jaxrl.models.layers import Lora
from jaxrl.models.spec import ModelSpec
from jaxrl.models.transformer import Transformer

T = TypeVar("T")
Params = dict[str, jax.Array]
"""By Hugging Face name. Checkpoints use the same names."""


@dataclass(frozen=True)
class ParamSpec:
    path: tuple[Any, ...]
    shape: tuple[int, ...]
    axes: Axes
    start: tuple[float, float]
    """The mean and deviation of a random one."""


class Network:
    """An architecture's declarations, which drive initialisation, loading and restoring."""

    def __init__(self, architecture: ModelSpec, lora: Lora | None = None) -> None:
        self.spec, self.lora = architecture, lora
        self._graph, state = nnx.split(Transformer(architecture, lora or Lora()))
        self.param_specs = {
            _name(path): ParamSpec(path, weight.get_value().shape, weight.axes, weight.start)
            for path, weight in nnx.to_flat_state(state)
        }
        self.adapter = [name for name in self.param_specs if ".lora_" in name]
        self.base = [name for name in self.param_specs if ".lora_" not in name]
        self.trained, self.frozen = (self.adapter, self.base) if lora else (self.base, [])
        self.size = self.count(self.param_specs)

    def count(self, names: Iterable[str]) -> int:
        return sum(math.prod(self.param_specs[name].shape) for name in names)

    def only_trained(self, by_name: Mapping[str, T]) -> dict[str, T]:
        """The part that has gradients and optimizer state, and that checkpoints hold."""
        return {name: by_name[name] for name in self.trained}

    def bind(self, weights: Params) -> Transformer:
        by_path = {d.path: weights[name] for name, d in self.param_specs.items()}
        return nnx.merge(self._graph, traverse_util.unflatten_dict(by_path))

    def shardings(self, mesh: Mesh) -> dict[str, NamedSharding]:
        return {name: sharding(mesh, d.shape, d.axes) for name, d in self.param_specs.items()}

    def abstract(self, mesh: Mesh, dtype: str = "float32") -> dict[str, jax.ShapeDtypeStruct]:
        """Trained weights are float32, and frozen ones have the compute type."""
        kinds = dict.fromkeys(self.trained, "float32")
        return {
            name: jax.ShapeDtypeStruct(
                self.param_specs[name].shape, kinds.get(name, dtype), sharding=target
            )
            for name, target in self.shardings(mesh).items()
        }

    def for_sampling(self, weights: Params, mesh: Mesh, dtype: str) -> Params:
        """Some weights in the compute type, laid out so that each device holds whole heads."""
        a, result = self.spec, {}
        copies = a.split_kv_heads(mesh.shape["tensor"]) // a.num_key_value_heads
        for name, weight in weights.items():
            weight = weight.astype(dtype)
            if self.param_specs[name].axes[0] == "kv_heads":
                by_head = weight.reshape(a.num_key_value_heads, -1)
                weight = jnp.repeat(by_head, copies, axis=0).reshape(-1, *weight.shape[1:])
            result[name] = weight
        return result

    @property
    def passes_per_gradient(self) -> int:
        """Its cost in forward passes: frozen weights need no gradient of their own."""
        return 2 if self.lora else 3

    def forward_flops(self, tokens: int, targets: int) -> float:
        """Of the products with weights, when `targets` of the tokens reach the output head."""
        table = self.spec.vocab_size * self.spec.hidden_size
        layers = self.size - table * (1 if self.spec.tie_word_embeddings else 2)
        return 2.0 * (layers * tokens + table * targets)

    def random_weights(self, abstract: Mapping[str, jax.ShapeDtypeStruct], seed: int) -> Params:
        """The same values on any mesh, made where they will live."""
        key = root_key(seed, Purpose.WEIGHTS)
        return {
            name: _initial(
                key, np.uint32(zlib.crc32(name.encode())), like, self.param_specs[name].start
            )
            for name, like in abstract.items()
        }


def _name(path: tuple[Any, ...]) -> str:
    name = ".".join(map(str, path))
    return name if path[0] == "lm_head" else f"model.{name}"


@functools.partial(jax.jit, static_argnums=(2, 3))
def _initial(
    key: np.ndarray, salt: np.uint32, like: jax.ShapeDtypeStruct, start: tuple[float, float]
) -> jax.Array:
    mean, deviation = start
    value = jnp.full(like.shape, mean, jnp.float32)
    if deviation:
        value += deviation * jax.random.normal(jax.random.fold_in(key, salt), like.shape)
    return jax.lax.with_sharding_constraint(value.astype(like.dtype), like.sharding)
