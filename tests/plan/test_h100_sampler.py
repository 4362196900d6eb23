"""The sampler's sizes and programs for H100s. They are compiled, and not run."""

import dataclasses

import jax
import pytest
from jax.sharding import SingleDeviceSharding

import jaxrl
from jaxrl.config.parse import parse, updated
from jaxrl.errors import InputError
from jaxrl.kernels.paged import Runs
from jaxrl.plan.pod import PodPlan
from jaxrl.plan.topology import pod_devices
from jaxrl.plan.traffic import conditionals, open_loops
from jaxrl.plan.workload import Workload
from jaxrl.run.builder import build_sampler, sampler_demand
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("gpu_compiler")

QWEN3_SMALL = {
    "model.path": "example:shapes/Qwen/Qwen3-0.6B",
    "data.max_prompt_tokens": 100,
    "rollout.prompts_per_step": 256,
    "rollout.samples_per_prompt": 8,
    "rollout.max_new_tokens": 1024,
}


def plan(config, gpus, layers=None):
    workload = Workload(config)
    if layers:
        workload.spec = dataclasses.replace(workload.spec, num_hidden_layers=layers)
    return PodPlan(workload, pod_devices(f"h100-{gpus}", 1))


def shipped_8b(changes):
    return updated(jaxrl.load_config(f"{ROOT}/configs/qwen3_8b_h100_8.py"), changes)


def compile_decode(pod):
    compiled = pod.phases["sampling"].programs["decode"].compile()
    pod.compiled["sampling"]["decode"] = compiled
    return compiled


@pytest.mark.parametrize(
    ("dim", "rows", "has_window", "cap"),
    [(64, 7, True, None), (128, 64, False, None), (256, 2, True, 50.0), (512, 32, True, None)],
)
def test_the_hopper_kernel_compiles(dim, rows, has_window, cap):
    from jaxrl.kernels.gpu.paged import hopper_attention

    on_gpu = SingleDeviceSharding(pod_devices("h100-1", 1)[0])

    def array(*shape, dtype="int32"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=on_gpu)

    bound = array(9, rows)
    runs = Runs(array(100), array(9), array(9), bound, bound if has_window else None)
    q = array(9, 2, rows, dim, dtype="bfloat16")
    cache = array(100, 2, 16, 2 * dim, dtype="bfloat16")
    lowered = jax.jit(hopper_attention, static_argnums=3).lower(q, cache, runs, cap)
    assert "mosaic_gpu" in lowered.compile().as_text()


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_decoding_never_waits_for_the_host_or_copies_the_pool(kernels):
    pod = plan(parse({}, QWEN3_SMALL | {"model.kernels": kernels}), gpus=1, layers=2)
    decode = compile_decode(pod)
    assert ("mosaic_gpu" in decode.text) == (kernels == "auto")
    assert open_loops(decode.text) == 0
    assert conditionals(decode.text) == 0
    assert decode.temporary_bytes < pod.phases["sampling"].held["kv_cache"] / 2


def test_a_decode_step_of_qwen3_moves_little_more_than_it_needs():
    pod = plan(parse({}, QWEN3_SMALL), gpus=1)
    compile_decode(pod)
    step = pod.describe_decode()
    assert step["batch"] >= 400
    assert step["host_driven_loops"] == 0
    assert 1 < step["bytes_moved"] / step["bytes_needed"] <= 1.3


@pytest.mark.parametrize(("groups", "tensor"), [(1, 1), (512, 2)])
def test_the_tensor_axis_grows_only_if_the_work_needs_the_larger_pool(groups, tensor):
    pod = plan(shipped_8b({"rollout.prompts_per_step": groups}), gpus=8)
    assert pod.engine.sampler.runner.mesh.shape["tensor"] == tensor


def test_devices_without_room_for_the_longest_sequence_are_refused_by_name():
    config = shipped_8b({})
    model = plan(config, gpus=1).engine.trainer.model
    demand = sampler_demand(config, model, 1, 8, longest_prompt=512)
    build_sampler(config, model, dataclasses.replace(demand, held_bytes=45 * 2**30))
    with pytest.raises(InputError, match=r"room for rollout\.cache_tokens_per_replica=\d+, which"):
        build_sampler(config, model, dataclasses.replace(demand, held_bytes=51 * 2**30))


def test_a_frozen_base_that_the_sampler_reads_in_place_is_counted_once():
    pod = plan(shipped_8b({"model.lora_rank": 16}), gpus=1)
    held = pod.phases["sampling"].held
    assert held["sampler_weights"] < 2**30
    assert 0.85 * 71 * 2**30 < sum(held.values()) < 0.95 * 71 * 2**30


@pytest.mark.slow
@pytest.mark.parametrize("new_tokens", [16384, 32768])
def test_the_8b_config_fits(new_tokens):
    pod = plan(shipped_8b({"rollout.max_new_tokens": new_tokens}), gpus=8)
    pod.compile(print)
    described = pod.describe()
    assert described["fits"]
    assert all(phase["temporaries"] > 0 for phase in described["memory_bytes"].values())
    assert described["decode"]["host_driven_loops"] == 0
