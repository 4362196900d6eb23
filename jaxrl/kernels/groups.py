"""Sort the routes of a batch into groups, and move rows between token order and sorted order.

Both directions are gathers, and each is the other's gradient. A scatter that adds would do the
same in no fixed order on a GPU, and a resumed run would differ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.ranking import place_by_key


class Groups(NamedTuple):
    """Routes as rows, sorted by group. Each group is padded to whole tiles of rows.

    There is room for any routes, so the last tiles are usually unused.
    """

    route_of_row: Int[Array, "tiles tile_rows"]
    """An index into the flattened routes. It is past their end for a row of padding."""
    row_of_route: Int[Array, "tokens active"]
    """It is past the last row for a route that is in no group."""
    tile_counts: Int[Array, " groups"]

    @property
    def tiles(self) -> int:
        return self.route_of_row.shape[0]

    @property
    def tile_rows(self) -> int:
        return self.route_of_row.shape[1]

    @property
    def first_tiles(self) -> Int[Array, " groups"]:
        return self.tile_counts.cumsum() - self.tile_counts

    @property
    def token_of_row(self) -> Int[Array, "tiles tile_rows"]:
        return self.route_of_row // self.row_of_route.shape[1]

    def by_route(self) -> "Groups":
        """The same groups, for arrays that have an entry for each route and not for each token."""
        return self._replace(row_of_route=self.row_of_route.reshape(-1, 1))


def sort_routes(routes: Int[Array, "tokens active"], count: int, tile_rows: int) -> Groups:
    """Group the routes by their numbers. A number outside `range(count)` gets no row."""
    is_routed = (routes >= 0) & (routes < count)
    keys = jnp.where(is_routed, routes.astype(jnp.int32), count).ravel()
    sizes = (keys == jnp.arange(count)[:, None]).sum(axis=1)
    tile_counts = (sizes + tile_rows - 1) // tile_rows
    most_padding = count * (tile_rows - 1)
    rows = min(keys.size, (keys.size + most_padding) // tile_rows) * tile_rows

    route_of_row, row_of_route = place_by_key(keys, sizes, tile_rows, rows)
    is_used = jnp.arange(rows) < tile_counts.sum() * tile_rows
    return Groups(
        route_of_row=jnp.where(is_used, route_of_row, keys.size).reshape(-1, tile_rows),
        row_of_route=jnp.where(is_routed, row_of_route.reshape(routes.shape), rows),
        tile_counts=tile_counts,
    )


def owners(counts: Int[Array, " groups"], total: int) -> Int[Array, " total"]:
    """The group of each item in a list that has `counts` of each. Later items get the last."""
    return (jnp.arange(total)[:, None] >= counts.cumsum()[:-1]).sum(axis=1)


def take_rows(array: Array, index: Array, fill: int = 0) -> Array:
    """`array[index]`, with `fill` for an index past the end."""
    return array.at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


@jax.custom_vjp
def spread(x: Float[Array, "tokens width"], groups: Groups) -> Float[Array, "rows width"]:
    """A copy of each token for each of its routes, in sorted order. Padding is zero."""
    return take_rows(x, groups.token_of_row.ravel())


@jax.custom_vjp
def collect(rows: Float[Array, "rows width"], groups: Groups) -> Float[Array, "tokens width"]:
    """For each token, the sum of its routes' rows. No other row is read."""
    # Written out, this sum is one elementwise kernel with the gathers that feed it.
    first, *others = (take_rows(rows, at).astype(jnp.float32) for at in groups.row_of_route.T)
    return sum(others, start=first).astype(rows.dtype)


spread.defvjp(
    fwd=lambda x, groups: (spread(x, groups), groups),
    bwd=lambda groups, cotangent: (collect(cotangent, groups), None),
)
collect.defvjp(
    fwd=lambda rows, groups: (collect(rows, groups), groups),
    bwd=lambda groups, cotangent: (spread(cotangent, groups), None),
)
