"""Forests on 8 devices that split their rows, against one row for each sequence on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests import forests, helpers
from tests.models import tiny
from tests.trainer import support

LONGEST = 40
FOUR_KEY_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}


def load(folder, devices=8, **settings):
    with helpers.only_devices(devices):
        model = jaxrl.load_model(folder, random_weights=True, **settings)
    params = tiny.noisy_params(model)
    model.load_params = lambda names: {name: model.place(params)[name] for name in names}
    return model, params


def loss(outputs, fields):
    return -fields["advantage"] * outputs.logprobs


def one_row_each(network, params, sequences):
    """The log-probabilities and the gradient by the plain definitions, with nothing shared."""
    tokens = np.zeros((len(sequences), LONGEST), np.int32)
    weights = np.zeros((len(sequences), LONGEST - 1), np.float32)
    spans = []
    for row, x in enumerate(sequences):
        text = [*x.prompt_tokens, *x.tokens]
        tokens[row, : len(text)] = text
        spans.append(slice(len(x.prompt_tokens) - 1, len(text) - 1))
        weights[row, spans[row]] = x.fields["advantage"] * x.loss_mask

    def total(trained):
        def of_row(row):
            every, _ = tiny.plain_logprobs(network, params | trained, row)
            return every[jnp.arange(LONGEST - 1), row[1:]]

        logprobs = jax.vmap(of_row)(tokens)
        return -(weights * logprobs).sum(), logprobs

    gradient, logprobs = jax.jit(jax.grad(total, has_aux=True))(network.only_trained(params))
    by_sequence = zip(np.asarray(logprobs), spans, sequences, strict=True)
    return [row[span] * x.loss_mask for row, span, x in by_sequence], support.on_host(gradient)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "sizes", "settings", "stacked"),
    [
        # Windows, and fewer key-value heads than devices.
        ("qwen2", {}, {"sequence": 4}, None),
        ("qwen3_5_moe", FOUR_KEY_HEADS, {"sequence": 2, "tensor": 2}, None),
        slow("qwen3_next", FOUR_KEY_HEADS, {"sequence": 4, "expert": 2, "remat": True}, None),
        slow("qwen3_5", {}, {"sequence": 2, "data": 2, "lora_rank": 2, "lora_alpha": 2}, None),
        slow("qwen3", {"num_attention_heads": 8}, {"sequence": 8, "remat": True}, True),
        slow("qwen3_moe", {"num_experts": 6}, {"sequence": 4, "remat": True}, False),
        slow("gemma4", {}, {"sequence": 2, "tensor": 2}, None),
        slow("olmo3", {}, {"sequence": 2, "tensor": 2}, None),
        slow("phi3", {}, {"sequence": 4}, True),
        slow("qwen3", {"num_attention_heads": 6}, {"devices": 6, "sequence": 3}, None),
    ],
)
def test_random_forests_have_the_gradient_of_one_row_for_each_sequence(
    tmp_path, monkeypatch, name, sizes, settings, stacked
):
    tiny.save_config(name, tmp_path, **sizes)
    if stacked is not None:
        support.scan_layers(monkeypatch, stacked)
    model, params = load(tmp_path, **settings)
    # The sequence axis does not divide this, so the rows are a little wider.
    trainer = jaxrl.Trainer(model, micro_batch_tokens_per_shard=101)
    sequences = forests.random_sequences(np.random.default_rng(len(name)), 48, LONGEST)
    logprobs, gradient = one_row_each(model.network, params, sequences)
    result = trainer.forward_backward(sequences, loss, return_logprobs=True)
    for found, expected in zip(result["logprobs"], logprobs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    found = support.on_host(support.waiting_gradient(trainer))
    for key in model.network.trained:
        if model.network.param_specs[key].is_buffer:
            assert not found.pop(key).any()
            del gradient[key]
    support.assert_same_gradient(found, gradient)
