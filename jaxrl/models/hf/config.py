"""Read a model's spec from a `config.json` that transformers 4 or 5 wrote."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxrl.errors import InputError
from jaxrl.models.families import FAMILIES, WRAPPERS, Family
from jaxrl.models.hf.layer_settings import FULL, SLIDING, take_layer_settings
from jaxrl.models.hf.settings import check_types, relevant_settings, with_defaults
from jaxrl.models.hf.wrappers import text_settings
from jaxrl.models.rope import LONG_YARN, RopeScaling, read_scaling
from jaxrl.models.spec import ModelSpec

_ORIGINAL = "original_max_position_embeddings"


def read_spec(config: Mapping[str, Any], source: str, *, long_rope: bool = False) -> ModelSpec:
    """The spec in the content of a `config.json`. `source` begins each error message.

    A setting that the transformer does not implement is refused, because ignoring it would give
    another model.
    """
    given = relevant_settings(config, source)
    model_type = given.pop("model_type", None)
    if not isinstance(model_type, str) or model_type not in FAMILIES.keys() | WRAPPERS.keys():
        supported = ", ".join(sorted([*FAMILIES, *WRAPPERS]))
        raise InputError(f"{source}: model_type={model_type!r} is not supported, only {supported}.")
    wrapper_type = None
    if model_type in WRAPPERS:
        wrapper_type = model_type
        given = text_settings(given, wrapper_type, source)
        model_type = given.pop("model_type")
        source = f"{source}: text_config"
    values = with_defaults(given, model_type, source)

    rope = _take_rope_settings(values, source)
    query_heads = values["num_attention_heads"]
    values["num_key_value_heads"] = values["num_key_value_heads"] or query_heads
    check_types(values, source)
    values["head_dim"] = values["head_dim"] or values["hidden_size"] // query_heads
    scaling = read_scaling(rope, values["max_position_embeddings"], f"{source}: rope_scaling")
    if long_rope:
        scaling = _long_scaling(
            scaling, FAMILIES[model_type], values["max_position_embeddings"], source
        )
    _set_context(values, scaling)
    take_layer_settings(values, FAMILIES[model_type], source)
    spec = ModelSpec(
        model_type=model_type, wrapper_type=wrapper_type, rope_scaling=scaling, **values
    )
    _check_heads(spec, source)
    return spec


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
        local = as_dict(rope.pop(SLIDING, None))
        values["rope_local_base_freq"] = local.pop("rope_theta", values["rope_local_base_freq"])
        if local not in ({}, {"rope_type": "default"}):
            raise InputError(f"{source}: RoPE scaling of the sliding layers is not supported.")
        rope |= as_dict(rope.pop(FULL, None))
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


def _long_scaling(scaling: RopeScaling, family: Family, context: int, source: str) -> RopeScaling:
    """The scaling that `model.long_rope` asks for. An export of such a run has it already."""
    yarn = read_scaling(LONG_YARN, context, source)
    if family.takes_yarn and (scaling.can_add_yarn(context) or scaling == yarn):
        return replace(yarn, is_long=True)
    if scaling.rope_type != "longrope":
        raise InputError(
            f"{source} is no Qwen with a context of 32k tokens and has no LongRoPE, so set "
            "model.long_rope to false."
        )
    return replace(scaling, is_long=True)


def _set_context(values: dict[str, Any], scaling: RopeScaling) -> None:
    """Make `max_position_embeddings` the context that the model has with this scaling."""
    context = values["max_position_embeddings"]
    original = scaling.original_max_position_embeddings
    if scaling.rope_type == "yarn":
        # Qwen's users add YaRN to a config, and leave its `max_position_embeddings` as it was.
        values["max_position_embeddings"] = max(context, int(scaling.factor * original))
    if scaling.rope_type == "longrope":
        if not scaling.is_long:
            values["max_position_embeddings"] = min(context, int(original))
        if (values.get("sliding_window") or 0) >= context:  # Phi's way to say that it has none
            values["sliding_window"] = None


def _check_heads(spec: ModelSpec, source: str) -> None:
    for attention in dict.fromkeys(spec.attentions):
        if attention.heads % attention.kv_heads or attention.head_dim % 2 or not attention.head_dim:
            raise InputError(
                f"{source}: num_key_value_heads must divide num_attention_heads, "
                "and head_dim must be even."
            )
        rope = attention.rope
        if rope is None:
            continue
        if rope.dim % 2 or not 0 < rope.dim <= attention.head_dim:
            raise InputError(
                f"{source}: partial_rotary_factor={spec.partial_rotary_factor} must give an even "
                f"number of a head's {attention.head_dim} dimensions."
            )
        lengths = {len(rope.scaling.short_factor), len(rope.scaling.long_factor)}
        if rope.scaling.rope_type == "longrope" and lengths != {rope.dim // 2}:
            raise InputError(
                f"{source}: short_factor and long_factor must each have {rope.dim // 2} numbers."
            )
