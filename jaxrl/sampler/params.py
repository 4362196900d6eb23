"""The shapes and places of the parameters that the sampler reads."""

import functools

import jax
from jax.sharding import Mesh

from jaxrl.distributed.mesh import sharding
from jaxrl.models.network import Network

Abstract = dict[str, jax.ShapeDtypeStruct]


def sampler_params(network: Network, held: Abstract, mesh: Mesh, dtype: str) -> Abstract:
    """`held` describes the parameters as training holds them."""
    cast = jax.eval_shape(functools.partial(network.for_sampling, mesh=mesh, dtype=dtype), held)
    return {
        name: weight.update(sharding=sharding(mesh, weight.shape, network.param_specs[name].axes))
        for name, weight in cast.items()
    }


def copied_params(network: Network, wanted: Abstract, held: Abstract, mesh: Mesh) -> Abstract:
    """Those that take memory of their own. The rest have the right type and place already."""
    return {
        name: weight
        for name, weight in wanted.items()
        if network.is_rearranged(name, mesh) or not _is_alike(weight, held[name])
    }


def _is_alike(a: jax.ShapeDtypeStruct, b: jax.ShapeDtypeStruct) -> bool:
    same_type = (a.shape, a.dtype) == (b.shape, b.dtype)
    return same_type and a.sharding.is_equivalent_to(b.sharding, a.ndim)
