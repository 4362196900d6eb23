"""Every family loads from the files that people have, and is exported to files like them."""

import gc
import json
import shutil
import tracemalloc

import numpy as np
import pytest

import jaxrl
from jaxrl.checkpoint.state import model_differences
from jaxrl.cli import main
from jaxrl.errors import InputError
from jaxrl.models.hf.hub import find_folder
from jaxrl.models.hf.safetensors_file import Tensor
from jaxrl.storage.paths import locate
from tests import helpers, hub_stand_in
from tests.models import saved, tiny
from tests.models.saved import open_model, slow_but, tensors_in

ODD = np.float16([[0.1, np.nan]])
"""Any conversion would change its bytes."""
# What published files have, and transformers does not save.
UNUSED = {
    "qwen3_next": ["mtp.layers.0.mlp.experts.0.up_proj.weight"],
    "glm4_moe": ["model.layers.2.eh_proj.weight", "model.layers.2.embed_tokens.weight"],
    "wrapped_qwen3_5": ["mtp.fc.weight"],
    "wrapped_qwen3_5_moe": ["mtp.layers.0.mlp.experts.0.up_proj.weight"],
    "wrapped_gemma4": ["model.language_model.layers.3.self_attn.k_proj.weight"],
}
PROCESSOR = "preprocessor_config.json"


def as_published(name, folder):
    """Save a tiny model with the names, the unused tensors and the files of a published one."""
    theirs = saved.in_transformers(name)
    saved.save(theirs, folder, save_original_format="qwen3_5" not in name)
    tensors = tensors_in(folder) | dict.fromkeys(UNUSED.get(name, ()), ODD)
    saved.replace_tensors(folder, tensors)
    if name in saved.WRAPPED:
        (folder / PROCESSOR).write_text("{}")
    return theirs


def assert_loads(model, theirs):
    expected = saved.text_tensors(theirs.state_dict().items())
    for name, param in model.starting_params().items():
        np.testing.assert_array_equal(param, expected[name], err_msg=name)


def contents(folder):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in tensors_in(folder).items()}


@pytest.mark.parametrize("name", slow_but("qwen3_moe", "glm4_moe", *saved.WRAPPED))
def test_either_kind_of_names_loads_and_is_exported_as_it_was(name, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl.models.hf.export.SHARD_BYTES", 20_000)
    theirs = as_published(name, tmp_path / "published")
    saved.save(theirs, tmp_path / "as in memory", save_original_format=False)
    saved.save(theirs, tmp_path / "as saved")
    fingerprints = []
    for source in sorted(tmp_path.iterdir()):
        model = open_model(source)
        assert_loads(model, theirs)
        fingerprints.append(model.fingerprint)
        output = source.with_suffix(".export")
        model.export(model.starting_params(), output)
        assert contents(output) == contents(source)
        assert (output / PROCESSOR).exists() == (source / PROCESSOR).exists()
    assert fingerprints == fingerprints[:1] * 3


@pytest.mark.parametrize("name", slow_but("wrapped_ministral3"))
def test_transformers_gives_an_export_the_same_logprobs(name, tmp_path):
    as_published(name, tmp_path / "start")
    model = open_model(tmp_path / "start")
    params = tiny.noisy_params(model)
    model.export(params, tmp_path / "out")
    assert saved.gap(saved.load(tmp_path / "out"), model, params) < 1e-4


def test_the_names_of_published_gemma_3_and_mistral_3_load(tmp_path):
    theirs = saved.in_transformers("wrapped_mistral")
    saved.save(theirs, tmp_path)
    tensors = {}
    for name, tensor in theirs.state_dict().items():
        name = name.replace("model.language_model.", "language_model.model.").removeprefix("model.")
        tensors[name.replace("lm_head", "language_model.lm_head")] = tensor.numpy()
    saved.replace_tensors(tmp_path, tensors)
    config = json.loads((tmp_path / "config.json").read_text())
    # transformers 5 writes this for Mistral Small, whose embeddings are not tied.
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    model = open_model(tmp_path)
    assert_loads(model, theirs)
    model.export(model.starting_params(), tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path)
    assert not json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("glm4_moe", {"model.layers.3.eh_proj.weight": ODD}, "has tensors.*layers.3.eh_proj"),
        ("glm4_moe", {"model.layers.1.mlp.experts.7.up_proj.weight": None}, "lacks.*7.up_proj"),
        ("glm4_moe", {"model.layers.1.mlp.experts.8.up_proj.weight": ODD}, "has.*8.up_proj"),
        ("glm4_moe", {"model.layers.1.mlp.experts.7.up_proj.weight": ODD}, "7.up_proj.*shape"),
        ("glm4_moe", {"mtp.fc.weight": ODD}, "has tensors.*mtp.fc"),
        ("wrapped_gemma3", {"model.language_model.extra": ODD}, "has.*language_model.extra"),
        ("wrapped_gemma3", {"model.norm.weight": ODD}, "model.norm.weight is in both"),
        ("wrapped_gemma3", {"model.norm.qweight": np.int32([1])}, "I32. A quantised"),
    ],
)
def test_any_other_tensor_is_refused(tmp_path, name, change, message):
    as_published(name, tmp_path)
    tensors = tensors_in(tmp_path) | change
    saved.replace_tensors(tmp_path, {name: x for name, x in tensors.items() if x is not None})
    with pytest.raises(InputError, match=message):
        open_model(tmp_path).check_files()


def test_experts_in_a_bucket_are_read_once_by_more_devices_than_experts(tmp_path, storage):
    theirs = tiny.in_transformers("qwen3_moe", num_experts=3)
    saved.save(theirs, tmp_path)
    for file in tmp_path.iterdir():
        storage.put(f"model/{file.name}", file.read_bytes())
    model = open_model("gs://bucket/model", devices=8)
    assert model.fingerprint == open_model(tmp_path).fingerprint
    storage.sent.clear()
    assert_loads(model, theirs)
    assert sum(storage.sent.values()) == sum(x.nbytes for x in tensors_in(tmp_path).values())


@pytest.mark.parametrize("devices", [1, 4])
def test_a_parameter_is_read_in_pieces(tmp_path, monkeypatch, devices):
    theirs = as_published("qwen3_moe", tmp_path)
    model = open_model(tmp_path, devices)
    fingerprint = open_model(tmp_path).fingerprint
    sizes = []
    read = Tensor.read

    def counting_read(tensor, start, stop):
        sizes.append(stop - start)
        return read(tensor, start, stop)

    monkeypatch.setattr(Tensor, "read", counting_read)
    monkeypatch.setattr("jaxrl.models.hf.load.PIECE_SIZE", 29)  # less than a row
    assert_loads(model, theirs)
    assert max(sizes) == 29
    assert sum(sizes) == model.network.size
    assert model.fingerprint == fingerprint


def test_an_export_leaves_no_copy_of_the_parameters_on_the_host(tmp_path):
    settings = tiny.save_config("llama2", tmp_path / "start", intermediate_size=2**14)
    model = helpers.model(helpers.config(**settings), devices=2)
    params = model.starting_params()
    tracemalloc.start()  # It counts NumPy's arrays, and not the devices'.
    try:
        model.export(params, tmp_path / "out")
        gc.collect()
        kept_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept_bytes < model.network.size < peak_bytes


def test_the_hubs_index_says_whether_a_wrappers_embeddings_are_tied(hub, tmp_path):
    theirs = as_published("wrapped_ministral3", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["tie_word_embeddings"] != config["text_config"]["tie_word_embeddings"]
    hub.push("lab/tiny", hub_stand_in.files_in(tmp_path))
    model = open_model("lab/tiny")
    assert not list(hub.cache.glob("*/snapshots/*/*.safetensors"))
    assert model.spec.tie_word_embeddings
    assert_loads(model, theirs)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"quantization_config": {"quant_method": "gptq"}}, "quantised.*gptq"),
        ("config.json", {"logit_scale": 2}, "unknown architecture setting logit_scale"),
        ("hf_quant_config.json", {}, "quantised.*hf_quant_config.json"),
    ],
)
def test_a_refusal_comes_before_any_weights_are_downloaded(hub, file, content, message):
    files = hub_stand_in.files_in(locate("example:reverse"))
    files[file] = json.dumps(json.loads(files.get(file, "{}")) | content).encode()
    hub.push("lab/tiny", files | {"model.safetensors": b"weights"})
    with pytest.raises(InputError, match=message):
        open_model("lab/tiny").check_files()
    assert not list(hub.cache.rglob("*.safetensors"))


def test_gguf_is_refused_by_name(tmp_path, hub):
    (tmp_path / "model.gguf").touch()
    for path in (tmp_path, tmp_path / "model.gguf", "lab/tiny-GGUF"):
        with pytest.raises(InputError, match=r"quantised \(GGUF\)"):
            find_folder(str(path), with_weights=True)


def test_an_export_downloads_only_the_files_with_untouched_tensors(hub, tmp_path):
    as_published("qwen3_next", tmp_path / "start")
    hub.push("lab/tiny", hub_stand_in.files_in(tmp_path / "start"))
    params = open_model(tmp_path / "start").starting_params()
    open_model("lab/tiny").export(params, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "start")
    assert len(list(hub.cache.glob("*/snapshots/*/*.safetensors"))) == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [("glm4_moe", {"e_score_correction_bias", "weight"}), ("qwen3_5", {"A_log", "dt_bias"})],
)
def test_what_computes_in_float32_is_exported_so(tmp_path, name, expected):
    model = helpers.model(helpers.config(**tiny.save_config(name, tmp_path / "start")))
    model.export(tiny.noisy_params(model), tmp_path / "out", dtype="bfloat16")
    tensors = tensors_in(tmp_path / "out")
    kept = [name for name, x in tensors.items() if x.dtype == np.float32]
    assert len(kept) == 2
    assert {name.rpartition(".")[2] for name in kept} == expected
    assert any(".experts.7." in name for name in tensors) == (name == "glm4_moe")
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in tensors.values())


@pytest.mark.parametrize("name", slow_but("wrapped_mistral", among=saved.WRAPPED))
def test_a_wrapper_with_random_weights_is_exported_as_its_text_model(name, tmp_path):
    start = tmp_path / "start"
    as_published(name, start)
    config = json.loads((start / "config.json").read_text())
    config["text_config"]["eos_token_id"] = 5
    (start / "config.json").write_text(json.dumps(config | {"eos_token_id": [6]}))
    (start / "chat_template.json").write_text('{"chat_template": "7{{ messages[0].content }}"}')
    model = open_model(start, model__random_weights=True)
    assert model.tokenizer.stop_ids == (2, 5, 6)
    assert model.tokenizer.render("1") == "71"
    params = tiny.noisy_params(model)
    with pytest.warns(UserWarning, match="for text alone"):
        model.export(params, tmp_path / "out")
    theirs = saved.load(tmp_path / "out")
    assert theirs.config.architectures == [type(theirs).__name__]
    assert saved.gap(theirs, model, params) < 1e-4
    assert open_model(tmp_path / "out").tokenizer.fingerprint == model.tokenizer.fingerprint


@pytest.mark.usefixtures("shared_programs", "inline_rewards")
@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_that_started_from_a_run_exports_the_first_ones_towers(train, tmp_path, rank):
    as_published("wrapped_gemma3", tmp_path / "start")
    settings = saved.settings_for(tmp_path / "start") | {"run__max_steps": 1}
    first = train("first", **settings)
    second = train("second", **settings | {"model__path": first.path, "model__lora_rank": rank})
    assert main.run(["export", f"--workdir={second.path}", f"--output={tmp_path}/out"]) == 0
    before, after = contents(tmp_path / "start"), contents(tmp_path / "out")
    assert after.keys() == before.keys()
    for name in before:
        assert (after[name] != before[name]) == ("language_model" in name), name
    model = open_model(second.path)
    assert saved.gap(saved.load(tmp_path / "out"), model, model.starting_params()) < 1e-4


PICTURE = {"type": "image_url", "image_url": {"url": "a.png"}}


@pytest.mark.usefixtures("inline_rewards")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "a.png"}, "has image, but a multimodal"),
        ({"prompt": [{"role": "user", "content": [PICTURE]}]}, "part of type 'image_url'"),
        ({"prompt": [{"role": "user", "content": "1=", "images": ["a.png"]}]}, "message's images"),
    ],
)
def test_a_multimodal_model_refuses_a_row_with_an_image(fake_train, tmp_path, change, message):
    start = tmp_path / "start"
    as_published("wrapped_gemma3", start)
    (start / "chat_template.jinja").write_text("{{ messages[0].content }}")
    row = {"prompt": "1=", "answer": "1", "image": None, "objects": ["a cup"]}
    data = helpers.write_rows(tmp_path / "rows.jsonl", [row, row | change])
    with pytest.raises(InputError, match=rf"rows\.jsonl:2.*{message}"):
        fake_train(model__path=start, data__train=data)


def test_encode_refuses_an_image(tmp_path):
    settings = tiny.save_config("gemma3", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("1")
    model = helpers.model(helpers.config(**settings))
    with pytest.raises(InputError, match="part of type 'image_url'"):
        model.encode([{"role": "user", "content": [PICTURE]}])


@pytest.mark.usefixtures("inline_rewards")
def test_a_run_that_had_long_rope_keeps_it_as_a_starting_model(fake_train, tmp_path):
    run = fake_train(**tiny.save_config("phi3", tmp_path / "phi"), model__long_rope=True)
    assert jaxrl.load_model(run.path).spec.rope_scaling.is_long


def test_long_rope_is_transformers_past_the_original_context_and_stays_in_an_export(tmp_path):
    theirs = tiny.in_transformers("phi3", original_max_position_embeddings=8)
    saved.save(theirs, tmp_path / "start")
    model = open_model(tmp_path / "start", model__long_rope=True)
    assert len(saved.TOKENS) > 8
    assert saved.gap(theirs, model, model.starting_params()) < 1e-4
    model.export(model.starting_params(), tmp_path / "out")
    short = saved.their_logprobs(saved.load(tmp_path / "out"), saved.TOKENS[:6])
    assert (short - saved.their_logprobs(theirs)[:6]).abs().max() < 1e-4
    differences = model_differences(model.fingerprint, open_model(tmp_path / "start").fingerprint)
    assert any("model.long_rope" in line for line in differences)


@pytest.mark.parametrize("written_by", [5, pytest.param(4, marks=pytest.mark.slow)])
def test_a_qwen_with_long_rope_exports_the_yarn_that_it_ran_with(tmp_path, written_by):
    unscaled = tiny.in_transformers("qwen3", max_position_embeddings=40960)
    saved.save(unscaled, tmp_path / "start")
    if written_by == 4:
        file = tmp_path / "start" / "config.json"
        config = json.loads(file.read_text())
        theta = config.pop("rope_parameters")["rope_theta"]
        file.write_text(json.dumps(config | {"rope_theta": theta, "rope_scaling": None}))
    model = open_model(tmp_path / "start", model__long_rope=True)
    params = model.starting_params()
    model.export(params, tmp_path / "out")
    assert saved.gap(saved.load(tmp_path / "out"), model, params) < 1e-4
    assert saved.gap(unscaled, model, params) > 1e-2
    assert open_model(tmp_path / "out", model__long_rope=True).spec == model.spec


@pytest.mark.usefixtures("inline_rewards")
@pytest.mark.parametrize("new_tokens", [255, 256])
def test_an_error_about_the_context_names_long_rope(fake_train, tmp_path, new_tokens):
    settings = tiny.save_config("phi3", tmp_path / "start")
    with pytest.raises(InputError, match=r"set model\.long_rope"):
        fake_train(rollout__max_new_tokens=new_tokens, **settings)


def test_a_dense_export_needs_no_starting_weights(tmp_path):
    as_published("qwen3", tmp_path / "start")
    model = open_model(tmp_path / "start")
    params = model.starting_params()
    shutil.copytree(tmp_path / "start", tmp_path / "copy")
    for file in tmp_path.glob("start/*.safetensors"):
        file.unlink()
    model.export(params, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "copy")
