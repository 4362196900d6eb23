"""Put a router's scores and its routes in order: by counting on a GPU, and by sorting elsewhere.

For a GPU, XLA compiles each sort by itself, which takes seconds for every layer of the sampler.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Keys = Int[Array, " items"]
Sizes = Int[Array, " groups"]
Places = tuple[Int[Array, " rows"], Int[Array, " items"]]


def largest(scores: Float[Array, "*batch n"], count: int) -> Int[Array, "*batch count"]:
    """The indices of the largest scores, largest first. Of equal scores the earlier comes first."""
    if scores.ndim > 2:
        # The trainer's rows are scanned, so there is one sort. Counting them compiles for minutes.
        return jax.lax.top_k(scores, count)[1]
    return jax.lax.platform_dependent(
        scores,
        cuda=functools.partial(largest_by_counting, count=count),
        default=lambda scores: jax.lax.top_k(scores, count)[1],
    )


def largest_by_counting(scores: Float[Array, "*batch n"], count: int) -> Int[Array, "*batch count"]:
    # Otherwise the compiler may compute each score again for each comparison, and round it anew.
    scores = jax.lax.optimization_barrier(scores)
    index = jnp.arange(scores.shape[-1])
    own = scores[..., :, None]
    other = scores[..., None, :]
    ranks = jnp.where(index < index[:, None], other >= own, other > own).sum(axis=-1)
    has_rank = ranks[..., None, :] == jnp.arange(count)[:, None]
    return jnp.where(has_rank, index, 0).max(axis=-1)


def place_by_key(keys: Keys, sizes: Sizes, multiple: int, rows: int) -> Places:
    """Each row's item and each item's row, when items lie in the order of their keys.

    Key `k` has `sizes[k]` items, which keep their order and are padded to a `multiple`. A row of
    padding gets an index past the last item. An item whose key is `len(sizes)` is in no group: its
    row means nothing, and neither do the rows after the last group.
    """
    return jax.lax.platform_dependent(
        keys,
        sizes,
        cuda=functools.partial(place_by_counting, multiple=multiple, rows=rows),
        default=functools.partial(place_by_sorting, multiple=multiple, rows=rows),
    )


def place_by_sorting(keys: Keys, sizes: Sizes, multiple: int, rows: int) -> Places:
    """The padding is sorted along with the items. What no group needs of it goes to the end."""
    is_needed = jnp.arange(multiple - 1) < (-sizes % multiple)[:, None]
    padding = jnp.where(is_needed, jnp.arange(len(sizes))[:, None], len(sizes))
    order = jnp.argsort(jnp.concatenate([keys, padding.ravel()]))
    return order[:rows], jnp.argsort(order)[: len(keys)]


def place_by_counting(keys: Keys, sizes: Sizes, multiple: int, rows: int) -> Places:
    """No two items are written to one row, so the order of the writes does not matter."""
    padded_sizes = sizes + -sizes % multiple
    first_rows = padded_sizes.cumsum() - padded_sizes
    is_member = keys[:, None] == jnp.arange(len(sizes))
    own_rows = jnp.where(is_member, first_rows + is_member.cumsum(axis=0) - 1, 0).sum(axis=1)
    items = jnp.arange(len(keys))
    row_of_item = jnp.where(keys < len(sizes), own_rows, rows + items)
    no_items = jnp.full(rows, len(keys), items.dtype)
    return no_items.at[row_of_item].set(items, mode="drop", unique_indices=True), row_of_item
