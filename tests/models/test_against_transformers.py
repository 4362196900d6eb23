"""The sampler and the trainer compute what transformers does, for every family and wrapper."""

import shutil

import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sequence import Request
from tests import helpers
from tests.models import saved, tiny
from tests.models.saved import load, slow_but
from tests.trainer import support

TEXTS = ["12=", "9182736450" * 14]
GROUP = 3


def save_tiny(name, folder):
    return saved.save(saved.in_transformers(name), folder)


def token_logprobs(model, prompt, tokens):
    every = saved.their_logprobs(model, prompt + tokens)[len(prompt) - 1 : -1]
    return every[range(len(tokens)), tokens]


def logprobs(model, prompt, tokens):
    with saved.torch.no_grad():
        return token_logprobs(model, prompt, tokens).numpy()


def sample_groups(config, trainer, texts):
    """A group for each text as sequences to train on, and the sampler's log-probabilities."""
    prompts = [trainer.model.encode(text) for text in texts]
    sampler = helpers.sampler(config, trainer.model, prompts, GROUP)
    samples = helpers.sample(config, sampler, trainer.params, prompts, GROUP)
    assert max(len(sample.tokens) for sample in samples) > 5
    generator = np.random.default_rng(0)
    sequences = [
        jaxrl.TrainSequence(
            prompts[sample.sample_index // GROUP],
            sample.tokens.tolist(),
            fields={"weight": generator.normal(size=len(sample.tokens)).astype(np.float32)},
        )
        for sample in samples
    ]
    return sequences, np.concatenate([sample.fields["sampled_logprobs"] for sample in samples])


def largest_errors(theirs, texts, devices=1, **settings):
    """Of the sampler's and of the trainer's log-probabilities."""
    config = helpers.config(**settings)
    trainer = jaxrl.Trainer(helpers.model(config, devices), frozen=True)
    sequences, sampled = sample_groups(config, trainer, texts)
    expected = np.concatenate([logprobs(theirs, x.prompt_tokens, x.tokens) for x in sequences])
    trained = np.concatenate(trainer.forward(sequences))
    return np.abs(sampled - expected).max(), np.abs(trained - expected).max()


def weighted(outputs, fields):
    return outputs.logprobs * fields["weight"]


def assert_matches(name, folder, devices=1, **settings):
    """Compare the sampler's and the trainer's log-probabilities, and the trainer's gradient."""
    theirs = saved.in_transformers(name)
    config = helpers.config(**saved.save(theirs, folder), **settings)
    trainer = jaxrl.Trainer(helpers.model(config, devices))
    sequences, sampled = sample_groups(config, trainer, TEXTS)
    result = trainer.forward_backward(sequences, weighted, return_logprobs=True)

    torch = saved.torch
    expected = torch.cat([token_logprobs(theirs, x.prompt_tokens, x.tokens) for x in sequences])
    assert np.abs(sampled - expected.detach().numpy()).max() < 1e-4
    assert np.abs(np.concatenate(result["logprobs"]) - expected.detach().numpy()).max() < 1e-4

    (expected @ torch.tensor(np.concatenate([x.fields["weight"] for x in sequences]))).backward()
    reached = ((key, x.grad) for key, x in theirs.named_parameters() if x.grad is not None)
    gradient = support.on_host(support.waiting_gradient(trainer))
    for key, param_spec in trainer.model.network.param_specs.items():
        if param_spec.is_buffer:
            assert not gradient.pop(key).any()
    support.assert_same_gradient(gradient, saved.text_tensors(reached))


@pytest.mark.parametrize("name", slow_but(*tiny.MODELS))
def test_a_family_gives_transformers_logprobs_and_gradients(tmp_path, name):
    assert_matches(name, tmp_path)


@pytest.mark.parametrize("name", slow_but("gemma3", "qwen3_5_moe"))
def test_a_family_gives_them_on_tensor_and_expert_axes(tmp_path, name):
    expert_axis = 2 if "moe" in name or name == "qwen3_next" else 1
    assert_matches(name, tmp_path, devices=8, mesh__tensor=2, mesh__expert=expert_axis)


@pytest.mark.parametrize("name", slow_but("gemma2", among=tiny.MODELS))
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


@pytest.mark.slow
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


def test_smollm2_gives_transformers_logprobs(smollm2):
    texts = ["Largest of 37, 82, 15? Number only.", "Why is the sky blue? " * 20]
    settings = {"model__path": smollm2, "model__random_weights": False}
    errors = largest_errors(load(smollm2), texts, rollout__max_new_tokens=16, **settings)
    print("largest errors of the sampler and the trainer:", errors)
    assert max(errors) < 1e-3
