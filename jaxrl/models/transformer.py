"""The decoder-only transformer that both samples and trains.

It embeds tokens, runs its layers, and returns the last hidden states. The caller turns those into
log-probabilities with `head`, or in a critic into values with `score`. The caller also passes in
the `Operations`: the sampler's attention reads and writes a paged KV cache, and the trainer's works
on packed rows with no cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxrl.models.decoder_layer import DecoderLayer, LayerInputs, LayerOutputs
from jaxrl.models.layers import Dimension, Hidden, Lora, Matrix, RMSNorm
from jaxrl.models.operations import LayerCaches, Operations
from jaxrl.models.scanning import Scan, Stretch, find_stretches
from jaxrl.models.spec import AttentionSpec, ModelSpec
from jaxrl.models.value_head import ValueHead

AllRoutes = Int[Array, "*batch expert_layers active"]
Remat = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Wraps a function as `jax.checkpoint` does."""


class Output(NamedTuple):
    """What the transformer gives for each token."""

    hidden: Hidden
    routes: AllRoutes | None
    """The experts that the routers chose, whichever were replayed. None in a dense model."""


class Transformer(nnx.Module):
    """A language model of any supported family. `Network.bind` gives its parameters values."""

    def __init__(self, spec: ModelSpec, lora: Lora) -> None:
        vocab = Dimension(axis="vocab", size=spec.vocab_size)
        embed = Dimension(axis="embed", size=spec.hidden_size)
        init_std = spec.initializer_range
        self.spec = spec
        self.embed_tokens = Matrix(vocab, embed, init_std)
        self.layers = nnx.List(DecoderLayer(spec, layer, lora) for layer in spec.layers)
        self.norm = RMSNorm(spec, spec.hidden_size)
        has_own_head = not (spec.tie_word_embeddings or spec.has_value_head)
        self.lm_head = Matrix(vocab, embed, init_std) if has_own_head else None
        self.score = ValueHead(spec.hidden_size) if spec.has_value_head else None
        if spec.hidden_size_per_layer_input:
            size = spec.num_hidden_layers * spec.hidden_size_per_layer_input
            self.embed_tokens_per_layer = Matrix(vocab, embed._replace(size=size), init_std)
            self.per_layer_model_projection = Matrix(Dimension(None, size), embed, init_std)
            self.per_layer_projection_norm = RMSNorm(spec, spec.hidden_size_per_layer_input)

    @property
    def head(self) -> Float[Array, "vocab embed"]:
        """The matrix that turns hidden states into logits."""
        matrix = self.embed_tokens if self.lm_head is None else self.lm_head
        return matrix.weight[...]

    def __call__(
        self,
        tokens: Int[Array, "*batch"],
        positions: Int[Array, "*batch"],
        operations: Operations,
        caches: LayerCaches | None = None,
        *,
        dtype: DTypeLike,
        routes: AllRoutes | None = None,
        remat: Remat | None = None,
        scan: Scan | None = None,
    ) -> Output:
        """Run the model.

        Args:
            tokens: The token ids.
            positions: Each token's position in its own sequence.
            operations: The caller's attention, recurrence and experts.
            caches: The sampler's caches. Each layer's entry is replaced by its new cache.
            dtype: The type of the activations.
            routes: The experts to replay. A negative number leaves the choice to the router.
            remat: Has the backward pass compute a layer again, or parts of it, to save memory.
            scan: Runs a repeating block of layers, which is then compiled once. It takes no
                caches, and its copies of the parameters are too slow for decoding or CPUs.
        """
        spec = self.spec
        x = operations.embed(self.embed_tokens, tokens, dtype)
        if spec.family.scales_embeddings:
            x *= spec.hidden_size**0.5
        embeddings = self._embed_for_layers(tokens, x, operations)
        ropes = dict.fromkeys(attention.rope for attention in spec.attentions)
        rotations = {rope: rope and rope.rotation(positions) for rope in ropes}
        outputs: list[LayerOutputs] = []

        def inputs_of(index: int) -> LayerInputs:
            given: dict[str, Any] = {"embedding": embeddings[index]}
            mixer = spec.layers[index].mixer
            if caches is not None:
                given["cache"] = caches[index]
            if isinstance(mixer, AttentionSpec):
                given["rotation"] = rotations[mixer.rope]
                if mixer.kv_source is not None:
                    given["borrowed"] = outputs[mixer.kv_source].lent
            if routes is not None and index in spec.expert_layers:
                given["routes"] = routes[..., spec.expert_layers.index(index), :]
            return LayerInputs(**given)

        def run(layer: DecoderLayer, x: Hidden, inputs: LayerInputs) -> Any:
            return layer(x, operations, inputs)

        # With this inner jit, JAX traces one layer of each kind and not every layer.
        run_layer = jax.jit(remat(run) if remat else run)
        one_by_one = (Stretch(index, period=1, repeats=1) for index in range(len(spec.layers)))
        for stretch in find_stretches(spec.layers) if scan else one_by_one:
            inputs = [inputs_of(index) for index in stretch.layers]
            if scan and stretch.repeats > 1:
                x, scanned = scan(stretch, jax.jit(run), x, inputs)
                outputs += scanned
            else:
                x, output = run_layer(self.layers[stretch.start], x, inputs[0])
                outputs.append(output)
                if caches is not None:
                    caches[stretch.start] = output.cache
        chosen = [output.routes for output in outputs if output.routes is not None]
        return Output(hidden=self.norm(x), routes=jnp.stack(chosen, axis=-2) if chosen else None)

    def _embed_for_layers(
        self, tokens: Array, x: Hidden, operations: Operations
    ) -> list[Array | None]:
        """In Gemma 4, a token has a further embedding for each layer."""
        size = self.spec.hidden_size_per_layer_input
        if not size:
            return [None] * len(self.layers)
        shape = (*tokens.shape, len(self.layers), size)
        own = operations.embed(self.embed_tokens_per_layer, tokens, x.dtype) * size**0.5
        projected = self.per_layer_model_projection.matmul(x) * x.shape[-1] ** -0.5
        # Otherwise the compiler shards this as it does the weights, and then gathers all rows.
        projected = operations.constrain(projected, ("batch", "tokens", None))
        both = own.reshape(shape) + self.per_layer_projection_norm(projected.reshape(shape))
        return list(jnp.unstack(both * 2**-0.5, axis=-2))
