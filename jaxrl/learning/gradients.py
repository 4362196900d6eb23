"""What the update runs on the devices: a packed micro-batch, forward and backward."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from jaxrl.config.schema import AlgorithmConfig
from jaxrl.distributed.mesh import (
    batch_shards,
    constrain,
    put_batch,
    replicated,
    sharding,
    true_precision,
)
from jaxrl.kernels.attention import AttentionOptions, PrefixMask
from jaxrl.kernels.backends import Kernels
from jaxrl.kernels.logprobs import Distribution, target_logprobs
from jaxrl.learning.loss import Loss, Others, PerToken, Totals
from jaxrl.learning.packing import Batch, Rows, micro_batches
from jaxrl.learning.sizes import BatchShape, BatchSizes
from jaxrl.models.network import Network, Params


class Gradients:
    def __init__(
        self,
        model: Network,
        mesh: Mesh,
        dtype: str,
        kernels: Kernels,
        sizes: BatchSizes,
        distribution: Distribution,
        algorithm: AlgorithmConfig,
        remat: bool,
    ) -> None:
        self.model, self._dtype, self._remat = model, dtype, remat
        self._distribution, self.algorithm = distribution, algorithm
        self.mesh, self.sizes, self._kernels = mesh, sizes, kernels
        self._loss = Loss(algorithm)

        declared = model.only_trained(model.param_specs)

        def zero_sums() -> tuple[Params, Totals]:
            zeros = {n: jnp.zeros(d.shape, jnp.float32) for n, d in declared.items()}
            return zeros, Totals(*jnp.zeros(len(Totals._fields), jnp.float32))

        def forward_only(weights: Params, batch: Batch) -> PerToken:
            with true_precision(mesh, dtype):
                return self._forward(weights, batch)[0]

        sums = model.only_trained(model.shardings(mesh)), replicated(mesh)
        by_row = sharding(mesh, (batch_shards(mesh), 1), ("batch", None))
        self.zero_sums = jax.jit(zero_sums, out_shardings=sums)
        self.logprobs = jax.jit(forward_only, out_shardings=by_row)
        self.accumulate = jax.jit(self._accumulate, out_shardings=(sums, by_row), donate_argnums=1)

    def put(self, rows: Rows, version: int, shape: BatchShape | None = None) -> Iterator[Batch]:
        """The rows as micro-batches on the devices, by default of the largest shape."""
        shape = shape or self.sizes.largest
        shards = batch_shards(self.mesh)
        batches = micro_batches(rows, shards, shape.rows_per_shard, shape.row_tokens, version)
        return (put_batch(self.mesh, batch) for batch in batches)

    def _forward(self, weights: Params, batch: Batch) -> tuple[PerToken, PerToken]:
        place, shards = functools.partial(constrain, self.mesh), batch_shards(self.mesh)

        def attend(
            q: Array, k: Array, v: Array, _: None, sight: AttentionOptions
        ) -> tuple[Array, None]:
            heads = self.model.spec.split_kv_heads(self.mesh.shape["tensor"])
            k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
            by_head = sharding(self.mesh, q.shape, ("batch", None, "heads", None)).spec
            row_tokens = batch.tokens.shape[1]  # no sample is longer than its row
            sight = sight.within(min(self.sizes.longest_sample, row_tokens))
            per_device = jax.shard_map(
                lambda q, k, v, tree: self._kernels.rows(q, k, v, tree, sight),
                mesh=self.mesh,
                in_specs=(by_head, by_head, by_head, PartitionSpec(by_head[0])),
                out_specs=by_head,
                check_vma=False,
            )
            return per_device(q, k, v, PrefixMask(batch.segment, batch.parent)), None

        def by_shard(x: Array) -> Array:
            x = x.reshape(shards, -1, *x.shape[2:])
            return place(x, ("batch", *[None] * (x.ndim - 1)))

        decoder = self.model.bind(weights)
        hidden = decoder(
            batch.tokens,
            batch.positions,
            attend,
            dtype=self._dtype,
            remat=self._remat,
            scan=self.sizes.scan_layers,
            constrain=place,
        )
        # Each shard has the head, so that it is gathered once and its gradient is reduced once.
        head = jnp.broadcast_to(decoder.head.astype(self._dtype), (shards, *decoder.head.shape))
        logprobs, entropies = target_logprobs(
            self._distribution,
            by_shard(hidden),
            place(head, ("batch", "vocab", None)),
            by_shard(batch.targets),
            by_shard(batch.weights > 0),
            chunk_tokens=self.sizes.head_chunk_tokens,
            with_entropy=self.algorithm.entropy_weight > 0,
        )
        return logprobs.reshape(batch.tokens.shape), entropies.reshape(batch.tokens.shape)

    def _accumulate(
        self,
        weights: Params,
        sums: tuple[Params, Totals],
        batch: Batch,
        others: Others,
        has_old: bool,
    ) -> tuple[tuple[Params, Totals], PerToken]:
        """Add a micro-batch's gradient and totals to `sums`, and return its old log-probabilities.

        Without `has_old`, the old policy is this very pass, so the ratio is exactly 1.
        """

        def loss(trained: Params) -> tuple[Array, tuple[Totals, PerToken]]:
            logprobs, entropies = self._forward(weights | trained, batch)
            before = jnp.where(has_old, others.old, jax.lax.stop_gradient(logprobs))
            totals = self._loss(batch, logprobs, entropies, others._replace(old=before))
            return totals.loss, (totals, before)

        with true_precision(self.mesh, self._dtype):
            trained = self.model.only_trained(weights)
            gradients, (totals, before) = jax.grad(loss, has_aux=True)(trained)
        return (jax.tree.map(jnp.add, sums[0], gradients), sums[1].merge(totals)), before
