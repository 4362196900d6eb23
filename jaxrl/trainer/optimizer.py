"""AdamW or a user's optimizer, with clipping, and the learning-rate schedule."""

import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxrl.config.functions import find_function, without_folder
from jaxrl.config.schema import OptimizerConfig
from jaxrl.distributed.mesh import replicated
from jaxrl.errors import InputError
from jaxrl.models.model import AbstractParams
from jaxrl.models.network import Network, Params


def scheduled_rate(settings: OptimizerConfig, update: int) -> float:
    """The rate of an update, counted from 0. Neither the first nor the last planned one is 0."""
    if update < settings.warmup_updates:
        return settings.learning_rate * (update + 1) / settings.warmup_updates
    if settings.decay == "constant":
        return settings.learning_rate
    assert settings.decay_updates is not None
    done = min(1.0, (update - settings.warmup_updates) / settings.decay_updates)
    left = 1 - done if settings.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    floor = settings.final_rate_fraction
    return settings.learning_rate * (floor + (1 - floor) * left)


class Optimizer:
    """The jitted programs that start an optimizer's state and apply a gradient."""

    def __init__(self, settings: OptimizerConfig, network: Network, mesh: Mesh) -> None:
        if settings.decay != "constant" and settings.decay_updates is None:
            raise InputError(f"decay={settings.decay!r} needs its length: set decay_updates.")
        abstract = network.only_trained(network.abstract(mesh))
        rule: _AdamW | _UserRule
        if settings.function:
            rule = _UserRule(settings.function, abstract)
        else:
            rule = _AdamW(settings, abstract)
        self.identity = rule.identity
        """A name that is equal for optimizers that can take over each other's state."""

        def apply_update(
            gradients: Params, state: Any, params: Params, norm: jax.Array, rate: float
        ) -> tuple[Params, Any]:
            limit = settings.max_grad_norm
            if limit is not None:
                gradients = optax.tree.scale(limit / jnp.maximum(norm, limit), gradients)
            updates, state = rule.update(gradients, state, params, rate)
            # A buffer's gradient is 0, but weight decay or noise would still move it.
            buffers = {name: params[name] for name in params if network.param_specs[name].is_buffer}
            return optax.apply_updates(params, updates) | buffers, state

        def place(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> Any:
            """A moment is sharded like its parameter. The compiler would replicate it."""
            param = abstract.get(getattr(path[-1], "key", "").rpartition(":")[2])
            if param is not None and param.shape == leaf.shape:
                return param.sharding
            return replicated(mesh)

        by_param = network.only_trained(network.shardings(mesh))
        by_state = jax.tree.map_with_path(place, jax.eval_shape(rule.init, abstract))
        self.init = jax.jit(rule.init, out_shardings=by_state)
        self.norm = jax.jit(optax.tree.norm, out_shardings=replicated(mesh))
        # The new parameters take the gradient's memory, so the old stay valid for whoever has them.
        # JAX pairs donated arguments with results in order, so the gradient must come first.
        self.apply = jax.jit(
            apply_update, out_shardings=(by_param, by_state), donate_argnums=(0, 1)
        )
        self.abstract_state = self.init.eval_shape(abstract)


class _AdamW:
    """AdamW, whose state is Adam's alone, so that it fits whichever settings a resume brings."""

    identity = ""

    def __init__(self, settings: OptimizerConfig, params: AbstractParams) -> None:
        self._adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)
        # Stacked experts are matrices, and so is a convolution, with a row for each channel.
        is_matrix = {name: len(param.shape) > 1 for name, param in params.items()}
        self._decay = optax.add_decayed_weights(settings.weight_decay, is_matrix)
        self.init = self._adam.init

    def update(self, gradients: Params, state: Any, params: Params, rate: float) -> Any:
        updates, state = self._adam.update(gradients, state)
        updates, _ = self._decay.update(updates, self._decay.init(params), params)
        return optax.tree.scale(-rate, updates), state


class _UserRule:
    """A user's Optax optimizer. Its state is a flat dict, by `number:parameter's name`.

    A checkpoint so holds none of the user's classes.
    """

    def __init__(self, spec: str, params: AbstractParams) -> None:
        self._make = find_function("optimizer.function", spec, "learning_rate")
        try:
            state = jax.eval_shape(lambda rate, x: self._make(rate).init(x), 1.0, params)
            leaves, self._tree = jax.tree.flatten_with_path(state)
            self._names = []
            for number, (path, _) in enumerate(leaves):
                keys = [entry.key for entry in path if getattr(entry, "key", "") in params]
                self._names.append(f"{number}:{''.join(keys)}")
            jax.eval_shape(self.update, params, self._flat(state), params, 1.0)
            stores_rate = self._stores_rate(params)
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

    def init(self, params: Params) -> dict[str, Any]:
        return self._flat(self._make(jnp.ones(())).init(params))

    def update(self, gradients: Params, state: Any, params: Params, rate: float) -> Any:
        state = jax.tree.unflatten(self._tree, [state[name] for name in self._names])
        updates, state = self._make(rate).update(gradients, state, params)
        return updates, self._flat(state)

    def _stores_rate(self, params: AbstractParams) -> bool:
        """Whether two rates give different initial states."""

        def states_agree() -> jax.Array:
            small = {name: jnp.ones([2] * len(param.shape)) for name, param in params.items()}
            states = (self._make(jnp.float32(rate)).init(small) for rate in (1, 0.5))
            is_equal = jax.tree.map(lambda x, y: (x == y).all(), *states)
            return jnp.array(jax.tree.leaves(is_equal)).all()

        return not jax.jit(states_agree)()

    def _flat(self, state: Any) -> dict[str, Any]:
        return dict(zip(self._names, jax.tree.leaves(state), strict=True))
