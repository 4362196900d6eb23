"""The experts' grouped products for TPUs, by JAX's Megablox kernels.

Megablox masks a tile that two groups share, so groups need no padding. It skips unused tiles.
"""

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

from jaxrl.kernels.grouped import GroupedExperts, Matrices, Rows, power_of_two
from jaxrl.kernels.groups import Groups

_LANES = 128
# With these limits, a kernel's buffers take about half of the 16 MiB that it may use.
_BLOCK_COLUMNS = 512
_DEPTH_BYTES = 4096
"""Of the summed dimension. If all of it fits, a group's tiles share one read of their matrix."""
_OUTER_HEIGHT = 1024


def _multiply(x: Rows, matrices: Matrices, groups: Groups, transposed: bool) -> Rows:
    block_rows = _block_rows(groups)
    depth = _block(x.shape[1], _DEPTH_BYTES // x.dtype.itemsize)
    columns = _block(matrices.shape[1 if transposed else 2], _BLOCK_COLUMNS)
    product = gmm(
        _padded(x, block_rows),
        matrices,
        groups.tile_counts,
        preferred_element_type=x.dtype,
        tiling=(block_rows, depth, columns),
        transpose_rhs=transposed,
    )
    return product[: len(x)]


def _outer(left: Rows, right: Rows, groups: Groups) -> Matrices:
    block_rows = _block_rows(groups)
    height = _block(left.shape[1], _OUTER_HEIGHT)
    columns = _block(right.shape[1], _BLOCK_COLUMNS)
    return tgmm(
        _padded(left, block_rows).T,  # `tgmm` transposes it back, and the two cancel.
        _padded(right, block_rows),
        groups.tile_counts,
        preferred_element_type=left.dtype,
        tiling=(block_rows, height, columns),
    )


def _block_rows(groups: Groups) -> int:
    """Each group wastes one block of rows, on average."""
    mean_rows = groups.tiles / len(groups.tile_counts)
    return power_of_two(mean_rows / 4, within=(128, 256))


def _block(size: int, limit: int) -> int:
    """A block's length along a dimension: all of it, or the part that overhangs it least."""
    if size <= limit:
        return size
    return min(range(limit, limit // 2 - 1, -_LANES), key=lambda block: -size % block)


def _padded(x: Rows, multiple: int) -> Rows:
    return jnp.pad(x, ((0, -len(x) % multiple), (0, 0)))


megablox_experts = GroupedExperts(tile_rows=lambda _: 1, multiply=_multiply, outer=_outer)
