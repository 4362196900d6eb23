"""The experts' products for a CPU that decodes, when an expert has only a row or two.

XLA copies a chosen matrix before it multiplies it, and such small products use one core. So each
row is multiplied by its matrix element by element, a *strip* of columns at a time. Written out, the
sum of the strips is one kernel, which reads the matrices where they lie and uses all cores.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.kernels.grouped import Matrices, Rows
from jaxrl.kernels.groups import Groups, owners

STRIP_COLUMNS = 32
"""The matrices' width must be a multiple of this."""
_MOST_STRIPS = 16
"""In one written-out sum. More take longer to compile."""
_BLOCK_OUTPUTS = 64
"""A *block* of a matrix stays in a core's cache while all rows of its group are multiplied."""


def project_by_row(x: Rows, matrices: Matrices, groups: Groups) -> Rows:
    """Each row times the transpose of its group's matrix. A tile must be one row."""
    zeros = jnp.zeros((len(x), matrices.shape[1]), x.dtype)
    # The branch also makes XLA compute `x` first, and not anew for each row of a matrix.
    return jax.lax.cond(
        groups.tile_counts.any(), _sum_strips, lambda *_: zeros, x, matrices, groups
    )


def _sum_strips(x: Rows, matrices: Matrices, groups: Groups) -> Rows:
    rows = len(x)
    count, outputs, width = matrices.shape
    experts = owners(groups.tile_counts, rows)
    # The strips of one sum lie side by side, so that memory is read in order.
    strips = max(n for n in range(1, _MOST_STRIPS + 1) if width % (n * STRIP_COLUMNS) == 0)
    span = strips * STRIP_COLUMNS
    x_spans = x.astype(jnp.float32).reshape(rows, 1, -1, span)
    block_outputs = math.gcd(outputs, _BLOCK_OUTPUTS)
    blocks = matrices.reshape(count, -1, block_outputs, width // span, span)
    every_block = jnp.arange(blocks.shape[1])[:, None]

    def product(start: int) -> Float[Array, "blocks rows block_outputs spans strip"]:
        strip = slice(start, start + STRIP_COLUMNS)
        weights = blocks.at[experts, every_block, ..., strip].get(mode="promise_in_bounds")
        return weights.astype(jnp.float32) * x_spans[..., strip]

    sums = functools.reduce(jnp.add, map(product, range(0, span, STRIP_COLUMNS)))
    # Without this mask, XLA would leave the products to a library that needs copies of the strips.
    is_used = jnp.arange(rows) < groups.tile_counts.sum()
    by_block = jnp.where(is_used[:, None, None, None], sums, 0).sum(axis=(-2, -1))
    return by_block.swapaxes(0, 1).reshape(rows, outputs).astype(x.dtype)
