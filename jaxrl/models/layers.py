"""The parts of the transformer: linear maps, norms, attention, the MLP, and a layer made of them.

A parameter's path in the module tree is its name in a Hugging Face checkpoint, so the attributes
that hold parameters must keep their names.

In training, the compiler shards the parameters and adds the collectives. The sampler runs under
`shard_map`, where a device sees only its own slice of a parameter. `Matrix.embed` and `Linear`
notice that from the shapes, and then sum over the tensor axis themselves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.distributed.mesh import Axes
from jaxrl.kernels.matmul import project
from jaxrl.models.spec import ModelSpec

Hidden = Float[Array, "*batch embed"]
Constrain = Callable[[Array, Axes], Array]
"""A function that tells the compiler how to shard an activation, given its logical axes."""
CoreAttention = Callable[[Array, Array, Array, Any], tuple[Array, Any]]
"""Attention without its projections: (queries, keys, values, cache) to (output, new cache)."""


class Dimension(NamedTuple):
    """One dimension of a parameter."""

    axis: str | None
    """The logical axis, which `distributed.mesh.RULES` maps to the mesh. None is never sharded."""
    size: int


@dataclass(frozen=True)
class Lora:
    """The settings of a LoRA adapter. The default adapts nothing."""

    rank: int = 0
    alpha: float = 1.0
    targets: tuple[str, ...] = ()
    """The names of the projections that get an adapter, such as `q_proj`."""


def _param(*dimensions: Dimension, init_mean: float = 0, init_std: float = 0) -> nnx.Param[Any]:
    """A parameter without a value: its shape, its logical axes, and how a random one is drawn."""
    shape = tuple(dimension.size for dimension in dimensions)
    axes = tuple(dimension.axis for dimension in dimensions)
    placeholder = jax.ShapeDtypeStruct(shape, jnp.float32)
    return nnx.Param(placeholder, axes=axes, init_mean=init_mean, init_std=init_std)


class Matrix(nnx.Module):
    """A weight of the shape (outputs, inputs), for a product or as a table of embeddings."""

    def __init__(self, outputs: Dimension, inputs: Dimension, init_std: float) -> None:
        self.weight = _param(outputs, inputs, init_std=init_std)
        self.output_size = outputs.size
        self.input_size = inputs.size

    def matmul(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        """`x @ weight.T`, in the type of `x`."""
        return project(x, self.weight[...], x.dtype)

    def embed(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch inputs"]:
        """The weight's row for each id."""
        table = self.weight[...]
        if len(table) == self.output_size:
            return table[ids]
        # This device has a slice of the table. It gives the rows that it has, and 0 for the rest.
        shard, local_ids = jnp.divmod(ids, len(table))
        is_local = shard == jax.lax.axis_index("tensor")
        return jax.lax.psum(jnp.where(is_local[..., None], table[local_ids], 0), "tensor")


class Linear(Matrix):
    """A linear map, with an optional bias and an optional LoRA adapter."""

    def __init__(
        self, outputs: Dimension, inputs: Dimension, init_std: float, bias: bool, lora: Lora | None
    ) -> None:
        super().__init__(outputs, inputs, init_std)
        self.bias = _param(outputs) if bias else None
        self.lora_scale = lora.alpha / lora.rank if lora else 0
        if lora:
            # A starts with the variance that PEFT gives it. B starts at 0, and so does the update.
            rank = Dimension(axis=None, size=lora.rank)
            self.lora_A = Matrix(outputs=rank, inputs=inputs, init_std=(3 * inputs.size) ** -0.5)
            self.lora_B = Matrix(outputs=outputs, inputs=rank, init_std=0)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = self.matmul(x)
        if self.lora_scale:
            y += self.lora_B.matmul(self.lora_scale * self.lora_A.matmul(x))
        if x.shape[-1] < self.input_size:
            # This device has a slice of the inputs, so `y` is only its part of the sum.
            y = jax.lax.psum(y, "tensor")
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        return y


def _projection(
    spec: ModelSpec, lora: Lora, name: str, *, inputs: Dimension, outputs: Dimension, bias: bool
) -> Linear:
    """The projection called `name`, with an adapter if it is one of LoRA's targets."""
    adapter = lora if name in lora.targets else None
    return Linear(outputs, inputs, init_std=spec.initializer_range, bias=bias, lora=adapter)


class RMSNorm(nnx.Module):
    """Root-mean-square normalisation of the last axis, computed in float32."""

    def __init__(self, spec: ModelSpec, size: int) -> None:
        self.epsilon = spec.rms_norm_eps
        self.zero_centred = spec.family.gemma_layers  # Gemma scales by 1 + weight.
        self.weight = _param(
            Dimension(axis=None, size=size), init_mean=0 if self.zero_centred else 1
        )

    def __call__(self, x: Array) -> Array:
        normed = x.astype(jnp.float32)
        weight = self.weight[...].astype(x.dtype)
        normed *= jax.lax.rsqrt(jnp.square(normed).mean(-1, keepdims=True) + self.epsilon)
        if self.zero_centred:
            return (normed * (1 + weight.astype(jnp.float32))).astype(x.dtype)
        return normed.astype(x.dtype) * weight


class Attention(nnx.Module):
    """Grouped-query self-attention: the projections around a `CoreAttention`."""

    def __init__(self, spec: ModelSpec, lora: Lora) -> None:
        embed = Dimension(axis="embed", size=spec.hidden_size)
        heads = Dimension(axis="heads", size=spec.num_attention_heads * spec.head_dim)
        kv_heads = Dimension(axis="kv_heads", size=spec.num_key_value_heads * spec.head_dim)
        bias = spec.attention_bias or spec.family.qkv_bias
        self.q_proj = _projection(spec, lora, "q_proj", inputs=embed, outputs=heads, bias=bias)
        self.k_proj = _projection(spec, lora, "k_proj", inputs=embed, outputs=kv_heads, bias=bias)
        self.v_proj = _projection(spec, lora, "v_proj", inputs=embed, outputs=kv_heads, bias=bias)
        self.o_proj = _projection(
            spec, lora, "o_proj", inputs=heads, outputs=embed, bias=spec.attention_bias
        )
        self.head_dim = spec.head_dim
        self.has_qk_norm = spec.family.qk_norm
        if self.has_qk_norm:
            self.q_norm = RMSNorm(spec, spec.head_dim)
            self.k_norm = RMSNorm(spec, spec.head_dim)

    def __call__(self, x: Hidden, core: CoreAttention, cache: Any) -> tuple[Hidden, Any]:
        batch_shape = x.shape[:-1]
        q = self.q_proj(x).reshape(*batch_shape, -1, self.head_dim)
        k = self.k_proj(x).reshape(*batch_shape, -1, self.head_dim)
        v = self.v_proj(x).reshape(*batch_shape, -1, self.head_dim)
        if self.has_qk_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        output, cache = core(q, k, v, cache)
        return self.o_proj(output.reshape(*batch_shape, -1)), cache


class MLP(nnx.Module):
    """A gated feed-forward block: SwiGLU, or GeGLU in Gemma."""

    def __init__(self, spec: ModelSpec, lora: Lora) -> None:
        embed = Dimension(axis="embed", size=spec.hidden_size)
        mlp = Dimension(axis="mlp", size=spec.intermediate_size)
        bias = spec.mlp_bias
        self.gate_proj = _projection(spec, lora, "gate_proj", inputs=embed, outputs=mlp, bias=bias)
        self.up_proj = _projection(spec, lora, "up_proj", inputs=embed, outputs=mlp, bias=bias)
        self.down_proj = _projection(spec, lora, "down_proj", inputs=mlp, outputs=embed, bias=bias)
        self.uses_gelu = spec.family.gemma_layers

    def __call__(self, x: Hidden, constrain: Constrain) -> Hidden:
        gate = self.gate_proj(x)
        gate = jax.nn.gelu(gate) if self.uses_gelu else jax.nn.silu(gate)
        inner = constrain(gate * self.up_proj(x), ("batch", None, "mlp"))
        return self.down_proj(inner)


class Layer(nnx.Module):
    """One transformer layer: attention and then an MLP, each added to the residual stream.

    Each block has a norm before it. In Gemma it has one after it too, and there the name
    `post_attention_layernorm` means the norm after attention, not the one before the MLP.
    """

    def __init__(self, spec: ModelSpec, lora: Lora) -> None:
        self.input_layernorm = RMSNorm(spec, spec.hidden_size)
        self.self_attn = Attention(spec, lora)
        self.post_attention_layernorm = RMSNorm(spec, spec.hidden_size)
        self.mlp = MLP(spec, lora)
        self.has_post_norms = spec.family.gemma_layers
        if self.has_post_norms:
            self.pre_feedforward_layernorm = RMSNorm(spec, spec.hidden_size)
            self.post_feedforward_layernorm = RMSNorm(spec, spec.hidden_size)

    def __call__(
        self, x: Hidden, core: CoreAttention, cache: Any, constrain: Constrain
    ) -> tuple[Hidden, Any]:
        by_batch = ("batch", None, None)
        x = constrain(x, by_batch)
        attended, cache = self.self_attn(self.input_layernorm(x), core, cache)
        if self.has_post_norms:
            x = constrain(x + self.post_attention_layernorm(attended), by_batch)
            transformed = self.mlp(self.pre_feedforward_layernorm(x), constrain)
            x += self.post_feedforward_layernorm(transformed)
        else:
            x = constrain(x + attended, by_batch)
            x += self.mlp(self.post_attention_layernorm(x), constrain)
        return x, cache
