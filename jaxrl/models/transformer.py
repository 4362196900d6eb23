"""The decoder-only transformer that both samples and trains.

It embeds tokens, runs the layers of `layers.py`, and returns the last hidden states. The caller
turns those into log-probabilities with `head`. The caller also passes in the attention: the
sampler's reads and writes a paged KV cache, and the trainer's works on packed rows with no cache.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxrl.kernels.attention import AttentionOptions
from jaxrl.models.layers import (
    Constrain,
    CoreAttention,
    Dimension,
    Hidden,
    Layer,
    Lora,
    Matrix,
    RMSNorm,
)
from jaxrl.models.rope import RopeScaling
from jaxrl.models.spec import ModelSpec

Attend = Callable[[Array, Array, Array, Any, AttentionOptions], tuple[Array, Any]]
"""The caller's attention: (queries, keys, values, cache, options) to (output, new cache)."""


class LayerCaches(Protocol):
    """The KV caches of all layers, by layer number. Layers may share an array."""

    def __getitem__(self, layer: int) -> Any: ...

    def __setitem__(self, layer: int, cache: Any) -> None: ...


class Transformer(nnx.Module):
    """A language model of any supported family. `Network.bind` gives its parameters values."""

    def __init__(self, spec: ModelSpec, lora: Lora) -> None:
        vocab = Dimension(axis="vocab", size=spec.vocab_size)
        embed = Dimension(axis="embed", size=spec.hidden_size)
        init_std = spec.initializer_range
        self.spec = spec
        self.embed_tokens = Matrix(vocab, embed, init_std)
        self.layers = nnx.List(Layer(spec, lora) for _ in range(spec.num_hidden_layers))
        self.norm = RMSNorm(spec, spec.hidden_size)
        self.lm_head = None if spec.tie_word_embeddings else Matrix(vocab, embed, init_std)

    @property
    def head(self) -> Float[Array, "vocab embed"]:
        """The matrix that turns hidden states into logits."""
        matrix = self.embed_tokens if self.lm_head is None else self.lm_head
        return matrix.weight[...]

    def __call__(
        self,
        tokens: Int[Array, "*batch"],
        positions: Int[Array, "*batch"],
        attend: Attend,
        caches: LayerCaches | None = None,
        *,
        dtype: DTypeLike,
        remat: bool = False,
        scan: bool = False,
        constrain: Constrain = lambda x, axes: x,
    ) -> Hidden:
        """The last hidden state of each token.

        Args:
            tokens: The token ids.
            positions: Each token's position in its own sequence.
            attend: The attention that every layer calls.
            caches: The sampler's KV caches. Each layer's entry is replaced by its new cache.
            dtype: The type of the activations.
            remat: Whether the backward pass computes each layer again, to save memory.
            scan: Whether to use `lax.scan` and not an unrolled loop, so that one layer is compiled.
                It takes no caches, and its copy of the parameters is too slow for decoding or CPUs.
            constrain: Tells the compiler how to shard the activations.
        """
        spec = self.spec
        # A layer is of one of two kinds: it has a sliding window (True) or sees everything (False).
        is_sliding = [index in spec.sliding_layers for index in range(spec.num_hidden_layers)]
        all_kinds = tuple(sorted(set(is_sliding)))
        attention_of = {kind: _core_attention(spec, kind, positions, attend) for kind in all_kinds}

        def run(kinds: tuple[bool, ...], layer: Layer, x: Hidden, cache: Any, choice: Any) -> Any:
            """Run a layer of the kind `kinds[choice]`. Only in a scan is there more than one."""
            core = functools.partial(jax.lax.switch, choice, [attention_of[kind] for kind in kinds])
            return layer(x, core, cache, constrain)

        run_layer = jax.checkpoint(run, static_argnums=0) if remat else run
        # With this inner jit, JAX traces one layer of each kind and not every layer.
        run_layer = jax.jit(run_layer, static_argnums=0)

        x = self.embed_tokens.embed(tokens).astype(dtype)
        if spec.family.gemma_layers:
            x *= spec.hidden_size**0.5

        if scan:

            def step(x: Hidden, inputs: tuple[Layer, Array]) -> Any:
                layer, choice = inputs
                return run_layer(all_kinds, layer, x, None, choice)

            stacked = jax.tree.map(lambda *params: jnp.stack(params, dtype=dtype), *self.layers)
            choices = jnp.array([all_kinds.index(kind) for kind in is_sliding])
            x, _ = jax.lax.scan(step, x, (stacked, choices))
        else:
            for index, layer in enumerate(self.layers):
                cache = None if caches is None else caches[index]
                x, cache = run_layer((is_sliding[index],), layer, x, cache, 0)
                if caches is not None:
                    caches[index] = cache
        return self.norm(x)


def _core_attention(
    spec: ModelSpec, is_sliding: bool, positions: Array, attend: Attend
) -> CoreAttention:
    """The attention of one kind of layer: RoPE on the queries and keys, and then `attend`."""
    cos, sin = _rope_tables(spec, is_sliding, positions)
    options = AttentionOptions(
        window=spec.sliding_window if is_sliding else None, soft_cap=spec.attn_logit_softcapping
    )
    # Kernels divide scores by the root of `head_dim`. Gemma wants the root of another number.
    query_scale = (spec.head_dim / (spec.query_pre_attn_scalar or spec.head_dim)) ** 0.5

    def rotate(x: Float[Array, "*batch heads dim"], scale: float) -> Array:
        first, second = jnp.split(x, 2, axis=-1)
        rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
        return (scale * rotated).astype(x.dtype)

    def core(q: Array, k: Array, v: Array, cache: Any) -> tuple[Array, Any]:
        return attend(rotate(q, query_scale), rotate(k, 1), v, cache, options)

    return core


def _rope_tables(spec: ModelSpec, is_sliding: bool, positions: Array) -> tuple[Array, Array]:
    """The cosines and sines of the angles by which RoPE turns each token's queries and keys."""
    theta = spec.rope_theta
    scaling = spec.rope_scaling
    if is_sliding and spec.rope_local_base_freq:
        theta = spec.rope_local_base_freq
        scaling = RopeScaling()
    frequencies = scaling.frequencies(theta, spec.head_dim).astype(np.float32)
    angles = positions[..., None, None] * frequencies
    # XLA:CPU would compute a cosine again for each layer and head, but it keeps the result of a
    # division. The barrier hides from it that the divisor is 1.
    one = jax.lax.optimization_barrier(jnp.ones((), jnp.float32))
    cos = scaling.attention_factor * jnp.cos(angles) / one
    sin = scaling.attention_factor * jnp.sin(angles) / one
    return cos, sin
