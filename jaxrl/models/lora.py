"""A LoRA adapter's settings, and its files in PEFT's format."""

from collections.abc import Iterator
from typing import Any

from jaxrl.config.schema import ModelConfig
from jaxrl.errors import InputError, suggest
from jaxrl.models.hf.load import TensorFiles
from jaxrl.models.hf.names import module_name, own_name, untouched_prefixes
from jaxrl.models.hf.safetensors_file import Tensor, list_tensors
from jaxrl.models.layers import OTHER_PROJECTIONS, Lora
from jaxrl.models.network import Network
from jaxrl.models.spec import ModelSpec
from jaxrl.storage.paths import Location, read_json

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
NAME_PREFIX = "base_model.model."
# PEFT's settings that would give the same tensors another meaning.
_VARIANTS = ("use_rslora", "use_dora", "alpha_pattern", "alora_invocation_tokens")


def read_lora(config: ModelConfig) -> Lora | None:
    """The adapter that the settings ask for, or None for a full fine-tune."""
    if not config.lora_rank:
        if config.lora_path:
            raise InputError("model.lora_path needs model.lora_rank, set to the adapter's rank.")
        return None
    known = (*ModelConfig().lora_targets, *OTHER_PROJECTIONS)
    for name in config.lora_targets or [""]:  # No target at all is refused too.
        if name not in known:
            raise InputError(
                f"model.lora_targets must be some of {', '.join(known)}, "
                f"not {name!r}.{suggest(name, known)}"
            )
    targets = tuple(sorted(set(config.lora_targets)))
    return Lora(rank=config.lora_rank, alpha=config.lora_alpha, targets=targets)


def peft_name(name: str, spec: ModelSpec) -> str:
    """The name in PEFT's file of one of the adapter's parameters."""
    return NAME_PREFIX + module_name(name, spec)


def peft_config(model: Network, base: str | None) -> dict[str, Any]:
    """The content of `CONFIG_FILE`, for an adapter of the model named `base`."""
    lora = model.lora
    assert lora is not None
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": _target_modules(model),
    }


def _target_modules(model: Network) -> list[str]:
    """Names by which PEFT finds the projections that have an adapter, and no others.

    It would take a short name such as `up_proj` to mean a vision tower's too, or the experts'.
    """
    spec = model.spec
    modules = {name.rsplit(".", 2)[0] for name in model.adapter}
    if spec.wrapper_type or spec.experts:
        return sorted(module_name(module, spec) for module in modules)
    return sorted({module.rpartition(".")[2] for module in modules})


def adapter_tensors(folder: Location, model: Network) -> TensorFiles:
    """The tensors of the PEFT adapter in `folder`, which must match the model's LoRA settings."""
    assert model.lora is not None
    file = folder / CONFIG_FILE
    stored = read_json(file)
    if not stored:
        raise InputError(f"model.lora_path: {folder} has no {CONFIG_FILE}.")
    if stored.get("target_parameters"):
        raise InputError(f"{file} has target_parameters, but experts and routers take no adapter.")
    if stored.get("peft_type") != "LORA" or any(stored.get(name) for name in _VARIANTS):
        raise InputError(f"{file}: only plain LoRA is supported, without {', '.join(_VARIANTS)}.")
    init = stored.get("init_lora_weights", True)
    if init not in (True, False, "gaussian"):
        raise InputError(f"{file}: only plain LoRA is supported; {init} also changes the base.")
    expected = peft_config(model, base=None)
    for key, setting in (("r", "lora_rank"), ("lora_alpha", "lora_alpha")):
        if stored.get(key) != expected[key]:
            raise InputError(f"{file} has {key}={stored.get(key)}; set model.{setting} to that.")

    named = list(_text_tensors(folder / WEIGHTS_FILE, model.spec))
    # In PEFT, `q_proj` does not stand for a delta net's `in_proj_qkv`, which then starts afresh.
    expected_projections = {*model.lora.targets, *(_projection(name) for name, _ in named)}
    shapes = {
        name: model.param_specs[name].shape
        for name in model.adapter
        if _projection(name) in expected_projections or not named
    }
    try:
        return TensorFiles(folder, named, shapes)
    except InputError as error:
        raise InputError(f"{error} Does model.lora_targets match the adapter?") from error


def _text_tensors(file: Location, spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    """The adapter's tensors by their own names, without those on modules that are left alone.

    PEFT often puts some on a vision tower. Training on text leaves them with no effect.
    """
    untouched = untouched_prefixes(spec)
    for tensor in list_tensors(file):
        name = own_name(tensor.name.removeprefix(NAME_PREFIX))
        if not name.startswith(untouched):
            yield name, tensor
        elif not name.endswith(".lora_A.weight") and tensor.whole().any():
            raise InputError(
                f"{file} has trained {tensor.name}, which is no part of the text model. "
                "Merge the adapter into its base with PEFT, and start from that."
            )


def _projection(name: str) -> str:
    return name.rpartition(".lora_")[0].rpartition(".")[2]
