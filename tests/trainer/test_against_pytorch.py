"""The trainer's log-probabilities and gradients are those of transformers, on any layout."""

import functools
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import jaxrl
from tests import helpers
from tests.trainer import case, support

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("shared_programs")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    support.save_pytorch_model(folder)
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    """By PyTorch, one sequence at a time."""
    model = support.load_pytorch_model(folder)
    result = {"logprobs": {}, "loss": 0.0}
    for index, sequence in enumerate(case.make_sequences()):
        tokens = sequence.tokens
        every = support.pytorch_logprobs(model, sequence.prompt_tokens, tokens, case.TEMPERATURE)
        logprobs = every[range(len(tokens)), tokens]
        entropy = torch.distributions.Categorical(logits=every).entropy()
        mask = torch.tensor(sequence.loss_mask or [1] * len(tokens)).bool()
        result["logprobs"][index] = (logprobs * mask).detach().numpy()
        if mask.any():
            ratio = (logprobs - sequence.fields["old"]).exp()
            by_sequence = (logprobs[mask].mean() + 3).sigmoid()
            advantage = torch.tensor(sequence.fields["advantage"])
            loss = (by_sequence * entropy.square() / 3 - advantage * ratio.tanh())[mask].sum()
            loss.backward()
            result["loss"] += loss.item()
    result["gradient"] = {name: param.grad.numpy() for name, param in model.named_parameters()}
    return result


def assert_matches(found, expected):
    for index, logprobs in expected["logprobs"].items():
        np.testing.assert_allclose(found["forward"][index], logprobs, atol=2e-5)
        np.testing.assert_allclose(found["forward_backward"][index], logprobs, atol=2e-5)
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    support.assert_same_gradient(found["gradient"], expected["gradient"])
    norm = np.sqrt(sum((gradient**2).sum() for gradient in expected["gradient"].values()))
    assert found["grad_norm"] == pytest.approx(norm, rel=1e-5)
    assert norm > 1  # so this is the norm before clipping


@functools.cache
def make_trainer(folder, devices, budget):
    mesh = {"fsdp": 4, "tensor": 2} if devices == 8 else {}
    model = support.load(folder, devices, **mesh)
    return jaxrl.Trainer(model, temperature=case.TEMPERATURE, micro_batch_tokens_per_shard=budget)


@pytest.mark.parametrize(
    ("devices", "budget", "split"),
    [
        (1, None, "one call"),
        *((devices, case.SMALL_BUDGET, split) for devices in (1, 8) for split in case.SPLITS),
    ],
)
def test_one_process_matches_pytorch(folder, expected, devices, budget, split):
    assert_matches(case.run(make_trainer(folder, devices, budget), split), expected)


@pytest.fixture(scope="module")
def two_hosts(folder, tmp_path_factory):
    """The folder that two processes on loopback wrote to, and the results of each."""
    output = tmp_path_factory.mktemp("hosts")
    address = helpers.free_address()
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", case.__name__, address, str(index), folder, output],
            cwd=helpers.ROOT,
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | helpers.cache_variables(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        helpers.finish_all(processes)
    finally:
        for process in processes:
            process.kill()
    return output, [pickle.loads((output / f"{index}.pickle").read_bytes()) for index in range(2)]


@pytest.mark.pod
@pytest.mark.parametrize("split", case.SPLITS)
def test_two_processes_match_pytorch(two_hosts, expected, split):
    _, (first, _) = two_hosts
    assert_matches(first[split], expected)


@pytest.mark.pod
def test_both_hosts_get_the_same_results_and_the_same_error(two_hosts):
    _, (first, second) = two_hosts
    np.testing.assert_equal(first, second)
    assert "not an empty folder" in first["refusal"]


@pytest.mark.pod
def test_what_two_hosts_saved_resumes_on_them_and_restores_on_one(two_hosts, folder):
    output, (results, _) = two_hosts
    np.testing.assert_equal(results["resumed"], results["unbroken"])
    assert (results["unbroken"]["lm_head.weight"] != results["updated"]["lm_head.weight"]).any()
    trainer = jaxrl.Trainer(support.load(folder))
    trainer.restore(output / "saved")
    np.testing.assert_equal(support.on_host(trainer.params), results["updated"])


@pytest.mark.pod
def test_two_hosts_sample_from_the_model_that_they_export(two_hosts):
    output, (results, _) = two_hosts
    model = support.load_pytorch_model(output / "exported")
    exported = {name: param.detach().numpy() for name, param in model.named_parameters()}
    np.testing.assert_equal(exported, results["updated"])
    for prompt, group in zip(case.PROMPTS, results["samples"], strict=True):
        assert len({tuple(sample["tokens"]) for sample in group}) > 1
        for sample in group:
            tokens = sample["tokens"]
            every = support.pytorch_logprobs(model, prompt, tokens).detach().numpy()
            expected = every[range(len(tokens)), tokens]
            np.testing.assert_allclose(sample["logprobs"], expected, atol=2e-5)
