"""The grid over visible tiles that all passes of the TPU's training attention share.

The grid goes through a list of tiles, whose length is data. The tiles of one *owned* block, of
queries or of keys, are neighbours in it, and that block's sums stay in vector memory meanwhile.
All rows follow each other on one axis of tokens.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from jaxrl.errors import InputError
from jaxrl.kernels.tiles import Comparisons, Tiles, to_front

_MOST_TILES = 200_000
"""The list of tiles must fit into 1 MiB of scalar memory."""
_OWNER_SHIFT = 16


class Tiling(NamedTuple):
    """The size of one step of the grid."""

    tokens: int
    """Those of a block of queries, and of a block of keys."""
    heads: int
    """The query heads, which all share their keys."""

    def tiles(self, mask: Comparisons) -> Tiles:
        """A block of padding gets a tile too, so that its results are written."""
        tiles = mask.tiles(self.tokens, self.tokens)
        return tiles._replace(visible=tiles.visible | jnp.eye(tiles.visible.shape[-1], dtype=bool))


class Inputs(NamedTuple):
    """The arrays that a pass reads, or one step's blocks of them."""

    queries: Sequence[Any]
    keys: Sequence[Any]
    """The matrices of these two have the shape [heads, tokens, dim]."""
    vectors: Sequence[Any] = ()
    """These are [heads, tokens]. A block is a column if queries are owned, and else a row."""


class Pass(NamedTuple):
    """The arithmetic of a pass, on references to blocks in vector memory."""

    name: str
    owns_queries: bool
    sums: Sequence[tuple[int, float]]
    """The width and the first value of each float32 sum that an owned token keeps for a head."""
    add: Callable[[Inputs, Array | None, Sequence[Any]], None]
    """Adds a tile to the sums. It is told which query sees which key, unless all see all."""
    finish: Callable[[Sequence[Array]], Sequence[Array]]
    """From the sums to the results."""
    results: Sequence[tuple[int, Any]]
    """The width and the type of each."""


class _Place(NamedTuple):
    """The blocks of heads and of tokens that one step of the grid works on."""

    query_heads: Array
    queries: Array
    key_head: Array
    keys: Array


def sweep(work: Pass, tiling: Tiling, inputs: Inputs, mask: Comparisons) -> Sequence[Array]:
    """Run a pass. Its results have the shape [heads, tokens, width] of the owned side."""
    heads, tokens, dim = inputs.queries[0].shape
    kv_heads = len(inputs.keys[0])
    steps_per_group = heads // kv_heads // tiling.heads
    tiles = tiling.tiles(mask)
    entries, count = _list_tiles(tiles if work.owns_queries else tiles.transposed(), tiling)

    # The grid's axes are the owned heads, the tiles, and the query heads that add to one key head.
    def place(head: Array, step: Array, part: Array, entries: Any, _count: Any) -> _Place:
        owned, other = _blocks_of(entries[step])
        if work.owns_queries:
            key_head = jax.lax.div(head, steps_per_group)
            return _Place(query_heads=head, queries=owned, key_head=key_head, keys=other)
        query_heads = head * steps_per_group + part
        return _Place(query_heads=query_heads, queries=other, key_head=head, keys=owned)

    def spec(shape: tuple[int, ...], index: Callable[[_Place], tuple[Any, ...]]) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda *grid: index(place(*grid)))

    def of_queries(width: int) -> pl.BlockSpec:
        return spec(
            (tiling.heads, tiling.tokens, width), lambda at: (at.query_heads, at.queries, 0)
        )

    def of_keys(width: int) -> pl.BlockSpec:
        return spec((1, tiling.tokens, width), lambda at: (at.key_head, at.keys, 0))

    numbers = mask.queries.shape[1]
    as_columns = (tiling.tokens, numbers)
    as_rows = (numbers, tiling.tokens)
    if work.owns_queries:
        grid = (heads // tiling.heads, count, 1)
        of_own = of_queries
        own_heads = heads
        own_numbers, other_numbers = mask
        number_specs = [
            spec(as_columns, lambda at: (at.queries, 0)),
            spec(as_rows, lambda at: (0, at.keys)),
        ]
        vectors = [x[:, :, None] for x in inputs.vectors]
        vector_spec = of_queries(1)
    else:
        grid = (kv_heads, count, steps_per_group)
        of_own = of_keys
        own_heads = kv_heads
        other_numbers, own_numbers = mask
        number_specs = [
            spec(as_columns, lambda at: (at.keys, 0)),
            spec(as_rows, lambda at: (0, at.queries)),
        ]
        vectors = [x[:, None, :] for x in inputs.vectors]
        vector_spec = spec(
            (tiling.heads, 1, tiling.tokens), lambda at: (at.query_heads, 0, at.queries)
        )
    input_specs = Inputs(
        queries=[of_queries(dim) for _ in inputs.queries],
        keys=[of_keys(dim) for _ in inputs.keys],
        vectors=[vector_spec for _ in vectors],
    )
    sum_heads = own_heads // grid[0]
    call = pl.pallas_call(
        functools.partial(_kernel, work, grid[2]),
        [jax.ShapeDtypeStruct((own_heads, tokens, width), x) for width, x in work.results],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=grid,
            in_specs=[input_specs, *number_specs],
            out_specs=[of_own(width) for width, _ in work.results],
            scratch_shapes=[
                pltpu.VMEM((sum_heads, tiling.tokens, width), jnp.float32) for width, _ in work.sums
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary")
        ),
        name=work.name,
    )
    return call(
        entries,
        count[None],
        Inputs(queries=list(inputs.queries), keys=list(inputs.keys), vectors=vectors),
        own_numbers.mT.reshape(tokens, numbers),
        other_numbers.swapaxes(0, 1).reshape(numbers, tokens),
    )


def _list_tiles(tiles: Tiles, tiling: Tiling) -> tuple[Int[Array, " tiles"], Int[Array, ""]]:
    """The visible tiles, and their count.

    An entry's bits hold the owned block, the other block, and whether the tile needs its mask.
    """
    rows, blocks, _ = tiles.visible.shape
    most_tiles = rows * blocks * (blocks + 1) // 2
    if most_tiles > _MOST_TILES or 2 * rows * blocks > 2**_OWNER_SHIFT:
        raise InputError(
            f"The TPU's attention kernel cannot list the tiles of {rows} x "
            f"{blocks * tiling.tokens} tokens. Lower optimizer.micro_batch_tokens_per_shard, or "
            "set model.kernels to xla."
        )
    block = jnp.arange(rows * blocks).reshape(rows, blocks)
    entries = block[:, :, None] << _OWNER_SHIFT | block[:, None, :] << 1 | tiles.needs_mask
    listed = to_front(entries.ravel(), tiles.visible.ravel())
    return listed[:most_tiles], tiles.visible.sum(dtype=jnp.int32)


def _blocks_of(entry: Array) -> tuple[Array, Array]:
    return entry >> _OWNER_SHIFT, (entry & (2**_OWNER_SHIFT - 1)) >> 1


def _kernel(work: Pass, parts: int, entries: Any, count: Any, inputs: Inputs, *refs: Any) -> None:
    own_numbers, other_numbers, *results = refs[: -len(work.sums)]
    sums = refs[-len(work.sums) :]
    step = pl.program_id(1)
    part = pl.program_id(2)
    last_step = count[0] - 1

    def owner(step: Array) -> Array:
        return _blocks_of(entries[step])[0]

    is_first = (step == 0) | (owner(jnp.maximum(step - 1, 0)) != owner(step))
    is_last = (step == last_step) | (owner(jnp.minimum(step + 1, last_step)) != owner(step))
    needs_mask = (entries[step] & 1) == 1

    @pl.when(is_first & (part == 0))
    def _start() -> None:
        for ref, (_, value) in zip(sums, work.sums, strict=True):
            ref[...] = jnp.full(ref.shape, value, ref.dtype)

    @pl.when(needs_mask)
    def _add_with_mask() -> None:
        holds = []
        for number in range(own_numbers.shape[1]):
            own = own_numbers[:, number : number + 1]
            other = other_numbers[number : number + 1, :]
            holds.append(own < other if work.owns_queries else other < own)
        work.add(inputs, functools.reduce(jnp.logical_and, holds), sums)

    pl.when(~needs_mask)(lambda: work.add(inputs, None, sums))

    @pl.when(is_last & (part == parts - 1))
    def _finish() -> None:
        for ref, value in zip(results, work.finish([x[...] for x in sums]), strict=True):
            ref[...] = value.astype(ref.dtype)
