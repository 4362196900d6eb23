"""A run's programs become TPU programs. Unlike compiling them, that needs no libtpu."""

import re
from types import SimpleNamespace

import jax
import pytest

import jaxrl
from jaxrl.kernels.backends import choose_kernels
from jaxrl.plan.programs import plan_phases
from jaxrl.plan.workload import Workload
from tests.helpers import ROOT
from tests.plan.shortened import first_layers

ATTENTION = {"packed_attention_forward", "packed_attention_dq", "packed_attention_dkv"}
GEMMA4 = {"model.path": "example:shapes/google/gemma-4-26B-A4B-it"}
MASKS = {"rollout.keep_sampling_mask": True, "rollout.top_p": 0.95, "rollout.top_k": 1000}


@pytest.mark.parametrize(
    ("config", "changes", "layers"),
    [
        ("llama3_1b_v5e_8", {}, 2),
        ("qwen3_8b_v6e_64", {}, 2),
        ("qwen3_30b_a3b_v5p_128", {}, 2),
        pytest.param("qwen3_8b_v6e_64", MASKS, 2, marks=pytest.mark.slow, id="sampling masks"),
        pytest.param("qwen3_8b_128k_h100_8", {}, 2, marks=pytest.mark.slow),
        pytest.param("qwen3_30b_a3b_h100_8", {}, 48, marks=pytest.mark.slow),
        pytest.param("qwen3_5_4b_lora_h100_1", {}, 8, marks=pytest.mark.slow),
        pytest.param("qwen3_30b_a3b_v5p_128", GEMMA4, 6, marks=pytest.mark.slow),
    ],
)
def test_a_shipped_config_lowers_with_its_kernels(monkeypatch, config, changes, layers):
    tpu = SimpleNamespace(platform="tpu")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("jaxrl.models.model.choose_kernels", lambda _, *a: choose_kernels(tpu, *a))
    modules = "distributed.mesh", "trainer.sizes", "trainer.operations", "sampler.sizes"
    for module in (*modules, "sampler.runner"):
        monkeypatch.setattr(f"jaxrl.{module}.platform", lambda _: "tpu")
    workload = Workload(jaxrl.load_config(f"{ROOT}/configs/{config}.py", changes))
    workload.spec = first_layers(workload.spec, layers)
    engine = workload.engine(jax.devices())

    kernels = {}
    for phase in plan_phases(workload, engine).values():
        for name, planned in phase.programs.items():
            program = planned.program
            lowered = program.function.trace(*program.arguments).lower(lowering_platforms=("tpu",))
            text = lowered.as_text()
            kernels[name] = set(re.findall(r'kernel_name = "(packed_\w+|paged_\w+)', text))
            kernels[name] |= set(re.findall(r"call @(t?gmm)", text))
    forward = {"gmm"} if workload.spec.experts else set()
    backward = {"gmm", "tgmm"} if workload.spec.experts else set()
    assert kernels["extend"] == {"paged_attention"} | forward
    assert kernels["decode"] == {"paged_attention"} | forward
    assert kernels["gradient"] == ATTENTION | backward
