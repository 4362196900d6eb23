"""Run a value head on a micro-batch's predictions, over the training mesh."""

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxrl.distributed.mesh import constrain
from jaxrl.models.value_head import ValueHead
from jaxrl.trainer.batch import Predictions
from jaxrl.trainer.loss import PerToken


def sharded_values(
    mesh: Mesh, hidden: Float[Array, "rows tokens embed"], head: ValueHead, predictions: Predictions
) -> PerToken:
    """The value of all that comes before each prediction's target. Padding has 0.

    The head runs on every position where it lies, so only single numbers move between devices.
    """
    by_position = head(constrain(mesh, hidden, ("batch", "tokens", None)))
    by_shard = constrain(mesh, by_position, ("batch", None)).reshape(len(predictions.source), -1)
    values = jnp.take_along_axis(by_shard, predictions.source, axis=1)
    return constrain(mesh, jnp.where(predictions.segment > 0, values, 0), ("batch", None))
