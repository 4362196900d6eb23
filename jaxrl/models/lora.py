"""A LoRA adapter's settings, and its files in PEFT's format."""

from typing import Any

from jaxrl.config.schema import ModelConfig
from jaxrl.errors import InputError, suggest
from jaxrl.models.hf.load import TensorFiles
from jaxrl.models.hf.safetensors_file import list_tensors
from jaxrl.models.layers import Lora
from jaxrl.models.network import Network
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
    known = ModelConfig().lora_targets
    for name in config.lora_targets or [""]:  # No target at all is refused too.
        if name not in known:
            raise InputError(
                f"model.lora_targets must be some of {', '.join(known)}, "
                f"not {name!r}.{suggest(name, known)}"
            )
    targets = tuple(sorted(set(config.lora_targets)))
    return Lora(rank=config.lora_rank, alpha=config.lora_alpha, targets=targets)


def peft_config(lora: Lora, base: str | None) -> dict[str, Any]:
    """The content of `CONFIG_FILE`, for an adapter of the model named `base`."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": list(lora.targets),
    }


def adapter_tensors(folder: Location, model: Network) -> TensorFiles:
    """The tensors of the PEFT adapter in `folder`, which must match the model's LoRA settings."""
    assert model.lora is not None
    file = folder / CONFIG_FILE
    stored = read_json(file)
    if not stored:
        raise InputError(f"model.lora_path: {folder} has no {CONFIG_FILE}.")
    if stored.get("peft_type") != "LORA" or any(stored.get(name) for name in _VARIANTS):
        raise InputError(f"{file}: only plain LoRA is supported, without {', '.join(_VARIANTS)}.")
    init = stored.get("init_lora_weights", True)
    if init not in (True, False, "gaussian"):
        raise InputError(f"{file}: only plain LoRA is supported; {init} also changes the base.")
    expected = peft_config(model.lora, base=None)
    for key, setting in (("r", "lora_rank"), ("lora_alpha", "lora_alpha")):
        if stored.get(key) != expected[key]:
            raise InputError(f"{file} has {key}={stored.get(key)}; set model.{setting} to that.")

    tensors = list_tensors(folder / WEIGHTS_FILE)
    named = ((tensor.name.removeprefix(NAME_PREFIX), tensor) for tensor in tensors)
    shapes = {name: model.param_specs[name].shape for name in model.adapter}
    try:
        return TensorFiles(folder, named, shapes)
    except InputError as error:
        raise InputError(f"{error} Does model.lora_targets match the adapter?") from error
