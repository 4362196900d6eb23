"""The model families, as data: what each one's `config.json` may say, and how its layers differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    """The models that share a `model_type`, described by how they differ from Llama."""

    settings: Mapping[str, Any]
    """Defaults as in transformers, of the family's own settings and of common ones that differ."""
    fixed: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})
    """The settings of which the transformer implements only one value, with that value."""
    qkv_bias: bool = False
    """Whether the query, key and value projections always have a bias."""
    qk_norm: bool = False
    """Whether each head's queries and keys are normalised."""
    gemma_layers: bool = False
    """A GELU gate, scaled embeddings, norms that scale by 1 + w, and a norm after each block."""
    full_every: int | None = None
    """Without `layer_types`, every n-th layer sees all tokens and the others a window."""


_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
_GEMMA = Family(
    settings={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "layer_types": None,
    },
    fixed={
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": "gelu_pytorch_tanh",
        "use_bidirectional_attention": False,
    },
    gemma_layers=True,
)

FAMILIES = {
    "llama": Family(settings={"attention_bias": False, "mlp_bias": False}),
    "mistral": Family(
        settings={
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "sliding_window": 4096,
        }
    ),
    "qwen2": Family(
        settings=_QWEN, fixed={"hidden_act": "silu", "use_mrope": False}, qkv_bias=True
    ),
    "qwen3": Family(settings=_QWEN | {"head_dim": 128, "attention_bias": False}, qk_norm=True),
    "gemma2": replace(
        _GEMMA,
        settings={
            **_GEMMA.settings,
            "max_position_embeddings": 8192,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        full_every=2,
    ),
    "gemma3_text": replace(
        _GEMMA,
        settings={
            **_GEMMA.settings,
            "max_position_embeddings": 131072,
            "final_logit_softcapping": None,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window_pattern": None,
        },
        qk_norm=True,
        full_every=6,
    ),
}
