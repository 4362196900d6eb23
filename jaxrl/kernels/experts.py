"""The interface of the kernels for a mixture of experts."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class ExpertInputs(NamedTuple):
    """Tokens with their routes, and the experts' weights."""

    x: Float[Array, "*batch embed"]
    routes: Int[Array, "*batch active"]
    """The experts of each token. A number that is none of these experts' adds nothing."""
    weights: Float[Array, "*batch active"]
    """The weight of each route, in float32."""
    gate_up: Float[Array, "experts two_sizes embed"]
    """Each expert's gate matrix, and then its up matrix."""
    down: Float[Array, "experts embed size"]
    activation: Callable[[Array], Array]


ExpertKernel = Callable[[ExpertInputs], Float[Array, "tokens embed"]]
"""A kernel. It takes a flat batch and the experts of one device, and drops no token."""


def dense_experts(inputs: ExpertInputs) -> Float[Array, "tokens embed"]:
    """The definition: every expert on every token. It serves only to check the kernels."""
    x = inputs.x
    chosen = jax.nn.one_hot(inputs.routes, len(inputs.down))
    weights = (chosen * inputs.weights[..., None]).sum(axis=-2)
    gate, up = jnp.split(jnp.einsum("th,eih->tei", x, inputs.gate_up.astype(x.dtype)), 2, axis=-1)
    inner = inputs.activation(gate) * up * weights[..., None].astype(x.dtype)
    return jnp.einsum("tei,ehi->th", inner, inputs.down.astype(x.dtype))
