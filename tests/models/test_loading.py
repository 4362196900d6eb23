import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxrl.errors import InputError
from jaxrl.storage.paths import locate
from tests import helpers

NORM = "model.norm.weight"


def open_model(devices=1, **settings):
    return helpers.model(helpers.config(**settings), devices)


@pytest.fixture(scope="module")
def tensors():
    weights = open_model().starting_params()
    return {name: np.asarray(w).astype(ml_dtypes.bfloat16) for name, w in weights.items()}


@pytest.fixture
def load(tmp_path):
    def load(tensors, config=None, files=1, **settings):
        folder = shutil.copytree(locate("example:reverse"), tmp_path / f"m{files}")
        stored = json.loads((folder / "config.json").read_text()) | (config or {})
        (folder / "config.json").write_text(json.dumps(stored))
        places = {name: f"model-{i % files}.safetensors" for i, name in enumerate(tensors)}
        for file in set(places.values()):
            part = {name: tensors[name] for name in places if places[name] == file}
            save_file(part, folder / (file if files > 1 else "model.safetensors"))
        if files > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        model = open_model(model__path=folder, model__random_weights=False, **settings)
        model.check_files()  # reads the weights' headers, as a run does before it loads any
        return model

    return load


def test_one_file_or_many_load_as_float32_shards(load, tensors):
    one, many = load(tensors), load(tensors, files=3, devices=8, mesh__tensor=2)
    assert one.fingerprint == many.fingerprint
    weights = many.starting_params()
    for name, tensor in tensors.items():
        assert weights[name].dtype == np.float32
        np.testing.assert_array_equal(weights[name], tensor.astype(np.float32))
    assert weights["lm_head.weight"].addressable_shards[0].data.shape == (7, 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({NORM: None}, f"lacks tensors.*{NORM}"),
        ({"model.extra": np.ones(2, np.float32)}, "has tensors.*model.extra"),
        ({NORM: np.ones(3, np.float32)}, rf"{NORM} has the shape \(3,\)"),
        ({NORM: np.ones(64, np.int8)}, "unsupported type I8"),
    ],
)
def test_an_unmatched_tensor_is_an_error(load, tensors, change, message):
    with pytest.raises(InputError, match=message):
        load({name: t for name, t in (tensors | change).items() if t is not None})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"logit_scale": 2}, "unknown architecture setting logit_scale"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_scaling of type 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "lacks high_freq_factor, low"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1}}, "mscale=1 is not supported"),
        ({"sliding_window": 8}, "unknown architecture setting sliding_window for llama"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "x"]}, "layer_types must be"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"vocab_size": 13}, "The tokenizer has 14 ids"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads="),
        ({"add_cross_attention": True}, "add_cross_attention=True"),
        ({"is_encoder_decoder": True}, "is_encoder_decoder=True"),
        ({"is_causal": False}, "is_causal=False"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"vocab_size": 5}, "tokenizer has 14 ids"),
        ({"tie_word_embeddings": True}, "tied, but lm_head.weight differs"),
    ],
)
def test_an_architecture_that_is_not_implemented_is_an_error(load, tensors, config, message):
    with pytest.raises(InputError, match=message):
        load(tensors, config)


def test_a_folder_without_weights_is_not_silently_random():
    with pytest.raises(InputError, match=r"model\.random_weights"):
        open_model(model__random_weights=False).check_files()


def test_a_model_in_a_bucket_is_the_same_and_each_byte_is_read_once(load, tensors, storage):
    local = load(tensors, files=3)
    for file in Path(local.settings.path).iterdir():
        storage.put(f"model/{file.name}", file.read_bytes())
    remote = open_model(8, model__path="gs://bucket/model/", model__random_weights=False)
    assert remote.fingerprint == local.fingerprint
    storage.sent.clear()
    for name, weight in remote.starting_params().items():
        np.testing.assert_array_equal(weight, tensors[name].astype(np.float32))
    assert sum(storage.sent.values()) == sum(tensor.nbytes for tensor in tensors.values())

    content, _ = storage.objects["model/model-0.safetensors"]
    storage.put("model/model-0.safetensors", content[:-2])
    with pytest.raises(InputError, match=r"Cannot read .*gs://bucket/model/model-0"):
        remote.starting_params()
