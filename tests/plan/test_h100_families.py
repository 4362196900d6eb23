"""Plans for experts, hybrids and Gemma 4 on H100s. Their programs are compiled, and not run."""

import re

import pytest

import jaxrl
from jaxrl.plan.decoding import expected_step
from jaxrl.plan.pod import PodPlan
from jaxrl.plan.text import render
from jaxrl.plan.topology import pod_devices
from jaxrl.plan.workload import Workload
from tests.helpers import ROOT
from tests.plan.shortened import first_layers

pytestmark = pytest.mark.usefixtures("gpu_compiler")

MOE = "qwen3_30b_a3b_h100_8"
HYBRID = "qwen3_5_4b_lora_h100_1"


def plan(config, changes=None, layers=None):
    workload = Workload(jaxrl.load_config(f"{ROOT}/configs/{config}.py", changes or {}))
    if layers:
        workload.spec = first_layers(workload.spec, layers)
    return workload, PodPlan(workload, pod_devices(f"h100-{config[-1]}", 1))


def decode_step(config, changes=None):
    workload, pod = plan(config, changes)
    return expected_step(workload, pod.engine.trainer.model, pod.engine.sampler)


@pytest.mark.parametrize(("slots", "experts_read"), [(1, 8), (2, 15.5)])
def test_a_decode_step_needs_the_experts_that_its_tokens_choose(slots, experts_read):
    step = decode_step(MOE, {"rollout.slots_per_replica": slots, "mesh.sampler_tensor": 4})
    assert step.expert_bytes == 48 * experts_read * 3 * 2048 * 768 * 2 / 4
    attention = 48 * 2048 * 128 * (32 + 4 + 4 + 32)
    head = 151_936 * 2048
    assert step.weight_bytes == pytest.approx((attention + head) * 2 / 4, rel=0.02)


def test_a_hybrids_decode_step_needs_its_states_and_the_pages_of_its_attention_layers():
    step = decode_step(HYBRID)
    matrices = 32 * 128 * 128 * 4
    convolution_inputs = 3 * (16 + 16 + 32) * 128 * 2
    assert step.state_bytes == step.batch * 24 * (matrices + convolution_inputs)
    assert step.live_bytes == step.batch * (8192 + 512 / 8) * 8 * 4 * 2 * 256 * 2


def test_layers_that_borrow_keys_and_values_read_them_again():
    step = decode_step(HYBRID, {"model.path": "example:shapes/google/gemma-4-E4B-it"})
    local_layers = 35 * 512 * 2 * 2 * 256 * 2
    global_layers = 7 * (8192 + 512 / 8) * 2 * 2 * 512 * 2
    assert step.live_bytes == step.batch * (local_layers + global_layers)


def test_heads_of_256_lower_to_the_mosaic_kernels_without_a_gpu():
    _, pod = plan(HYBRID, {"model.path": "example:shapes/google/gemma-3-1b-it"}, layers=1)
    text = pod.phases["update"].programs["gradient"].program.lower().as_text(debug_info=True)
    assert set(re.findall(r"packed_attention_(d[qkv]+)", text)) == {"dq", "dk", "dv"}


def compile_and_describe(workload, pod):
    pod.compile(print)
    described = pod.describe()
    print(render(workload.counts() | described | {"notes": [], "topology": "h100"}))
    assert described["fits"]
    assert all(phase["temporaries"] > 0 for phase in described["memory_bytes"].values())
    assert described["decode"]["host_driven_loops"] == 0
    return described


def grouped_launches(compiled):
    """In training, the only other Mosaic kernels are those of attention."""
    return len(re.findall(r'custom_call_target="mosaic_gpu(?!.*packed_attention)', compiled.text))


@pytest.mark.slow
def test_the_30b_config_fits_and_its_experts_run_only_in_the_grouped_kernel():
    workload, pod = plan(MOE)
    described = compile_and_describe(workload, pod)
    # test_h100_experts.py counts the FLOPs of these seven. Rematerialisation adds none to them.
    assert grouped_launches(pod.compiled["update"]["gradient"]) == 7
    assert described["collectives"]["per_update"]["all-to-all"]["bytes"] > 0


@pytest.mark.slow
def test_the_hybrid_config_fits():
    described = compile_and_describe(*plan(HYBRID))
    assert described["memory_bytes"]["sampling"]["recurrent_states"] > 0
    assert described["decode"]["bytes_moved"] < 1.35 * described["decode"]["bytes_needed"]
    assert "attention by Mosaic GPU for training, Mosaic GPU for sampling" in described["layout"]


@pytest.mark.slow
def test_gemma_4_compiles_with_both_sizes_of_head():
    workload, pod = plan(MOE, {"model.path": "example:shapes/google/gemma-4-26B-A4B-it"}, layers=6)
    described = compile_and_describe(workload, pod)
    kernels = "Mosaic GPU (tiles for heads of 512) for training, Mosaic GPU for sampling"
    assert f"{kernels}; experts by Mosaic GPU" in described["layout"]
