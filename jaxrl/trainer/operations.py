"""The transformer's operations in the trainer: on packed rows, over the whole mesh.

The sequence axis splits a row's tokens, but a mixer needs the whole row. So before a mixer the
devices of that axis trade their tokens for a share of the heads, and after it they trade back.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxrl.distributed.mesh import Axes, constrain, platform, row_devices, sharding
from jaxrl.kernels.attention import AttentionOptions, TreeMask
from jaxrl.kernels.backends import Kernels
from jaxrl.kernels.costly import costly
from jaxrl.kernels.delta import DeltaInputs
from jaxrl.kernels.experts import ExpertInputs
from jaxrl.kernels.xla.packed_delta import Ancestry, Chunking, packed_delta
from jaxrl.models.layers import Matrix
from jaxrl.models.spec import ModelSpec
from jaxrl.trainer.batch import MicroBatch
from jaxrl.trainer.embedding import sharded_embeddings
from jaxrl.trainer.experts import sharded_experts
from jaxrl.trainer.sizes import BatchShape

_TOKENS = 1
_HEADS = 2
"""The dimensions of a mixer's arrays."""


@dataclass(frozen=True, kw_only=True)
class TrainerOperations:
    """The `Operations` of one micro-batch. A token sees its ancestors in the forest."""

    spec: ModelSpec
    mesh: Mesh
    kernels: Kernels
    shape: BatchShape
    batch: MicroBatch
    tensor_shards: int = 1

    def embed(self, table: Matrix, ids: Array, dtype: DTypeLike) -> Array:
        return sharded_embeddings(self.mesh, table.weight[...], ids, dtype)

    def attend(
        self, q: Array, k: Array, v: Array, cache: None, options: AttentionOptions
    ) -> tuple[Array, None]:
        copies = math.lcm(k.shape[_HEADS], row_devices(self.mesh)) // k.shape[_HEADS]
        k = jnp.repeat(k, copies, axis=_HEADS)
        v = jnp.repeat(v, copies, axis=_HEADS)
        options = options.within(self.shape.longest_sample)

        def run(q: Array, k: Array, v: Array, mask: TreeMask) -> Array:
            return self.kernels.packed_attention(q, k, v, mask, options)

        return self._on_whole_rows(run, (q, k, v), (self.batch.mask,)), None

    def recur(self, inputs: DeltaInputs, cache: None) -> tuple[Array, None]:
        delta_net = self.spec.delta_net
        assert delta_net is not None

        def run(
            mixed: Array,
            log_decay: Array,
            strength: Array,
            mask: TreeMask,
            ancestry: Ancestry,
            conv: Array,
        ) -> Array:
            # Cast only here, the weights' gradient is summed over the devices in float32.
            conv = conv.astype(mixed.dtype)
            return packed_delta(
                DeltaInputs(mixed=mixed, conv=conv, log_decay=log_decay, strength=strength),
                mask,
                ancestry,
                key_dim=delta_net.key_dim,
                slots=self.shape.state_slots,
                chunking=Chunking.on(platform(self.mesh)),
            )

        by_token = (inputs.mixed, inputs.log_decay, inputs.strength)
        by_row = (self.batch.mask, self.batch.ancestry)
        return self._on_whole_rows(run, by_token, by_row, weights=(inputs.conv,)), None

    def run_experts(self, inputs: ExpertInputs) -> Array:
        is_token = self.batch.mask.subtree_end[..., None] > 0
        routes = jnp.where(is_token, inputs.routes, -1)
        inputs = inputs._replace(routes=routes)
        return costly(sharded_experts(self.mesh, self.kernels.experts, inputs))

    def constrain(self, x: Array, axes: Axes) -> Array:
        return constrain(self.mesh, x, axes)

    def _on_whole_rows(
        self,
        mixer: Callable[..., Array],
        by_token: tuple[Array, ...],
        by_row: tuple[Any, ...],
        weights: tuple[Array, ...] = (),
    ) -> Array:
        """Call `mixer(*by_token, *by_row, *weights)` on each device, with its rows and heads.

        The arrays of `by_token` and the result have the shape [rows, tokens, heads, ...], and the
        weights have their heads second.
        """
        rows, tokens, heads = sharding(
            self.mesh, by_token[0].shape[:3], ("batch", "tokens", "heads")
        ).spec

        def trade(x: Array, split: int, join: int) -> Array:
            return jax.lax.all_to_all(x, tokens, split, join, tiled=True) if tokens else x

        def on_device(by_token: Any, by_row: Any, weights: Any) -> Array:
            whole_rows = [trade(x, split=_HEADS, join=_TOKENS) for x in by_token]
            return trade(mixer(*whole_rows, *by_row, *weights), split=_TOKENS, join=_HEADS)

        outside = PartitionSpec(rows, tokens, heads)
        traded_heads = tuple(jax.tree.leaves((heads, tokens)))
        per_device = jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(outside, PartitionSpec(rows), PartitionSpec(None, traded_heads)),
            out_specs=outside,
            check_vma=False,
        )
        return per_device(by_token, by_row, weights)
