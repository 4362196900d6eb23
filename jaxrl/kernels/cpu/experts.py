"""The experts' grouped products for CPUs: a loop over the experts that have rows.

A product has a fixed cost of about 20 rows, because its matrix is copied and repacked. So a group
is cut into few *pieces*, and each is multiplied in the smallest of a few heights that holds it.
Each height has a loop of its own, whose length is data.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxrl.kernels.cpu.by_row import STRIP_COLUMNS, project_by_row
from jaxrl.kernels.grouped import GroupedExperts, Matrices, Rows, power_of_two
from jaxrl.kernels.groups import Groups, owners
from jaxrl.kernels.matmul import project

_SMALL_MATRIX = 2**13
"""For a matrix with fewer numbers, several loops take longer to compile than they save."""

_FEW_ROWS = 2
"""With at most this many rows to an expert, on average, `by_row.py` is faster than the loops."""

_Step = Callable[[Array, Array, Array, Array], Array]
"""From a carry, an expert, a first row, and which of the rows from there on are the piece's."""


def _heights(rows: int, experts: int, matrix_size: int) -> list[int]:
    mean_rows = rows / experts
    unit = power_of_two(mean_rows / 2, within=(8, 64))
    if matrix_size < _SMALL_MATRIX:
        heights = [2 * unit]
    elif mean_rows <= 8:
        heights = [4, 16]
    else:
        heights = [unit, 2 * unit, 3 * unit, 4 * unit]
    return sorted({min(height, rows) for height in heights})


def _fold_pieces(groups: Groups, matrix_size: int, step: _Step, carry: Array) -> Array:
    rows = groups.tiles  # A tile is one row here.
    sizes = groups.tile_counts
    heights = _heights(rows, len(sizes), matrix_size)
    tallest = heights[-1]
    piece_counts = (sizes + tallest - 1) // tallest
    most_pieces = min(rows, rows // tallest + len(sizes))
    experts = owners(piece_counts, most_pieces)
    earlier_pieces = jnp.arange(most_pieces) - (piece_counts.cumsum() - piece_counts)[experts]
    starts = groups.first_tiles[experts] + earlier_pieces * tallest
    lengths = jnp.clip(sizes[experts] - earlier_pieces * tallest, 0, tallest)
    shortest_first = jnp.argsort(lengths)

    def run_piece(height: int, rank: Array, carry: Array) -> Array:
        piece = shortest_first[rank]
        first_row = jnp.minimum(starts[piece], rows - height)
        place = first_row - starts[piece] + jnp.arange(height)[:, None]
        return step(carry, experts[piece], first_row, (place >= 0) & (place < lengths[piece]))

    for lower, height in zip([0, *heights], heights, strict=False):
        ranks = ((lengths <= lower).sum(), (lengths <= height).sum())
        carry = jax.lax.fori_loop(*ranks, functools.partial(run_piece, height), carry)
    return carry


def _zeros_after(x: Rows, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Zeros that wait for `x`. XLA would make plain ones for all layers at once, at the start."""
    return jnp.full(shape, x[0, 0] > jnp.inf, dtype)


def _multiply(x: Rows, matrices: Matrices, groups: Groups, transposed: bool) -> Rows:
    count, height, width = matrices.shape
    if transposed and len(x) <= _FEW_ROWS * count and width % STRIP_COLUMNS == 0:
        return project_by_row(x, matrices, groups)

    def step(result: Array, expert: Array, first_row: Array, is_own: Array) -> Array:
        rows = jax.lax.dynamic_slice_in_dim(x, first_row, len(is_own))
        matrix = matrices[expert]
        product = project(rows, matrix, x.dtype) if transposed else rows @ matrix
        others = jax.lax.dynamic_slice_in_dim(result, first_row, len(is_own))
        merged = jnp.where(is_own, product, others)
        return jax.lax.dynamic_update_slice_in_dim(result, merged, first_row, axis=0)

    zeros = _zeros_after(x, (len(x), height if transposed else width), x.dtype)
    return _fold_pieces(groups, height * width, step, zeros)


def _outer(left: Rows, right: Rows, groups: Groups) -> Matrices:
    def step(sums: Array, expert: Array, first_row: Array, is_own: Array) -> Array:
        left_rows = jax.lax.dynamic_slice_in_dim(left, first_row, len(is_own))
        right_rows = jax.lax.dynamic_slice_in_dim(right, first_row, len(is_own))
        own_rows = jnp.where(is_own, left_rows, 0)
        product = jnp.matmul(own_rows.T, right_rows, preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(sums, sums[expert] + product, expert, 0)

    height = left.shape[1]
    width = right.shape[1]
    zeros = _zeros_after(left, (len(groups.tile_counts), height, width), jnp.float32)
    return _fold_pieces(groups, height * width, step, zeros).astype(left.dtype)


cpu_experts = GroupedExperts(tile_rows=lambda _: 1, multiply=_multiply, outer=_outer)
