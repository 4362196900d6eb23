"""Scan over a stretch of layers whose parameters are separate arrays.

A scan compiles the repeating block once. If there is room for it, the scan runs over a stacked copy
of the parameters. Otherwise each turn picks its layer's large arrays by a switch, so that only a
block's copy and gradient exist at a time.

The gradient of picked parameters is added straight to the sums of earlier micro-batches. For that
the scan hands the trained parameters on, unchanged, from turn to turn. The caller gives the sums as
the cotangent of what was handed on, and gets the new sums as the cotangent of the parameters.

Stacked and picked copies have the compute type. Where devices add up their gradients, a layer gets
the trained copies as float32, so that those sums are float32, and casts them back. The compiler
drops that pair of casts. A lone device keeps the narrow gradient, which takes half the memory.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from jaxrl.distributed.mesh import constrain
from jaxrl.models.decoder_layer import LayerInputs, LayerOutputs
from jaxrl.models.layers import Hidden
from jaxrl.models.network import Network, Params
from jaxrl.models.scanning import RunLayer, Stretch

_MOST_BRANCHES = 8
"""Each branch of a switch takes all the arrays, so a flat one would grow as the depth squared."""
_SMALL_SHARE = 1 / 32
"""An array below this share of its layer's largest is always stacked, which compiles faster."""


class _Place(NamedTuple):
    """The parameters' names of the layers at one place in the repeating block.

    Each layer has a dict, from the names in the first of these layers to its own.
    """

    stacked: list[dict[str, str]]
    picked: list[dict[str, str]]
    handed: list[dict[str, str]]
    """Those of `picked` that are trained."""


@dataclass(frozen=True, kw_only=True)
class LayerScan:
    """The `Scan` of one pass through the transformer."""

    network: Network
    params: Params
    mesh: Mesh
    dtype: str
    remat: bool
    stacks: bool
    """Whether to stack all the parameters, and pick none."""
    handed_on: Params = field(default_factory=dict)
    """After the pass, the trained parameters that were picked."""

    def __call__(
        self, stretch: Stretch, run_layer: RunLayer, x: Hidden, inputs: Sequence[LayerInputs]
    ) -> tuple[Hidden, list[LayerOutputs]]:
        period = stretch.period
        places = [self._place(stretch.layers[place::period]) for place in range(period)]

        def run(place: int, x: Hidden, handed: list[Params], turn: Array, own: Any) -> Any:
            copies, originals, routes, embedding = own
            stacked = copies | _widen({name: copies[name] for name in originals}, originals)
            picked, handed = self._picked(places[place], turn, handed)
            layer = self.network.bind(self.params | stacked | picked).layers[stretch.start + place]
            # Layers that are alike have the same rotation, and borrow from the same layer.
            given = inputs[place]._replace(routes=routes, embedding=embedding)
            x, output = run_layer(layer, x, given)
            return x, handed, output

        def step(carry: Any, sliced: Any) -> Any:
            x, handed = carry
            turn, own = sliced
            outputs = []
            for place in range(period):
                run_place = self._checkpointed(functools.partial(run, place))
                x, handed[place], output = run_place(x, handed[place], turn, own[place])
                outputs.append(output)
            return (x, handed), outputs

        own = []
        for place in range(period):
            layers = zip(self._values(places[place].stacked), inputs[place::period], strict=True)
            by_layer = [(*self._to_stack(x), given.routes, given.embedding) for x, given in layers]
            own.append(jax.tree.map(lambda *arrays: jnp.stack(arrays), *by_layer))
        names = [place.handed for place in places]
        turns = jnp.arange(stretch.repeats)
        (x, handed), outputs = jax.lax.scan(step, (x, self._values(names)), (turns, own))
        self.handed_on.update(zip(jax.tree.leaves(names), jax.tree.leaves(handed), strict=True))
        return x, [
            jax.tree.map(operator.itemgetter(turn), output)
            for turn in range(stretch.repeats)
            for output in outputs
        ]

    def _place(self, layers: range) -> _Place:
        first = f"model.layers.{layers[0]}."
        sizes = {name: x.size for name, x in self.params.items() if name.startswith(first)}
        least_picked = math.inf if self.stacks else _SMALL_SHARE * max(sizes.values())
        picked = [name for name, size in sizes.items() if size >= least_picked]

        def in_each_layer(aliases: list[str]) -> list[dict[str, str]]:
            return [
                {alias: alias.replace(first, f"model.layers.{index}.") for alias in aliases}
                for index in layers
            ]

        return _Place(
            stacked=in_each_layer([name for name in sizes if name not in picked]),
            picked=in_each_layer(picked),
            handed=in_each_layer([name for name in picked if name in self.network.trained]),
        )

    def _to_stack(self, params: Params) -> tuple[Params, Params]:
        """A layer's copies, and the parameters that stand in the stack only for their gradient."""
        if self.mesh.size == 1:
            return self._cast(params), {}
        trained = {name: x for name, x in params.items() if name in self.network.trained}
        return self._cast(jax.lax.stop_gradient(params)), trained

    def _picked(
        self, place: _Place, turn: Array, handed: list[Params]
    ) -> tuple[Params, list[Params]]:
        """This turn's picked parameters, and the trained ones of all turns to hand on."""
        if not place.picked[0]:
            return {}, handed
        params = self._pick(turn, jax.lax.stop_gradient(self._values(place.picked)))
        if handed[0]:
            trained = {name: params[name] for name in handed[0]}
            if self.mesh.size > 1:
                trained = _as_float32(trained)
            tapped, handed = _tap(turn, trained, handed)
            params |= tapped
        return {name: self._shard(name, value) for name, value in params.items()}, handed

    def _values(self, names: Any) -> Any:
        return jax.tree.map(self.params.__getitem__, names)

    def _cast(self, params: Params) -> Params:
        specs = self.network.param_specs
        return {name: value.astype(specs[name].dtype(self.dtype)) for name, value in params.items()}

    def _shard(self, name: str, value: Array) -> Array:
        """This shards the gradient too, which is so reduced before the switch that adds it."""
        return constrain(self.mesh, value, self.network.param_specs[name].axes)

    def _pick(self, turn: Array, layers: list[Params]) -> Params:
        """`layers[turn]`, in the compute type."""
        if len(layers) == 1:
            return self._cast(layers[0])
        size = math.ceil(len(layers) / _MOST_BRANCHES)
        branches = [
            functools.partial(self._pick, turn - start, layers[start : start + size])
            for start in range(0, len(layers), size)
        ]
        return jax.lax.switch(turn // size, branches)

    def _checkpointed(self, run: Any) -> Any:
        """With or without `remat`, the backward pass picks and casts the parameters again."""
        if self.remat:
            return jax.checkpoint(run)
        return jax.checkpoint(run, prevent_cse=False, policy=_is_no_copy)


def _is_no_copy(primitive: Any, *_: Any, **__: Any) -> bool:
    lax = jax.lax
    return primitive not in (
        lax.convert_element_type_p,
        lax.broadcast_in_dim_p,
        lax.sharding_constraint_p,
    )


def _as_float32(params: Params) -> Params:
    return {name: value.astype(jnp.float32) for name, value in params.items()}


@jax.custom_vjp
def _widen(copies: Params, originals: Params) -> Params:
    """The copies as float32. Their gradient goes to the originals, which are never read."""
    return _as_float32(copies)


_widen.defvjp(lambda copies, _: (_as_float32(copies), None), lambda _, gradient: (None, gradient))


@jax.custom_vjp
def _tap(turn: Array, picked: Params, layers: list[Params]) -> tuple[Params, list[Params]]:
    """Change nothing, but tell differentiation that `picked` is `layers[turn]`."""
    return picked, layers


def _tap_forward(turn: Array, picked: Params, layers: list[Params]) -> tuple[Any, Array]:
    return (picked, layers), turn


def _tap_backward(turn: Array, cotangents: tuple[Params, list[Params]]) -> tuple[Any, ...]:
    return None, None, _add_at(turn, *cotangents)


_tap.defvjp(_tap_forward, _tap_backward)


def _add_at(turn: Array, gradient: Params, sums: list[Params]) -> list[Params]:
    """The sums, with `gradient` added to `sums[turn]`.

    A switch would copy all the sums on every turn. A loop works in place, so each branch is a loop
    that runs once or never.
    """
    if len(sums) == 1:
        return [jax.tree.map(jnp.add, sums[0], gradient)]
    size = math.ceil(len(sums) / _MOST_BRANCHES)
    added = []
    for start in range(0, len(sums), size):
        added += jax.lax.fori_loop(
            0,
            jnp.int32(turn // size == start // size),
            lambda _, part, start=start: _add_at(turn - start, gradient, part),
            sums[start : start + size],
        )
    return added
