"""Read the settings that say what each layer is: its kind of mixer, its experts and its heads."""

from typing import Any

from jaxrl.errors import InputError
from jaxrl.models.families import Family
from jaxrl.models.hf.settings import is_positive, take_count
from jaxrl.models.spec import DeltaNetSpec, ExpertsSpec

FULL = "full_attention"
SLIDING = "sliding_attention"


def take_layer_settings(values: dict[str, Any], family: Family, source: str) -> None:
    """Replace these settings in `values` by the fields of `ModelSpec` that they stand for."""
    _take_layers_without_rope(values, source)
    _take_layer_types(values, family, source)
    _take_delta_net(values, source)
    _take_experts(values, source)
    _take_global_heads(values, source)


def _take_layers_without_rope(values: dict[str, Any], source: str) -> None:
    if "no_rope_layers" not in values:
        return
    layers = range(values["num_hidden_layers"])
    interval = take_count(values, "no_rope_layer_interval", source)
    has_rope = values.pop("no_rope_layers") or [(layer + 1) % interval for layer in layers]
    if not isinstance(has_rope, list) or len(has_rope) < len(layers):
        raise InputError(f"{source}: no_rope_layers must have a 0 or a 1 for each layer.")
    values["layers_without_rope"] = tuple(layer for layer in layers if not has_rope[layer])
    if values["layer_types"] is None:
        values["layer_types"] = [FULL if has_rope[layer] else SLIDING for layer in layers]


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
        return FULL if is_full else other_type

    if layer_types is None and type(first_sliding) is int:
        layer_types = [default_type(layer) for layer in layers]
    if (
        not isinstance(layer_types, list)
        or len(layer_types) != len(layers)
        or any(kind not in (FULL, other_type) for kind in layer_types)
    ):
        raise InputError(f"{source}: layer_types must be {FULL} or {other_type} for each layer.")
    if "global_head_dim" in values:  # Gemma 4's last layer always sees everything.
        layer_types = [*layer_types[:-1], FULL]
    others = tuple(layer for layer in layers if layer_types[layer] == other_type)
    if other_type != SLIDING:
        values["linear_layers"] = others
        if len(others) == len(layers):
            raise InputError(f"{source}: layer_types must have at least one {FULL}.")
    slides = values.get("sliding_window") or values.get("rope_local_base_freq")
    values["sliding_layers"] = others if slides else ()


def _take_delta_net(values: dict[str, Any], source: str) -> None:
    if "linear_layers" not in values:
        return
    delta_net = DeltaNetSpec(
        key_heads=take_count(values, "linear_num_key_heads", source),
        value_heads=take_count(values, "linear_num_value_heads", source),
        key_dim=take_count(values, "linear_key_head_dim", source),
        value_dim=take_count(values, "linear_value_head_dim", source),
        conv_width=take_count(values, "linear_conv_kernel_dim", source),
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
    size = take_count(values, "moe_intermediate_size", source)
    shared_size = take_count(values, "shared_expert_intermediate_size", source, default=0)
    experts = ExpertsSpec(
        count=take_count(values, "num_experts", source),
        active=take_count(values, "num_experts_per_tok", source),
        size=size,
        renormalizes=values.pop("norm_topk_prob"),
        scale=values.pop("routed_scaling_factor", 1.0),
        groups=take_count(values, "n_group", source, default=1) or 1,
        active_groups=take_count(values, "topk_group", source, default=1) or 1,
        shared_size=shared_size or size * take_count(values, "n_shared_experts", source, 0),
    )
    group_size, left_over = divmod(experts.count, experts.groups)
    if experts.groups > 1 and (left_over or group_size < 2):
        raise InputError(
            f"{source}: n_group must split the experts into equal groups of 2 or more."
        )
    if experts.active_groups > experts.groups:
        raise InputError(f"{source}: topk_group must be at most n_group.")
    if experts.active > (reachable := group_size * experts.active_groups):
        raise InputError(
            f"{source}: num_experts_per_tok={experts.active} is more than the {reachable} experts "
            "that a token can choose from."
        )
    first = take_count(values, "first_k_dense_replace", source, default=0)
    step = take_count(values, "decoder_sparse_step", source, default=1) or 1
    dense = values.pop("mlp_only_layers", None) or []
    if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
        raise InputError(f"{source}: mlp_only_layers={dense!r} is not a list of layer numbers.")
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
        own = _common_override(by_layer, full_layers, source)
        values["global_head_dim"] = own.get("head_dim")
        values["num_global_key_value_heads"] = own.get("num_key_value_heads")
    vocab_size = values.pop("vocab_size_per_layer_input")
    if values["hidden_size_per_layer_input"] and vocab_size != values["vocab_size"]:
        raise InputError(f"{source}: vocab_size_per_layer_input must be vocab_size.")
    lenders = range(len(layers) - values["num_kv_shared_layers"])
    if {layer in full_layers for layer in lenders} != {layer in full_layers for layer in layers}:
        raise InputError(f"{source}: num_kv_shared_layers leaves a kind of layer with no keys.")


def _common_override(by_layer: Any, full_layers: list[int], source: str) -> dict[str, int]:
    """What `per_layer_config` changes in each layer without a window. Its keys may start with 0."""
    if by_layer == {}:
        return {}
    if isinstance(by_layer, dict) and all(str(key).isdecimal() for key in by_layer):
        own, *others = by_layer.values()
        if (
            sorted(map(int, by_layer)) == full_layers
            and all(other == own for other in others)
            and isinstance(own, dict)
            and own.keys() <= {"head_dim", "num_key_value_heads"}
            and all(is_positive(size, int) for size in own.values())
        ):
            return own
    raise InputError(
        f"{source}: per_layer_config may only give all {FULL} layers one head_dim and "
        "one num_key_value_heads."
    )
