"""A run's programs become TPU programs. Unlike compiling them, that needs no libtpu."""

import dataclasses
import re
from types import SimpleNamespace

import jax
import pytest

import jaxrl
from jaxrl.kernels.backends import choose_kernels
from jaxrl.plan.programs import plan_phases
from jaxrl.plan.workload import Workload
from tests.helpers import ROOT


@pytest.mark.parametrize("config", ["llama3_1b_v5e_8", "qwen3_8b_v6e_64"])
def test_a_shipped_config_lowers_with_its_kernels(monkeypatch, config):
    tpu = SimpleNamespace(platform="tpu")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("jaxrl.models.model.choose_kernels", lambda _, *a: choose_kernels(tpu, *a))
    for module in ("distributed.mesh", "trainer.sizes", "sampler.sizes", "sampler.runner"):
        monkeypatch.setattr(f"jaxrl.{module}.platform", lambda _: "tpu")
    workload = Workload(jaxrl.load_config(f"{ROOT}/configs/{config}.py"))
    workload.spec = dataclasses.replace(workload.spec, num_hidden_layers=2)
    engine = workload.engine(jax.devices())

    kernels = {}
    for phase in plan_phases(workload, engine).values():
        for name, planned in phase.programs.items():
            program = planned.program
            lowered = program.function.trace(*program.arguments).lower(lowering_platforms=("tpu",))
            pattern = r'kernel_name = "(splash_mha_[a-z]+|paged_attention)'
            kernels[name] = set(re.findall(pattern, lowered.as_text()))
    assert kernels["extend"] == {"paged_attention"}
    assert kernels["decode"] == {"paged_attention"}
    assert kernels["gradient"] == {"splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv"}
