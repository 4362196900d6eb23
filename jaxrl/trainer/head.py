"""Run the output head on a micro-batch's predictions, over the training mesh.

The devices of the sequence axis take a shard's predictions in turn, wherever in a row they lie. So
each has an equal part, and its padding still comes last.
"""

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxrl.distributed.mesh import constrain, platform, sequence_shards
from jaxrl.kernels.logprobs import Distribution, target_logprobs
from jaxrl.models.casts import cast_and_broadcast
from jaxrl.trainer.batch import Predictions
from jaxrl.trainer.loss import PerToken

_CPU_BLOCK_IDS = 512
"""A chunk's logits for so many ids stay in a core's cache."""


def sharded_logprobs(
    mesh: Mesh,
    distribution: Distribution,
    hidden: Float[Array, "rows tokens embed"],
    head: Float[Array, "vocab embed"],
    predictions: Predictions,
    *,
    chunk_tokens: int,
    with_entropy: bool,
) -> tuple[PerToken, PerToken]:
    """The log-probability of each prediction's target, and the entropy there."""
    shards = len(predictions.source)
    turns = sequence_shards(mesh)
    parts = shards * turns

    def by_part(x: Array) -> Array:
        dealt = x.reshape(shards, -1, turns).swapaxes(1, 2).reshape(parts, -1)
        return constrain(mesh, dealt, ("predictions", None))

    def by_shard(x: Array) -> Array:
        collected = x.reshape(shards, turns, -1).swapaxes(1, 2).reshape(shards, -1)
        return constrain(mesh, collected, ("batch", None))

    hidden = constrain(mesh, hidden, ("batch", "tokens", None))
    positions = constrain(mesh, hidden, ("batch", None, None)).reshape(shards, -1, hidden.shape[-1])
    positions = constrain(mesh, jnp.repeat(positions, turns, axis=0), ("predictions", None, None))
    # Each part has the head, so that it is gathered once and its gradient is reduced once.
    heads = jnp.broadcast_to(cast_and_broadcast(head, hidden.dtype, (parts,)), (parts, *head.shape))
    in_blocks = platform(mesh) == "cpu" and mesh.shape["tensor"] == 1  # That axis splits the ids.
    logprobs, entropy = target_logprobs(
        distribution,
        jnp.take_along_axis(positions, by_part(predictions.source)[..., None], axis=1),
        constrain(mesh, heads, ("predictions", "vocab", None)),
        by_part(predictions.targets),
        by_part(predictions.segment > 0),
        chunk_tokens=chunk_tokens,
        with_entropy=with_entropy,
        block_ids=_CPU_BLOCK_IDS if in_blocks else None,
        masks=predictions.sampling_masks,
    )
    return by_shard(logprobs), by_shard(entropy)
