"""Mixtures of experts: the routers, and the experts' stacked weights.

A token's *routes* are the experts that it takes in one layer. Rounding can make a router choose
otherwise in the trainer than it did in the sampler, so the trainer may be given the sampler's
routes to replay. Their weights are computed anew, so the router still learns.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.kernels.experts import ExpertInputs
from jaxrl.kernels.ranking import largest
from jaxrl.models.casts import cast_and_broadcast, cast_and_project
from jaxrl.models.layers import Dimension, Hidden, Lora, Matrix, new_param, rms_normed
from jaxrl.models.mlp import ACTIVATIONS, MLP
from jaxrl.models.operations import Operations
from jaxrl.models.spec import ExpertsSpec, ModelSpec

Routes = Int[Array, "*batch active"]
Scores = Float[Array, "*batch experts"]


class Routing(NamedTuple):
    """Where a router sends each token."""

    routes: Routes
    weights: Float[Array, "*batch active"]
    own_routes: Routes
    """The router's own choice, which `routes` differs from where others were replayed."""


def _route(
    spec: ExpertsSpec, scores: Scores, ranked_by: Scores, replayed: Routes | None
) -> Routing:
    """A negative number in `replayed` leaves the choice to the router."""
    own_routes = largest(jax.lax.stop_gradient(ranked_by), spec.active)
    routes = own_routes if replayed is None else jnp.where(replayed < 0, own_routes, replayed)
    weights = _of_routes(scores, routes)
    if spec.renormalizes:
        weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
    return Routing(routes=routes, weights=spec.scale * weights, own_routes=own_routes)


def _of_routes(values: Scores, routes: Routes) -> Float[Array, "*batch active"]:
    """Each route's value. A gather's gradient would be added in no fixed order on a GPU."""
    is_chosen = routes[..., None] == jnp.arange(values.shape[-1])
    return jnp.where(is_chosen, values[..., None, :], 0).sum(axis=-1)


def _dimensions(model: ModelSpec, spec: ExpertsSpec) -> tuple[Dimension, Dimension]:
    """Those of a router's matrix. Every device of the tensor axis has all of it."""
    return Dimension(axis=None, size=spec.count), Dimension(axis="embed", size=model.hidden_size)


class SoftmaxRouter(nnx.Module):
    """Qwen's router: the likeliest experts of a softmax."""

    def __init__(self, model: ModelSpec, spec: ExpertsSpec) -> None:
        self.spec = spec
        self.weight = new_param(*_dimensions(model, spec), init_std=model.initializer_range)

    def __call__(self, x: Hidden, replayed: Routes | None) -> Routing:
        scores = jax.nn.softmax(cast_and_project(x, self.weight[...], jnp.float32))
        return _route(self.spec, scores, scores, replayed)


class SigmoidRouter(nnx.Module):
    """GLM's router. A fixed bias, which balances the load, affects its choice but no weight."""

    def __init__(self, model: ModelSpec, spec: ExpertsSpec) -> None:
        self.spec = spec
        experts, embed = _dimensions(model, spec)
        std = model.initializer_range
        self.weight = new_param(experts, embed, init_std=std, keeps_float32=True)
        self.e_score_correction_bias = new_param(experts, keeps_float32=True, is_buffer=True)

    def __call__(self, x: Hidden, replayed: Routes | None) -> Routing:
        spec = self.spec
        scores = jax.nn.sigmoid(
            cast_and_project(x.astype(jnp.float32), self.weight[...], jnp.float32)
        )
        biased = jax.lax.stop_gradient(scores + self.e_score_correction_bias[...])
        if spec.groups > 1:  # A group ranks by its two best experts.
            by_group = biased.reshape(*biased.shape[:-1], spec.groups, -1)
            best_two = _of_routes(by_group, largest(by_group, 2))
            chosen = largest(best_two.sum(axis=-1), spec.active_groups)
            is_chosen = jax.nn.one_hot(chosen, spec.groups, dtype=bool).any(axis=-2)
            biased = jnp.where(is_chosen[..., None], by_group, -jnp.inf).reshape(biased.shape)
        return _route(spec, scores, biased, replayed)


class NormedRouter(nnx.Module):
    """Gemma's router: a softmax of the normalised residual stream, and a scale for each expert."""

    def __init__(self, model: ModelSpec, spec: ExpertsSpec) -> None:
        self.spec = spec
        self.epsilon = model.rms_norm_eps
        experts, embed = _dimensions(model, spec)
        self.proj = Matrix(experts, embed, model.initializer_range)
        self.scale = new_param(embed._replace(axis=None), init_mean=1)
        self.per_expert_scale = new_param(experts, init_mean=1)

    def __call__(self, x: Hidden, replayed: Routes | None) -> Routing:
        scale = cast_and_broadcast(self.scale[...], x.dtype, x.shape[:-1])
        normed = rms_normed(x, self.epsilon).astype(x.dtype) * scale * x.shape[-1] ** -0.5
        scores = jax.nn.softmax(cast_and_project(normed, self.proj.weight[...], jnp.float32))
        routing = _route(self.spec, scores, scores, replayed)
        expert_scales = cast_and_broadcast(self.per_expert_scale[...], x.dtype, x.shape[:-1])
        route_scales = _of_routes(expert_scales.astype(jnp.float32), routing.routes)
        return routing._replace(weights=routing.weights * route_scales)


class Experts(nnx.Module):
    """The routed experts of a layer: gated MLPs, stacked along a first axis."""

    def __init__(self, model: ModelSpec, spec: ExpertsSpec) -> None:
        experts = Dimension(axis="experts", size=spec.count)
        embed = Dimension(axis="embed", size=model.hidden_size)
        inner = Dimension(axis=None, size=spec.size)
        std = model.initializer_range
        self.activation = model.family.activation
        self.gate_up_proj = new_param(
            experts, inner._replace(size=2 * spec.size), embed, init_std=std
        )
        self.down_proj = new_param(experts, embed, inner, init_std=std)

    def __call__(self, x: Hidden, routing: Routing, operations: Operations) -> Hidden:
        inputs = ExpertInputs(
            x=x,
            routes=routing.routes,
            weights=routing.weights,
            gate_up=self.gate_up_proj[...],
            down=self.down_proj[...],
            activation=ACTIVATIONS[self.activation],
        )
        return operations.run_experts(inputs)


class MixtureOfExperts(nnx.Module):
    """Qwen's and GLM's feed-forward block: routed experts, and perhaps one that all tokens take."""

    def __init__(self, model: ModelSpec, spec: ExpertsSpec, lora: Lora) -> None:
        is_glm = model.family.router == "sigmoid"
        self.gate = (SigmoidRouter if is_glm else SoftmaxRouter)(model, spec)
        self.experts = Experts(model, spec)
        self.has_plain_shared = bool(spec.shared_size) and is_glm
        self.has_gated_shared = bool(spec.shared_size) and not is_glm
        if self.has_plain_shared:
            self.shared_experts = MLP(model, spec.shared_size, lora)
        if self.has_gated_shared:
            _, embed = _dimensions(model, spec)
            one = Dimension(axis=None, size=1)
            self.shared_expert = MLP(model, spec.shared_size, lora)
            self.shared_expert_gate = Matrix(one, embed, model.initializer_range)

    def __call__(
        self, x: Hidden, operations: Operations, replayed: Routes | None
    ) -> tuple[Hidden, Routes]:
        """The output, and the router's own choice."""
        routing = self.gate(x, replayed)
        y = self.experts(x, routing, operations)
        if self.has_plain_shared:
            y += self.shared_experts(x, operations)
        if self.has_gated_shared:
            gate = jax.nn.sigmoid(self.shared_expert_gate.matmul(x))
            y += gate * self.shared_expert(x, operations)
        return y, routing.own_routes
