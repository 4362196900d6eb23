"""What the devices exchange for a gradient on 8 H100s. It is compiled, and not run."""

import math

import pytest

import jaxrl
from jaxrl.plan.hlo import parse_hlo
from jaxrl.plan.pod import PodPlan
from jaxrl.plan.text import render
from jaxrl.plan.topology import pod_devices
from jaxrl.plan.workload import Workload
from tests import helpers
from tests.models import tiny
from tests.plan.shortened import first_layers

pytestmark = pytest.mark.usefixtures("gpu_compiler")

LONG = f"{helpers.ROOT}/configs/qwen3_8b_128k_h100_8.py"
EMBED = 64
ONLY_EXPERTS = {"num_hidden_layers": 2, "mlp_only_layers": [], "attention_bias": True}


def exchanged(text, *opcodes):
    """The floating-point arrays that these collectives give. Merged ones give several."""
    return [
        array
        for computation in parse_hlo(text).computations.values()
        for instruction in computation.instructions.values()
        if instruction.opcode.removesuffix("-done") in opcodes
        for array in instruction.results
        if "f" in array.dtype
    ]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "sizes", "settings", "stacked"),
    [
        slow("qwen3_moe", ONLY_EXPERTS, {"mesh__data": 2, "mesh__expert": 2}, False),
        ("llama3", {}, {"model__lora_rank": 8, "model__lora_targets": ["down_proj"]}, True),
        slow("llama2", {}, {"model__remat": True}, True),
        slow("llama3", {}, {"model__lora_rank": 8, "model__remat": True}, False),
        slow("qwen3_moe", {}, {"model__remat": True}, True),
        slow("qwen3_5_moe", {}, {"model__remat": True}, False),
        slow("glm4_moe", {}, {"mesh__expert": 8}, True),
        slow("gemma4_moe", {}, {}, True),
        slow("gemma4", {}, {}, True),
    ],
)
def test_gradients_are_summed_in_float32_and_weights_are_gathered_in_bfloat16(
    tmp_path, monkeypatch, name, sizes, settings, stacked
):
    monkeypatch.setattr("jaxrl.trainer.sizes.can_stack_layers", lambda _: stacked)
    folder = tiny.save_config(name, tmp_path, hidden_size=EMBED, **sizes)
    config = helpers.config(model__dtype="bfloat16", model__kernels="xla", **folder, **settings)
    pod = PodPlan(Workload(config), pod_devices("h100-8", 1))
    text = pod.phases["update"].programs["gradient"].compile().text

    summed = exchanged(text, "all-reduce", "reduce-scatter")
    assert {array.dtype for array in summed} == {"f32"}
    model = pod.engine.trainer.model
    assert (
        sum(math.prod(x.shape) for x in summed) >= model.network.count(model.network.trained) / 64
    )
    matrices = [x for x in exchanged(text, "all-gather") if EMBED in x.shape]
    specs = model.network.param_specs.values()
    stay_float32 = [sorted(x.shape) for x in specs if x.keeps_float32]
    assert matrices
    assert [x for x in matrices if x.dtype != "bf16" and sorted(x.shape) not in stay_float32] == []


@pytest.mark.slow
def test_over_the_sequence_axis_a_layer_trades_tokens_for_heads_and_gathers_no_row():
    budget = {"optimizer.micro_batch_tokens_per_shard": 131072}
    workload = Workload(jaxrl.load_config(LONG, budget))
    workload.spec = first_layers(workload.spec, 2)
    pod = PodPlan(workload, pod_devices("h100-8", 1))
    text = pod.phases["update"].programs["gradient"].compile().text
    whole_row = 131072 * 4096 * 2
    assert max(x.bytes for x in exchanged(text, "all-to-all")) == whole_row / 8
    # Only the head takes the whole row, and only its gradient is summed in bfloat16.
    gathered = [x for x in exchanged(text, "all-gather") if {16384, 131072} & set(x.shape)]
    assert [x.bytes for x in gathered if x.dtype == "bf16"] == [whole_row]
    summed = exchanged(text, "all-reduce", "reduce-scatter")
    assert [x.bytes for x in summed if x.dtype != "f32"] == [whole_row / 8]


@pytest.mark.slow
def test_qwen3_8b_fits_with_rows_of_128k_tokens():
    workload = Workload(jaxrl.load_config(LONG))
    pod = PodPlan(workload, pod_devices("h100-8", 1))
    pod.compile(print)
    described = pod.describe()
    print(render(workload.counts() | described | {"notes": [], "topology": "h100"}))
    assert described["micro_batch"]["longest_sample"] == 131071
    assert described["micro_batch"]["row_tokens"] >= 131072
    assert described["cache_tokens_per_replica"] >= 131072
    assert all(phase["temporaries"] > 0 for phase in described["memory_bytes"].values())
    assert described["fits"]
