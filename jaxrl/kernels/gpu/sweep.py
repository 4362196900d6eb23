"""The loop over visible tiles that all passes of Hopper's training attention share.

A thread block *owns* a block of one side, queries or keys, and keeps its sums in registers. It
sweeps over the blocks of the other side with which it has a visible tile, in a fixed order, so no
sum depends on timing. The copy engine brings those blocks into shared memory, some steps ahead.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from jaxrl.kernels.gpu.mosaic import load
from jaxrl.kernels.tiles import Comparisons, Tiles, to_front

ROWS = 64
"""The rows of one tensor-core product, which is the share of one warpgroup."""

_SHARED_BYTES = 225 * 1024
_MOST_STAGES = 3


class Tiling(NamedTuple):
    """The size of a pass's tiles."""

    owns_queries: bool
    warpgroups: int
    """They share each block of the other side, and one multiplies while another exponentiates."""
    columns: int
    """The size of a block of the other side."""

    @property
    def rows(self) -> int:
        return self.warpgroups * ROWS

    def tiles(self, mask: Comparisons) -> Tiles:
        """The tiles, by owned block and then by block of the other side."""
        if self.owns_queries:
            return mask.tiles(self.rows, self.columns)
        return mask.tiles(self.columns, self.rows).transposed()


class Side(NamedTuple):
    """What a pass reads or writes of the queries, or of the keys."""

    matrices: Sequence[Any]
    """In global memory they have the shape [rows, heads, length, dim]."""
    vectors: Sequence[Any] = ()
    """In global memory they have the shape [rows, heads, length], and are float32."""


class Tile(NamedTuple):
    """What one step of one warpgroup works on."""

    own: Sequence[Any]
    other: Sequence[Any]
    """These two are the sides' matrices, in shared memory."""
    vector: Callable[[int], Array]
    """Gives one of the queries' vectors, repeated for each key."""
    hide: Callable[[Array], Array]
    """Sets the scores of hidden keys to minus infinity."""


class Pass(NamedTuple):
    """The arithmetic of a pass, on values in registers."""

    name: str
    start: Callable[[], Any]
    step: Callable[[Tile, Any], Any]
    finish: Callable[[Any], Side]
    """From the state after the last step to the results for the owned rows."""
    result_matrices: int
    result_vectors: int = 0


class _Inputs(NamedTuple):
    """A kernel's arguments."""

    own: Side
    other: Side
    mask: Comparisons
    order: Int[Array, " thread_blocks"]
    """Each thread block's row, head and owned block, as one index."""
    steps: Int[Array, "rows own_blocks"]
    entries: Int[Array, "rows own_blocks other_blocks"]
    """For each step, twice the other side's block, plus one if the tile needs its mask."""


class _Scratch(NamedTuple):
    """A thread block's shared memory."""

    own: Sequence[Any]
    other: Side
    result_vectors: Sequence[Any]
    own_arrived: Any
    other_arrived: Any
    other_used: Any


def sweep(
    work: Pass, tiling: Tiling, queries: Side, keys: Side, mask: Comparisons, interpret: Any
) -> Side:
    """Run a pass. With `interpret`, it runs in Pallas's interpreter."""
    own, other = (queries, keys) if tiling.owns_queries else (keys, queries)
    like = own.matrices[0]
    _, heads, _, dim = like.shape
    tiles = tiling.tiles(mask)
    entries = 2 * jnp.arange(tiles.visible.shape[-1]) + tiles.needs_mask
    steps = tiles.visible.sum(-1, jnp.int32)
    inputs = _Inputs(
        own=own,
        other=other,
        mask=mask,
        order=_order(steps, heads, tiling),
        steps=steps,
        entries=to_front(entries, tiles.visible),
    )
    results = Side(
        matrices=[jax.ShapeDtypeStruct(like.shape, like.dtype)] * work.result_matrices,
        vectors=[jax.ShapeDtypeStruct(like.shape[:-1], jnp.float32)] * work.result_vectors,
    )

    # A lone warpgroup takes few stages, so that two thread blocks fit a core.
    own_bytes = len(own.matrices) * tiling.rows * dim * like.dtype.itemsize
    stage_bytes = len(other.matrices) * tiling.columns * dim * like.dtype.itemsize
    fitting_stages = (_SHARED_BYTES - own_bytes) // stage_bytes
    stages = 2 if tiling.warpgroups == 1 else min(_MOST_STAGES, fitting_stages)

    def matrices(count: int, height: int) -> Any:
        swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
        return plgpu.SMEM((count, height, dim), like.dtype, transforms=swizzled)

    copies_per_step = len(other.matrices) + len(other.vectors)
    scratch = _Scratch(
        own=[matrices(tiling.warpgroups, ROWS) for _ in own.matrices],
        other=Side(
            matrices=[matrices(stages, tiling.columns) for _ in other.matrices],
            vectors=[plgpu.SMEM((stages, tiling.columns), jnp.float32) for _ in other.vectors],
        ),
        result_vectors=[
            plgpu.SMEM((tiling.warpgroups, ROWS), jnp.float32) for _ in results.vectors
        ],
        own_arrived=plgpu.Barrier(num_arrivals=len(own.matrices), num_barriers=tiling.warpgroups),
        other_arrived=plgpu.Barrier(num_arrivals=copies_per_step, num_barriers=stages),
        other_used=plgpu.Barrier(num_arrivals=tiling.warpgroups, num_barriers=stages),
    )
    structure = jax.tree.structure((inputs, results, scratch))

    def kernel(*refs: Any) -> None:
        _Warpgroup(tiling, *jax.tree.unflatten(structure, refs)).run(work)

    outputs = plgpu.kernel(
        kernel,
        out_type=jax.tree.leaves(results),
        scratch_types=jax.tree.leaves(scratch),
        grid=inputs.order.shape,
        grid_names=("block",),
        num_threads=tiling.warpgroups,
        thread_name="warpgroup",
        kernel_name=work.name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=0,  # No sum crosses warps, and a third stage needs the room.
        ),
        interpret=interpret,
    )(*jax.tree.leaves(inputs))
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _order(steps: Array, heads: int, tiling: Tiling) -> Array:
    """The order in which the owned blocks start. A long one that started last would end alone."""
    by_head = steps[:, None].repeat(heads, axis=1).ravel()
    if tiling.owns_queries:
        # Neighbours have like work, and what they all read comes from the cache.
        return jnp.arange(len(by_head))[::-1]
    return jnp.argsort(-by_head)  # A prompt's keys have many times the work of an answer's.


class _Warpgroup:
    """The program of one warpgroup, on references to global and shared memory."""

    def __init__(self, tiling: Tiling, inputs: _Inputs, results: Side, scratch: _Scratch) -> None:
        self._tiling = tiling
        self._inputs: Any = inputs
        self._results: Any = results
        self._scratch: Any = scratch
        self._stages = scratch.other.matrices[0].shape[0]
        _, heads, length, _ = inputs.own.matrices[0].shape
        blocks = length // tiling.rows
        own = self._inputs.order[jax.lax.axis_index("block")]
        self._row = jax.lax.div(own, heads * blocks)
        self._head = jax.lax.rem(jax.lax.div(own, blocks), heads)
        self._block = jax.lax.rem(own, blocks)
        self._index = jax.lax.axis_index("warpgroup")
        self._own_rows = pl.ds(self._block * tiling.rows + self._index * ROWS, ROWS)
        self._own = [buffer.at[self._index] for buffer in scratch.own]
        self._steps = inputs.steps[self._row, self._block]

    def run(self, work: Pass) -> None:
        own_arrived = self._scratch.own_arrived.at[self._index]
        for matrix, buffer in zip(self._inputs.own.matrices, self._own, strict=True):
            plgpu.copy_gmem_to_smem(self._part(matrix, self._own_rows), buffer, own_arrived)
        first_steps = jnp.where(self._index == 0, jnp.minimum(self._steps, self._stages), 0)
        pl.loop(0, first_steps)(self._fetch)
        own_vectors = [self._part(x, self._own_rows) for x in self._inputs.own.vectors]
        own_vectors = [_load_along(0, vector) for vector in own_vectors]
        plgpu.barrier_wait(own_arrived)

        def take_step(step: Array, state: Any) -> Any:
            stage = jax.lax.rem(step, self._stages)

            def vector(number: int) -> Array:
                if own_vectors:
                    return self._spread(0, own_vectors[number])
                return self._spread(
                    1, _load_along(1, self._scratch.other.vectors[number].at[stage])
                )

            tile = Tile(
                own=self._own,
                other=[buffer.at[stage] for buffer in self._scratch.other.matrices],
                vector=vector,
                hide=functools.partial(self._hide, self._entry(step)),
            )
            plgpu.barrier_wait(self._scratch.other_arrived.at[stage])
            state = work.step(tile, state)
            self._refill(step)
            return state

        self._store(work.finish(jax.lax.fori_loop(0, self._steps, take_step, work.start())))

    def _part(self, ref: Any, rows: Any) -> Any:
        return ref.at[self._row, self._head, rows]

    def _entry(self, step: Array) -> Array:
        return self._inputs.entries[self._row, self._block, step]

    def _other_rows(self, entry: Array) -> Any:
        return pl.ds(jax.lax.div(entry, 2) * self._tiling.columns, self._tiling.columns)

    def _fetch(self, step: Array) -> None:
        stage = jax.lax.rem(step, self._stages)
        rows = self._other_rows(self._entry(step))
        arrived = self._scratch.other_arrived.at[stage]
        sources = [*self._inputs.other.matrices, *self._inputs.other.vectors]
        buffers = [*self._scratch.other.matrices, *self._scratch.other.vectors]
        for source, buffer in zip(sources, buffers, strict=True):
            plgpu.copy_gmem_to_smem(self._part(source, rows), buffer.at[stage], arrived)

    def _refill(self, step: Array) -> None:
        """Give up this step's stage. The first warpgroup fills one that all have given up.

        With three stages that is the one of the step before, so that it seldom has to wait.
        """
        used = self._scratch.other_used

        @pl.when(step + self._stages < self._steps)
        def _give_up() -> None:
            plgpu.commit_smem()
            plgpu.barrier_arrive(used.at[jax.lax.rem(step, self._stages)])

        ahead = step + 2

        @pl.when((self._index == 0) & (ahead >= self._stages) & (ahead < self._steps))
        def _fill() -> None:
            plgpu.barrier_wait(used.at[jax.lax.rem(ahead, self._stages)])
            self._fetch(ahead)

    def _spread(self, axis: int, vector: Array) -> Array:
        return jax.lax.broadcast_in_dim(vector, (ROWS, self._tiling.columns), [axis])

    def _hide(self, entry: Array, scores: Array) -> Array:
        mask = self._inputs.mask
        rows_by_axis = [self._own_rows, self._other_rows(entry)]
        query_axis = 0 if self._tiling.owns_queries else 1

        def numbers(ref: Any, number: int, axis: int) -> Array:
            part = ref.at[self._row, number, rows_by_axis[axis]]
            return self._spread(axis, _load_along(axis, part))

        def masked(scores: Array) -> Array:
            for number in range(mask.queries.shape[1]):
                of_query = numbers(mask.queries, number, query_axis)
                of_key = numbers(mask.keys, number, 1 - query_axis)
                scores = jnp.where(of_query < of_key, scores, -jnp.inf)
            return scores

        return jax.lax.cond(jax.lax.rem(entry, 2) == 1, masked, lambda scores: scores, scores)

    def _store(self, results: Side) -> None:
        """The owned matrices are no longer needed, so the results leave through their buffers."""
        vector_buffers = [buffer.at[self._index] for buffer in self._scratch.result_vectors]
        buffers = [*self._own[: len(results.matrices)], *vector_buffers]
        for buffer, value in zip(buffers, [*results.matrices, *results.vectors], strict=True):
            buffer[...] = value.astype(buffer.dtype)
        plgpu.commit_smem()
        targets = [*self._results.matrices, *self._results.vectors]
        for buffer, target in zip(buffers, targets, strict=True):
            plgpu.copy_smem_to_gmem(buffer, self._part(target, self._own_rows))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _load_along(axis: int, ref: Any) -> Array:
    """A vector along a tile's rows (0) or columns (1), in the threads that hold those."""
    return load(ref, plgpu.Layout.WGMMA.reduce(1 - axis))
