"""Run a layer's experts on a micro-batch, over the training mesh.

The expert, sequence and tensor axes split the experts. Their weights stay put, and each route
travels to the device that has its expert, and back. Routes travel in rounds, each with room for a
fixed number between any two devices, until none is left. So no token is dropped, memory does not
depend on the routes, and time follows the busiest pair of devices.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxrl.distributed.mesh import constrain, row_devices, sharding
from jaxrl.kernels.experts import ExpertInputs, ExpertKernel
from jaxrl.kernels.groups import Groups, collect, sort_routes, take_rows

_ROUND_SHARE = 3 / 8
"""A round's room, as a share of an even load."""
USUAL_ROUNDS = math.ceil(1 / _ROUND_SHARE)
"""The rounds of a load that is nearly even."""

_Matrices = tuple[Array, Array]


def sharded_experts(
    mesh: Mesh, kernel: ExpertKernel, inputs: ExpertInputs
) -> Float[Array, "rows tokens embed"]:
    """`kernel`'s result for a batch of rows, with the weights sharded as `models/moe.py` has it."""
    gate_up_spec = sharding(mesh, inputs.gate_up.shape, ("experts", None, "embed")).spec
    down_spec = sharding(mesh, inputs.down.shape, ("experts", "embed", None)).spec
    split_by = tuple(axis for axis in _axes(mesh, down_spec[0]) if axis != "fsdp")
    experts = _Experts(kernel=kernel, activation=inputs.activation, split_by=split_by)

    def gathered(matrices: Array, spec: PartitionSpec) -> Array:
        """The whole matrices of this device's experts."""
        if mesh.size == 1:  # The kernel casts what it reads.
            return matrices
        for dimension, entry in enumerate(spec):
            if axes := tuple(axis for axis in _axes(mesh, entry) if axis not in split_by):
                matrices = _gather(axes, dimension, inputs.x.dtype, matrices)
        return matrices.astype(inputs.x.dtype)

    def on_device(x: Array, routes: Array, weights: Array, gate_up: Array, down: Array) -> Array:
        matrices = (gathered(gate_up, gate_up_spec), gathered(down, down_spec))
        run = _run_remotely if split_by else _run
        return run(experts, _flat(x), _flat(routes), _flat(weights), matrices).reshape(x.shape)

    if mesh.size == 1:  # On a CPU, the gradient of a `shard_map` would be copied even then.
        return on_device(inputs.x, inputs.routes, inputs.weights, inputs.gate_up, inputs.down)

    # The devices of the tensor axis have the same tokens, so each takes a part of them.
    rows, tokens, _ = inputs.x.shape
    within_row = tuple(axis for axis in ("sequence", "tensor") if axis in mesh.shape)
    by_token = PartitionSpec(*sharding(mesh, (rows,), ("batch",)).spec, within_row)
    padding = ((0, 0), (0, -tokens % row_devices(mesh)), (0, 0))
    y = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(by_token, by_token, by_token, gate_up_spec, down_spec),
        out_specs=by_token,
        check_vma=False,
    )(
        jnp.pad(inputs.x, padding),
        jnp.pad(inputs.routes.astype(jnp.int32), padding, constant_values=-1),
        jnp.pad(inputs.weights, padding),
        inputs.gate_up,
        inputs.down,
    )
    return constrain(mesh, y[:, :tokens], ("batch", "tokens", None))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _gather(axes: tuple[str, ...], dimension: int, dtype: Any, matrices: Array) -> Array:
    """An all-gather that sends `dtype`. Its gradient is summed in the matrices' own type."""
    whole = jax.lax.all_gather(matrices.astype(dtype), axes, axis=dimension, tiled=True)
    return whole.astype(matrices.dtype)


def _gather_forward(*arguments: Any) -> tuple[Array, None]:
    return _gather(*arguments), None


def _gather_backward(
    axes: tuple[str, ...], dimension: int, _: Any, __: None, d_whole: Array
) -> tuple[Array]:
    return (jax.lax.psum_scatter(d_whole, axes, scatter_dimension=dimension, tiled=True),)


_gather.defvjp(_gather_forward, _gather_backward)


def _flat(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _axes(mesh: Mesh, entry: Any) -> list[str]:
    """The mesh axes in an entry of a `PartitionSpec` that have several devices."""
    return [axis for axis in jax.tree.leaves(entry) if mesh.shape[axis] > 1]


@dataclass(frozen=True, kw_only=True)
class _Experts:
    """How a layer's experts are run."""

    kernel: ExpertKernel
    activation: Callable[[Array], Array]
    split_by: tuple[str, ...]
    """The mesh axes whose devices have different experts."""


def _run(experts: _Experts, x: Array, routes: Array, weights: Array, matrices: _Matrices) -> Array:
    gate_up, down = matrices
    inputs = ExpertInputs(
        x=x,
        routes=routes,
        weights=weights,
        gate_up=gate_up,
        down=down,
        activation=experts.activation,
    )
    return experts.kernel(inputs)


class _Round(NamedTuple):
    """One exchange, in which each device sends one tile of its routes to each device."""

    axes: tuple[str, ...]
    groups: Groups
    tiles: Int[Array, " devices"]
    """The tile for each device. It is past the last if no route is left for that device."""

    def send_by_token(self, array: Array, fill: int = 0) -> Array:
        """The rows that this device receives, one for each route, of an array of tokens."""
        index = take_rows(self.groups.token_of_row, self.tiles, fill=len(array))
        return self._exchange(take_rows(array, index.ravel(), fill))

    def send_by_route(self, array: Float[Array, "tokens active"], fill: int = 0) -> Array:
        by_route = self._replace(groups=self.groups.by_route())
        return by_route.send_by_token(array.reshape(-1, 1), fill)

    def send_back(self, rows: Array, results: Array) -> Array:
        """Return rows to the devices that they came from, and write those that come in."""
        tiles = self._exchange(rows).reshape(len(self.tiles), *results.shape[1:])
        return results.at[self.tiles].set(tiles, mode="drop", unique_indices=True)

    def _exchange(self, rows: Array) -> Array:
        return jax.lax.all_to_all(rows, self.axes, split_axis=0, concat_axis=0, tiled=True)


def _group_by_device(axes: tuple[str, ...], routes: Array, own_count: int) -> Groups:
    devices = jax.lax.axis_size(axes)
    room = math.ceil(_ROUND_SHARE * routes.size / devices)
    return sort_routes(routes // own_count, devices, tile_rows=room)


def _fold_rounds(
    axes: tuple[str, ...], groups: Groups, step: Callable[[_Round, Any], Any], carry: Any
) -> Any:
    def run_round(number: Array, carry: Any) -> Any:
        no_tiles = groups.tiles + jnp.arange(len(groups.tile_counts))
        tiles = jnp.where(number < groups.tile_counts, groups.first_tiles + number, no_tiles)
        return step(_Round(axes=axes, groups=groups, tiles=tiles), carry)

    return jax.lax.fori_loop(0, jax.lax.pmax(groups.tile_counts.max(), axes), run_round, carry)


def _zero_tiles(groups: Groups, width: int, dtype: Any) -> Array:
    return jnp.zeros((groups.tiles, groups.tile_rows, width), dtype)


def _collect_tiles(tiles: Array, groups: Groups) -> Array:
    return collect(tiles.reshape(-1, tiles.shape[-1]), groups)


# JAX cannot differentiate a loop whose length is data, so the backward loop is written out. It
# repeats the first product. Under remat that costs nothing, as the layer's own repeat is unused.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run_remotely(
    experts: _Experts, x: Array, routes: Array, weights: Array, matrices: _Matrices
) -> Array:
    own_count = len(matrices[0])
    groups = _group_by_device(experts.split_by, routes, own_count)

    def step(turn: _Round, results: Array) -> Array:
        own_routes = turn.send_by_route(routes % own_count, fill=-1)
        y = _run(experts, turn.send_by_token(x), own_routes, turn.send_by_route(weights), matrices)
        return turn.send_back(y, results)

    zeros = _zero_tiles(groups, x.shape[1], x.dtype)
    return _collect_tiles(_fold_rounds(experts.split_by, groups, step, zeros), groups)


def _forward(experts: _Experts, *primals: Any) -> tuple[Array, tuple[Any, ...]]:
    x, routes, weights, matrices = custom_vjp_primal_tree_values(primals)
    is_trained = any(primal.perturbed for primal in primals[-1])
    saved = (x, routes, weights, matrices, matrices if is_trained else None)
    return _run_remotely(experts, x, routes, weights, matrices), saved


def _backward(experts: _Experts, saved: tuple[Any, ...], dy: Array) -> tuple[Any, ...]:
    x, routes, weights, matrices, trained = saved
    own_count = len(matrices[0])
    groups = _group_by_device(experts.split_by, routes, own_count)

    def step(turn: _Round, sums: tuple[Any, ...]) -> tuple[Any, ...]:
        own_routes = turn.send_by_route(routes % own_count, fill=-1)

        def run(x: Array, weights: Array, trained: _Matrices | None) -> Array:
            return _run(experts, x, own_routes, weights, trained or matrices)

        _, pull_back = jax.vjp(run, turn.send_by_token(x), turn.send_by_route(weights), trained)
        added_dx, added_d_weights, added_d_trained = pull_back(turn.send_by_token(dy))
        dx, d_weights, d_trained = sums
        return (
            turn.send_back(added_dx, dx),
            turn.send_back(added_d_weights, d_weights),
            jax.tree.map(jnp.add, d_trained, added_d_trained),
        )

    zeros = (
        _zero_tiles(groups, x.shape[1], x.dtype),
        _zero_tiles(groups, 1, weights.dtype),
        jax.tree.map(lambda matrix: jnp.zeros(matrix.shape, jnp.float32), trained),
    )
    dx, d_weights, d_trained = _fold_rounds(experts.split_by, groups, step, zeros)
    return (
        _collect_tiles(dx, groups),
        None,
        _collect_tiles(d_weights, groups.by_route()).reshape(weights.shape),
        jax.tree.map(lambda total: total.astype(x.dtype), d_trained),
    )


_run_remotely.defvjp(_forward, _backward, symbolic_zeros=True)
