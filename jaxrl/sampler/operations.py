"""The transformer's operations in the sampler: on one device, with its caches."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxrl.distributed.mesh import Axes
from jaxrl.kernels.attention import AttentionOptions
from jaxrl.kernels.delta import DeltaInputs
from jaxrl.kernels.experts import ExpertInputs, ExpertKernel
from jaxrl.kernels.paged import PagedAttention
from jaxrl.models.layers import Matrix
from jaxrl.models.spec import ModelSpec
from jaxrl.sampler.attention import PagedLayers, attend
from jaxrl.sampler.recurrence import DecodingLayer, ExtendingLayer

LinearLayer = ExtendingLayer | DecodingLayer


@dataclass(frozen=True, kw_only=True)
class SamplerCaches:
    """The `LayerCaches` of one forward pass."""

    paged: PagedLayers
    linear: dict[int, Any]
    """The `LinearLayer` of each layer that has a state."""

    def __getitem__(self, layer: int) -> Any:
        return self.linear[layer] if layer in self.linear else self.paged[layer]

    def __setitem__(self, layer: int, cache: Any) -> None:
        if layer in self.linear:
            self.linear[layer] = cache
        else:
            self.paged[layer] = cache


@dataclass(frozen=True, kw_only=True)
class SamplerOperations:
    """The `Operations` of one forward pass over a flat batch of tokens."""

    spec: ModelSpec
    attention: PagedAttention
    experts: ExpertKernel
    tensor_shards: int
    is_live: Bool[Array, " batch"]
    """False for padding and idle rows."""

    def embed(self, table: Matrix, ids: Array, dtype: DTypeLike) -> Array:
        return table.embed(ids).astype(dtype)

    def attend(
        self, q: Array, k: Array, v: Array, cache: Any, options: AttentionOptions
    ) -> tuple[Array, Any]:
        return attend(self.attention, q, k, v, cache, options)

    def recur(self, inputs: DeltaInputs, cache: LinearLayer) -> tuple[Array, Any]:
        return cache.recur(inputs, self.is_live)

    def run_experts(self, inputs: ExpertInputs) -> Array:
        """The tensor axis splits the experts. Each device has all tokens, and runs its own."""
        assert self.spec.experts is not None
        own_count = len(inputs.down)
        is_split = own_count < self.spec.experts.count
        first = own_count * jax.lax.axis_index("tensor") if is_split else 0
        routes = jnp.where(self.is_live[:, None], inputs.routes - first, -1)
        y = self.experts(inputs._replace(routes=routes))
        return jax.lax.psum(y, "tensor") if is_split else y

    def constrain(self, x: Array, axes: Axes) -> Array:
        return x
