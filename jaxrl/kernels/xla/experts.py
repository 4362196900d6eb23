"""The experts' grouped products in plain XLA, for any device.

Every loop has a fixed length, so a GPU never waits for its host. The price is that unused tiles are
multiplied too, and that each tile reads a copy of its expert's matrix.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl.kernels.grouped import GroupedExperts, Matrices, Rows, power_of_two
from jaxrl.kernels.groups import Groups, owners

_BATCH_TILES = 32
"""The tiles whose matrices are copied at the same time."""


def _tile_rows(mean_rows: float) -> int:
    """Few rows cost less than a second copy of a matrix. Many are cut up, to need less padding."""
    return power_of_two(max(min(2 * mean_rows, 64), mean_rows / 4), within=(1, 512))


def _multiply(x: Rows, matrices: Matrices, groups: Groups, transposed: bool) -> Rows:
    def product(tile: tuple[Array, Array]) -> Array:
        rows, expert = tile
        return rows @ (matrices[expert].T if transposed else matrices[expert])

    tiles = (_by_tile(x, groups), owners(groups.tile_counts, groups.tiles))
    return jax.lax.map(product, tiles, batch_size=_BATCH_TILES).reshape(len(x), -1)


def _outer(left: Rows, right: Rows, groups: Groups) -> Matrices:
    """Unused tiles add nothing: `_multiply` keeps them zero, as `spread` made them."""

    def add(sums: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, None]:
        left_rows, right_rows, expert = tile
        product = jnp.matmul(left_rows.T, right_rows, preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(sums, sums[expert] + product, expert, 0), None

    experts = owners(groups.tile_counts, groups.tiles)
    zeros = jnp.zeros((len(groups.tile_counts), left.shape[1], right.shape[1]), jnp.float32)
    sums, _ = jax.lax.scan(add, zeros, (_by_tile(left, groups), _by_tile(right, groups), experts))
    return sums.astype(left.dtype)


def _by_tile(x: Rows, groups: Groups) -> Array:
    return x.reshape(groups.tiles, groups.tile_rows, -1)


xla_experts = GroupedExperts(tile_rows=_tile_rows, multiply=_multiply, outer=_outer)
