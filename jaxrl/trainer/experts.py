"""Run a layer's experts on a micro-batch, over the training mesh."""

from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxrl.kernels.experts import ExpertInputs, ExpertKernel


def sharded_experts(
    mesh: Mesh, kernel: ExpertKernel, inputs: ExpertInputs
) -> Float[Array, "rows tokens embed"]:
    flat = inputs._replace(
        x=inputs.x.reshape(-1, inputs.x.shape[-1]),
        routes=inputs.routes.reshape(-1, inputs.routes.shape[-1]),
        weights=inputs.weights.reshape(-1, inputs.routes.shape[-1]),
    )
    return kernel(flat).reshape(inputs.x.shape)
