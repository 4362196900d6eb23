"""Published configs read as transformers reads them, and a bad one is refused by name."""

import json

import numpy as np
import pytest

from jaxrl.errors import InputError
from jaxrl.models.hf.config import read_spec
from jaxrl.models.network import Network
from jaxrl.storage.paths import locate
from tests.models import published, tiny

SHAPES = locate("example:shapes")
SHIPPED = {
    str(folder.relative_to(SHAPES)): json.loads((folder / "config.json").read_text())
    for folder in sorted(SHAPES.glob("*/*"))
}
CONFIGS = SHIPPED | published.CONFIGS


def in_transformers(config):
    transformers = pytest.importorskip("transformers")
    options = json.loads(json.dumps(config))
    return transformers.AutoConfig.for_model(options.pop("model_type"), **options)


def tiny_config(name, **changes):
    kind, options = tiny.options_of(name, **changes)
    return options | {"model_type": kind}


@pytest.mark.parametrize("name", [*tiny.MODELS, *CONFIGS])
def test_a_config_reads_alike_once_transformers_has_rewritten_it(name):
    config = CONFIGS.get(name) or tiny_config(name)
    theirs = in_transformers(config)
    for use_diff in (False, True):
        rewritten = json.loads(theirs.to_json_string(use_diff=use_diff))
        assert "rope_parameters" in rewritten.get("text_config", rewritten)
        assert read_spec(rewritten, "rewritten") == read_spec(config, "given")


@pytest.mark.parametrize("kind", sorted({kind for kind, _ in tiny.MODELS.values()}))
def test_a_familys_defaults_are_those_of_transformers(kind):
    # RoPE cannot turn half of the head size that GLM's other defaults imply, which is 42.
    given = {"model_type": kind} | ({"head_dim": 128} if kind == "glm4_moe" else {})
    whole = json.loads(in_transformers(given).to_json_string(use_diff=False))
    needed = ["vocab_size", "hidden_size", "intermediate_size"]
    needed += ["num_hidden_layers", "num_attention_heads"]
    least = given | {name: whole[name] for name in needed if name in whole}
    assert read_spec(least, "least") == read_spec(whole, "whole")


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("Qwen/Qwen3-30B-A3B", 30_532_122_624),
        ("Qwen/Qwen3.5-4B", 4_205_751_296),
        ("Qwen/Qwen3.5-35B-A3B", 34_660_610_688),
        ("google/gemma-4-E4B-it", 7_463_013_418),
        ("google/gemma-4-26B-A4B-it", 25_233_141_790),
        ("zai-org/GLM-4.5-Air", 106_852_251_264),
    ],
)
def test_a_shipped_shape_is_the_published_model(name, size):
    """The size is that of the published tensors, without those that are never read."""
    spec = read_spec(SHIPPED[name], "shipped")
    assert spec == read_spec(published.CONFIGS[name], "published")
    assert Network(spec).size == size


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "google/gemma-3-4b-it" else pytest.mark.slow)
        for name in published.CONFIGS
    ],
)
def test_a_published_model_has_the_parameters_that_transformers_gives_it(name):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    config = in_transformers(CONFIGS[name]).get_text_config()
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del theirs["lm_head.weight"]
    ours = Network(read_spec(CONFIGS[name], name)).param_specs
    assert {key: x.shape for key, x in ours.items()} == {key: x.shape for key, x in theirs.items()}


LONG_ROPE = tiny.MODELS["phi3"][1]["rope_parameters"]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 9}, "num_experts_per_tok=9 is more than the 8"),
        ("qwen3_moe", {"num_local_experts": 4}, "num_local_experts=4 contradicts num_experts=8"),
        ("qwen3_moe", {"norm_topk_prob": "false"}, "norm_topk_prob='false'"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers=1"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 8}, "shared_expert_intermediate_size=8"),
        ("glm4_moe", {"n_group": 8}, "n_group must"),
        ("glm4_moe", {"topk_group": 5}, "topk_group must"),
        ("glm4_moe", {"routed_scaling_factor": None}, "routed_scaling_factor=None"),
        ("qwen3_5", {"partial_rotary_factor": 0.2}, "partial_rotary_factor=0.2"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads must divide"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
        ("gemma4", {"per_layer_config": {"x": 1}}, "per_layer_config may only"),
        ("gemma4", {"num_kv_shared_layers": 5}, "num_kv_shared_layers leaves"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("gemma4_moe", {"num_global_key_value_heads": 3}, "must divide num_attention_heads"),
        ("qwen2", {"rope_parameters": tiny.YARN | {"factor": np.nan}}, "factor=nan"),
        ("phi3", {"rope_parameters": LONG_ROPE | {"long_factor": [1]}}, "each have 3 numbers"),
        ("phi3", {"rope_parameters": LONG_ROPE | {"short_factor": [0, 1, 1]}}, "above 0"),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, changes, message):
    with pytest.raises(InputError, match=message):
        read_spec(tiny_config(name, **changes), "config.json")


@pytest.mark.parametrize("name", tiny.MODELS)
def test_no_value_of_a_setting_gives_a_traceback(name):
    config = tiny_config(name)
    refused = 0
    for setting in config:
        for value in (None, "x", -1, 0, 1.5, True, [[]], {"x": []}):
            try:
                read_spec(config | {setting: value}, "config.json")
            except InputError:
                refused += 1
    assert refused > len(config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text_config": None}, "lacks text_config"),
        ({"text_config": {"model_type": "mistral4"}}, "model_type='mistral4'"),
        ({"logit_scale": 2}, "unknown architecture setting logit_scale for mistral3"),
        ({"hidden_size": 8}, "unknown architecture setting hidden_size for mistral3"),
        ({"quantization_config": {"quant_method": "fp8"}}, r"quantised \(.*fp8\)"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "quantised.*MLX"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "quantised.*awq"),
    ],
)
def test_a_bad_wrapper_is_refused_by_name(changes, message):
    config = CONFIGS["mistralai/Mistral-Small-3.1-24B-Instruct-2503"]
    assert read_spec(config | {"hidden_size": 5120}, "with the text model's size").wrapper_type
    with pytest.raises(InputError, match=message):
        read_spec(config | changes, "config.json")


def test_long_rope_gives_yarn_only_to_a_qwen_of_32k_tokens():
    config = CONFIGS["Qwen/Qwen3-8B"]
    assert "model.long_rope" in read_spec(config, "qwen").context_advice
    long = read_spec(config, "qwen", long_rope=True)
    assert long.max_position_embeddings == 131072
    assert not long.context_advice
    for context in (4096, 262144):
        other = config | {"max_position_embeddings": context}
        assert not read_spec(other, "qwen").context_advice
        with pytest.raises(InputError, match="no Qwen with a context of 32k"):
            read_spec(other, "qwen", long_rope=True)


def test_long_rope_chooses_the_factors_and_the_context():
    config = CONFIGS["microsoft/Phi-4-mini-instruct"]
    short, long = (read_spec(config, "phi", long_rope=is_long) for is_long in (False, True))
    assert (short.max_position_embeddings, long.max_position_embeddings) == (4096, 131072)
    ratio = short.rope_scaling.frequencies(1e4, 96) / long.rope_scaling.frequencies(1e4, 96)
    np.testing.assert_allclose(ratio, published.LONG_ROPE["long_factor"])
    assert short.sliding_layers == long.sliding_layers == ()
    with pytest.raises(InputError, match=r"no LongRoPE, so set model\.long_rope to false"):
        read_spec(tiny_config("llama2"), "llama", long_rope=True)
