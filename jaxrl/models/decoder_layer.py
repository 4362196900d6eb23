"""One layer of the decoder: a mixer, and then a feed-forward block, as its `LayerSpec` says."""

from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.models.attention import Attention, KeysAndValues
from jaxrl.models.layers import Dimension, Hidden, Lora, Matrix, RMSNorm, new_param
from jaxrl.models.linear_attention import DeltaNet
from jaxrl.models.mlp import ACTIVATIONS, MLP
from jaxrl.models.moe import Experts, MixtureOfExperts, NormedRouter, Routes
from jaxrl.models.operations import Operations
from jaxrl.models.rope import Rotation
from jaxrl.models.spec import AttentionSpec, LayerSpec, ModelSpec

_BY_TOKEN = ("batch", "tokens", None)


class LayerInputs(NamedTuple):
    """What a layer reads beside the residual stream. Each is None where it does not apply."""

    cache: Any = None
    rotation: Rotation | None = None
    borrowed: KeysAndValues | None = None
    """The keys and values of the layer's `kv_source`."""
    routes: Routes | None = None
    """The routes to replay."""
    embedding: Float[Array, "*batch size"] | None = None
    """The tokens' embedding for this layer."""


class LayerOutputs(NamedTuple):
    """What a layer gives beside the residual stream."""

    cache: Any
    lent: KeysAndValues | None
    routes: Routes | None
    """Its router's own choice."""


class DecoderLayer(nnx.Module):
    """A mixer and a feed-forward block, each added to the residual stream.

    Where a family has norms after its blocks, `post_attention_layernorm` is the one after the
    mixer. Elsewhere it is the one before the feed-forward block.
    """

    def __init__(self, model: ModelSpec, spec: LayerSpec, lora: Lora) -> None:
        self.spec = spec
        self.norms = model.family.norms
        self.activation = model.family.activation
        self.is_scaled = model.family.scales_layers

        def norm() -> RMSNorm:
            return RMSNorm(model, model.hidden_size)

        if isinstance(spec.mixer, AttentionSpec):
            self.self_attn = Attention(model, spec.mixer, lora)
        else:
            self.linear_attn = DeltaNet(model, spec.mixer, lora)
        self.post_attention_layernorm = norm()
        if self.norms != "after":
            self.input_layernorm = norm()
        if self.norms != "before":
            self.post_feedforward_layernorm = norm()
        if self.norms == "both":
            self.pre_feedforward_layernorm = norm()

        self.mlp: Any
        if spec.mlp_size:
            self.mlp = MLP(model, spec.mlp_size, lora)
        elif spec.experts:
            self.mlp = MixtureOfExperts(model, spec.experts, lora)
        if spec.mlp_size and spec.experts:
            self.router = NormedRouter(model, spec.experts)
            self.experts = Experts(model, spec.experts)
            self.pre_feedforward_layernorm_2 = norm()
            self.post_feedforward_layernorm_1 = norm()
            self.post_feedforward_layernorm_2 = norm()

        if model.hidden_size_per_layer_input:
            embed = Dimension(axis="embed", size=model.hidden_size)
            narrow = Dimension(axis=None, size=model.hidden_size_per_layer_input)
            self.per_layer_input_gate = Matrix(narrow, embed, model.initializer_range)
            self.per_layer_projection = Matrix(embed, narrow, model.initializer_range)
            self.post_per_layer_input_norm = norm()
        if self.is_scaled:
            self.layer_scalar = new_param(Dimension(axis=None, size=1), init_mean=1, is_buffer=True)

    def __call__(
        self, x: Hidden, operations: Operations, inputs: LayerInputs
    ) -> tuple[Hidden, LayerOutputs]:
        x = operations.constrain(x, _BY_TOKEN)
        mixed, cache, lent = self._mix(x, operations, inputs)
        x = operations.constrain(x + mixed, _BY_TOKEN)
        transformed, routes = self._feed_forward(x, operations, inputs.routes)
        x += transformed
        if inputs.embedding is not None:
            gate = ACTIVATIONS[self.activation](self.per_layer_input_gate.matmul(x))
            x += self.post_per_layer_input_norm(
                self.per_layer_projection.matmul(gate * inputs.embedding)
            )
        if self.is_scaled:
            x *= jax.lax.stop_gradient(self.layer_scalar[...]).astype(x.dtype)
        return x, LayerOutputs(cache=cache, lent=lent, routes=routes)

    def _mix(
        self, x: Hidden, operations: Operations, inputs: LayerInputs
    ) -> tuple[Hidden, Any, KeysAndValues | None]:
        if self.norms != "after":
            x = self.input_layernorm(x)
        lent = None
        if isinstance(self.spec.mixer, AttentionSpec):
            y, cache, attended = self.self_attn(
                x, operations, inputs.cache, inputs.rotation, inputs.borrowed
            )
            lent = attended if self.spec.mixer.lends_kv else None
        else:
            y, cache = self.linear_attn(x, operations, inputs.cache)
        if self.norms != "before":
            y = self.post_attention_layernorm(y)
        return y, cache, lent

    def _feed_forward(
        self, x: Hidden, operations: Operations, replayed: Routes | None
    ) -> tuple[Hidden, Routes | None]:
        normed = x
        if self.norms == "before":
            normed = self.post_attention_layernorm(x)
        elif self.norms == "both":
            normed = self.pre_feedforward_layernorm(x)
        routes = None
        if self.spec.mlp_size:
            y = self.mlp(normed, operations)
        else:
            y, routes = self.mlp(normed, operations, replayed)
        if self.spec.mlp_size and self.spec.experts:
            routing = self.router(x, replayed)
            routed = self.experts(self.pre_feedforward_layernorm_2(x), routing, operations)
            y = self.post_feedforward_layernorm_1(y) + self.post_feedforward_layernorm_2(routed)
            routes = routing.own_routes
        if self.norms != "before":
            y = self.post_feedforward_layernorm(y)
        return y, routes
