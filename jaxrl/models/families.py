"""The model families, as data: what each one's `config.json` may say, and how its layers differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Family:
    """The models that share a `model_type`, described by how they differ from Llama."""

    settings: Mapping[str, Any]
    """Defaults as in transformers, of the family's own settings and of common ones that differ."""
    fixed: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})
    """The settings of which the transformer implements only one value, with that value."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The family's own names for some of its `settings`."""
    other_layer_type: str = "sliding_attention"
    """The type of the layers that do not have full attention."""
    full_every: int | None = None
    """Without `layer_types`, every n-th layer has full attention."""

    norms: Literal["before", "after", "both"] = "before"
    """On which side of its mixer and of its feed-forward block a layer has norms."""
    zero_centred_norms: bool = False
    """Whether norms scale by 1 + w."""
    activation: Literal["silu", "gelu"] = "silu"
    scales_embeddings: bool = False
    scales_layers: bool = False
    """Whether each layer's output is multiplied by a stored scalar."""
    takes_yarn: bool = False
    """Whether its makers stretch a context of 32k tokens to 128k by adding YaRN to the config."""

    qkv_bias: bool = False
    """Whether the query, key and value projections always have a bias."""
    output_bias: bool = True
    """Whether `attention_bias` gives the output projection one too."""
    qk_norm: Literal["head", "all"] | None = None
    """Whether queries and keys are normalised, each head by itself or all heads together."""
    value_norm: bool = False
    gates_attention: bool = False
    """Whether the query projection also gives a sigmoid gate for attention's output."""
    fuses_projections: bool = False
    """Whether a checkpoint has `qkv_proj` and `gate_up_proj`."""
    packs_delta_inputs: bool = False
    """Whether a delta net has `in_proj_qkvz` and `in_proj_ba`, laid out by key head."""
    router: Literal["softmax", "sigmoid", "beside_mlp"] = "softmax"
    """Qwen's kind of mixture of experts, GLM's, or Gemma's."""

    splits_experts: bool = False
    """Whether its published files have matrices for each expert. Either layout loads."""
    untouched: tuple[str, ...] = ()
    """How the names of the tensors begin that its files may have, and that training leaves alone.

    `{layers}` stands for the number of layers.
    """


@dataclass(frozen=True, kw_only=True)
class Wrapper:
    """A multimodal `model_type`. Only the text model in its `text_config` is loaded."""

    text_models: Mapping[str, str]
    """Each family that it may hold, with its class in transformers. The first is the default."""
    towers: tuple[str, ...]
    """The modules for images and sound, whose tensors are left alone."""
    settings: tuple[str, ...] = ()
    """Their settings, besides token ids, `vision_config` and `audio_config`."""


_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
_QWEN_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_QWEN_HYBRID = Family(
    settings={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "attention_bias": False,
        "partial_rotary_factor": 0.25,
        "layer_types": None,
        "full_attention_interval": None,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    fixed={
        "hidden_act": "silu",
        "attn_output_gate": True,
        "output_gate_type": "swish",
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "use_sliding_window": False,
    },
    other_layer_type="linear_attention",
    full_every=4,
    zero_centred_norms=True,
    qk_norm="head",
    gates_attention=True,
    untouched=("mtp.", "model.visual."),
)
_QWEN_HYBRID_EXPERTS = {
    **_QWEN_HYBRID.settings,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}
_GEMMA_SETTINGS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
    "final_logit_softcapping": None,
}
_GEMMA = Family(
    settings=_GEMMA_SETTINGS,
    fixed={
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": "gelu_pytorch_tanh",
        "use_bidirectional_attention": False,
    },
    norms="both",
    zero_centred_norms=True,
    activation="gelu",
    scales_embeddings=True,
)
_GEMMA4 = replace(
    _GEMMA,
    settings={
        **_GEMMA_SETTINGS,
        "query_pre_attn_scalar": 1,
        "sliding_window": 512,
        "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "per_layer_config": None,
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "enable_moe_block": False,
        "num_experts": None,
        "num_experts_per_tok": None,
        "moe_intermediate_size": None,
        "norm_topk_prob": True,
    },
    fixed={
        **_GEMMA.fixed,
        "use_bidirectional_attention": "vision",  # Only an image's tokens see both ways.
        "query_pre_attn_scalar": 1,
        "norm_topk_prob": True,
    },
    aliases={
        "top_k_experts": "num_experts_per_tok",
        "expert_intermediate_size": "moe_intermediate_size",
    },
    full_every=6,
    zero_centred_norms=False,
    scales_layers=True,
    qk_norm="head",
    value_norm=True,
    router="beside_mlp",
)
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}

FAMILIES = {
    "llama": Family(settings={"attention_bias": False, "mlp_bias": False}),
    "mistral": Family(settings=_MISTRAL),
    "ministral3": Family(
        settings={
            **_MISTRAL,
            "head_dim": 128,
            "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 16384,
                "attention_factor": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        }
    ),
    "smollm3": Family(
        settings={
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "attention_bias": False,
            "mlp_bias": False,
            "layer_types": None,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
            "use_sliding_window": False,
            "sliding_window": None,
            "max_window_layers": None,
        }
    ),
    "olmo3": Family(
        settings={
            "rms_norm_eps": 1e-5,
            "rope_theta": 5e5,
            "rope_local_base_freq": 5e5,
            "attention_bias": False,
            "sliding_window": 4096,
            "layer_types": None,
        },
        full_every=4,
        norms="after",
        qk_norm="all",
    ),
    "phi3": Family(
        settings={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 1.0,
            "sliding_window": None,
        },
        fixed={
            "hidden_act": "silu",
            "attention_bias": False,
            "mlp_bias": False,
            "lm_head_bias": False,
            "full_attn_mod": 1,
            "interpolate_factor": 1,
        },
        fuses_projections=True,
    ),
    "qwen2": Family(
        settings=_QWEN,
        fixed={"hidden_act": "silu", "use_mrope": False},
        qkv_bias=True,
        takes_yarn=True,
    ),
    "qwen3": Family(
        settings=_QWEN | {"head_dim": 128, "attention_bias": False}, qk_norm="head", takes_yarn=True
    ),
    "qwen3_moe": Family(
        settings={
            **_QWEN,
            **_QWEN_EXPERTS,
            "num_key_value_heads": 4,
            "attention_bias": False,
            "max_window_layers": None,
        },
        fixed={
            "hidden_act": "silu",
            "qkv_bias": False,
            "use_qk_norm": True,
            "shared_expert_intermediate_size": 0,
        },
        aliases={"num_local_experts": "num_experts"},
        qk_norm="head",
        splits_experts=True,
        takes_yarn=True,
    ),
    "qwen3_5_text": _QWEN_HYBRID,
    "qwen3_5_moe_text": replace(
        _QWEN_HYBRID,
        settings={
            **_QWEN_HYBRID_EXPERTS,
            "intermediate_size": 1,  # No layer has a dense MLP.
            "num_experts": 256,
            "num_experts_per_tok": 8,
        },
        fixed={**_QWEN_HYBRID.fixed, "norm_topk_prob": True},
    ),
    "qwen3_next": replace(
        _QWEN_HYBRID,
        settings={
            **_QWEN_EXPERTS,
            **_QWEN_HYBRID_EXPERTS,
            "num_experts": 512,
            "num_experts_per_tok": 10,
        },
        fixed={"hidden_act": "silu", "use_sliding_window": False},
        packs_delta_inputs=True,
        splits_experts=True,
        untouched=("mtp.",),
    ),
    "glm4_moe": Family(
        settings={
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
            "attention_bias": False,
            "use_qk_norm": False,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 1408,
            "norm_topk_prob": True,
            "n_shared_experts": 1,
            "routed_scaling_factor": 1.0,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
        },
        aliases={"n_routed_experts": "num_experts", "num_local_experts": "num_experts"},
        output_bias=False,
        router="sigmoid",
        splits_experts=True,
        untouched=("model.layers.{layers}.",),  # The layer past the last predicts a further token.
    ),
    "gemma2": replace(
        _GEMMA,
        settings={
            **_GEMMA_SETTINGS,
            "max_position_embeddings": 8192,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        full_every=2,
    ),
    "gemma3_text": replace(
        _GEMMA,
        settings={
            **_GEMMA_SETTINGS,
            # The published multimodal configs leave out the sizes that have their defaults.
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window_pattern": None,
        },
        qk_norm="head",
        full_every=6,
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": replace(
        _GEMMA4,
        settings={
            **_GEMMA4.settings,
            "max_position_embeddings": 262144,
            "sliding_window": 1024,
            "hidden_size_per_layer_input": 0,
        },
        fixed={**_GEMMA4.fixed, "hidden_size_per_layer_input": 0, "enable_moe_block": False},
    ),
}

WRAPPERS = {
    "qwen3_5": Wrapper(
        text_models={"qwen3_5_text": "Qwen3_5ForCausalLM"},
        towers=("visual",),
        settings=("language_model_only",),
    ),
    "qwen3_5_moe": Wrapper(
        text_models={"qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"},
        towers=("visual",),
        settings=("language_model_only",),
    ),
    "gemma3": Wrapper(
        text_models={"gemma3_text": "Gemma3ForCausalLM"},
        towers=("vision_tower", "multi_modal_projector"),
        settings=("initializer_range", "mm_tokens_per_image"),
    ),
    "gemma4": Wrapper(
        text_models={"gemma4_text": "Gemma4ForCausalLM"},
        towers=("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
        settings=("initializer_range", "vision_soft_tokens_per_image"),
    ),
    "gemma4_unified": Wrapper(
        text_models={"gemma4_unified_text": "Gemma4UnifiedForCausalLM"},
        towers=("vision_embedder", "embed_vision", "embed_audio"),
        settings=("initializer_range",),
    ),
    "mistral3": Wrapper(
        text_models={"mistral": "MistralForCausalLM", "ministral3": "Ministral3ForCausalLM"},
        towers=("vision_tower", "multi_modal_projector"),
        settings=(
            "multimodal_projector_bias",
            "projector_hidden_act",
            "spatial_merge_size",
            "vision_feature_layer",
        ),
    ),
}
