"""The sampler's sizes for large hybrids on H100s. Its programs are compiled, and not run."""

import pytest

from jaxrl.config.parse import parse
from jaxrl.distributed.mesh import bytes_per_device
from jaxrl.plan.pod import PodPlan
from jaxrl.plan.topology import pod_devices
from jaxrl.plan.traffic import conditionals, open_loops
from jaxrl.plan.workload import Workload
from jaxrl.run.builder import build_sampler, sampler_demand
from tests.plan.shortened import first_layers

pytestmark = pytest.mark.usefixtures("gpu_compiler")

HYBRID = {
    "model.path": "example:shapes/Qwen/Qwen3.5-35B-A3B",
    "model.lora_rank": 16,
    "data.max_prompt_tokens": 1024,
    "rollout.prompts_per_step": 32,
    "rollout.samples_per_prompt": 8,
    "rollout.max_new_tokens": 16384,
    "rollout.max_context_tokens": 32768,
    "mesh.sampler_tensor": 2,
}


@pytest.fixture
def pod():
    """With the first 8 of the 40 layers, of which 6 are linear."""
    workload = Workload(parse({}, HYBRID))
    workload.spec = first_layers(workload.spec, 8)
    return PodPlan(workload, pod_devices("h100-2", 1))


def test_a_device_has_its_share_of_the_experts_and_of_a_state_for_each_sequence(pod):
    runner = pod.engine.sampler.runner
    params, _, _ = runner.programs()["decode_256"].arguments
    experts = params["model.layers.0.mlp.experts.down_proj"]
    assert experts.sharding.shard_shape(experts.shape) == (128, 2048, 512)
    assert (runner.sizes.slots, runner.sizes.states.slots) == (256, 256 + 32 + 1)
    matrices = [layer.matrix for layer in runner.abstract_state.states]
    assert bytes_per_device(matrices) == (256 + 32 + 1) * 6 * 2**20


@pytest.mark.slow
def test_only_turns_get_room_for_a_second_state(pod):
    config, model = parse({}, HYBRID), pod.engine.trainer.model
    demand = sampler_demand(config, model, 32, 8, longest_prompt=None)
    assert build_sampler(config, model, demand).sizes.states.slots == 2 * 256 + 32 + 1


@pytest.mark.slow
def test_decoding_never_waits_for_the_host_or_copies_the_states_of_all_layers(pod):
    sampling = pod.phases["sampling"]
    decode = sampling.programs["decode"].compile()
    assert open_loops(decode.text) == conditionals(decode.text) == 0
    assert decode.temporary_bytes < sampling.held["recurrent_states"] / 2
