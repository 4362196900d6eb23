"""Routing replay in a mixture of experts, and the `moe/` metrics.

Routes travel to the devices in the narrowest type that holds an expert's number. That type has no
room for "none", so a mask says which positions have routes. Sequences with and without routes
therefore share a program, and even a row.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxrl.errors import InputError
from jaxrl.models.spec import ModelSpec
from jaxrl.models.transformer import AllRoutes

LOAD_MAX = "moe/load_max"
ROUTE_MISMATCH = "moe/route_mismatch"


class RouteType(NamedTuple):
    """The routes of one position."""

    shape: tuple[int, int]
    """The layers that have experts, and the experts that a token takes in each."""
    dtype: np.dtype
    experts: int


def route_type(spec: ModelSpec) -> RouteType | None:
    """None for a dense model."""
    if not (spec.experts and spec.expert_layers):
        return None
    return RouteType(
        shape=(len(spec.expert_layers), spec.experts.active),
        dtype=np.min_scalar_type(spec.experts.count - 1),
        experts=spec.experts.count,
    )


class JoinedRoutes:
    """A sequence's routes, as parts that it shares with the other sequences of its episode.

    Copies for each sequence would take memory that grows with the square of the turns.
    """

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def __getitem__(self, span: slice) -> np.ndarray:
        """The routes of some positions: a view, if they lie in one part."""
        start, stop, _ = span.indices(self._starts[-1])
        first = bisect.bisect_right(self._starts, start) - 1
        end = bisect.bisect_left(self._starts, stop)
        pieces = [
            self._parts[index][max(0, start - self._starts[index]) : stop - self._starts[index]]
            for index in range(first, end)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def check_routes(spec: ModelSpec, routes: Any, positions: int, where: str) -> np.ndarray:
    """A user's routes as an array of the narrow type. `where` says in an error which they are."""
    kind = route_type(spec)
    if kind is None:
        raise InputError(f"{where} must be None, as this {spec.model_type} model has no experts.")
    try:
        array = np.asarray(routes)
    except ValueError as error:
        raise InputError(f"{where} is not an array: its entries differ in shape.") from error
    expected = (positions, *kind.shape)
    if array.shape != expected:
        raise InputError(
            f"{where} has the shape {array.shape}, and must have {expected}: the tokens of prompt "
            "and response but the last, the layers that have experts, and the active experts."
        )
    if array.dtype.kind not in "iu":
        raise InputError(f"{where} must hold whole numbers, not {array.dtype}.")
    for expert in (array.min(initial=0), array.max(initial=0)):
        if not 0 <= expert < kind.experts:
            raise InputError(
                f"{where} has the expert {expert}, out of the range 0 to {kind.experts - 1}."
            )
    return array.astype(kind.dtype, copy=False)


class RouteCounts(NamedTuple):
    """What the `moe/` metrics are made of. Whole numbers add up alike under any packing."""

    loads: Int[Array, "expert_layers experts"]
    """The positions that each expert took."""
    replayed: Int[Array, " expert_layers"]
    mismatched: Int[Array, " expert_layers"]
    """The replayed choices that were not among the router's own."""


class PackedRoutes(NamedTuple):
    """The routes of a micro-batch. The first two axes of every array are rows and tokens."""

    routes: Any
    is_replayed: Any
    is_counted: Any
    """False for padding, and for a prefix that another row of the same call counts."""

    @staticmethod
    def empty(size: tuple[int, int], kind: RouteType) -> "PackedRoutes":
        return PackedRoutes(
            routes=np.zeros(size + kind.shape, kind.dtype),
            is_replayed=np.zeros(size, bool),
            is_counted=np.zeros(size, bool),
        )

    def to_replay(self) -> AllRoutes:
        """The routes as the transformer takes them, with -1 where a router is to choose."""
        signed = self.routes.astype(np.promote_types(self.routes.dtype, np.int8))
        return jnp.where(self.is_replayed[..., None, None], signed, -1)

    def tally(self, own_routes: AllRoutes, experts: int) -> RouteCounts:
        """`own_routes` are those that the routers chose."""
        is_replayed = self.is_replayed[..., None, None]
        is_counted = self.is_counted[..., None, None]
        used = jnp.where(is_replayed, self.routes, own_routes)
        is_own = (used[..., None] == own_routes[..., None, :]).any(axis=-1)

        def by_layer(x: Array) -> Array:
            """With a row's choices along the last axis, which a CPU sums fastest."""
            x = jnp.broadcast_to(x, used.shape).swapaxes(1, 2)
            return x.reshape(*x.shape[:2], -1)

        counted = by_layer(jnp.where(is_counted, used, -1))
        is_taken = counted[:, :, None] == jnp.arange(experts)[:, None]
        return RouteCounts(
            loads=is_taken.sum(axis=-1).sum(axis=0),
            replayed=by_layer(is_counted & is_replayed).sum(axis=-1).sum(axis=0),
            mismatched=by_layer(is_counted & ~is_own).sum(axis=-1).sum(axis=0),
        )


def route_metrics(parts: Sequence[RouteCounts]) -> dict[str, float]:
    """The metrics of a call, from the counts of its micro-batches.

    The load is that of the most uneven layer. If nothing was replayed, the mismatch is unknown,
    and is left out.
    """
    loads = np.sum([part.loads for part in parts], axis=0, dtype=np.int64)
    replayed = int(np.sum([part.replayed for part in parts], dtype=np.int64))
    mismatched = int(np.sum([part.mismatched for part in parts], dtype=np.int64))
    metrics = {LOAD_MAX: float(loads.max() / loads.mean())}
    if replayed:
        metrics[ROUTE_MISMATCH] = mismatched / replayed
    return metrics
