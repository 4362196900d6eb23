"""An architecture as data, read from a `config.json` that transformers 4 or 5 wrote."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from jaxrl.errors import InputError
from jaxrl.models.families import FAMILIES, Family
from jaxrl.models.rope import RopeScaling, read_scaling

# Settings that do not change what the network computes. Dropout is never applied.
_IRRELEVANT = {
    "architectures",
    "attention_dropout",
    "attn_implementation",
    "bos_token_id",
    "gradient_checkpointing",
    "max_length",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "cache_implementation",
    "dtype",
    "eos_token_id",
    "is_llama_config",
    "pad_token_id",
    "pretraining_tp",
    "sliding_window_size",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
    "use_cache",
}
_FIXED = {"rope_interleaved": False, "partial_rotary_factor": 1.0}
_REQUIRED = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_COMMON = {
    **dict.fromkeys((*_REQUIRED, "num_key_value_heads", "head_dim")),
    **dict.fromkeys(("rope_parameters", "rope_scaling")),
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class ModelSpec:
    """Names are those of transformers."""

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
        """Key-value heads that do not divide by the tensor axis are repeated until they do."""
        return math.lcm(self.num_key_value_heads, tensor)

    def check_tensor_axis(self, setting: str, size: int) -> None:
        if self.num_attention_heads % size:
            raise InputError(
                f"{setting}={size} does not divide the model's "
                f"num_attention_heads={self.num_attention_heads}."
            )


def read_spec(config: Mapping[str, Any], source: str) -> ModelSpec:
    """Refuse what the decoder does not implement: ignoring it would give another model."""
    given = {k: v for k, v in config.items() if k not in _IRRELEVANT and not k.startswith("_")}
    kind = given.pop("model_type", None)
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(
            f"{source}: model_type={kind!r} is not supported, only {', '.join(FAMILIES)}."
        )
    family = FAMILIES[kind]
    for name, supported in {**_FIXED, **family.fixed}.items():
        if (value := given.pop(name, None)) not in (None, supported):
            raise InputError(f"{source}: {name}={value!r} is not supported, only {supported!r}.")
    values = {**_COMMON, **family.settings}
    if unknown := sorted(k for k, v in given.items() if k not in values and v is not None):
        raise InputError(f"{source}: unknown architecture setting {', '.join(unknown)} for {kind}.")
    values |= {name: value for name, value in given.items() if name in values}
    if missing := [name for name in _REQUIRED if values[name] is None]:
        raise InputError(f"{source} lacks {', '.join(missing)}.")

    rope = _take_thetas(values, source)
    values["num_key_value_heads"] = values["num_key_value_heads"] or values["num_attention_heads"]
    _check_types(values, source)
    values["head_dim"] = (
        values["head_dim"] or values["hidden_size"] // values["num_attention_heads"]
    )
    if values["num_attention_heads"] % values["num_key_value_heads"] or values["head_dim"] % 2:
        raise InputError(
            f"{source}: num_key_value_heads must divide num_attention_heads, "
            "and head_dim must be even."
        )
    scaling = read_scaling(rope, values["max_position_embeddings"], f"{source}: rope_scaling")
    if scaling.rope_type == "yarn":  # Qwen's users add it, and leave the context as it was
        stretched = int(scaling.factor * scaling.original_max_position_embeddings)
        values["max_position_embeddings"] = max(values["max_position_embeddings"], stretched)
    sliding = _take_sliding_layers(values, family, source)
    return ModelSpec(kind, **values, rope_scaling=scaling, sliding_layers=sliding)


def _take_thetas(values: dict[str, Any], source: str) -> dict[str, Any]:
    """Move the thetas out of transformers 5's `rope_parameters`, and return the scaling."""

    def as_dict(value: Any) -> dict[str, Any]:
        if not isinstance(value or {}, dict):
            raise InputError(f"{source}: RoPE settings must be an object, not {value!r}.")
        return dict(value or {})

    rope = as_dict(values.pop("rope_parameters"))
    if "rope_local_base_freq" in values:
        local = as_dict(rope.pop(_SLIDING, None))
        values["rope_local_base_freq"] = local.pop("rope_theta", values["rope_local_base_freq"])
        if local not in ({}, {"rope_type": "default"}):
            raise InputError(f"{source}: RoPE scaling of the sliding layers is not supported.")
        rope |= as_dict(rope.pop(_FULL, None))
    if scaling := as_dict(values.pop("rope_scaling")):
        rope.pop("rope_type", None)
    rope |= scaling
    values["rope_theta"] = rope.pop("rope_theta", values["rope_theta"])
    return rope


def _check_types(values: dict[str, Any], source: str) -> None:
    helpers: dict[str, Any] = {"use_sliding_window": bool, "sliding_window_pattern": int | None}
    for name, annotation in (ModelSpec.__annotations__ | helpers).items():
        value: Any = values.get(name)
        kind, *may_be_none = get_args(annotation) or [annotation]
        if name not in values or (value is None and (may_be_none or name == "head_dim")):
            continue
        if not (type(value) is bool if kind is bool else type(value) in (int, kind) and value > 0):
            raise InputError(f"{source}: {name}={value!r} is not a valid {kind.__name__}.")
        values[name] = kind(value)


def _take_sliding_layers(values: dict[str, Any], family: Family, source: str) -> tuple[int, ...]:
    layers, types = range(values["num_hidden_layers"]), values.pop("layer_types", None)
    every = values.pop("sliding_window_pattern", None) or family.full_every
    first = values.pop("max_window_layers", None) or 0
    if not values.pop("use_sliding_window", True):
        values["sliding_window"] = None
    if types is None and type(first) is int:
        types = [
            _SLIDING if i >= first and (not every or (i + 1) % every) else _FULL for i in layers
        ]
    if (
        not isinstance(types, list)
        or len(types) != len(layers)
        or any(kind not in (_FULL, _SLIDING) for kind in types)
    ):
        raise InputError(f"{source}: layer_types must be {_FULL} or {_SLIDING} for each layer.")
    if not (values.get("sliding_window") or values.get("rope_local_base_freq")):
        return ()
    return tuple(i for i in layers if types[i] == _SLIDING)
