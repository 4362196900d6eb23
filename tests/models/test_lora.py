"""Adapters of every family go to PEFT and come from it."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrl.errors import InputError
from tests import helpers
from tests.models import saved, tiny
from tests.models.saved import open_model, slow_but

peft = pytest.importorskip("peft")

LORA = {"model__lora_rank": 2, "model__lora_alpha": 3}


@pytest.mark.parametrize("name", slow_but("glm4_moe", "wrapped_qwen3_5"))
def test_an_adapter_is_the_same_merged_in_peft_and_loaded_from_peft(name, tmp_path):
    saved.save(saved.in_transformers(name), tmp_path / "start")
    model = open_model(tmp_path / "start", **LORA)
    adapter = model.network.only_trained(tiny.noisy_params(model))
    params = model.frozen_params | adapter
    model.export(params, tmp_path / "merged")
    model.export(params, tmp_path / "adapter", adapter=True)

    adapted = peft.PeftModel.from_pretrained(saved.load(tmp_path / "start"), tmp_path / "adapter")
    assert saved.gap(adapted, model, params) < 1e-4
    merged = saved.their_logprobs(saved.load(tmp_path / "merged"))
    assert (merged - saved.their_logprobs(adapted)).abs().max() < 1e-4
    if "wrapped_qwen3_5" in name:  # Without the wrapper, PEFT must not skip the tensors silently.
        text = saved.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
        with pytest.raises(ValueError, match="not found in the base model"):
            peft.PeftModel.from_pretrained(text, tmp_path / "adapter")

    adapted.save_pretrained(tmp_path / "by peft")
    ours, theirs = (tmp_path / x / "adapter_model.safetensors" for x in ("adapter", "by peft"))
    assert load_file(ours).keys() == load_file(theirs).keys()
    again = open_model(tmp_path / "start", model__lora_path=tmp_path / "by peft", **LORA)
    for key, param in again.load_params(again.network.adapter).items():
        np.testing.assert_array_equal(param, adapter[key])


def with_peft(name, folder, targets):
    """A model of PEFT's, with an adapter that is trained wherever text reaches it."""
    base = saved.in_transformers(name)
    saved.save(base, folder / "start")
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets))
    for key, param in adapted.named_parameters():
        if "lora_B" in key and "vision" not in key:
            param.data.normal_(0, 0.2)
    adapted.save_pretrained(folder / "adapter")
    return adapted, LORA | {"model__lora_path": folder / "adapter", "model__lora_targets": targets}


@pytest.mark.parametrize("name", ["qwen3_5", "wrapped_gemma3"])
def test_an_adapter_loads_that_peft_gave_fewer_or_more_modules(name, tmp_path):
    adapted, settings = with_peft(name, tmp_path, ["q_proj", "v_proj"])
    model = open_model(tmp_path / "start", **settings)
    assert saved.gap(adapted, model, model.starting_params()) < 1e-4


def test_an_adapter_that_has_trained_a_vision_tower_is_refused(tmp_path):
    adapted, settings = with_peft("wrapped_gemma3", tmp_path, ["q_proj"])
    for param in adapted.parameters():
        param.data.fill_(1)
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match=r"has trained .*vision_tower"):
        open_model(tmp_path / "start", **settings).check_files()


def test_an_adapter_on_experts_is_refused(tmp_path):
    _, settings = with_peft("glm4_moe", tmp_path, ["down_proj"])
    with pytest.raises(InputError, match="experts and routers take no adapter"):
        open_model(tmp_path / "start", **settings).check_files()


def adapted_projections(name, folder, targets, **changes):
    settings = tiny.save_config(name, folder, **changes) | LORA
    if targets:
        settings["model__lora_targets"] = targets
    return {key.split(".")[-3] for key in helpers.model(helpers.config(**settings)).network.adapter}


@pytest.mark.parametrize(
    ("name", "targets", "expected"),
    [
        ("phi3", ["v_proj", "up_proj"], {"qkv_proj", "gate_up_proj"}),
        ("phi3", ["qkv_proj"], {"qkv_proj"}),
        ("qwen3_5", ["o_proj"], {"o_proj", "out_proj", "in_proj_z"}),
        ("qwen3_next", ["in_proj_ba", "out_proj"], {"in_proj_ba", "out_proj"}),
    ],
)
def test_a_target_is_a_projections_own_name_or_that_of_a_part(tmp_path, name, targets, expected):
    assert adapted_projections(name, tmp_path, targets) == expected


def test_a_target_that_matches_nothing_is_refused_unless_it_is_a_default(tmp_path):
    found = adapted_projections("qwen3_moe", tmp_path, None, mlp_only_layers=[])
    assert found == {"q_proj", "k_proj", "v_proj", "o_proj"}
    with pytest.raises(InputError, match="has no up_proj that takes an adapter"):
        adapted_projections("qwen3_moe", tmp_path, ["q_proj", "up_proj"], mlp_only_layers=[])
    with pytest.raises(InputError, match="has no qkv_proj"):
        adapted_projections("llama2", tmp_path, ["qkv_proj"])
