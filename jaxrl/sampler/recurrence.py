"""A linear layer in the sampler: the delta rule on a pool of states.

Every stretch of tokens reads its state from one slot of the pool, and leaves it in the same slot or
in another. A slot that nothing has written may hold anything.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels import delta
from jaxrl.kernels.delta import DeltaInputs, DeltaState, PendingState
from jaxrl.kernels.xla.delta import Chunk, advance, prepare_chunks
from jaxrl.sampler.state_layout import StateBlocks, StateRows


class ExtendingLayer(NamedTuple):
    """A layer's cache in `extend`, which takes the tokens a block at a time."""

    pool: DeltaState
    blocks: StateBlocks

    def recur(self, inputs: DeltaInputs, is_live: Array) -> tuple[Array, "ExtendingLayer"]:
        """`is_live` adds nothing here, as padding is in no block."""
        pool, blocks = self
        _, _, group, key_dim, _ = pool.matrix.shape
        block_tokens = blocks.tokens.shape[1]
        stored = _take(pool.recent, blocks.sources).reshape(-1, *inputs.mixed.shape[1:])
        mixed = jnp.concatenate([inputs.mixed, stored])
        windows = _take(mixed, jnp.concatenate([blocks.before, blocks.tokens], axis=1))
        convolved: Any = sum(
            weights * windows[:, lag : lag + block_tokens].astype(jnp.float32)
            for lag, weights in enumerate(inputs.conv.astype(jnp.float32))
        )
        chunks = prepare_chunks(
            *delta.split_convolved(convolved, key_dim, group),
            _take(inputs.log_decay, blocks.tokens),
            _take(inputs.strength, blocks.tokens),
        )

        # The blocks go in order, because one may start from a snapshot that an earlier one makes.
        def take_block(matrices: Array, block: tuple[Array, Array, Chunk]) -> tuple[Array, Array]:
            source, target, chunk = block
            # Without the barrier, the compiler may copy the pool to read it after the write.
            matrix = jax.lax.optimization_barrier(_take(matrices, source))
            matrix, outputs = advance(matrix, chunk)
            return matrices.at[target].set(matrix, mode="drop"), outputs

        matrices, outputs = jax.lax.scan(
            take_block, pool.matrix, (blocks.sources, blocks.targets, chunks)
        )
        block, seat = jnp.divmod(blocks.places, block_tokens)
        recent = pool.recent.at[blocks.written].set(_take(mixed, blocks.kept), mode="drop")
        output = outputs[block, :, :, seat].astype(inputs.mixed.dtype)
        return output, self._replace(pool=DeltaState(recent=recent, matrix=matrices))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class DecodingLayer:
    """A layer's cache in `decode`. The steps only read the pool, and `finish` writes it."""

    pool: DeltaState
    rows: StateRows
    pending: PendingState
    by_row: bool = field(metadata={"static": True})
    """Whether a loop goes through the rows. A CPU would otherwise first copy all their states."""

    @staticmethod
    def start(pool: DeltaState, rows: StateRows, steps: int, by_row: bool) -> "DecodingLayer":
        recent = _take(pool.recent, rows.sources)
        pending = delta.nothing_pending(recent, pool.matrix.shape[1:], steps)
        return DecodingLayer(pool=pool, rows=rows, pending=pending, by_row=by_row)

    def recur(
        self, inputs: DeltaInputs, is_live: Bool[Array, " batch"]
    ) -> tuple[Array, "DecodingLayer"]:
        matrices = self.pool.matrix
        # As this depends on the step, no compiler can move a copy of the states out of the loop.
        sources = jnp.where(is_live, self.rows.sources, -1)

        def read(q: Array, k: Array) -> tuple[Array, Array]:
            reader = _read_by_row if self.by_row else _read_at_once
            from_q, from_k = reader(matrices, jnp.maximum(sources, 0), q, k)
            has_state = sources[:, None, None, None] >= 0
            return jnp.where(has_state, from_q, 0), jnp.where(has_state, from_k, 0)

        output, pending = delta.delta_step(inputs, self.pending, read, is_live)
        return output, replace(self, pending=pending)

    def finish(self) -> DeltaState:
        """The pool after the steps. No row's target is the source of another."""
        sources, targets = self.rows

        def write(rows: Any, matrices: Array) -> Array:
            changes = jax.tree.map(lambda x: x[rows], self.pending.changes)
            matrix = delta.apply_changes(_take(matrices, sources[rows]), changes)
            return matrices.at[targets[rows]].set(matrix, mode="drop")

        if self.by_row:
            used_rows = (targets < len(self.pool.matrix)).sum()
            matrices = jax.lax.fori_loop(0, used_rows, write, self.pool.matrix)
        else:
            matrices = write(slice(None), self.pool.matrix)
        recent = self.pool.recent.at[targets].set(self.pending.recent, mode="drop")
        return DeltaState(recent=recent, matrix=matrices)


def finish_in_turn(layers: list[DecodingLayer]) -> list[DeltaState]:
    """Each layer's pool after the steps.

    A layer's new matrices are a copy of the batch's states until they are written. Without the
    barriers, a GPU's compiler would make those of all layers in one kernel, and so at once.
    """
    pools: list[DeltaState] = []
    for layer in layers:
        if pools:
            pools[-1], layer = jax.lax.optimization_barrier((pools[-1], layer))
        pools.append(layer.finish())
    return pools


def _read_at_once(
    matrices: Array, slots: Int[Array, " batch"], q: Float[Array, "batch heads dim"], k: Array
) -> tuple[Array, Array]:
    """One reduction with two results, into which a GPU's compiler fuses the gather."""
    matrix = matrices.at[slots].get(mode="promise_in_bounds")
    products = (matrix * q[:, :, None, :, None], matrix * k[:, :, None, :, None])
    zero = jnp.float32(0)
    return jax.lax.reduce(products, (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (3,))


def _read_by_row(matrices: Array, slots: Array, q: Array, k: Array) -> tuple[Array, Array]:
    both = jnp.stack([q, k], axis=2)[:, :, None]
    both = jnp.repeat(both, matrices.shape[2], axis=2)
    read = jax.lax.map(lambda row: row[1] @ matrices[row[0]], (slots, both))
    return read[..., 0, :], read[..., 1, :]


def _take(array: Array, indices: Array) -> Array:
    """The array's rows at these indices, and zeros for an index of -1."""
    rows = array.at[jnp.maximum(indices, 0)].get(mode="promise_in_bounds")
    return jnp.where(jnp.expand_dims(indices >= 0, range(indices.ndim, rows.ndim)), rows, 0)
