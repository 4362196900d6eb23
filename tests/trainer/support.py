"""What the tests of the trainer, the algorithms and the Python API share."""

import contextlib
import shutil
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest

import jaxrl
from jaxrl.run import builder
from jaxrl.storage.paths import locate
from jaxrl.trainer import passes
from jaxrl.trainer.sizes import BatchSizer
from tests import helpers


def load(path="example:reverse", devices=1, **settings):
    """A model as a user opens it. The tiny example has no weights of its own."""
    with helpers.only_devices(devices):
        return jaxrl.load_model(path, random_weights=path == "example:reverse", **settings)


def engine(longest_prompt=8, devices=1, **settings):
    """The tiny run's trainer and algorithm, as the run builds them."""
    config = helpers.config(**settings)
    model = helpers.model(config, devices)
    teacher = model if config.algorithm.teacher_path else None
    with mock.patch.object(builder.engine, "training_sampler"):
        built = builder.build_engine(config, model, teacher, np.array([longest_prompt]), [])
    return built.trainer, built.algorithm


def scan_layers(monkeypatch, stacked):
    """As on an accelerator, which stacks the layers if it has room."""
    shape = BatchSizer._shape
    changes = {"scan_layers": True, "stack_layers": stacked}
    monkeypatch.setattr(BatchSizer, "_shape", lambda *a: replace(shape(*a), **changes))


def random_params(model, seed):
    return model.network.random_params(model.abstract_params, seed)


def waiting_gradient(trainer):
    """The gradient that the next `optim_step` would apply."""
    return trainer._gradients


def take_gradient(trainer):
    """A copy of the waiting gradient. The trainer starts a new one, with the same parameters."""
    gradient = on_host(waiting_gradient(trainer))
    trainer.optim_step(learning_rate=0.0)
    return gradient


@dataclass(kw_only=True)
class Update:
    """What one call of `forward_backward` was given, and what it made of it."""

    sequences: list
    params: dict
    batch_shapes: list
    gradient: dict
    shardings: dict


@contextlib.contextmanager
def watching_updates(trainer):
    """A list that gains an `Update` for each call of the trainer's `forward_backward`."""
    updates = []
    forward_backward = trainer.forward_backward

    def watched(sequences, *arguments, **keywords):
        with mock.patch.object(passes, "put_batch", wraps=passes.put_batch) as put_batch:
            result = forward_backward(sequences, *arguments, **keywords)
        gradient = waiting_gradient(trainer)
        update = Update(
            sequences=sequences,
            params=trainer.params,
            batch_shapes=[call.args[1].tokens.shape for call in put_batch.call_args_list],
            gradient=on_host(gradient),
            shardings={name: array.sharding for name, array in gradient.items()},
        )
        updates.append(update)
        return result

    with mock.patch.object(trainer, "forward_backward", watched):
        yield updates


def on_host(params):
    return {name: np.array(param) for name, param in params.items()}


def assert_same_gradient(found, expected):
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        scale = np.abs(gradient).max()
        assert scale > 0, name
        np.testing.assert_allclose(found[name], gradient, atol=1e-4 * scale, err_msg=name)


def save_pytorch_model(folder):
    """A tiny Llama that transformers made, with the example's tokenizer."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=14,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=1024,
    )
    model = transformers.LlamaForCausalLM(config)
    for param in model.parameters():
        param.data += 0.1 * torch.randn_like(param)
    model.save_pretrained(folder)
    shutil.copy(locate("example:reverse/tokenizer.model"), folder)


def load_pytorch_model(folder):
    transformers = pytest.importorskip("transformers")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def pytorch_logprobs(model, prompt, tokens, temperature=1.0):
    """The distribution that each of `tokens` is predicted by."""
    torch = pytest.importorskip("torch")
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)
