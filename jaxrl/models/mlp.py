"""The dense feed-forward block."""

from typing import Any

import jax
from flax import nnx

from jaxrl.models.layers import Dimension, Hidden, Lora, Section, projection
from jaxrl.models.operations import Operations
from jaxrl.models.spec import ModelSpec

ACTIVATIONS = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}


class MLP(nnx.Module):
    """A gated feed-forward block: SwiGLU, or GeGLU in Gemma."""

    def __init__(self, model: ModelSpec, size: int, lora: Lora) -> None:
        embed = Dimension(axis="embed", size=model.hidden_size)
        inner = Dimension(axis="mlp", size=size)

        def linear(name: str, inputs: Dimension, outputs: Dimension) -> Any:
            bias = model.mlp_bias
            return projection(model, lora, name, inputs=inputs, outputs=outputs, bias=bias)

        self.activation = model.family.activation
        self.is_fused = model.family.fuses_projections
        if self.is_fused:
            half = Section(heads=size, width=1)
            self.gate_up_proj = linear("gate_up_proj", embed, Dimension.of("mlp", half, half))
        else:
            self.gate_proj = linear("gate_proj", embed, inner)
            self.up_proj = linear("up_proj", embed, inner)
        self.down_proj = linear("down_proj", inner, embed)

    def __call__(self, x: Hidden, operations: Operations) -> Hidden:
        if self.is_fused:
            gate, up = self.gate_up_proj.split(x, operations.tensor_shards)
        else:
            gate = self.gate_proj(x)
            up = self.up_proj(x)
        inner = ACTIVATIONS[self.activation](gate) * up
        return self.down_proj(operations.constrain(inner, ("batch", "tokens", "mlp")))
