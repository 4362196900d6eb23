"""Look up a micro-batch's embeddings, over the training mesh.

The table stays put. Each device looks up its own columns for the tokens of all the devices that
share the table, and an all-to-all gives each its own tokens' whole rows. Left to itself, the
compiler gathers the table on some meshes, and the whole batch on others.
"""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxrl.distributed.mesh import sharding


def sharded_embeddings(
    mesh: Mesh,
    table: Float[Array, "vocab embed"],
    ids: Int[Array, "rows tokens"],
    dtype: DTypeLike,
) -> Float[Array, "rows tokens embed"]:
    """The table's row for each id, in `dtype`."""
    if mesh.size == 1:
        return table[ids].astype(dtype)
    vocab_axes, column_axes = sharding(mesh, table.shape, ("vocab", "embed")).spec

    def on_device(own_part: Array, ids: Array) -> Array:
        ids = jax.lax.all_gather(ids, column_axes, tiled=True) if column_axes else ids
        shard, local_ids = jnp.divmod(ids, len(own_part))
        found = own_part[local_ids].astype(dtype)
        if len(own_part) < len(table):
            is_local = shard == jax.lax.axis_index(vocab_axes)
            found = jax.lax.psum(jnp.where(is_local[..., None], found, 0), vocab_axes)
        if column_axes:
            found = jax.lax.all_to_all(found, column_axes, split_axis=0, concat_axis=2, tiled=True)
        return found

    by_token = sharding(mesh, ids.shape, ("batch", "tokens")).spec
    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(PartitionSpec(vocab_axes, column_axes), by_token),
        out_specs=by_token,
        check_vma=False,
    )(table, ids)
