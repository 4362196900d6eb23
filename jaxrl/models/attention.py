"""Softmax attention: the projections, norms and rotation around the caller's kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxrl.kernels.attention import AttentionOptions
from jaxrl.models.layers import Dimension, Hidden, Lora, RMSNorm, Section, projection, rms_normed
from jaxrl.models.operations import Operations
from jaxrl.models.rope import Rotation
from jaxrl.models.spec import AttentionSpec, ModelSpec

KeysAndValues = tuple[Array, Array]


class Attention(nnx.Module):
    """Grouped-query self-attention."""

    def __init__(self, model: ModelSpec, spec: AttentionSpec, lora: Lora) -> None:
        family = model.family
        self.spec = spec
        self.options = AttentionOptions(window=spec.window, soft_cap=model.attn_logit_softcapping)
        # Kernels divide scores by the root of `head_dim`. Gemma wants the root of another number.
        self.query_scale = (spec.head_dim / (model.query_pre_attn_scalar or spec.head_dim)) ** 0.5
        self.is_fused = family.fuses_projections
        self.is_gated = family.gates_attention
        self.qk_norm = family.qk_norm or ("head" if model.use_qk_norm else None)
        self.value_epsilon = model.rms_norm_eps if family.value_norm else None

        embed = Dimension(axis="embed", size=model.hidden_size)
        query_section = Section(heads=spec.heads, width=spec.head_dim * (2 if self.is_gated else 1))
        kv_section = Section(heads=spec.kv_heads, width=spec.head_dim)
        queries = Dimension.of("heads", query_section)
        keys = Dimension.of("kv_heads", kv_section)

        def from_embed(name: str, outputs: Dimension) -> Any:
            bias = model.attention_bias or family.qkv_bias
            return projection(model, lora, name, inputs=embed, outputs=outputs, bias=bias)

        has_own_kv = spec.kv_source is None
        if self.is_fused:
            fused = Dimension.of("heads", query_section, kv_section, kv_section)
            self.qkv_proj = from_embed("qkv_proj", fused)
        else:
            self.q_proj = from_embed("q_proj", queries)
            if has_own_kv:
                self.k_proj = from_embed("k_proj", keys)
            if has_own_kv and not spec.keys_are_values:
                self.v_proj = from_embed("v_proj", keys)
        self.o_proj = projection(
            model,
            lora,
            "o_proj",
            inputs=Dimension(axis="heads", size=spec.heads * spec.head_dim),
            outputs=embed,
            bias=model.attention_bias and family.output_bias,
        )
        if self.qk_norm:
            self.q_norm = RMSNorm(model, queries if self.qk_norm == "all" else spec.head_dim)
        if self.qk_norm and has_own_kv:
            self.k_norm = RMSNorm(model, keys if self.qk_norm == "all" else spec.head_dim)

    def __call__(
        self,
        x: Hidden,
        operations: Operations,
        cache: Any,
        rotation: Rotation | None,
        borrowed: KeysAndValues | None,
    ) -> tuple[Hidden, Any, KeysAndValues]:
        """The output, the new cache, and the keys and values that were attended to."""
        shards = operations.tensor_shards
        if self.is_fused:
            q, k, v = self.qkv_proj.split(x, shards)
        else:
            q = self.q_proj(x)
        if self.is_gated:
            q, gate = jnp.split(q.reshape(*x.shape[:-1], -1, 2 * self.spec.head_dim), 2, axis=-1)
        q = self._by_head(q, x, self.q_norm if self.qk_norm else None, shards)
        q = rotation.queries(q, self.query_scale) if rotation else self.query_scale * q

        if borrowed:
            k, v = borrowed
        else:
            if not self.is_fused:
                k = self.k_proj(x)
                v = k if self.spec.keys_are_values else self.v_proj(x)
            k = self._by_head(k, x, self.k_norm if self.qk_norm else None, shards)
            k = rotation.keys(k) if rotation else k
            v = self._by_head(v, x, None, shards)
            if self.value_epsilon:
                v = rms_normed(v, self.value_epsilon).astype(v.dtype)

        output, cache = operations.attend(q, k, v, cache, self.options)
        if self.is_gated:
            output *= jax.nn.sigmoid(gate)
        return self.o_proj(output.reshape(*x.shape[:-1], -1)), cache, (k, v)

    def _by_head(self, projected: Array, x: Hidden, norm: RMSNorm | None, shards: int) -> Array:
        if norm and self.qk_norm == "all":
            projected = norm(projected, is_split=shards > 1)
        heads = projected.reshape(*x.shape[:-1], -1, self.spec.head_dim)
        return norm(heads) if norm and self.qk_norm == "head" else heads
