"""The gated delta net: the projections and gates around the caller's recurrence."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxrl.kernels.delta import DeltaInputs
from jaxrl.models.layers import (
    Dimension,
    Hidden,
    Lora,
    RMSNorm,
    Section,
    new_param,
    projection,
    split_sections,
)
from jaxrl.models.operations import Operations
from jaxrl.models.spec import DeltaNetSpec, ModelSpec

_STARTING_STEP_BIAS = -3.0
"""With it, the heads of a random model remember for about 20 tokens."""


class Convolution(nnx.Module):
    """The weights of a depthwise convolution, in PyTorch's shape."""

    def __init__(self, channels: Dimension, width: int) -> None:
        one = Dimension(axis=None, size=1)
        self.weight = new_param(channels, one, Dimension(axis=None, size=width), init_std=1 / width)


class DeltaNet(nnx.Module):
    """Linear attention by the gated delta rule, which `kernels/delta.py` describes."""

    def __init__(self, model: ModelSpec, spec: DeltaNetSpec, lora: Lora) -> None:
        self.spec = spec
        self.is_packed = model.family.packs_delta_inputs
        embed = Dimension(axis="embed", size=model.hidden_size)
        keys = Section(heads=spec.key_heads, width=spec.key_dim)
        values = Section(heads=spec.key_heads, width=spec.value_group * spec.value_dim)
        self.sections = (keys, keys, values)
        mixed = Dimension.of("heads", *self.sections)
        outputs = Dimension.of("heads", values)
        heads = Dimension(axis="heads", size=spec.value_heads)

        def from_embed(name: str, outputs: Dimension) -> Any:
            return projection(model, lora, name, inputs=embed, outputs=outputs, bias=False)

        if self.is_packed:
            packed = Dimension(axis="heads", size=mixed.size + outputs.size)
            self.in_proj_qkvz = from_embed("in_proj_qkvz", packed)
            self.in_proj_ba = from_embed("in_proj_ba", heads._replace(size=2 * heads.size))
        else:
            self.in_proj_qkv = from_embed("in_proj_qkv", mixed)
            self.in_proj_z = from_embed("in_proj_z", outputs)
            self.in_proj_b = from_embed("in_proj_b", heads)
            self.in_proj_a = from_embed("in_proj_a", heads)
        self.conv1d = Convolution(mixed, spec.conv_width)
        self.A_log = new_param(heads, init_std=1, keeps_float32=True)
        self.dt_bias = new_param(heads, init_mean=_STARTING_STEP_BIAS, keeps_float32=True)
        self.norm = RMSNorm(model, spec.value_dim, zero_centred=False)
        self.out_proj = projection(
            model, lora, "out_proj", inputs=outputs, outputs=embed, bias=False
        )

    def __call__(self, x: Hidden, operations: Operations, cache: Any) -> tuple[Hidden, Any]:
        shards = operations.tensor_shards
        key_heads = self.spec.key_heads // shards

        def by_head(*parts: Array) -> Array:
            """Put side by side what these arrays hold of each key head."""
            heads = [part.reshape(*part.shape[:-1], key_heads, -1) for part in parts]
            return jnp.concatenate(heads, axis=-1)

        if self.is_packed:
            mixed, gate = jnp.split(by_head(self.in_proj_qkvz(x)), [self.spec.channels], axis=-1)
            strength, step = jnp.split(by_head(self.in_proj_ba(x)), 2, axis=-1)
        else:
            mixed = by_head(*self.in_proj_qkv.split(x, shards))
            gate = self.in_proj_z(x)
            strength = by_head(self.in_proj_b(x))
            step = by_head(self.in_proj_a(x))
        step = jax.nn.softplus(step.astype(jnp.float32) + by_head(self.dt_bias[...]))
        conv = self.conv1d.weight[...][:, 0].T
        inputs = DeltaInputs(
            mixed=mixed,
            conv=by_head(*split_sections(conv, self.sections, shards)),
            log_decay=-jnp.exp(by_head(self.A_log[...])) * step,
            strength=jax.nn.sigmoid(strength.astype(jnp.float32)),
        )
        output, cache = operations.recur(inputs, cache)
        gated = self.norm(output) * jax.nn.silu(gate.reshape(output.shape).astype(jnp.float32))
        return self.out_proj(gated.astype(x.dtype).reshape(*x.shape[:-1], -1)), cache
