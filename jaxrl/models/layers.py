"""The smallest parts of the transformer: parameters, linear maps and norms.

A parameter's path in the module tree is its name in a Hugging Face checkpoint, so the attributes
that hold parameters must keep their names.

In training, the compiler shards the parameters and adds the collectives. The sampler runs under
`shard_map`, where a device sees only its own slice of a parameter. `Matrix.embed` and `Linear`
notice that from the shapes, and then sum over the tensor axis themselves.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.models.casts import cast_and_broadcast, cast_and_project
from jaxrl.models.spec import ModelSpec

Hidden = Float[Array, "*batch embed"]

_STANDS_FOR = {
    **dict.fromkeys(["qkv_proj", "in_proj_qkv", "in_proj_qkvz"], ("q_proj", "k_proj", "v_proj")),
    "in_proj_z": ("o_proj",),
    "out_proj": ("o_proj",),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
"""The projections that Llama lacks, and the LoRA targets of which any gives one an adapter."""
OTHER_PROJECTIONS = (*_STANDS_FOR, "in_proj_a", "in_proj_b", "in_proj_ba")
"""The LoRA targets besides Llama's projections."""


class Section(NamedTuple):
    """A stretch of a dimension that the tensor axis splits by whole heads."""

    heads: int
    width: int

    def heads_per_shard(self, shards: int) -> int:
        """Key-value heads are repeated until they divide by the shards. Others always do."""
        return math.lcm(self.heads, shards) // shards


class Dimension(NamedTuple):
    """One dimension of a parameter."""

    axis: str | None
    """The logical axis, which `distributed.mesh.RULES` maps to the mesh. None is never sharded."""
    size: int
    sections: tuple[Section, ...] = ()
    """What lies along it, such as the queries, keys and values of a fused projection."""

    @classmethod
    def of(cls, axis: str, *sections: Section) -> "Dimension":
        size = sum(section.heads * section.width for section in sections)
        return cls(axis=axis, size=size, sections=sections)


def split_sections(x: Array, sections: Sequence[Section], shards: int) -> list[Array]:
    """Split the last axis, which holds one shard's part of each section."""
    sizes = [section.heads_per_shard(shards) * section.width for section in sections]
    return jnp.split(x, list(itertools.accumulate(sizes[:-1])), axis=-1)


@dataclass(frozen=True)
class Lora:
    """The settings of a LoRA adapter. The default adapts nothing."""

    rank: int = 0
    alpha: float = 1.0
    targets: tuple[str, ...] = ()
    """The names of the projections that get an adapter, such as `q_proj`."""


def new_param(
    *dimensions: Dimension,
    init_mean: float = 0,
    init_std: float = 0,
    keeps_float32: bool = False,
    is_buffer: bool = False,
) -> nnx.Param[Any]:
    """A parameter without a value. `network.ParamSpec` says what the arguments mean."""
    shape = tuple(dimension.size for dimension in dimensions)
    return nnx.Param(
        jax.ShapeDtypeStruct(shape, jnp.float32),
        axes=tuple(dimension.axis for dimension in dimensions),
        sections=dimensions[0].sections,
        init_mean=init_mean,
        init_std=init_std,
        keeps_float32=keeps_float32,
        is_buffer=is_buffer,
    )


class Matrix(nnx.Module):
    """A weight of the shape (outputs, inputs), for a product or as a table of embeddings."""

    def __init__(self, outputs: Dimension, inputs: Dimension, init_std: float) -> None:
        self.weight = new_param(outputs, inputs, init_std=init_std)
        self.output_size = outputs.size
        self.input_size = inputs.size

    def matmul(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        """`x @ weight.T`, in the type of `x`."""
        return cast_and_project(x, self.weight[...], x.dtype)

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
        self.sections = outputs.sections
        self.bias = new_param(outputs) if bias else None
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
            y += cast_and_broadcast(self.bias[...], x.dtype, y.shape[:-1])
        return y

    def split(self, x: Float[Array, "*batch inputs"], shards: int) -> list[Array]:
        """The output's sections, of which this device has one part in `shards`."""
        return split_sections(self(x), self.sections, shards)


def targets_of(name: str) -> set[str]:
    """The LoRA targets of which any gives the projection called `name` an adapter."""
    return {name, *_STANDS_FOR.get(name, ())}


def projection(
    spec: ModelSpec, lora: Lora, name: str, *, inputs: Dimension, outputs: Dimension, bias: bool
) -> Linear:
    """The projection called `name`, with an adapter if it is one of LoRA's targets."""
    adapter = lora if targets_of(name).intersection(lora.targets) else None
    return Linear(outputs, inputs, init_std=spec.initializer_range, bias=bias, lora=adapter)


def rms_normed(x: Array, epsilon: float, is_split: bool = False) -> Array:
    """`x` in float32, with a mean square of 1 along its last axis.

    `is_split` says that the devices of the tensor axis each have a part of that axis.
    """
    x = x.astype(jnp.float32)
    mean_square = jnp.square(x).mean(-1, keepdims=True)
    if is_split:
        mean_square = jax.lax.pmean(mean_square, "tensor")
    return x * jax.lax.rsqrt(mean_square + epsilon)


class RMSNorm(nnx.Module):
    """Root-mean-square normalisation of the last axis, computed in float32."""

    def __init__(
        self, spec: ModelSpec, size: int | Dimension, zero_centred: bool | None = None
    ) -> None:
        self.epsilon = spec.rms_norm_eps
        self.zero_centred = spec.family.zero_centred_norms if zero_centred is None else zero_centred
        dimension = size if isinstance(size, Dimension) else Dimension(axis=None, size=size)
        self.weight = new_param(dimension, init_mean=0 if self.zero_centred else 1)

    def __call__(self, x: Array, is_split: bool = False) -> Array:
        if x.ndim > 2 and len(x) == 1:
            # With a leading axis of 1, the gradient's sums take a CPU 20 times as long.
            return self(x.squeeze(0), is_split)[None]
        normed = rms_normed(x, self.epsilon, is_split)
        weight = cast_and_broadcast(self.weight[...], x.dtype, x.shape[:-1])
        if self.zero_centred:
            return (normed * (1 + weight.astype(jnp.float32))).astype(x.dtype)
        return normed.astype(x.dtype) * weight
