"""An expert kernel, made from a device's two grouped products."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.kernels.costly import costly
from jaxrl.kernels.experts import ExpertInputs
from jaxrl.kernels.groups import Groups, collect, sort_routes, spread

Rows = Float[Array, "rows width"]
"""An array in the sorted order of some `Groups`. Its unused tiles may hold anything, even NaN."""
Matrices = Float[Array, "experts height width"]


@dataclass(frozen=True, kw_only=True)
class GroupedExperts:
    """An `ExpertKernel` that sorts the routes by expert, and multiplies each group by its matrix.

    A frozen matrix's gradient is a product whose result nothing uses, so the compiler drops it.
    """

    tile_rows: Callable[[float], int]
    """The multiple that groups are padded to, given the mean number of routes to an expert."""
    multiply: Callable[[Rows, Matrices, Groups, bool], Rows]
    """Each group times its matrix, which is transposed if the last argument is true."""
    outer: Callable[[Rows, Rows, Groups], Matrices]
    """For each group, its rows of the first array, transposed, times its rows of the second."""

    def __call__(self, inputs: ExpertInputs) -> Float[Array, "tokens embed"]:
        dtype = inputs.x.dtype
        count = len(inputs.down)
        tile_rows = self.tile_rows(inputs.routes.size / count)
        groups = costly(sort_routes(inputs.routes, count, tile_rows))
        both = _project(self, spread(inputs.x, groups), inputs.gate_up.astype(dtype), groups)
        gate, up = jnp.split(costly(both).astype(jnp.float32), 2, axis=-1)
        # Weighted here and not at the end, the backward pass does not need the last product.
        weights = spread(inputs.weights.reshape(-1, 1), groups.by_route())
        inner = (inputs.activation(gate) * up * weights).astype(dtype)
        return collect(_project(self, inner, inputs.down.astype(dtype), groups), groups)


def power_of_two(least: float, *, within: tuple[int, int]) -> int:
    """The first power of two that reaches `least`, but no further out than `within`."""
    power, largest = within
    while power < min(least, largest):
        power *= 2
    return power


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project(kernel: GroupedExperts, x: Rows, matrices: Matrices, groups: Groups) -> Rows:
    """The product with matrices that are stored as (outputs, inputs)."""
    return kernel.multiply(x, matrices, groups, True)


_Saved = tuple[Rows, Matrices, Groups]


def _forward(
    kernel: GroupedExperts, x: Rows, matrices: Matrices, groups: Groups
) -> tuple[Rows, _Saved]:
    return _project(kernel, x, matrices, groups), (x, matrices, groups)


def _backward(kernel: GroupedExperts, saved: _Saved, dy: Rows) -> tuple[Rows, Matrices, None]:
    x, matrices, groups = saved
    return kernel.multiply(dy, matrices, groups, False), kernel.outer(dy, x, groups), None


_project.defvjp(_forward, _backward)
