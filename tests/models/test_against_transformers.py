import copy
import json
import shutil

import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.models.hf.config import read_spec
from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sequence import Request
from jaxrl.storage.paths import locate
from tests import helpers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

STRETCHED = {"rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
GEMMA = {"sliding_window": 5, "head_dim": 6, "query_pre_attn_scalar": 11}
MODELS = {
    "llama2": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 6}),
    "qwen2": (
        "qwen2",
        QWEN | {"rope_parameters": STRETCHED | {"rope_type": "yarn", "beta_fast": 2}},
    ),
    "qwen3": ("qwen3", {"head_dim": 6, "tie_word_embeddings": True}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"num_key_value_heads": 1, "sliding_window_pattern": 2}
        | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_local_base_freq": 50.0},
    ),
}
TEXTS = ["12=", "9182736450" * 14]


def save_tiny(name, folder):
    torch.manual_seed(0)
    kind, options = MODELS[name]
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 14}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="20KB")
    shutil.copy(locate("example:reverse/tokenizer.model"), folder)
    return {"model__path": folder, "model__random_weights": False}


@pytest.mark.parametrize("name", MODELS)
def test_a_config_saved_with_all_defaults_is_the_same_model(name):
    kind, options = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(options))
    whole, short = (json.loads(config.to_json_string(use_diff=diff)) for diff in (False, True))
    assert "id2label" in whole.keys() - short.keys()
    assert read_spec(whole, "whole") == read_spec(short, "short")


def load(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def logprobs(model, prompt, tokens):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].numpy()


def largest_errors(theirs, texts, devices=1, **settings):
    """Of the sampler's and of the trainer's log-probabilities."""
    config = helpers.config(**settings)
    model = helpers.model(config, devices)
    trainer = jaxrl.Trainer(model, frozen=True)
    prompts = [model.encode(text) for text in texts]
    sampler = helpers.sampler(config, model, prompts, 3)
    samples = helpers.sample(config, sampler, trainer.params, prompts, 3)
    assert max(len(sample.tokens) for sample in samples) > 5

    sequences = [
        jaxrl.TrainSequence(prompts[x.sample_index // 3], x.tokens.tolist()) for x in samples
    ]
    expected = np.concatenate([logprobs(theirs, x.prompt_tokens, x.tokens) for x in sequences])
    sampled = np.concatenate([sample.fields["sampled_logprobs"] for sample in samples])
    trained = np.concatenate(trainer.forward(sequences))
    return np.abs(sampled - expected).max(), np.abs(trained - expected).max()


def slow_but(*quick):
    return [pytest.param(n, marks=[] if n in quick else pytest.mark.slow) for n in MODELS]


@pytest.mark.parametrize("name", MODELS)
def test_a_family_gives_transformers_logprobs(tmp_path, name):
    settings = save_tiny(name, tmp_path)
    assert max(largest_errors(load(tmp_path), TEXTS, **settings)) < 1e-4


@pytest.mark.parametrize("name", slow_but("llama2", "gemma3"))
def test_a_family_gives_them_on_a_tensor_parallel_mesh(tmp_path, name):
    settings = save_tiny(name, tmp_path) | {"devices": 4, "mesh__tensor": 2}
    assert max(largest_errors(load(tmp_path), TEXTS, **settings)) < 1e-4


@pytest.mark.parametrize("name", slow_but("gemma2"))
def test_a_rebuilt_cache_gives_them_too(tmp_path, name):
    config = helpers.config(rollout__max_new_tokens=40, **save_tiny(name, tmp_path))
    model = helpers.model(config)
    prompt, so_far = [1, *range(3, 13)], {0: np.arange(2) + 3, 1: np.arange(35) % 10 + 3}
    sampler, theirs = helpers.sampler(config, model, [prompt], 2), load(tmp_path)
    sampler.set_params(model.starting_params())
    dispatches = sampler.generate(
        Request(sample_index=i, prompt=prompt, params=rollout_params(config), reply=reply.tolist())
        for i, reply in so_far.items()
    )
    first, second = (output for finished in dispatches for output in finished)
    for output in (first, second):
        read = prompt + so_far[output.sample_index].tolist()
        expected = logprobs(theirs, read, output.tokens.tolist())
        assert np.abs(output.fields["sampled_logprobs"] - expected).max() < 1e-4


def train_and_export(train, output, *flags, **settings):
    """Export after one update, and return the samples that the updated policy then made."""
    run = train(run__max_steps=1, optimizer__learning_rate=0.01, **settings)
    assert main.run(["export", f"--workdir={run.path}", f"--output={output}", *flags]) == 0
    samples = train(run__max_steps=2, **settings).samples[8:]
    assert {version for s in samples for version in s["policy_versions"]} == {1}
    return samples


def largest_gap(model, samples):
    gaps = (logprobs(model, s["prompt_tokens"], s["tokens"]) - s["logprobs"] for s in samples)
    return max(np.abs(gap).max() for gap in gaps)


@pytest.mark.parametrize("name", slow_but("llama3"))
def test_transformers_loads_the_updated_policy_from_an_export(train, tmp_path, monkeypatch, name):
    monkeypatch.setattr("jaxrl.models.hf.export.SHARD_BYTES", 20_000)
    samples = train_and_export(train, tmp_path / "out", **save_tiny(name, tmp_path / "start"))
    assert largest_gap(load(tmp_path / "out"), samples) < 1e-5
    assert largest_gap(load(tmp_path / "start"), samples) > 1e-2
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 2


def test_lora_exports_merged_and_as_an_adapter_that_peft_and_jaxrl_load(train, tmp_path):
    peft = pytest.importorskip("peft")
    settings = save_tiny("qwen2", tmp_path / "start") | {"model__lora_rank": 3}
    samples = train_and_export(train, tmp_path / "adapter", "--adapter", **settings)
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "start"), tmp_path / "adapter")
    assert largest_gap(adapted, samples) < 1e-5
    assert largest_gap(load(tmp_path / "start"), samples) > 1e-2

    shutil.rmtree(tmp_path / "run" / "checkpoints" / "2")
    assert main.run(["export", f"--workdir={tmp_path}/run", f"--output={tmp_path}/merged"]) == 0
    assert largest_gap(load(tmp_path / "merged"), samples) < 1e-5

    adapted.save_pretrained(tmp_path / "by peft")
    settings |= {"model__lora_path": tmp_path / "by peft", "devices": 4, "mesh__tensor": 4}
    assert max(largest_errors(adapted, TEXTS, **settings)) < 1e-4


@pytest.mark.parametrize(
    "folder", sorted(locate("example:shapes").glob("*/*")), ids=lambda f: f.name
)
def test_a_published_config_reads_alike_once_transformers_5_has_rewritten_it(folder, tmp_path):
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(tmp_path)
    old, new = (json.loads((f / "config.json").read_text()) for f in (folder, tmp_path))
    assert "rope_parameters" in new.keys() - old.keys()
    assert read_spec(old, "old") == read_spec(new, "new")


def test_smollm2_gives_transformers_logprobs(smollm2):
    texts = ["Largest of 37, 82, 15? Number only.", "Why is the sky blue? " * 20]
    settings = {"model__path": smollm2, "model__random_weights": False}
    errors = largest_errors(load(smollm2), texts, rollout__max_new_tokens=16, **settings)
    print("largest errors of the sampler and the trainer:", errors)
    assert max(errors) < 1e-3
