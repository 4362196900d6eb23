"""The real TPU compiler, with no TPU."""

import dataclasses
import importlib.util
import json
import math
import re

import pytest

import jaxrl
from jaxrl.config.schema import MeshConfig
from jaxrl.distributed.chips import CHIPS
from jaxrl.distributed.mesh import sampling_mesh, training_mesh
from jaxrl.errors import InputError
from jaxrl.plan.collectives import find_collectives
from jaxrl.plan.pod import PodPlan
from jaxrl.plan.programs import plan_phases
from jaxrl.plan.text import render
from jaxrl.plan.topology import pod_devices
from jaxrl.plan.workload import Workload
from tests.helpers import ROOT, finish, start

pytestmark = pytest.mark.pod

PALLAS_CALL = (
    r'tpu_custom_call".*?op_name="[^"]*/(packed_attention_\w+|paged_attention)[\w/]*/pallas_call"'
)


@pytest.fixture(autouse=True)
def _as_a_user_would(monkeypatch):
    if not importlib.util.find_spec("libtpu"):
        pytest.skip("needs the TPU compiler: pip install '.[tpu]'")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def config_file(name):
    return f"{ROOT}/configs/llama3_{name}.py"


def test_decoding_compiles_with_its_kernel_and_without_a_copy_of_the_cache():
    workload = Workload(jaxrl.load_config(config_file("1b_v5e_8")))
    workload.spec = dataclasses.replace(workload.spec, num_hidden_layers=2)
    engine = workload.engine(pod_devices("v5e-8", 1))
    phase = plan_phases(workload, engine)["sampling"]
    decode = phase.programs["decode"].compile()
    assert set(re.findall(PALLAS_CALL, decode.text, re.DOTALL)) == {"paged_attention"}
    assert decode.temporary_bytes < phase.held["kv_cache"] / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1b_v5e_8", "8b_v5e_64", "70b_v5p_128", "70b_v6e_256"])
def test_a_shipped_config_compiles_with_its_kernels_and_fits(name):
    workload = Workload(jaxrl.load_config(config_file(name)))
    pod = PodPlan(workload, pod_devices("-".join(name.split("_")[1:]), 1))
    pod.compile(print)
    plan, a = pod.describe(), workload.spec
    print(render(workload.counts() | plan | {"notes": [], "topology": name}))
    assert plan["fits"]
    assert plan["memory_bytes"]["update"]["temporaries"] > 2**30

    texts = {label: c.text for phase in pod.compiled.values() for label, c in phase.items()}
    kernels = {
        label: set(re.findall(PALLAS_CALL, text, re.DOTALL)) for label, text in texts.items()
    }
    assert kernels["extend"] == {"paged_attention"}
    assert kernels["gradient"] == {f"packed_attention_{x}" for x in ("forward", "dq", "dkv")}
    assert kernels["decode"] == {"paged_attention"}

    slots, tensor = plan["sampler"]["slots"], pod.engine.sampler.runner.mesh.shape["tensor"]
    in_loop = [found for found in find_collectives(texts["decode"], 1) if found.in_loop]
    assert len(in_loop) >= 2 * a.num_hidden_layers * (tensor > 1)
    assert all(found.result_bytes <= 12 * slots for found in in_loop if found.kind == "all-gather")
    # In bfloat16, each micro-batch gathers the layers at least twice.
    collectives = plan["collectives"]
    moved = sum(kind["bytes"] for kind in collectives["per_update"].values())
    assert (
        moved > 4 * pod.engine.trainer.model.network.size * collectives["micro_batches_per_update"]
    )

    # Beside the head's own dimensions, the vocabulary only ever meets a chunk of positions.
    chunk = plan["micro_batch"]["head_chunk_tokens"]
    for label, most in (("gradient", chunk), ("extend", 1), ("decode", slots)):
        shapes = [
            list(map(int, s.split(","))) for s in set(re.findall(r"\[([\d,]+)\]", texts[label]))
        ]
        others = {math.prod(s) // a.vocab_size for s in shapes if a.vocab_size in s}
        assert max(others - {a.hidden_size}, default=0) <= most
    assert (
        chunk
        < a.hidden_size
        != plan["micro_batch"]["row_tokens"] * plan["micro_batch"]["rows_per_shard"]
    )


@pytest.mark.slow
def test_the_config_with_experts_fits():
    workload = Workload(jaxrl.load_config(f"{ROOT}/configs/qwen3_30b_a3b_v5p_128.py"))
    pod = PodPlan(workload, pod_devices("v5p-128", 1))
    pod.compile(print)
    plan = pod.describe()
    assert plan["fits"]
    assert "experts by Megablox" in plan["layout"]


def test_the_8b_config_is_refused_on_four_chips():
    process = start("plan", f"--config={config_file('8b_v5e_64')}", "--topology=v5e-4", "--json")
    out, error = finish(process, 2)
    plan = json.loads(out)
    assert plan["peak_bytes"] >= plan["parameters"] * 16 / 4 > plan["hbm_bytes"]
    assert "use a larger --topology" in error


@pytest.mark.slow
def test_a_program_that_overflows_in_the_compiler_names_the_settings():
    changes = "--config.model.remat=false", "--config.optimizer.micro_batch_tokens_per_shard=32768"
    process = start("plan", f"--config={config_file('1b_v5e_8')}", "--topology=v5e-8", *changes)
    out, error = finish(process, 2, timeout=3600)
    assert "does not fit" in out
    assert "set model.remat" in error
    assert "lower optimizer.micro_batch_tokens_per_shard" in error


@pytest.mark.parametrize(
    ("name", "count"), [("v4-32", 16), ("v5e-1", 1), ("v5p-128", 64), ("v6e-8", 8), ("7x-16", 16)]
)
def test_each_generation_has_its_devices_and_the_compilers_memory_limit(name, count):
    devices = pod_devices(name, 1)
    assert len(devices) == count
    limit = devices[0].device_memory_bytes_limit
    assert CHIPS[devices[0].device_kind].hbm_bytes == pytest.approx(limit, rel=1e-3)


def test_only_the_data_axis_crosses_slices():
    devices = pod_devices("v6e-8", 2)
    for config, expected in ((MeshConfig(), [0, 1]), (MeshConfig(data=4, tensor=2), [0, 0, 1, 1])):
        mesh = training_mesh(config, devices)
        assert [{d.slice_index for d in row.flat} for row in mesh.devices] == [
            {i} for i in expected
        ]
    with pytest.raises(InputError, match=r"mesh\.data=1 must be a multiple of the 2 slices"):
        training_mesh(MeshConfig(data=1), devices)
    with pytest.raises(InputError, match=r"sampler_tensor=16 must divide the 8"):
        sampling_mesh(mesh, 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ("meta-llama/Llama-2-7b-chat-hf", ["--topology=v6e-8"]),
        ("mistralai/Mistral-7B-Instruct-v0.1", ["--topology=v5e-8", "--config.model.lora_rank=16"]),
        ("Qwen/Qwen2.5-0.5B-Instruct", ["--topology=v4-8"]),
        ("Qwen/Qwen3-0.6B", ["--topology=7x-8"]),
        ("google/gemma-2-2b-it", ["--topology=v5p-8", "--config.mesh.tensor=2"]),
        ("google/gemma-3-1b-it", ["--topology=v6e-4", "--slices=2"]),
    ],
)
def test_each_familys_published_shape_compiles(shape, flags):
    sizes = {
        "model.path": f"example:shapes/{shape}",
        "model.remat": True,
        "data.max_prompt_tokens": 256,
        "rollout.max_new_tokens": 512,
        "rollout.prompts_in_flight": 16,
        "optimizer.micro_batch_tokens_per_shard": 1024,
    }
    settings = [f"--config.{name}={value}" for name, value in sizes.items()]
    plan = json.loads(finish(start("plan", "--json", *settings, *flags), timeout=3600)[0])
    assert plan["fits"]
    assert ("send" in plan["collectives"]["per_update"]) == ("--slices=2" in flags)
