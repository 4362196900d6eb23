"""The transformer's operations in the trainer: on packed rows, over the whole mesh."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from jaxrl.distributed.mesh import Axes, constrain, platform, sharding
from jaxrl.kernels.attention import AttentionOptions
from jaxrl.kernels.backends import Kernels
from jaxrl.kernels.delta import DeltaInputs
from jaxrl.kernels.experts import ExpertInputs
from jaxrl.kernels.xla.packed_delta import Chunking, packed_delta
from jaxrl.models.spec import ModelSpec
from jaxrl.trainer.batch import MicroBatch
from jaxrl.trainer.experts import sharded_experts
from jaxrl.trainer.sizes import BatchShape


@dataclass(frozen=True, kw_only=True)
class TrainerOperations:
    """The `Operations` of one micro-batch. A token sees its ancestors in the forest."""

    spec: ModelSpec
    mesh: Mesh
    kernels: Kernels
    shape: BatchShape
    batch: MicroBatch
    tensor_shards: int = 1

    def attend(
        self, q: Array, k: Array, v: Array, cache: None, options: AttentionOptions
    ) -> tuple[Array, None]:
        copies = math.lcm(k.shape[2], self.mesh.shape["tensor"]) // k.shape[2]
        k = jnp.repeat(k, copies, axis=2)
        v = jnp.repeat(v, copies, axis=2)
        options = options.within(self.shape.longest_sample)
        by_head = sharding(self.mesh, q.shape, ("batch", None, "heads", None)).spec
        per_device = jax.shard_map(
            lambda q, k, v, mask: self.kernels.packed_attention(q, k, v, mask, options),
            mesh=self.mesh,
            in_specs=(by_head, by_head, by_head, PartitionSpec(by_head[0])),
            out_specs=by_head,
            check_vma=False,
        )
        return per_device(q, k, v, self.batch.mask), None

    def recur(self, inputs: DeltaInputs, cache: None) -> tuple[Array, None]:
        assert self.spec.delta_net is not None
        run = functools.partial(
            packed_delta,
            key_dim=self.spec.delta_net.key_dim,
            slots=self.shape.state_slots,
            chunking=Chunking.on(platform(self.mesh)),
        )
        by_head = sharding(self.mesh, inputs.mixed.shape, ("batch", None, "heads", None)).spec
        by_input = jax.tree.map(lambda _: by_head, inputs)
        by_input = by_input._replace(conv=PartitionSpec(None, by_head[2]))

        def on_device(inputs: DeltaInputs, *forest: Any) -> Array:
            # Cast on each device, the weights' gradient is summed over the devices in float32.
            return run(inputs._replace(conv=inputs.conv.astype(inputs.mixed.dtype)), *forest)

        per_device = jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(by_input, PartitionSpec(by_head[0]), PartitionSpec(by_head[0])),
            out_specs=by_head,
            check_vma=False,
        )
        return per_device(inputs, self.batch.mask, self.batch.ancestry), None

    def run_experts(self, inputs: ExpertInputs) -> Array:
        is_token = self.batch.mask.subtree_end[..., None] > 0
        routes = jnp.where(is_token, inputs.routes, -1)
        return sharded_experts(self.mesh, self.kernels.experts, inputs._replace(routes=routes))

    def constrain(self, x: Array, axes: Axes) -> Array:
        return constrain(self.mesh, x, axes)
