"""The decoder's parts. A weight's path in the module tree is its name in a Hugging Face checkpoint.

In training the compiler places the weights. The sampler runs under `shard_map`, where a device sees
only its slice of a weight, and the two sums over the tensor axis are written out in `Linear`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxrl.distributed.mesh import Axes
from jaxrl.kernels.matmul import project
from jaxrl.models.spec import ModelSpec

Constrain = Callable[[Array, Axes], Array]
Mix = Callable[[Array, Array, Array, Any], tuple[Array, Any]]
"""(queries, keys, values, this layer's cache) to (output, the new cache)."""
Dimension = tuple[str | None, int]


@dataclass(frozen=True)
class Lora:
    rank: int = 0
    alpha: float = 1.0
    targets: tuple[str, ...] = ()


def _declare(*dimensions: Dimension, mean: float = 0, deviation: float = 0) -> nnx.Param[Any]:
    """A weight without a value: its logical axes and sizes, and how a random one starts."""
    axes, shape = zip(*dimensions, strict=True)
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), axes=axes, start=(mean, deviation))


class Matrix(nnx.Module):
    def __init__(self, outputs: Dimension, inputs: Dimension, deviation: float) -> None:
        self.weight = _declare(outputs, inputs, deviation=deviation)
        self.outputs, self.inputs = outputs[1], inputs[1]

    def times(self, x: Array) -> Array:
        return project(x, self.weight[...], x.dtype)

    def rows(self, ids: Array) -> Array:
        table = self.weight[...]
        if len(table) == self.outputs:
            return table[ids]
        owner, ids = jnp.divmod(ids, len(table))
        here = owner == jax.lax.axis_index("tensor")
        return jax.lax.psum(jnp.where(here[..., None], table[ids], 0), "tensor")


class Linear(Matrix):
    def __init__(
        self, outputs: Dimension, inputs: Dimension, deviation: float, bias: bool, lora: Lora | None
    ) -> None:
        super().__init__(outputs, inputs, deviation)
        self.bias = _declare(outputs) if bias else None
        self.lora_scale = lora.alpha / lora.rank if lora else 0
        if lora:  # A starts with the variance that PEFT gives it, and B at 0
            self.lora_A = Matrix((None, lora.rank), inputs, (3 * self.inputs) ** -0.5)
            self.lora_B = Matrix(outputs, (None, lora.rank), 0)

    def __call__(self, x: Array) -> Array:
        y = self.times(x)
        if self.lora_scale:
            y += self.lora_B.times(self.lora_scale * self.lora_A.times(x))
        if x.shape[-1] < self.inputs:
            y = jax.lax.psum(y, "tensor")
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, a: ModelSpec, size: int) -> None:
        self.centred, self.epsilon = a.family.gemma_layers, a.rms_norm_eps
        self.weight = _declare((None, size), mean=0 if self.centred else 1)

    def __call__(self, x: Array) -> Array:
        wide, weight = x.astype(jnp.float32), self.weight[...].astype(x.dtype)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        if self.centred:
            return (wide * (1 + weight.astype(jnp.float32))).astype(x.dtype)
        return wide.astype(x.dtype) * weight


def _projections(a: ModelSpec, lora: Lora) -> Callable[[str, Dimension, Dimension, bool], Linear]:
    return lambda name, outputs, inputs, bias: Linear(
        outputs, inputs, a.initializer_range, bias, lora if name in lora.targets else None
    )


class Attention(nnx.Module):
    def __init__(self, a: ModelSpec, lora: Lora) -> None:
        linear, embed = _projections(a, lora), ("embed", a.hidden_size)
        queries = ("heads", a.num_attention_heads * a.head_dim)
        keys = ("kv_heads", a.num_key_value_heads * a.head_dim)
        bias = a.attention_bias or a.family.qkv_bias
        self.q_proj = linear("q_proj", queries, embed, bias)
        self.k_proj = linear("k_proj", keys, embed, bias)
        self.v_proj = linear("v_proj", keys, embed, bias)
        self.o_proj = linear("o_proj", embed, queries, a.attention_bias)
        self.head_dim, self.has_norms = a.head_dim, a.family.qk_norm
        if self.has_norms:
            self.q_norm, self.k_norm = RMSNorm(a, a.head_dim), RMSNorm(a, a.head_dim)

    def __call__(self, x: Array, mix: Mix, cache: Any) -> tuple[Array, Any]:
        q, k, v = (
            linear(x).reshape(*x.shape[:-1], -1, self.head_dim)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.has_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        output, cache = mix(q, k, v, cache)
        return self.o_proj(output.reshape(*x.shape[:-1], -1)), cache


class MLP(nnx.Module):
    def __init__(self, a: ModelSpec, lora: Lora) -> None:
        linear, embed = _projections(a, lora), ("embed", a.hidden_size)
        inner = ("mlp", a.intermediate_size)
        self.gate_proj = linear("gate_proj", inner, embed, a.mlp_bias)
        self.up_proj = linear("up_proj", inner, embed, a.mlp_bias)
        self.down_proj = linear("down_proj", embed, inner, a.mlp_bias)
        self.uses_gelu = a.family.gemma_layers

    def __call__(self, x: Array, constrain: Constrain) -> Array:
        gate = self.gate_proj(x)
        inner = (jax.nn.gelu(gate) if self.uses_gelu else jax.nn.silu(gate)) * self.up_proj(x)
        return self.down_proj(constrain(inner, ("batch", None, "mlp")))


class Layer(nnx.Module):
    def __init__(self, a: ModelSpec, lora: Lora) -> None:
        self.input_layernorm = RMSNorm(a, a.hidden_size)
        self.self_attn = Attention(a, lora)
        self.post_attention_layernorm = RMSNorm(a, a.hidden_size)
        self.mlp = MLP(a, lora)
        self.norms_outputs = a.family.gemma_layers
        if self.norms_outputs:
            self.pre_feedforward_layernorm = RMSNorm(a, a.hidden_size)
            self.post_feedforward_layernorm = RMSNorm(a, a.hidden_size)

    def __call__(self, x: Array, mix: Mix, cache: Any, constrain: Constrain) -> tuple[Array, Any]:
        by_row = "batch", None, None
        x = constrain(x, by_row)
        attended, cache = self.self_attn(self.input_layernorm(x), mix, cache)
        if self.norms_outputs:
            x = constrain(x + self.post_attention_layernorm(attended), by_row)
            inner = self.mlp(self.pre_feedforward_layernorm(x), constrain)
            return x + self.post_feedforward_layernorm(inner), cache
        x = constrain(x + attended, by_row)
        return x + self.mlp(self.post_attention_layernorm(x), constrain), cache
