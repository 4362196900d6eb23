"""Every family's log-probabilities and gradients are those of transformers, in a forest."""

import functools

import numpy as np
import pytest

import jaxrl
from tests import forests
from tests.models import saved, tiny
from tests.trainer import support

torch = pytest.importorskip("torch")

ROW_TOKENS = 128
"""Several of a delta net's chunks. The first prompt is repeated in a second row."""
SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"
DEEP = {
    # Ten layers take a switch within a switch.
    "qwen3": {"num_hidden_layers": 10},
    "qwen3_5_moe": {"num_hidden_layers": 4, "layer_types": [LINEAR, FULL] * 2},
    "glm4_moe": {"num_hidden_layers": 4},
    # One stretch has its own keys and values, and one borrows them from a layer between. At ten
    # layers, PyTorch's own float32 gradient of this noisy model is only right to 1e-3.
    "gemma4": {
        "num_hidden_layers": 7,
        "layer_types": [SLIDING, SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 3,
    },
}


def make_sequences():
    random = np.random.default_rng(0)
    shared = random.integers(3, 14, size=40).tolist()
    layouts = [
        (shared, 50),
        (shared, 45),
        (shared, 30),
        (shared, 1),
        ([1], 5),
        ([1], 2),
        ([1, 7], 9),
    ]
    return [
        jaxrl.TrainSequence(
            prompt_tokens=prompt,
            tokens=random.integers(3, 14, size=length).tolist(),
            fields={"advantage": random.normal(size=length)},
        )
        for prompt, length in layouts
    ] + forests.random_sequences(random, count=12, longest=48, ids=range(3, 14))


def loss(outputs, fields):
    return -fields["advantage"] * outputs.logprobs


@pytest.fixture(scope="module")
def by_pytorch(tmp_path_factory):
    """Gives a model's folder, and its log-probabilities and gradient one sequence at a time."""

    @functools.cache
    def compute(name, deep=False):
        model = tiny.in_transformers(name, **(DEEP[name] if deep else {}))
        folder = tmp_path_factory.mktemp(name)
        saved.save(model, folder)
        all_logprobs = []
        for sequence in make_sequences():
            tokens = sequence.tokens
            every = support.pytorch_logprobs(model, sequence.prompt_tokens, tokens)
            has_loss = True if sequence.loss_mask is None else sequence.loss_mask
            logprobs = every[range(len(tokens)), tokens] * torch.tensor(has_loss)
            (-torch.tensor(sequence.fields["advantage"]) * logprobs).sum().backward()
            all_logprobs.append(logprobs.detach().numpy())
        gradient = {name: param.grad.numpy() for name, param in model.named_parameters()}
        return folder, all_logprobs, gradient

    return compute


def assert_matches(model, logprobs, gradient):
    trainer = jaxrl.Trainer(model, micro_batch_tokens_per_shard=ROW_TOKENS)
    result = trainer.forward_backward(make_sequences(), loss, return_logprobs=True)
    for found, expected in zip(result["logprobs"], logprobs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    found = support.on_host(support.waiting_gradient(trainer))
    for name, spec in model.network.param_specs.items():
        if spec.is_buffer:
            assert not found.pop(name).any()
    support.assert_same_gradient(found, gradient)


def mesh_of(name, devices):
    if devices == 1:
        return {}
    has_experts = "moe" in name or name == "qwen3_next"
    return {"tensor": 2, "expert": 2 if has_experts else 1}


def cases(every, quick):
    return [pytest.param(*case, marks=[] if case in quick else pytest.mark.slow) for case in every]


@pytest.mark.parametrize(
    ("name", "devices"),
    cases(
        [(name, devices) for name in tiny.MODELS for devices in (1, 8)],
        quick=[("gemma4_moe", 1), ("qwen3_next", 8)],
    ),
)
def test_a_family_matches_pytorch(by_pytorch, name, devices):
    folder, logprobs, gradient = by_pytorch(name)
    assert_matches(support.load(folder, devices, **mesh_of(name, devices)), logprobs, gradient)


@pytest.mark.parametrize(
    ("name", "devices", "stacked", "remat"),
    cases(
        [
            ("qwen3", 1, False, False),
            ("qwen3", 8, False, True),
            ("qwen3_5_moe", 1, True, False),
            ("qwen3_5_moe", 8, False, True),
            ("glm4_moe", 1, False, False),
            ("glm4_moe", 1, True, True),
            ("gemma4", 1, False, True),
            ("gemma4", 8, True, False),
        ],
        quick=[("qwen3", 1, False, False), ("glm4_moe", 1, True, True)],
    ),
)
def test_scanned_layers_match_pytorch(by_pytorch, monkeypatch, name, devices, stacked, remat):
    folder, logprobs, gradient = by_pytorch(name, deep=True)
    support.scan_layers(monkeypatch, stacked)
    model = support.load(folder, devices, remat=remat, **mesh_of(name, devices))
    assert_matches(model, logprobs, gradient)


@pytest.mark.parametrize(
    ("name", "devices"),
    cases(
        [(name, devices) for name in ("qwen3_5_moe", "gemma4_moe", "qwen3") for devices in (1, 8)],
        quick=[("qwen3_5_moe", 1)],
    ),
)
def test_what_saves_memory_on_a_cpu_matches_pytorch(by_pytorch, monkeypatch, name, devices):
    folder, logprobs, gradient = by_pytorch(name)
    monkeypatch.setattr("jaxrl.models.model._LARGE_PARAMETERS", 0)
    monkeypatch.setattr("jaxrl.trainer.head._CPU_BLOCK_IDS", 5)
    assert_matches(support.load(folder, devices, **mesh_of(name, devices)), logprobs, gradient)
