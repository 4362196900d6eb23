"""Estimates of an update's memory, by which its micro-batches are sized.

They need no compiler and no look at the free memory. `jaxrl plan` gives the exact figures.
"""

import jax.numpy as jnp

from jaxrl.distributed.mesh import device_bytes, platform, row_devices, sequence_shards
from jaxrl.kernels.xla.attention import DENSE_TOKENS, packed_attention
from jaxrl.kernels.xla.packed_delta import USUAL_SLOTS, Chunking
from jaxrl.models.model import Model
from jaxrl.models.spec import DeltaNetSpec, LayerSpec

_ACTIVATIONS_SHARE = 0.25
"""Of a device's memory, for what a micro-batch keeps for its backward pass."""
_STACK_SHARE = 0.125
"""Of a device's memory, for a stacked copy of the layers and of their gradient."""
_FLOAT32_BYTES = 4


def fitting_tokens(model: Model, row_tokens: int) -> int:
    """The tokens whose activations fit into their share of a shard's memory."""
    spec = model.spec
    width = jnp.dtype(model.dtype).itemsize
    by_layer = [_layer_bytes(model, layer, row_tokens) for layer in spec.layers]
    token_bytes = sum(by_layer)
    if model.settings.remat:
        token_bytes = max(by_layer) + len(by_layer) * width * spec.hidden_size
    # Gemma 4's embeddings for each layer, with their two parts and their gradient.
    token_bytes += 4 * width * len(by_layer) * spec.hidden_size_per_layer_input
    if (copies := sequence_shards(model.mesh)) > 1:
        # For the head, each device of that axis gathers whole rows, and has their gradient.
        token_bytes += 2 * width * spec.hidden_size * copies
    shard_bytes = device_bytes(model.mesh) * row_devices(model.mesh)
    return int(_ACTIVATIONS_SHARE * shard_bytes / token_bytes)


def can_stack_layers(model: Model) -> bool:
    """Whether a scan has room for a stacked copy of the layers, and for their gradient."""
    network = model.network
    width = jnp.dtype(model.dtype).itemsize
    gradient_width = width if model.mesh.size == 1 else _FLOAT32_BYTES
    total_bytes = network.size * width + network.count(network.trained) * gradient_width
    stacked_bytes = total_bytes * model.mesh.shape["data"] / model.mesh.size
    return stacked_bytes <= _STACK_SHARE * device_bytes(model.mesh)


def _layer_bytes(model: Model, layer: LayerSpec, row_tokens: int) -> int:
    """What a layer keeps of one token for its backward pass. A CPU may keep less."""
    embed = model.spec.hidden_size
    width = jnp.dtype(model.dtype).itemsize
    total = width * (10 * embed + 4 * (layer.mlp_size or 0))
    if experts := layer.experts:
        # Each route has a copy of the token on its way to an expert, and one on its way back.
        total += width * (experts.active * (2 * embed + 4 * experts.size) + 4 * experts.shared_size)
        total += 3 * _FLOAT32_BYTES * experts.count  # the router's scores
    mixer = layer.mixer
    if isinstance(mixer, DeltaNetSpec):
        chunking = Chunking.on(platform(model.mesh))
        values = mixer.value_heads * mixer.value_dim
        total += width * (2 * mixer.key_heads * mixer.channels + 4 * values)
        state_bytes = USUAL_SLOTS * _FLOAT32_BYTES * values * mixer.key_dim
        total += state_bytes // min(row_tokens, chunking.chunk_tokens * chunking.block_chunks)
    elif model.kernels.packed_attention is packed_attention and row_tokens <= DENSE_TOKENS:
        total += (_FLOAT32_BYTES + width) * mixer.heads * row_tokens  # dense scores
    return total
