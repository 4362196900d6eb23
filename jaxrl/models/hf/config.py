"""Read a model's spec from a `config.json` that transformers 4 or 5 wrote."""

from collections.abc import Mapping
from typing import Any, get_args

from jaxrl.errors import InputError
from jaxrl.models.families import FAMILIES, Family
from jaxrl.models.rope import read_scaling
from jaxrl.models.spec import DeltaNetSpec, ExpertsSpec, ModelSpec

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
_FULL = "full_attention"
_SLIDING = "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"
_MAY_BE_ZERO = ("num_kv_shared_layers", "hidden_size_per_layer_input")


def read_spec(config: Mapping[str, Any], source: str) -> ModelSpec:
    """The spec in the content of a `config.json`. `source` begins each error message.

    A setting that the transformer does not implement is refused, because ignoring it would give
    another model.
    """
    given = {
        name: value
        for name, value in config.items()
        if name not in _IRRELEVANT and not name.startswith("_")
    }
    model_type = given.pop("model_type", None)
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f"{source}: model_type={model_type!r} is not supported, only {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    given = {family.aliases.get(name, name): value for name, value in given.items()}
    values = _with_defaults(given, model_type, source)

    rope = _take_rope_settings(values, source)
    query_heads = values["num_attention_heads"]
    values["num_key_value_heads"] = values["num_key_value_heads"] or query_heads
    _check_types(values, source)
    values["head_dim"] = values["head_dim"] or values["hidden_size"] // query_heads
    if query_heads % values["num_key_value_heads"] or values["head_dim"] % 2:
        raise InputError(
            f"{source}: num_key_value_heads must divide num_attention_heads, "
            "and head_dim must be even."
        )

    scaling = read_scaling(rope, values["max_position_embeddings"], f"{source}: rope_scaling")
    if scaling.rope_type == "yarn":
        # Qwen's users add YaRN to a config, and leave its `max_position_embeddings` as it was.
        stretched = int(scaling.factor * scaling.original_max_position_embeddings)
        values["max_position_embeddings"] = max(values["max_position_embeddings"], stretched)
    if scaling.rope_type == "longrope":
        values["max_position_embeddings"] = int(scaling.original_max_position_embeddings)
    _take_layers_without_rope(values, source)
    _take_layer_types(values, family, source)
    _take_delta_net(values, source)
    _take_experts(values, source)
    _take_global_heads(values, source)
    return ModelSpec(model_type=model_type, rope_scaling=scaling, **values)


def _with_defaults(given: dict[str, Any], model_type: str, source: str) -> dict[str, Any]:
    """Every setting that the family can vary, with its given value or else its default."""
    family = FAMILIES[model_type]
    common = {name: value for name, value in _FIXED.items() if name not in family.settings}
    fixed = {**common, **family.fixed}
    for name, supported in fixed.items():
        value = given.get(name)
        if value not in (None, supported):
            raise InputError(f"{source}: {name}={value!r} is not supported, only {supported!r}.")

    defaults = {**_COMMON, **family.settings}
    known = defaults.keys() | fixed.keys()
    unknown = sorted(name for name in given.keys() - known if given[name] is not None)
    if unknown:
        raise InputError(
            f"{source}: unknown architecture setting {', '.join(unknown)} for {model_type}."
        )

    values = {name: given.get(name, default) for name, default in defaults.items()}
    missing = [name for name in _REQUIRED if values[name] is None]
    if missing:
        raise InputError(f"{source} lacks {', '.join(missing)}.")
    return values


def _take_rope_settings(values: dict[str, Any], source: str) -> dict[str, Any]:
    """Remove the settings of RoPE's scaling from `values`, and return them.

    Transformers 4 writes them as `rope_scaling`. Transformers 5 writes `rope_parameters`, which
    holds the thetas too: those go into `values`, under their names in transformers 4.
    """

    def as_dict(value: Any) -> dict[str, Any]:
        if value and not isinstance(value, dict):
            raise InputError(f"{source}: RoPE settings must be an object, not {value!r}.")
        return dict(value or {})

    rope = as_dict(values.pop("rope_parameters"))
    if "rope_local_base_freq" in values:  # Gemma 3 has settings for each kind of layer.
        local = as_dict(rope.pop(_SLIDING, None))
        values["rope_local_base_freq"] = local.pop("rope_theta", values["rope_local_base_freq"])
        if local not in ({}, {"rope_type": "default"}):
            raise InputError(f"{source}: RoPE scaling of the sliding layers is not supported.")
        rope |= as_dict(rope.pop(_FULL, None))
    scaling = as_dict(values.pop("rope_scaling"))
    if scaling:
        rope.pop("rope_type", None)
        rope |= scaling
    values["rope_theta"] = rope.pop("rope_theta", values["rope_theta"])
    if "partial_rotary_factor" in values and "partial_rotary_factor" in rope:
        values["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    original = values.pop(_ORIGINAL, None)
    if original:  # Phi-3 has this beside the other settings, and older names for LongRoPE.
        rope.pop(_ORIGINAL, None)
        if rope.get("rope_type", rope.get("type")) in ("longrope", "su", "yarn"):
            rope |= {"rope_type": "longrope", _ORIGINAL: original}
    return rope


def _check_types(values: dict[str, Any], source: str) -> None:
    """Check that flags are booleans and numbers are positive, and give each its field's type."""
    not_fields: dict[str, Any] = {"use_sliding_window": bool, "sliding_window_pattern": int | None}
    not_fields["full_attention_interval"] = int | None
    for name, annotation in (ModelSpec.__annotations__ | not_fields).items():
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
        is_valid = type(value) is bool if kind is bool else _is_positive(value, kind)
        if not is_valid:
            raise InputError(f"{source}: {name}={value!r} is not a valid {kind.__name__}.")
        values[name] = kind(value)


def _is_positive(value: Any, kind: type) -> bool:
    """Whether `value` is a number above 0 of the type `kind`. An integer passes as a float."""
    return type(value) in (int, kind) and value > 0


def _take_count(values: dict[str, Any], name: str, source: str, default: int | None = None) -> int:
    """Remove a whole number from `values`. Only one with a `default` may be absent, or be 0."""
    value = values.pop(name, default)
    if type(value) is not int or value < (1 if default is None else 0):
        raise InputError(f"{source}: {name}={value!r} is not a valid int.")
    return value


def _take_layers_without_rope(values: dict[str, Any], source: str) -> None:
    if "no_rope_layers" not in values:
        return
    layers = range(values["num_hidden_layers"])
    interval = _take_count(values, "no_rope_layer_interval", source)
    has_rope = values.pop("no_rope_layers") or [(layer + 1) % interval for layer in layers]
    if not isinstance(has_rope, list) or len(has_rope) < len(layers):
        raise InputError(f"{source}: no_rope_layers must have a 0 or a 1 for each layer.")
    values["layers_without_rope"] = tuple(layer for layer in layers if not has_rope[layer])
    if values["layer_types"] is None:
        values["layer_types"] = [_FULL if has_rope[layer] else _SLIDING for layer in layers]


def _take_layer_types(values: dict[str, Any], family: Family, source: str) -> None:
    """Replace the settings that give the layers' types by the sliding and the linear layers."""
    layers = range(values["num_hidden_layers"])
    other_type = family.other_layer_type
    layer_types = values.pop("layer_types", None)
    pattern = values.pop("sliding_window_pattern", None)
    full_every = values.pop("full_attention_interval", pattern) or family.full_every
    first_sliding = values.pop("max_window_layers", None) or 0
    if family.settings.get("max_window_layers", 0) is None:  # The family does not read it.
        first_sliding = 0
    if not values.pop("use_sliding_window", True):
        values["sliding_window"] = None

    def default_type(layer: int) -> str:
        is_full = layer < first_sliding or (full_every and (layer + 1) % full_every == 0)
        return _FULL if is_full else other_type

    if layer_types is None and type(first_sliding) is int:
        layer_types = [default_type(layer) for layer in layers]
    if (
        not isinstance(layer_types, list)
        or len(layer_types) != len(layers)
        or any(kind not in (_FULL, other_type) for kind in layer_types)
    ):
        raise InputError(f"{source}: layer_types must be {_FULL} or {other_type} for each layer.")
    if "global_head_dim" in values:  # Gemma 4's last layer always sees everything.
        layer_types = [*layer_types[:-1], _FULL]
    others = tuple(layer for layer in layers if layer_types[layer] == other_type)
    if other_type != _SLIDING:
        values["linear_layers"] = others
        if len(others) == len(layers):
            raise InputError(f"{source}: layer_types must have at least one {_FULL}.")
    slides = values.get("sliding_window") or values.get("rope_local_base_freq")
    values["sliding_layers"] = others if slides else ()


def _take_delta_net(values: dict[str, Any], source: str) -> None:
    if "linear_layers" not in values:
        return
    delta_net = DeltaNetSpec(
        key_heads=_take_count(values, "linear_num_key_heads", source),
        value_heads=_take_count(values, "linear_num_value_heads", source),
        key_dim=_take_count(values, "linear_key_head_dim", source),
        value_dim=_take_count(values, "linear_value_head_dim", source),
        conv_width=_take_count(values, "linear_conv_kernel_dim", source),
    )
    if delta_net.value_heads % delta_net.key_heads:
        raise InputError(f"{source}: linear_num_key_heads must divide linear_num_value_heads.")
    values["delta_net"] = delta_net if values["linear_layers"] else None


def _take_experts(values: dict[str, Any], source: str) -> None:
    if "num_experts" not in values:
        return
    if not values.pop("enable_moe_block", True):
        for name in ("num_experts", "num_experts_per_tok", "moe_intermediate_size"):
            del values[name]
        del values["norm_topk_prob"]
        return
    size = _take_count(values, "moe_intermediate_size", source)
    shared_size = _take_count(values, "shared_expert_intermediate_size", source, default=0)
    experts = ExpertsSpec(
        count=_take_count(values, "num_experts", source),
        active=_take_count(values, "num_experts_per_tok", source),
        size=size,
        renormalizes=bool(values.pop("norm_topk_prob")),
        scale=float(values.pop("routed_scaling_factor", 1)),
        groups=_take_count(values, "n_group", source, default=1) or 1,
        active_groups=_take_count(values, "topk_group", source, default=1) or 1,
        shared_size=shared_size or size * _take_count(values, "n_shared_experts", source, 0),
    )
    reachable = experts.count // experts.groups * experts.active_groups
    if experts.count % experts.groups or not experts.active <= reachable <= experts.count:
        raise InputError(f"{source}: a token cannot take {experts.active} of these experts.")
    first = _take_count(values, "first_k_dense_replace", source, default=0)
    step = _take_count(values, "decoder_sparse_step", source, default=1) or 1
    dense = values.pop("mlp_only_layers", None) or []
    layers = range(first, values["num_hidden_layers"])
    values["expert_layers"] = tuple(n for n in layers if n not in dense and (n + 1) % step == 0)
    values["experts"] = experts if values["expert_layers"] else None


def _take_global_heads(values: dict[str, Any], source: str) -> None:
    """Read Gemma 4's settings of the layers without a window, and of its further embeddings."""
    if "global_head_dim" not in values:
        return
    layers = range(values["num_hidden_layers"])
    full_layers = [layer for layer in layers if layer not in values["sliding_layers"]]
    if not values["attention_k_eq_v"]:
        values["num_global_key_value_heads"] = None
    by_layer = values.pop("per_layer_config")
    if by_layer is not None:
        own = next(iter(by_layer.values()), {})
        is_alike = all(settings == own for settings in by_layer.values())
        is_known = own.keys() <= {"head_dim", "num_key_value_heads"}
        if by_layer and not (is_alike and is_known and sorted(map(int, by_layer)) == full_layers):
            raise InputError(
                f"{source}: per_layer_config may only give all {_FULL} layers one head_dim and "
                "one num_key_value_heads."
            )
        values["global_head_dim"] = own.get("head_dim")
        values["num_global_key_value_heads"] = own.get("num_key_value_heads")
    vocab_size = values.pop("vocab_size_per_layer_input")
    if values["hidden_size_per_layer_input"] and vocab_size != values["vocab_size"]:
        raise InputError(f"{source}: vocab_size_per_layer_input must be vocab_size.")
    lenders = layers[: len(layers) - values["num_kv_shared_layers"]]
    if {layer in full_layers for layer in lenders} != {layer in full_layers for layer in layers}:
        raise InputError(f"{source}: num_kv_shared_layers leaves a kind of layer with no keys.")
