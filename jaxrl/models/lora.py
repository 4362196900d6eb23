"""A LoRA adapter's settings, and its files as PEFT has them."""

from typing import Any

from jaxrl.config.schema import ModelConfig
from jaxrl.errors import InputError, suggest
from jaxrl.models.hf.load import TensorFiles
from jaxrl.models.hf.safetensors_file import list_tensors
from jaxrl.models.layers import Lora
from jaxrl.models.network import Network
from jaxrl.storage.paths import Location, read_json

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
NAME_PREFIX = "base_model.model."
# PEFT's settings that would give the same tensors another meaning.
_VARIANTS = ("use_rslora", "use_dora", "alpha_pattern", "alora_invocation_tokens")


def read_lora(config: ModelConfig) -> Lora | None:
    if not config.lora_rank:
        if config.lora_path:
            raise InputError("model.lora_path needs model.lora_rank, set to the adapter's rank.")
        return None
    known = ModelConfig().lora_targets
    for name in config.lora_targets or [""]:
        if name not in known:
            raise InputError(
                f"model.lora_targets must be some of {', '.join(known)}, "
                f"not {name!r}.{suggest(name, known)}"
            )
    return Lora(config.lora_rank, config.lora_alpha, tuple(sorted(set(config.lora_targets))))


def peft_config(lora: Lora, base: str | None) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": list(lora.targets),
    }


def adapter_tensors(folder: Location, model: Network) -> TensorFiles:
    assert model.lora is not None
    file, ours = folder / CONFIG_FILE, peft_config(model.lora, None)
    if not (stored := read_json(file)):
        raise InputError(f"model.lora_path: {folder} has no {CONFIG_FILE}.")
    if stored.get("peft_type") != "LORA" or any(stored.get(name) for name in _VARIANTS):
        raise InputError(f"{file}: only plain LoRA is supported, without {', '.join(_VARIANTS)}.")
    if (start := stored.get("init_lora_weights", True)) not in (True, False, "gaussian"):
        raise InputError(f"{file}: only plain LoRA is supported; {start} also changes the base.")
    for theirs, setting in (("r", "lora_rank"), ("lora_alpha", "lora_alpha")):
        if stored.get(theirs) != ours[theirs]:
            raise InputError(
                f"{file} has {theirs}={stored.get(theirs)}; set model.{setting} to that."
            )
    named = ((t.name.removeprefix(NAME_PREFIX), t) for t in list_tensors(folder / WEIGHTS_FILE))
    try:
        return TensorFiles(folder, named, {n: model.param_specs[n].shape for n in model.adapter})
    except InputError as error:
        raise InputError(f"{error} Does model.lora_targets match the adapter?") from error
