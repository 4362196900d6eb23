"""AdamW or a user's optimizer, with clipping, and the learning-rate schedule."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxrl.config.functions import find_function, without_folder
from jaxrl.config.schema import OptimizerConfig
from jaxrl.distributed.mesh import replicated
from jaxrl.errors import InputError
from jaxrl.models.network import Network, Params


def learning_rate(config: OptimizerConfig, update: int) -> float:
    """The rate of an update, counted from 0. Neither the first nor the last planned one is 0."""
    if update < config.warmup_updates:
        return config.learning_rate * (update + 1) / config.warmup_updates
    if config.decay == "constant":
        return config.learning_rate
    assert config.decay_updates is not None
    done = min(1.0, (update - config.warmup_updates) / config.decay_updates)
    left = 1 - done if config.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    floor = config.final_rate_fraction
    return config.learning_rate * (floor + (1 - floor) * left)


Abstract = Mapping[str, jax.ShapeDtypeStruct]


class _AdamW:
    """The state is Adam's alone, so it fits whichever settings a resume brings."""

    identity = ""

    def __init__(self, config: OptimizerConfig, weights: Abstract) -> None:
        self._adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
        matrices = {name: len(weight.shape) > 1 for name, weight in weights.items()}
        self._decay = optax.add_decayed_weights(config.weight_decay, matrices)
        self.init = self._adam.init

    def update(self, gradients: Params, state: Any, weights: Params, rate: float) -> Any:
        updates, state = self._adam.update(gradients, state)
        updates, _ = self._decay.update(updates, self._decay.init(weights), weights)
        return optax.tree.scale(-rate, updates), state


class _Own:
    """A user's optimizer. Its state is flat, under `number:weight's name`, whatever its classes."""

    def __init__(self, spec: str, weights: Abstract) -> None:
        self._make = find_function("optimizer.function", spec, "learning_rate")
        try:
            state = jax.eval_shape(lambda rate, w: self._make(rate).init(w), 1.0, weights)
            leaves, self._tree = jax.tree.flatten_with_path(state)
            keys = ([k.key for k in path if getattr(k, "key", "") in weights] for path, _ in leaves)
            self._names = [f"{number}:{''.join(key)}" for number, key in enumerate(keys)]
            jax.eval_shape(self.update, weights, self._flat(state), weights, 1.0)
            stores_rate = self._stores_rate(weights)
        except Exception as error:  # the user's own code, which may raise anything
            raise InputError(
                f"optimizer.function: {spec} gives no Optax optimizer that works with a traced "
                f"rate: {type(error).__name__}: {error}"
            ) from error
        if stores_rate:
            raise InputError(
                f"optimizer.function: {spec} keeps the rate in its state, where the schedule "
                "cannot reach it. Leave out optax.inject_hyperparams."
            )
        shapes = [(jax.tree_util.keystr(path), x.shape, str(x.dtype)) for path, x in leaves]
        self.identity = f"{without_folder(spec)} {hashlib.sha256(str(shapes).encode()).hexdigest()}"

    def _stores_rate(self, weights: Abstract) -> bool:
        def agree() -> jax.Array:
            small = {name: jnp.ones([2] * len(weight.shape)) for name, weight in weights.items()}
            states = (self._make(jnp.float32(rate)).init(small) for rate in (1, 0.5))
            return jnp.array(
                jax.tree.leaves(jax.tree.map(lambda x, y: (x == y).all(), *states))
            ).all()

        return not jax.jit(agree)()

    def _flat(self, state: Any) -> dict[str, Any]:
        return dict(zip(self._names, jax.tree.leaves(state), strict=True))

    def init(self, weights: Params) -> dict[str, Any]:
        return self._flat(self._make(jnp.ones(())).init(weights))

    def update(self, gradients: Params, state: Any, weights: Params, rate: float) -> Any:
        state = jax.tree.unflatten(self._tree, [state[name] for name in self._names])
        updates, state = self._make(rate).update(gradients, state, weights)
        return updates, self._flat(state)


class Optimizer:
    def __init__(self, config: OptimizerConfig, model: Network, mesh: Mesh) -> None:
        abstract = model.only_trained(model.abstract(mesh))
        rule = _Own(config.function, abstract) if config.function else _AdamW(config, abstract)
        self.identity = rule.identity
        """Equal for optimizers that can take over each other's state."""

        def apply_update(
            weights: Params, state: Any, gradients: Params, norm: jax.Array, rate: float
        ) -> tuple[Params, Any]:
            if (limit := config.max_grad_norm) is not None:
                gradients = optax.tree.scale(limit / jnp.maximum(norm, limit), gradients)
            updates, state = rule.update(gradients, state, weights, rate)
            return optax.apply_updates(weights, updates), state

        def place(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> Any:
            """Left to itself, the compiler would replicate the moments."""
            weight = abstract.get(getattr(path[-1], "key", "").rpartition(":")[2])
            if weight is not None and weight.shape == leaf.shape:
                return weight.sharding
            return replicated(mesh)

        by_weight = model.only_trained(model.shardings(mesh))
        by_state = jax.tree.map_with_path(place, jax.eval_shape(rule.init, abstract))
        self.init = jax.jit(rule.init, out_shardings=by_state)
        self.norm = jax.jit(optax.tree.norm, out_shardings=replicated(mesh))
        self.apply = jax.jit(
            apply_update, out_shardings=(by_weight, by_state), donate_argnums=(0, 1)
        )
        self.abstract_state = self.init.eval_shape(abstract)
