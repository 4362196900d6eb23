"""Tiny models of every family, and a plain way to run one that shares no kernel with jaxrl."""

import copy
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.storage.paths import locate

SIZES = {
    "vocab_size": 14,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
STRETCHED = {"rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = STRETCHED | {"rope_type": "yarn"}
QWEN = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
GEMMA = {"sliding_window": 5, "head_dim": 6, "query_pre_attn_scalar": 11}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
SHARED = {"shared_expert_intermediate_size": 20}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
GEMMA4 = {
    "sliding_window": 5,
    "head_dim": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 2.0,
    "vocab_size_per_layer_input": 14,
}
MODELS = {
    "llama2": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 6}),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 6,
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
        },
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "olmo3": (
        "olmo3",
        {
            "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": YARN,
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            },
        },
    ),
    "phi3": (
        "phi3",
        {
            "max_position_embeddings": 1024,
            "original_max_position_embeddings": 256,
            "rope_parameters": {
                "rope_type": "longrope",
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0, 1.5, 2.0],
                "long_factor": [2.0, 5.0, 9.0],
            },
        },
    ),
    "qwen2": ("qwen2", QWEN | {"rope_parameters": YARN | {"beta_fast": 2}}),
    "qwen3": ("qwen3", {"head_dim": 6, "tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3_moe",
        EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [0], "norm_topk_prob": True},
    ),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | EXPERTS | SHARED),
    "qwen3_next": ("qwen3_next", HYBRID | EXPERTS | SHARED | {"norm_topk_prob": False}),
    "glm4_moe": (
        "glm4_moe",
        {
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 12,
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 2.5,
            "attention_bias": True,
            "use_qk_norm": True,
        },
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"num_key_value_heads": 1, "sliding_window_pattern": 2}
        | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_local_base_freq": 50.0},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 6},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 12},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}


def options_of(name, **changes):
    kind, options = MODELS[name]
    return kind, copy.deepcopy(SIZES | options | changes)


def save_config(name, folder, **changes):
    """A folder for `model.random_weights`, which takes no PyTorch. Returns the settings for it."""
    kind, options = options_of(name, **changes)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(options | {"model_type": kind}))
    shutil.copy(locate("example:reverse/tokenizer.model"), folder)
    return {"model__path": folder}


def noisy_params(model, seed=0):
    """Parameters that are all far from their starting values."""
    generator = np.random.default_rng(seed)
    return {
        name: generator.normal(spec.init_mean, 0.2, spec.shape).astype(np.float32)
        for name, spec in model.network.param_specs.items()
    }


def in_transformers(name, **changes):
    """A random model whose parameters and stored buffers are all far from their starting values."""
    import torch
    import transformers

    torch.manual_seed(0)
    kind, options = options_of(name, **changes)
    config = transformers.AutoConfig.for_model(kind, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    distinct = {weight.data_ptr(): (key, weight) for key, weight in model.state_dict().items()}
    for key, weight in distinct.values():
        weight += 0.2 * torch.randn_like(weight)
        if key.endswith("dt_bias"):
            weight -= 5  # Otherwise a state would be forgotten within a token.
    return model.eval()


class PlainOperations:
    """The transformer's operations on one whole sequence, by their definitions."""

    tensor_shards = 1

    def embed(self, table, ids, dtype):
        return table.weight[...][ids].astype(dtype)

    def attend(self, q, k, v, cache, options):
        k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        scores = jnp.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
        if options.soft_cap:
            scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
        distance = np.arange(len(q))[:, None] - np.arange(len(q))
        visible = (distance >= 0) & (distance < (options.window or len(q)))
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores, where=visible), v), None

    def __init__(self, spec):
        self._delta_net = spec.delta_net

    def recur(self, inputs, cache):
        spec = self._delta_net
        count = len(inputs.mixed)
        padded = jnp.pad(inputs.mixed, [(spec.conv_width - 1, 0), (0, 0), (0, 0)])
        mixed = sum(weight * padded[at : at + count] for at, weight in enumerate(inputs.conv))
        q, k, v = jnp.split(jax.nn.silu(mixed), [spec.key_dim, 2 * spec.key_dim], axis=-1)
        q, k = (x / jnp.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        v = v.reshape(*inputs.strength.shape, spec.value_dim)

        def step(state, token):
            q, k, v, log_decay, strength = token
            state = state * jnp.exp(log_decay)[..., None, None]
            error = v - jnp.einsum("hk,hgkv->hgv", k, state)
            state = state + jnp.einsum("hk,hg,hgv->hgkv", k, strength, error)
            return state, jnp.einsum("hk,hgkv->hgv", q, state) / np.sqrt(spec.key_dim)

        start = jnp.zeros((spec.key_heads, spec.value_group, spec.key_dim, spec.value_dim))
        return jax.lax.scan(step, start, (q, k, v, inputs.log_decay, inputs.strength))[1], None

    def run_experts(self, inputs):
        both = jnp.einsum("th,tkih->tki", inputs.x, inputs.gate_up[inputs.routes])
        gate, up = jnp.split(both, 2, axis=-1)
        inner = inputs.activation(gate) * up
        return jnp.einsum("tk,tki,tkhi->th", inputs.weights, inner, inputs.down[inputs.routes])

    def constrain(self, x, axes):
        return x


def plain_logprobs(network, params, tokens, routes=None):
    """The log-probabilities of all next tokens [tokens, vocabulary], and the routers' choices.

    Under `jax.jit`, pad sequences to one length: what follows a token does not affect it.
    """
    spec = network.spec
    transformer = network.bind({name: jnp.asarray(value) for name, value in params.items()})
    tokens = jnp.asarray(tokens)
    positions = jnp.arange(len(tokens))
    operations = PlainOperations(spec)
    output = transformer(tokens, positions, operations, dtype=jnp.float32, routes=routes)
    logits = output.hidden @ transformer.head.T
    if spec.final_logit_softcapping:
        logits = spec.final_logit_softcapping * jnp.tanh(logits / spec.final_logit_softcapping)
    return jax.nn.log_softmax(logits), output.routes
