"""The one decoder. Sampling and training differ only in the attention they pass in."""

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
from jaxrl.models.layers import Constrain, Layer, Lora, Matrix, Mix, RMSNorm
from jaxrl.models.rope import RopeScaling
from jaxrl.models.spec import ModelSpec

Attend = Callable[[Array, Array, Array, Any, AttentionOptions], tuple[Array, Any]]
"""(queries, keys, values, this layer's cache, its sight) to (output, the new cache)."""


class LayerCaches(Protocol):
    """Gives each layer its cache, and takes the new one back. Layers may share an array."""

    def __getitem__(self, layer: int) -> Any: ...

    def __setitem__(self, layer: int, cache: Any) -> None: ...


class Transformer(nnx.Module):
    def __init__(self, a: ModelSpec, lora: Lora) -> None:
        table = ("vocab", a.vocab_size), ("embed", a.hidden_size), a.initializer_range
        self.spec = a
        self.embed_tokens = Matrix(*table)
        self.layers = nnx.List(Layer(a, lora) for _ in range(a.num_hidden_layers))
        self.norm = RMSNorm(a, a.hidden_size)
        self.lm_head = None if a.tie_word_embeddings else Matrix(*table)

    @property
    def head(self) -> Float[Array, "vocab embed"]:
        return (self.embed_tokens if self.lm_head is None else self.lm_head).weight[...]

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
    ) -> Float[Array, "*batch embed"]:
        """The last hidden states. Each layer's entry of `caches` is replaced by its new cache.

        With `scan`, which takes no caches, only one layer is compiled. But a scan copies each
        layer's weights, which is too slow for decoding and on CPU.
        """
        a = self.spec
        sliding = [index in a.sliding_layers for index in range(a.num_hidden_layers)]
        mixes = {kind: _mix(a, kind, positions, attend) for kind in sorted(set(sliding))}

        def run(kinds: tuple[bool, ...], layer: Layer, x: Array, cache: Any, which: Any) -> Any:
            mix = functools.partial(jax.lax.switch, which, [mixes[kind] for kind in kinds])
            return layer(x, mix, cache, constrain)

        # The inner jit traces a layer once for all of its kind.
        run_layer = jax.jit(
            jax.checkpoint(run, static_argnums=0) if remat else run, static_argnums=0
        )
        x = self.embed_tokens.rows(tokens).astype(dtype)
        if a.family.gemma_layers:
            x *= a.hidden_size**0.5
        if scan:
            stacked = jax.tree.map(lambda *same: jnp.stack(same, dtype=dtype), *self.layers)

            def step(x: Array, inputs: tuple[Layer, Array]) -> Any:
                return run_layer(tuple(mixes), inputs[0], x, None, inputs[1])

            return self.norm(jax.lax.scan(step, x, (stacked, jnp.array(sliding, int)))[0])
        for index, layer in enumerate(self.layers):
            x, cache = run_layer((sliding[index],), layer, x, caches and caches[index], 0)
            if caches:
                caches[index] = cache
        return self.norm(x)


def _mix(a: ModelSpec, sliding: bool, positions: Array, attend: Attend) -> Mix:
    """Rotation and attention, for the layers with a window or for those without."""
    theta, scaling = a.rope_theta, a.rope_scaling
    if sliding and a.rope_local_base_freq:
        theta, scaling = a.rope_local_base_freq, RopeScaling()
    angles = positions[..., None, None] * scaling.frequencies(theta, a.head_dim).astype(np.float32)
    # XLA:CPU would compute a cosine again for each layer and head, but it keeps a quotient.
    one = jax.lax.optimization_barrier(jnp.ones((), jnp.float32))
    cos, sin = (scaling.attention_factor * f(angles) / one for f in (jnp.cos, jnp.sin))
    sight = AttentionOptions(a.sliding_window if sliding else None, a.attn_logit_softcapping)
    # Kernels divide scores by the root of the head's size.
    query_scale = (a.head_dim / (a.query_pre_attn_scalar or a.head_dim)) ** 0.5

    def rotate(x: Float[Array, "*batch heads dim"], scale: float) -> Array:
        p, q = jnp.split(x, 2, axis=-1)
        return (scale * jnp.concatenate([p * cos - q * sin, q * cos + p * sin], -1)).astype(x.dtype)

    return lambda q, k, v, cache: attend(rotate(q, query_scale), rotate(k, 1), v, cache, sight)
