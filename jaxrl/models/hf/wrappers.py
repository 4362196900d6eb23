"""The config of a multimodal checkpoint, which wraps that of a text model."""

from collections.abc import Mapping
from typing import Any

from jaxrl.errors import InputError
from jaxrl.models.families import WRAPPERS
from jaxrl.models.hf.settings import refuse_unknown, relevant_settings
from jaxrl.models.spec import ModelSpec

_TIED = "tie_word_embeddings"
_COMMON = ("text_config", "vision_config", "audio_config", _TIED)
_TOKEN_SUFFIXES = ("_token_id", "_token_index")


def text_settings(given: Mapping[str, Any], wrapper_type: str, source: str) -> dict[str, Any]:
    """The text model's relevant settings and its `model_type`, from those of its wrapper."""
    wrapper = WRAPPERS[wrapper_type]
    if not isinstance(given.get("text_config"), dict):
        raise InputError(f"{source} lacks text_config, which a {wrapper_type} model needs.")
    text = relevant_settings(given["text_config"], source)
    unknown = [
        name
        for name, value in given.items()
        if name not in (*_COMMON, *wrapper.settings)
        and not name.endswith(_TOKEN_SUFFIXES)
        and value not in (None, text.get(name))  # Some trainers repeat `hidden_size` out here.
    ]
    refuse_unknown(unknown, wrapper_type, source)
    families = list(wrapper.text_models)
    if text.setdefault("model_type", families[0]) not in families:
        raise InputError(
            f"{source}: text_config has model_type={text['model_type']!r}, and in a {wrapper_type} "
            f"model only {' or '.join(families)} is supported."
        )
    if given.get(_TIED) is not None:
        text.setdefault(_TIED, given[_TIED])
    return text


def is_tying_unclear(config: Mapping[str, Any], spec: ModelSpec) -> bool:
    """Whether a wrapper and its text model may disagree on tied embeddings.

    transformers writes its default into the wrapper, as "tied" for the untied Mistral Small. So
    only the weights' files can tell: they have an output head, or they have none.
    """
    inner = config["text_config"].get(_TIED, spec.family.settings.get(_TIED, False))
    return config.get(_TIED) not in (None, inner)


def as_text_config(config: Mapping[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """The config of the text model by itself. It stops at the same tokens."""
    assert spec.wrapper_type is not None
    text = dict(config["text_config"])
    stop_ids: set[Any] = set()
    for listed in (config.get("eos_token_id"), text.get("eos_token_id")):
        stop_ids.update(listed if isinstance(listed, list) else [listed])
    if stop_ids := stop_ids - {None}:
        text["eos_token_id"] = sorted(stop_ids)
    architecture = WRAPPERS[spec.wrapper_type].text_models[spec.model_type]
    return text | {"model_type": spec.model_type, "architectures": [architecture]}
