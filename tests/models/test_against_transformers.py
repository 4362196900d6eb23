"""From a model's files through the sampler and the trainer to its export, against transformers."""

import shutil

import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sequence import Request
from tests import helpers
from tests.models import saved
from tests.models.saved import load, slow_but

TEXTS = ["12=", "9182736450" * 14]
PLAIN = ["llama2", "llama3", "mistral", "qwen2", "qwen3", "gemma2", "gemma3"]
"""The families with Llama's projections. tests/sampler and tests/trainer go through all others."""
MIXED = ["phi3", "glm4_moe", "wrapped_qwen3_5_moe", "wrapped_gemma4"]
"""Together they have each other kind of projection and of file."""


def save_tiny(name, folder):
    return saved.save(saved.in_transformers(name), folder)


def logprobs(model, prompt, tokens):
    with saved.torch.no_grad():
        every = saved.their_logprobs(model, prompt + tokens)[len(prompt) - 1 : -1]
    return every[range(len(tokens)), tokens].numpy()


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


@pytest.mark.parametrize("name", slow_but(*PLAIN, among=[*PLAIN, *saved.WRAPPED]))
def test_a_family_gives_transformers_logprobs(tmp_path, name):
    settings = save_tiny(name, tmp_path)
    assert max(largest_errors(load(tmp_path), TEXTS, **settings)) < 1e-4


@pytest.mark.parametrize("name", slow_but("llama2", "gemma3", among=PLAIN))
def test_a_family_gives_them_on_a_tensor_parallel_mesh(tmp_path, name):
    settings = save_tiny(name, tmp_path) | {"devices": 4, "mesh__tensor": 2}
    assert max(largest_errors(load(tmp_path), TEXTS, **settings)) < 1e-4


@pytest.mark.parametrize("name", slow_but("gemma2", among=PLAIN))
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


@pytest.mark.parametrize("name", slow_but("llama3", among=[*PLAIN, *MIXED]))
def test_transformers_loads_the_updated_policy_from_an_export(train, tmp_path, monkeypatch, name):
    monkeypatch.setattr("jaxrl.models.hf.export.SHARD_BYTES", 20_000)
    samples = train_and_export(train, tmp_path / "out", **save_tiny(name, tmp_path / "start"))
    assert largest_gap(load(tmp_path / "out"), samples) < 1e-5
    assert largest_gap(load(tmp_path / "start"), samples) > 1e-2
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 2


@pytest.mark.parametrize("name", slow_but("qwen2", among=["qwen2", "qwen3_next", *MIXED]))
def test_lora_exports_merged_and_as_an_adapter_that_peft_and_jaxrl_load(train, tmp_path, name):
    peft = pytest.importorskip("peft")
    settings = save_tiny(name, tmp_path / "start") | {"model__lora_rank": 3}
    samples = train_and_export(train, tmp_path / "adapter", "--adapter", **settings)
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "start"), tmp_path / "adapter")
    tolerance = 1e-4 if "gemma4" in name else 1e-5  # Its unscaled attention magnifies rounding.
    assert largest_gap(adapted, samples) < tolerance
    assert largest_gap(load(tmp_path / "start"), samples) > 1e-2

    shutil.rmtree(tmp_path / "run" / "checkpoints" / "2")
    assert main.run(["export", f"--workdir={tmp_path}/run", f"--output={tmp_path}/merged"]) == 0
    assert largest_gap(load(tmp_path / "merged"), samples) < tolerance

    adapted.save_pretrained(tmp_path / "by peft")
    tensor = 2 if "qwen3" in name else 4  # The delta nets have two key heads.
    settings |= {"model__lora_path": tmp_path / "by peft", "devices": 4, "mesh__tensor": tensor}
    assert max(largest_errors(adapted, TEXTS, **settings)) < 1e-4


@pytest.mark.slow
def test_smollm2_gives_transformers_logprobs(smollm2):
    texts = ["Largest of 37, 82, 15? Number only.", "Why is the sky blue? " * 20]
    settings = {"model__path": smollm2, "model__random_weights": False}
    errors = largest_errors(load(smollm2), texts, rollout__max_new_tokens=16, **settings)
    print("largest errors of the sampler and the trainer:", errors)
    assert max(errors) < 1e-3
