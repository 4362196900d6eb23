"""A critic in a plan. Its programs are compiled for H100s, and not run."""

import re

import pytest

import jaxrl
from jaxrl.plan.pod import PodPlan
from jaxrl.plan.text import render
from jaxrl.plan.topology import pod_devices
from jaxrl.plan.workload import Workload
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("gpu_compiler")

HEAD = 151_936 * 4096
"""The numbers in Qwen3-8B's output head."""


def plan(changes=None, gpus=8):
    config = jaxrl.load_config(f"{ROOT}/configs/qwen3_8b_ppo_h100_8.py", changes or {})
    workload = Workload(config)
    return workload, PodPlan(workload, pod_devices(f"h100-{gpus}", 1))


@pytest.mark.slow
def test_a_critics_memory_is_counted_and_taken_from_the_pool():
    same = {"mesh.sampler_tensor": 2}
    _, without = plan(same | {"algorithm.name": "reinforce_pp"})
    _, full = plan(same)
    held = full.phases["sampling"].held
    assert held["critic_weights"] == pytest.approx(held["weights"] - 4 * HEAD / 8, rel=1e-4)
    assert held["critic_optimizer"] == pytest.approx(2 * held["critic_weights"])
    lost = without.phases["sampling"].held["kv_cache"] - held["kv_cache"]
    assert lost == pytest.approx(3 * held["critic_weights"], rel=0.05)
    assert full.phases["critic"].held["gradients"] == held["critic_weights"]


@pytest.mark.slow
def test_a_critic_may_be_a_smaller_model_or_an_adapter_on_the_policys_base():
    _, smaller = plan({"critic.path": "Qwen/Qwen3-0.6B"})
    assert smaller.engine.held_bytes["critic_weights"] == pytest.approx(596e6 * 4 / 8, rel=0.01)
    _, adapted = plan({"model.lora_rank": 32})
    held = adapted.engine.held_bytes
    assert held["critic_weights"] == pytest.approx(held["optimizer"] / 2, rel=0.01)


@pytest.mark.slow
def test_a_critic_that_does_not_fit_is_named():
    _, pod = plan(gpus=2)
    assert not pod.describe()["fits"]
    assert "set critic.path to a smaller model" in pod.advice()


@pytest.mark.slow
def test_the_shipped_config_fits_and_its_critic_has_no_logits():
    workload, pod = plan()
    pod.compile(print)
    described = pod.describe()
    print(render(workload.counts() | described | {"notes": [], "topology": "h100-8"}))
    assert described["fits"]
    assert described["memory_bytes"]["critic"]["temporaries"] > 2**30

    def with_the_vocabulary(compiled):
        return set(re.findall(r"\[([\d,]*151936[\d,]*)\]", compiled.text))

    embeddings = {"151936,512", "151936,1,512"}
    assert with_the_vocabulary(pod.compiled["update"]["gradient"]) > {"151936,512"}
    for name in ("gradient", "values"):
        assert with_the_vocabulary(pod.compiled["critic"][name]) <= embeddings
