"""A model's architecture as data, read from a `config.json` that transformers 4 or 5 wrote."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from jaxrl.errors import InputError
from jaxrl.models.families import FAMILIES, Family
from jaxrl.models.rope import RopeScaling, read_scaling

# Settings that do not change what the model computes. Dropout is never applied.
_IRRELEVANT = {
    # Who wrote the file, and how transformers runs the model.
    *("architectures", "transformers_version", "transformers.js_config", "is_llama_config"),
    *("unsloth_fixed", "unsloth_version", "dtype", "torch_dtype", "use_bfloat16", "torchscript"),
    *("attn_implementation", "cache_implementation", "use_cache", "gradient_checkpointing"),
    *("chunk_size_feed_forward", "pretraining_tp", "sliding_window_size", "attention_dropout"),
    *("output_attentions", "output_hidden_states", "return_dict", "tf_legacy_loss"),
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


@dataclass(frozen=True)
class ModelSpec:
    """The sizes and options that define a model's architecture, named as in transformers."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    initializer_range: float
    tie_word_embeddings: bool
    rope_theta: float
    rope_scaling: RopeScaling
    sliding_layers: tuple[int, ...]
    """The numbers of the layers that have a sliding window."""
    sliding_window: int | None = None
    rope_local_base_freq: float | None = None
    """The sliding layers' own theta, which is never scaled."""
    attention_bias: bool = False
    mlp_bias: bool = False
    query_pre_attn_scalar: float | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def split_kv_heads(self, tensor: int) -> int:
        """The number of key-value heads, after they are repeated to divide by the tensor axis."""
        return math.lcm(self.num_key_value_heads, tensor)

    def check_tensor_axis(self, setting: str, size: int) -> None:
        """Refuse a tensor axis that would split a query head. `setting` is named in the error."""
        if self.num_attention_heads % size:
            raise InputError(
                f"{setting}={size} does not divide the model's "
                f"num_attention_heads={self.num_attention_heads}."
            )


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
    sliding_layers = _take_sliding_layers(values, FAMILIES[model_type], source)
    return ModelSpec(
        model_type=model_type, rope_scaling=scaling, sliding_layers=sliding_layers, **values
    )


def _with_defaults(given: dict[str, Any], model_type: str, source: str) -> dict[str, Any]:
    """Every setting that the family can vary, with its given value or else its default."""
    family = FAMILIES[model_type]
    fixed = {**_FIXED, **family.fixed}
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
    return rope


def _check_types(values: dict[str, Any], source: str) -> None:
    """Check that flags are booleans and numbers are positive, and give each its field's type."""
    not_fields: dict[str, Any] = {"use_sliding_window": bool, "sliding_window_pattern": int | None}
    for name, annotation in (ModelSpec.__annotations__ | not_fields).items():
        if name not in values:
            continue
        value = values[name]
        allowed_types = get_args(annotation) or (annotation,)
        may_be_none = type(None) in allowed_types or name == "head_dim"
        if value is None and may_be_none:
            continue
        kind = allowed_types[0]
        is_valid = type(value) is bool if kind is bool else _is_positive(value, kind)
        if not is_valid:
            raise InputError(f"{source}: {name}={value!r} is not a valid {kind.__name__}.")
        values[name] = kind(value)


def _is_positive(value: Any, kind: type) -> bool:
    """Whether `value` is a number above 0 of the type `kind`. An integer passes as a float."""
    return type(value) in (int, kind) and value > 0


def _take_sliding_layers(values: dict[str, Any], family: Family, source: str) -> tuple[int, ...]:
    """Remove the settings that say which layers slide from `values`, and return those layers."""
    layers = range(values["num_hidden_layers"])
    layer_types = values.pop("layer_types", None)
    full_every = values.pop("sliding_window_pattern", None) or family.full_every
    first_sliding = values.pop("max_window_layers", None) or 0
    if not values.pop("use_sliding_window", True):
        values["sliding_window"] = None

    def default_type(layer: int) -> str:
        is_full = layer < first_sliding or (full_every and (layer + 1) % full_every == 0)
        return _FULL if is_full else _SLIDING

    if layer_types is None and type(first_sliding) is int:
        layer_types = [default_type(layer) for layer in layers]
    if (
        not isinstance(layer_types, list)
        or len(layer_types) != len(layers)
        or any(kind not in (_FULL, _SLIDING) for kind in layer_types)
    ):
        raise InputError(f"{source}: layer_types must be {_FULL} or {_SLIDING} for each layer.")
    if not (values.get("sliding_window") or values.get("rope_local_base_freq")):
        return ()
    return tuple(layer for layer in layers if layer_types[layer] == _SLIDING)
