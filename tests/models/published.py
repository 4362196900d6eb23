"""The `config.json` of published models, without the sizes of vision and audio towers."""


def layer_types(other, full_every, count):
    return ([other] * (full_every - 1) + ["full_attention"]) * (count // full_every)


def sizes(vocab, hidden, intermediate, layers, heads, kv_heads, context):
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        **({"intermediate_size": intermediate} if intermediate else {}),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "use_cache": True,
    }


SILU = {"hidden_act": "silu", "rms_norm_eps": 1e-6}
QWEN_MOE = SILU | {
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.001,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "use_sliding_window": False,
}
QWEN3_MOE = QWEN_MOE | {
    "model_type": "qwen3_moe",
    "attention_bias": False,
    "head_dim": 128,
    "max_window_layers": 48,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "sliding_window": None,
}
DELTA_NET = {
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
}


def qwen3_5(hidden, intermediate, layers, heads, kv_heads, value_heads, *, tied=False, **more):
    kind = "qwen3_5" if intermediate else "qwen3_5_moe"
    text = sizes(248320, hidden, intermediate, layers, heads, kv_heads, 262144) | SILU | DELTA_NET
    text |= {
        "model_type": f"{kind}_text",
        "attention_bias": False,
        "attn_output_gate": True,
        "eos_token_id": 248044,
        "layer_types": layer_types("linear_attention", 4, layers),
        "linear_num_value_heads": value_heads,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
            "partial_rotary_factor": 0.25,
            "rope_theta": 10000000,
            "rope_type": "default",
        },
        **({"tie_word_embeddings": True} if tied else {}),
    }
    return {
        "model_type": kind,
        "text_config": text | more,
        "tie_word_embeddings": tied,
        "image_token_id": 248056,
        "video_token_id": 248057,
        "vision_start_token_id": 248053,
        "vision_end_token_id": 248054,
        "vision_config": {"model_type": kind},
    }


def qwen3_5_experts(size):
    return {
        "moe_intermediate_size": size,
        "shared_expert_intermediate_size": size,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "router_aux_loss_coef": 0.001,
    }


def gemma4(hidden, intermediate, layers, heads, kv_heads, *, is_small, full_every=6, **more):
    context = 131072 if is_small else 262144
    text = sizes(262144, hidden, intermediate, layers, heads, kv_heads, context) | {
        "model_type": "gemma4_text",
        "attention_bias": False,
        "attention_k_eq_v": not is_small,
        "enable_moe_block": False,
        "eos_token_id": 1,
        "expert_intermediate_size": None,
        "final_logit_softcapping": 30.0,
        "global_head_dim": 512,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256 if is_small else 0,
        "layer_types": layer_types("sliding_attention", full_every, layers),
        "num_experts": None,
        "num_global_key_value_heads": None,
        "num_kv_shared_layers": 0,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "full_attention": {
                "partial_rotary_factor": 0.25,
                "rope_theta": 1e6,
                "rope_type": "proportional",
            },
            "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
        },
        "sliding_window": 512 if is_small else 1024,
        "tie_word_embeddings": True,
        "top_k_experts": None,
        "use_bidirectional_attention": None if is_small else "vision",
        "use_double_wide_mlp": False,
        "vocab_size_per_layer_input": 262144,
    }
    return {
        "model_type": "gemma4",
        "text_config": text | more,
        "audio_config": None,
        "audio_token_id": 258881,
        "boa_token_id": 256000,
        "eoa_token_index": 258883,
        "eos_token_id": [1, 106],
        "initializer_range": 0.02,
        "tie_word_embeddings": True,
        "vision_soft_tokens_per_image": 280,
    }


def unified(config):
    """Gemma 4 without towers, whose embeddings of images and sound go straight to the decoder."""
    text = config["text_config"] | {"model_type": "gemma4_unified_text"}
    text["moe_intermediate_size"] = text.pop("expert_intermediate_size")
    del config["vision_soft_tokens_per_image"]
    return config | {"model_type": "gemma4_unified", "text_config": text}


def mistral3(text):
    common = SILU | {"head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None}
    return {
        "model_type": "mistral3",
        "text_config": common | text,
        "image_token_index": 10,
        "multimodal_projector_bias": False,
        "projector_hidden_act": "gelu",
        "spatial_merge_size": 2,
        "vision_config": {"model_type": "pixtral"},
        "vision_feature_layer": -1,
    }


PHI3 = SILU | {
    "model_type": "phi3",
    "attention_bias": False,
    "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
    "embd_pdrop": 0.0,
    "resid_pdrop": 0.0,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "sliding_window": 262144,
    "tie_word_embeddings": False,
}
# There are as many factors as were published, with other values.
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [*range(1, 49)]}

CONFIGS = {
    "Qwen/Qwen3-30B-A3B": QWEN3_MOE
    | sizes(151936, 2048, 6144, 48, 32, 4, 40960)
    | {"rope_theta": 1e6},
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": QWEN3_MOE
    | sizes(151936, 2048, 5472, 48, 32, 4, 262144)
    | {"rope_theta": 10000000, "max_window_layers": 28}
    | {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0},
    "Qwen/Qwen3-Next-80B-A3B-Thinking": QWEN_MOE
    | DELTA_NET
    | sizes(151936, 2048, 5120, 48, 16, 2, 262144)
    | {"model_type": "qwen3_next", "linear_num_value_heads": 32, "partial_rotary_factor": 0.25}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    | {"num_experts": 512, "num_experts_per_tok": 10, "rope_theta": 10000000},
    "Qwen/Qwen3.5-0.8B": qwen3_5(1024, 3584, 24, 8, 2, 16, tied=True),
    "Qwen/Qwen3.5-4B": qwen3_5(2560, 9216, 32, 16, 4, 32, tied=True),
    "Qwen/Qwen3.5-35B-A3B": qwen3_5(2048, None, 40, 16, 2, 32, **qwen3_5_experts(512)),
    "Qwen/Qwen3.5-122B-A10B": qwen3_5(3072, None, 48, 32, 2, 64, **qwen3_5_experts(1024)),
    "Qwen/Qwen3.6-27B": {"language_model_only": False}
    | qwen3_5(5120, 17408, 64, 24, 4, 48, output_gate_type="swish", partial_rotary_factor=0.25),
    "zai-org/GLM-4.5-Air": SILU
    | sizes(151552, 4096, 10944, 46, 96, 8, 131072)
    | {
        "model_type": "glm4_moe",
        "attention_bias": True,
        "first_k_dense_replace": 1,
        "head_dim": 128,
        "moe_intermediate_size": 1408,
        "n_group": 1,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_experts_per_tok": 8,
        "num_nextn_predict_layers": 1,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "rope_scaling": None,
        "rope_theta": 1000000,
        "routed_scaling_factor": 1.0,
        "tie_word_embeddings": False,
        "topk_group": 1,
        "use_qk_norm": False,
    },
    "google/gemma-3-4b-it": {
        "model_type": "gemma3",
        "boi_token_index": 255999,
        "eoi_token_index": 256000,
        "eos_token_id": [1, 106],
        "image_token_index": 262144,
        "initializer_range": 0.02,
        "mm_tokens_per_image": 256,
        "text_config": {
            "model_type": "gemma3_text",
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "num_hidden_layers": 34,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 1024,
        },
        "vision_config": {"model_type": "siglip_vision_model"},
    },
    "google/gemma-4-E2B-it": gemma4(
        *(1536, 6144, 35, 8, 1),
        is_small=True,
        full_every=5,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
    ),
    "google/gemma-4-E4B-it": gemma4(2560, 10240, 42, 8, 2, is_small=True, num_kv_shared_layers=18),
    "google/gemma-4-12B": unified(
        gemma4(3840, 15360, 48, 16, 8, is_small=False, num_global_key_value_heads=1)
    ),
    "google/gemma-4-26B-A4B-it": gemma4(
        *(2816, 2112, 30, 16, 8),
        is_small=False,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "google/gemma-4-31B-it": gemma4(
        5376, 21504, 60, 32, 16, is_small=False, num_global_key_value_heads=4
    ),
    "mistralai/Mistral-Small-3.1-24B-Instruct-2503": mistral3(
        sizes(131072, 5120, 32768, 40, 32, 8, 131072) | {"model_type": "mistral", "rope_theta": 1e9}
    ),
    "mistralai/Ministral-3-3B-Base-2512": mistral3(
        sizes(131072, 3072, 9216, 26, 32, 8, 262144)
        | {"model_type": "ministral3", "tie_word_embeddings": True}
        | {
            "rope_parameters": {"rope_type": "yarn", "type": "yarn", "rope_theta": 1e6}
            | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
            | {"factor": 16.0, "original_max_position_embeddings": 16384}
            | {"llama_4_scaling_beta": 0.1}
        }
    ),
    "HuggingFaceTB/SmolLM3-3B": SILU
    | sizes(128256, 2048, 11008, 36, 16, 4, 65536)
    | {
        "model_type": "smollm3",
        "attention_bias": False,
        "layer_types": ["full_attention"] * 36,
        "max_window_layers": 28,
        "mlp_bias": False,
        "no_rope_layer_interval": 4,
        "no_rope_layers": [1, 1, 1, 0] * 9,
        "pretraining_tp": 2,
        "rope_scaling": None,
        "rope_theta": 5e6,
        "sliding_window": None,
        "use_sliding_window": False,
    },
    "allenai/Olmo-3.1-32B-Instruct": SILU
    | sizes(100278, 5120, 27648, 64, 40, 8, 65536)
    | {
        "model_type": "olmo3",
        "attention_bias": False,
        "layer_types": layer_types("sliding_attention", 4, 64),
        "rope_scaling": {"rope_type": "yarn", "attention_factor": 1.2079441541679836}
        | {"beta_fast": 32, "beta_slow": 1, "factor": 8.0}
        | {"original_max_position_embeddings": 8192},
        "rope_theta": 500000,
        "sliding_window": 4096,
        "tie_word_embeddings": False,
    },
    "microsoft/Phi-3-mini-4k-instruct": PHI3
    | sizes(32064, 3072, 8192, 32, 32, 32, 4096)
    | {"rope_scaling": None, "sliding_window": 2047},
    "microsoft/Phi-3.5-mini-instruct": PHI3
    | sizes(32064, 3072, 8192, 32, 32, 32, 131072)
    | {"rope_scaling": LONG_ROPE},
    "microsoft/phi-4": PHI3
    | sizes(100352, 5120, 17920, 40, 40, 10, 16384)
    | {"original_max_position_embeddings": 16384, "rope_theta": 250000.0}
    | {"rope_scaling": None, "sliding_window": None},
    "microsoft/Phi-4-mini-instruct": PHI3
    | sizes(200064, 3072, 8192, 32, 24, 8, 131072)
    | {"rope_scaling": LONG_ROPE, "partial_rotary_factor": 0.75, "tie_word_embeddings": True}
    | {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False},
}
