"""Folders of tiny models as transformers saves them, multimodal ones too."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxrl.storage.paths import locate
from tests import helpers
from tests.models import tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {"image_size": 8, "patch_size": 4}
QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
QWEN = {"vision_config": QWEN_TOWER | {"out_hidden_size": 32, "num_position_embeddings": 4}}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}
GEMMA4 = {
    "vision_config": GEMMA4_TOWER | {"use_clipped_linears": True},
    "audio_config": TOWER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8},
}
UNIFIED = {
    "vision_config": {
        "patch_size": 2,
        "mm_embed_dim": 8,
        "mm_posemb_size": 4,
        "output_proj_dims": 8,
    },
    "audio_config": {"audio_embed_dim": 8},
}
PIXTRAL = {"vision_config": TOWER | PATCHES | {"model_type": "pixtral", "head_dim": 4}}
# For each: the wrapper's type, the text model in `tiny.MODELS`, and the wrapper's settings.
WRAPPED = {
    "wrapped_qwen3_5": ("qwen3_5", "qwen3_5", QWEN),
    "wrapped_qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe", QWEN),
    "wrapped_gemma3": (
        "gemma3",
        "gemma3",
        {"vision_config": TOWER | PATCHES, "mm_tokens_per_image": 1},
    ),
    "wrapped_gemma4": ("gemma4", "gemma4", GEMMA4),
    "wrapped_gemma4_unified": ("gemma4_unified", "gemma4_unified", UNIFIED),
    "wrapped_mistral": ("mistral3", "mistral", PIXTRAL | {"tie_word_embeddings": False}),
    # This wrapper ties the embeddings by default, though its text model says that it does not.
    "wrapped_ministral3": ("mistral3", "ministral3", PIXTRAL),
}
NAMES = [*tiny.MODELS, *WRAPPED]
TOKENS = [1, *(np.arange(15) * 7 % 11 + 3).tolist()]


def slow_but(*quick, among=NAMES):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in among]


def in_transformers(name):
    if name in tiny.MODELS:
        return tiny.in_transformers(name)
    kind, text_name, settings = WRAPPED[name]
    text = tiny.in_transformers(text_name)
    settings = json.loads(json.dumps(settings))
    config = transformers.AutoConfig.for_model(kind, text_config=text.config, **settings)
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config, attn_implementation="eager")
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.model.language_model.load_state_dict(text.model.state_dict())
    return model.eval()


def save(model, folder, **options):
    """Save a model of transformers' with a tokenizer, and return the settings that open it."""
    model.save_pretrained(folder, max_shard_size="20KB", **options)
    shutil.copy(locate("example:reverse/tokenizer.model"), folder)
    return settings_for(folder)


def settings_for(folder):
    return {"model__path": folder, "model__random_weights": False}


def open_model(folder, devices=1, **settings):
    return helpers.model(helpers.config(**settings_for(folder) | settings), devices)


def load(folder):
    """The model as transformers loads it, which must find all its tensors."""
    is_wrapped = "text_config" in json.loads((folder / "config.json").read_text())
    auto = "AutoModelForImageTextToText" if is_wrapped else "AutoModelForCausalLM"
    model, report = getattr(transformers, auto).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def tensors_in(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def replace_tensors(folder, tensors, files=3):
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    places = {name: f"model-{index % files}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        part = {name: tensors[name] for name in places if places[name] == file}
        save_file(part, folder / file, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def text_tensors(named):
    """Tensors of a model in transformers' memory, by the names that they have in a text model."""
    return {name.replace("language_model.", ""): x.detach().numpy() for name, x in named}


def their_logprobs(model, tokens=TOKENS):
    """Of all next tokens."""
    return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def gap(theirs, model, params):
    """The largest difference between transformers' log-probabilities and the plain reference's."""
    ours, _ = jax.jit(lambda params: tiny.plain_logprobs(model.network, params, TOKENS))(params)
    return np.abs(their_logprobs(theirs).detach().numpy() - ours).max()
