"""The programs of a run that keeps its sampling masks, at the size of Qwen3-8B. None is run."""

import jax
import pytest

import jaxrl
from jaxrl.plan.collectives import find_collectives
from jaxrl.plan.programs import plan_phases
from jaxrl.plan.topology import pod_devices
from jaxrl.plan.traffic import conditionals, open_loops
from jaxrl.plan.workload import Workload
from tests.helpers import ROOT
from tests.plan.shortened import first_layers

KEEPING = {"rollout.keep_sampling_mask": True, "rollout.top_p": 0.95}
BITMAP_BYTES = 151_936 // 8


def plan(devices, changes):
    workload = Workload(jaxrl.load_config(f"{ROOT}/configs/qwen3_8b_h100_8.py", changes))
    workload.spec = first_layers(workload.spec, 2)
    engine = workload.engine(devices)
    return engine, plan_phases(workload, engine)


def test_a_plan_has_the_masks_programs_and_memory_only_with_the_setting(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    _, without = plan(jax.devices(), {"rollout.top_p": 0.95})
    engine, phases = plan(jax.devices(), KEEPING)
    for name, program in (("sampling", "read_masks"), ("update", "write_masks")):
        assert phases[name].programs.keys() - without[name].programs.keys() == {program}
        assert phases[name].held.keys() - without[name].held.keys() == {"sampling_masks"}
    tokens = engine.sampler.sizes.slots * engine.sampler.sizes.dispatch_steps
    assert phases["sampling"].held["sampling_masks"] == tokens * BITMAP_BYTES


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
def test_on_h100s_no_bitmap_leaves_its_device_and_no_program_waits_for_the_host():
    changes = KEEPING | {"mesh.tensor": 2, "mesh.sequence": 2}
    _, phases = plan(pod_devices("h100-8", 1), changes)
    programs = phases["sampling"].programs | phases["update"].programs
    names = "decode", "read_masks", "write_masks", "gradient"
    compiled = {name: programs[name].compile() for name in names}
    for name in names[:3]:
        assert open_loops(compiled[name].text) == 0
        assert conditionals(compiled[name].text) == 0
    assert not list(find_collectives(compiled["write_masks"].text, 1))
    for name in ("decode", "gradient"):
        lines = compiled[name].text.splitlines()
        assert any("u16[" in line for line in lines)
        results = [line.partition(" all-")[0] for line in lines if " all-" in line]
        assert results
        assert not [result for result in results if "u16[" in result]
    held = phases["update"].held["sampling_masks"]
    assert compiled["write_masks"].temporary_bytes < held / 10
    read = sum(x.result_bytes for x in find_collectives(compiled["read_masks"].text, 1))
    assert 0 < read < phases["sampling"].held["sampling_masks"] / 10
