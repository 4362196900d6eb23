"""The scan over the layers. `test_families.py` compares its results with PyTorch's."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms.sft import SupervisedFineTuning
from jaxrl.config.schema import MeshConfig
from jaxrl.models.model import Model
from jaxrl.plan.hlo import parse_hlo
from jaxrl.plan.topology import pod_devices
from jaxrl.trainer.sizes import BatchShape
from tests import helpers
from tests.models import tiny
from tests.trainer import support


def lowered_gradient(devices, stacked, settings=None, **sizes):
    """The gradient of the example model, with other sizes."""
    config = helpers.config(algorithm__name="sft", **settings or {})
    example = helpers.model(config)
    model = Model(
        spec=dataclasses.replace(example.spec, **sizes),
        vocabulary=example.vocabulary,
        settings=config.model,
        mesh_settings=MeshConfig(),
        devices=devices,
        hosts=example.hosts,
    )
    shape = BatchShape(
        row_tokens=128,
        rows_per_shard=1,
        longest_sample=128,
        head_chunk_tokens=128,
        scan_layers=True,
        stack_layers=stacked,
    )
    loss = SupervisedFineTuning(config, reference=None).loss
    return jaxrl.Trainer(model).programs(shape, loss)["gradient"].lower()


@pytest.mark.parametrize("stacked", [True, False])
def test_a_deeper_model_has_no_more_products_to_compile(stacked):
    shallow, deep = (
        lowered_gradient(jax.devices()[:1], stacked, num_hidden_layers=layers).as_text()
        for layers in (2, 12)
    )
    for part in ("stablehlo.dot_general", "call @run"):  # Unrolled layers call one function.
        assert deep.count(part) == shallow.count(part) > 0


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
@pytest.mark.parametrize("remat", [True, False])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_picking_copies_neither_the_layers_nor_their_gradient(remat, lora_rank):
    sizes = {"num_hidden_layers": 16, "hidden_size": 1024, "intermediate_size": 8192}
    settings = {"model__remat": remat, "model__lora_rank": lora_rank, "model__dtype": "bfloat16"}
    compiled = lowered_gradient(pod_devices("h100-1", 1), False, settings, **sizes).compile()
    stacked_bytes = 16 * 3 * 1024 * 8192 * 2
    assert compiled.memory_analysis().temp_size_in_bytes < stacked_bytes / 2
    for computation in parse_hlo(compiled.as_text()).computations.values():
        for instruction in computation.instructions.values():
            if instruction.opcode == "copy" and instruction.results[0].dtype == "f32":
                assert instruction.result_elements < 1024 * 8192


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [True, False])
def test_a_scan_replays_each_layers_routes_and_trains_an_adapter(tmp_path, monkeypatch, stacked):
    tiny.save_config("qwen3_moe", tmp_path, num_hidden_layers=4)
    model = helpers.model(helpers.config(model__path=tmp_path, model__lora_rank=2))
    random = np.random.default_rng(0)
    routes = random.random((2, 7, 3, 8)).argsort()[..., :2]
    sequences = [jaxrl.TrainSequence([1, 5], random.integers(14, size=6), routes=x) for x in routes]

    def update():
        trainer = jaxrl.Trainer(model, micro_batch_tokens_per_shard=8)
        trainer.load().params = model.place(tiny.noisy_params(model))
        metrics = trainer.forward_backward(sequences, lambda outputs, _: -outputs.logprobs)
        return metrics, support.on_host(support.waiting_gradient(trainer))

    expected_metrics, expected = update()
    support.scan_layers(monkeypatch, stacked)
    metrics, gradient = update()
    assert metrics == pytest.approx(expected_metrics, rel=1e-5)
    support.assert_same_gradient(gradient, expected)
