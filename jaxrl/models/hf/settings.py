"""The settings that a `config.json` may have: their names, defaults and types."""

import math
from collections.abc import Mapping
from typing import Any, get_args

from jaxrl.errors import InputError
from jaxrl.models.families import FAMILIES, Family
from jaxrl.models.spec import ModelSpec

# Settings that do not change what the model computes. Dropout is never applied.
_IRRELEVANT = {
    # Who wrote the file, and how transformers runs the model.
    *("architectures", "transformers_version", "transformers.js_config", "is_llama_config"),
    *("unsloth_fixed", "unsloth_version", "dtype", "torch_dtype", "use_bfloat16", "torchscript"),
    *("attn_implementation", "cache_implementation", "use_cache", "gradient_checkpointing"),
    *("chunk_size_feed_forward", "pretraining_tp", "sliding_window_size", "attention_dropout"),
    *("output_attentions", "output_hidden_states", "return_dict", "tf_legacy_loss"),
    *("embd_pdrop", "resid_pdrop", "auto_map"),
    # The loss that balances experts in pretraining, and the layers that predict further tokens.
    *("output_router_logits", "router_aux_loss_coef", "num_nextn_predict_layers"),
    *("num_mtp_layers", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
    "is_decoder",  # These families attend causally whatever it says.
    # The tokenizer.
    *("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "decoder_start_token_id"),
    *("prefix", "tokenizer_class"),
    # The heads of other tasks, whose tensors would be refused.
    *("id2label", "label2id", "num_labels", "problem_type"),
    *("finetuning_task", "task_specific_params"),
    # The defaults of `generate`, which transformers 4 keeps here too.
    *("max_length", "min_length", "do_sample", "temperature", "top_k", "top_p", "typical_p"),
    *("num_beams", "num_beam_groups", "early_stopping", "num_return_sequences"),
    *("diversity_penalty", "length_penalty", "repetition_penalty"),
    *("exponential_decay_length_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "remove_invalid_values"),
    *("forced_bos_token_id", "forced_eos_token_id", "output_scores", "return_dict_in_generate"),
}
# Settings of which only this value is implemented, in every family.
_FIXED: dict[str, Any] = {
    "add_cross_attention": False,
    "is_causal": True,
    "is_encoder_decoder": False,
    "partial_rotary_factor": 1.0,
    "pruned_heads": {},
    "rope_interleaved": False,
    "tie_encoder_decoder": False,
}
_REQUIRED = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# The settings that every family has, with their defaults.
_COMMON = {
    **dict.fromkeys((*_REQUIRED, "num_key_value_heads", "head_dim")),
    **dict.fromkeys(("rope_parameters", "rope_scaling")),
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
}
_MAY_BE_ZERO = ("num_kv_shared_layers", "hidden_size_per_layer_input")
# The types of the settings that are no field of `ModelSpec`.
_OTHER_TYPES: dict[str, Any] = {
    "use_sliding_window": bool,
    "sliding_window_pattern": int | None,
    "full_attention_interval": int | None,
    "enable_moe_block": bool,
    "norm_topk_prob": bool,
    "routed_scaling_factor": float,
}
# transformers writes the first of these, MLX the second, and older compressed-tensors the third.
_QUANTISATION = ("quantization_config", "quantization", "compression_config")


def relevant_settings(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The settings that may change what the model computes. Quantisation is refused here."""
    for name in _QUANTISATION:
        if details := config.get(name):
            method = details.get("quant_method") if isinstance(details, dict) else None
            method = method or ("MLX" if "quantization" in config else "an unnamed method")
            raise quantised_error(source, f"{name}: {method}")
    return {
        name: value
        for name, value in config.items()
        if name not in _IRRELEVANT and not name.startswith("_")
    }


def quantised_error(source: object, evidence: str) -> InputError:
    return InputError(
        f"{source}: the model is quantised ({evidence}), which is not supported. "
        "Use its original safetensors, in bfloat16."
    )


def refuse_unknown(names: list[str], model_type: str, source: str) -> None:
    if names:
        raise InputError(
            f"{source}: unknown architecture setting {', '.join(sorted(names))} for {model_type}."
        )


def with_defaults(given: dict[str, Any], model_type: str, source: str) -> dict[str, Any]:
    """Every setting that the family can vary, with its given value or else its default."""
    family = FAMILIES[model_type]
    given = _without_aliases(given, family, source)
    common = {name: value for name, value in _FIXED.items() if name not in family.settings}
    fixed = {**common, **family.fixed}
    for name, supported in fixed.items():
        value = given.get(name)
        if value not in (None, supported):
            raise InputError(f"{source}: {name}={value!r} is not supported, only {supported!r}.")

    defaults = {**_COMMON, **family.settings}
    known = defaults.keys() | fixed.keys()
    unknown = [name for name in given.keys() - known if given[name] is not None]
    refuse_unknown(unknown, model_type, source)

    values = {name: given.get(name, default) for name, default in defaults.items()}
    missing = [name for name in _REQUIRED if values[name] is None]
    if missing:
        raise InputError(f"{source} lacks {', '.join(missing)}.")
    return values


def _without_aliases(given: dict[str, Any], family: Family, source: str) -> dict[str, Any]:
    renamed = {name: value for name, value in given.items() if name not in family.aliases}
    for alias, name in family.aliases.items():
        value = given.get(alias)
        if value is None:
            continue
        if renamed.get(name) not in (None, value):
            raise InputError(f"{source}: {alias}={value!r} contradicts {name}={renamed[name]!r}.")
        renamed[name] = value
    return renamed


def check_types(values: dict[str, Any], source: str) -> None:
    """Check that flags are booleans and numbers are positive, and give each its field's type."""
    for name, annotation in (ModelSpec.__annotations__ | _OTHER_TYPES).items():
        if name not in values:
            continue
        value = values[name]
        allowed_types = get_args(annotation) or (annotation,)
        may_be_none = type(None) in allowed_types or name == "head_dim"
        if value is None and may_be_none:
            continue
        if name in _MAY_BE_ZERO and not value:
            values[name] = 0
            continue
        kind = allowed_types[0]
        is_valid = type(value) is bool if kind is bool else is_positive(value, kind)
        if not is_valid:
            raise InputError(f"{source}: {name}={value!r} is not a valid {kind.__name__}.")
        values[name] = kind(value)


def is_positive(value: Any, kind: type) -> bool:
    """Whether `value` is a number above 0 of the type `kind`. An integer passes as a float."""
    return type(value) in (int, kind) and 0 < value < math.inf


def take_count(values: dict[str, Any], name: str, source: str, default: int | None = None) -> int:
    """Remove a whole number from `values`. Only one with a `default` may be absent, or be 0."""
    value = values.pop(name, default)
    if type(value) is not int or value < (1 if default is None else 0):
        raise InputError(f"{source}: {name}={value!r} is not a valid int.")
    return value
