import json
import re

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.config.parse import parse
from jaxrl.errors import InputError
from jaxrl.plan.collectives import find_collectives
from jaxrl.plan.pod import PodPlan
from jaxrl.plan.programs import Compiled, plan_phases
from jaxrl.plan.topology import parse_topology
from jaxrl.plan.workload import Workload
from tests import helpers
from tests.helpers import ROOT, flags, write_rows

ASYNCHRONOUS = {"rollout__prompts_in_flight": 5, "rollout__max_new_tokens": 40}


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def plan(*arguments, status=0):
        result, captured = main.run(["plan", *arguments]), capsys.readouterr()
        assert result == status, captured.err
        return captured

    return plan


@pytest.mark.parametrize(("steps", "epochs"), [(None, None), (2, 1), (None, 3), (4, None)])
def test_the_counts_are_those_of_the_run(plan, train, tmp_path, steps, epochs):
    rows = [{"prompt": f"{i}="} for i in range(5)]
    options = {"data__train": write_rows(tmp_path / "d", rows), "optimizer__passes_per_step": 2}
    options |= {"run__max_steps": steps, "run__max_epochs": epochs}
    planned = json.loads(plan("--json", *flags(**options), "--config.mesh.data=64").out)
    run = train(**options)
    assert planned["rows"] == 5
    assert planned["steps"] == run.summary["step"]
    assert planned["updates"] == run.summary["train/updates"]
    assert planned["samples"] == len(run.samples)
    assert planned["prompt_tokens"] == sum(len(s["prompt_tokens"]) for s in run.samples[::4])


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("1b_v5e_8", 1_235_814_400), ("8b_gpu_8", 8_030_261_248), ("70b_v5p_128", 70_553_706_496)],
)
def test_a_shipped_config_is_planned_without_the_hub_and_says_so(plan, name, parameters):
    text = plan(f"--config={ROOT}/configs/llama3_{name}.py").out
    assert re.search(rf"parameters +{parameters:,}\nrows +unknown\nsteps +500\n", text)
    assert "the shape that jaxrl ships" in text
    assert "each prompt counts as 512 tokens" in text


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("meta-llama/Llama-2-7b-chat-hf", 6_738_415_616),
        ("mistralai/Mistral-7B-Instruct-v0.1", 7_241_732_096),
        ("Qwen/Qwen2.5-0.5B-Instruct", 494_032_768),
        ("Qwen/Qwen3-0.6B", 596_049_920),
        ("Qwen/Qwen3-8B", 8_190_735_360),
        ("google/gemma-2-2b-it", 2_614_341_888),
        ("google/gemma-3-1b-it", 999_885_952),
    ],
)
def test_each_familys_shape_has_its_published_size(plan, name, parameters):
    output = plan("--json", f"--config.model.path=example:shapes/{name}").out
    assert json.loads(output)["parameters"] == parameters


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.model.path=meta-llama/Llama-9", "the hub did not supply it"),
        ("--config.data.train=nowhere", "No data file matches"),
        ("--config.rollout.samples_per_prompt=1", "no baseline"),
        ("--config.reward.functions=nope", "'nope' is not built in"),
        ("--config.optimizer.micro_batch_tokens_per_shard=1", "at least 12"),
        ("--slices=2", "needs --topology"),
        ("--topology=v9-8", "must look like"),
        ("--topology=h100", "must be h100-N"),
        ("--topology=h100-0", "must be h100-N"),
        ("--topology=h100-3", "must be h100-N"),
        ("--topology=h100-12", "must be h100-N"),
    ],
)
def test_a_mistake_is_not_planned_around(plan, flag, message):
    assert message in plan(*flags(), flag, status=2).err


@pytest.mark.parametrize("name", ["h100_8", "v6e_64"])
def test_the_long_response_configs_are_planned_without_the_hub(plan, name):
    planned = json.loads(plan(f"--config={ROOT}/configs/qwen3_8b_{name}.py", "--json").out)
    assert planned["parameters"] == 8_190_735_360
    assert planned["max_response_tokens"] == planned["steps"] * 512 * 16 * 16384


@pytest.mark.parametrize("name", ["h100_8", "v5p_128"])
def test_the_configs_with_experts_are_planned_without_the_hub(plan, name):
    planned = json.loads(plan(f"--config={ROOT}/configs/qwen3_30b_a3b_{name}.py", "--json").out)
    assert planned["parameters"] == 30_532_122_624


def test_h100s_have_no_slices(plan):
    assert "--slices is for TPUs" in plan(*flags(), "--topology=h100-8", "--slices=2", status=2).err


def test_h100s_need_the_cuda_extra(plan, monkeypatch):
    monkeypatch.setattr("jaxrl.plan.topology.has_gpu_compiler", lambda: False)
    assert "`cuda` extra" in plan(*flags(), "--topology=h100-8", status=2).err


def test_an_agents_plan_counts_every_turn_and_needs_a_chat_template(plan):
    lookup = f"--config={ROOT}/configs/lookup.py"
    planned = json.loads(plan(lookup, "--json").out)
    assert planned["max_response_tokens"] == planned["samples"] * 16 * 3
    assert planned["prompt_tokens"] is None
    assert "no chat template" in plan(lookup, "--config.model.path=example:reverse", status=2).err


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("v4-8", ("v4", [2, 2, 1])),
        ("v4-32", ("v4", [2, 2, 4])),
        ("v5e-1", ("v5e", [1, 1])),
        ("v5litepod-8", ("v5e", [2, 4])),
        ("v5p-64", ("v5p", [2, 4, 4])),
        ("v5p:4x4x12", ("v5p", [4, 4, 12])),
        ("v6e-256", ("v6e", [16, 16])),
        ("7x-128", ("tpu7x", [4, 4, 4])),
    ],
)
def test_a_slices_name_gives_its_published_shape(name, expected):
    assert parse_topology(name) == expected


@pytest.mark.parametrize("name", ["", "v5e", "v5e-0", "v5e-12", "v4-4", "v5p-1", "v5e:2x2x2"])
def test_other_names_are_refused(name):
    with pytest.raises(InputError, match="--topology"):
        parse_topology(name)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        (ASYNCHRONOUS | {"algorithm__kl_weight": 0.1}, 8),
        pytest.param({"algorithm__name": "sft"}, 4, marks=pytest.mark.slow),
    ],
)
def test_the_plan_compiles_the_very_programs_that_train_runs(train, tmp_path, options, count):
    options = options | {"mesh__tensor": 2, "data__eval": write_rows(tmp_path / "d", 3)}

    def programs(folder, action):
        jax.clear_caches()
        jax.config.update("jax_dump_ir_to", str(tmp_path / folder))
        jax.config.update("jax_include_debug_info_in_dumps", False)
        try:
            action()
        finally:
            jax.config.update("jax_dump_ir_to", "")
        return {file.read_text() for file in (tmp_path / folder).glob("*compile.mlir")}

    workload = Workload(parse({}, helpers.settings(**options)))
    phases = plan_phases(workload, workload.engine(jax.devices()[:4])).values()
    listed = [program for phase in phases for program in phase.programs.values()]
    ran = programs("ran", lambda: train(devices=4, **options))
    planned = programs("planned", lambda: [program.compile() for program in listed])
    assert len(planned) >= count
    assert [text[:80] for text in planned - ran] == []
    others = {re.match(r"module @jit_(\w+)", text)[1] for text in ran - planned}
    # The rest make arrays that the plan counts, time this CPU's peak, or serve a checkpoint.
    makers = {"_initial", "init_fn", "_leave_unwritten", "zero_gradients", "_summed_loss"}
    assert others <= makers | {"matmul", "slice", "_sum_of_bits"}


def test_widened_rows_count_for_the_memory_and_usual_ones_for_the_collectives(monkeypatch):
    changes = {"rollout.max_context_tokens": 128, "rollout.prompts_per_step": 64}
    changes |= {"rollout.samples_per_prompt": 2, "algorithm.kl_weight": 0.1}
    workload = Workload(jaxrl.load_config(f"{ROOT}/configs/lookup.py", changes))
    monkeypatch.setattr("jaxrl.plan.pod.CHIPS", {"cpu": None})
    pod = PodPlan(workload, jax.devices()[:1])
    programs = pod.phases["update"].programs
    for label in ("gradient", "reference"):
        usual = programs[label].program.arguments[0]
        assert programs[f"widest {label}"].program.arguments[0].tokens > usual.tokens

    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], ("d",)), jax.P("d"))
    text = jax.jit(lambda x: x.sum(), in_shardings=split).lower(np.ones(4)).compile().as_text()
    compiled = Compiled(text=text, temporary_bytes=0, code_bytes=0)
    pod.compiled["update"] = {"gradient": compiled, "widest gradient": compiled}
    collectives = pod._collectives()
    samples = 64 * workload.config.rollout.samples_per_prompt
    micro_batches = collectives["micro_batches_per_update"]
    assert micro_batches * usual.tokens >= samples * workload.limits.response_tokens
    assert collectives["per_update"]["all-reduce"]["count"] == micro_batches


def test_collectives_are_counted_through_loops():
    def program(x, turns):
        x = jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.psum(x * x, "d"), x)
        x = jax.lax.fori_loop(0, turns, lambda _, x: jax.lax.all_gather(x, "d").prod(0), x)
        return jax.lax.psum(x[:2], "d")

    whole, mesh = jax.P(), jax.sharding.Mesh(jax.devices()[:4], ("d",))
    mapped = jax.shard_map(program, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    text = jax.jit(mapped).lower(np.ones(3, np.float32), 1).compile().as_text()
    assert sorted(find_collectives(text, open_loop_turns=7)) == [
        ("all-gather", 48, 7, True),
        ("all-reduce", 8, 1, False),
        ("all-reduce", 12, 5, True),
    ]


def test_a_loop_that_exchanges_tokens_has_its_own_number_of_turns():
    def program(x, turns):
        x = jax.lax.fori_loop(0, turns, lambda _, x: jax.lax.all_to_all(x * x, "d", 0, 0), x)
        return jax.lax.fori_loop(0, turns, lambda _, x: jax.lax.psum(x * x, "d"), x)

    whole, mesh = jax.P(), jax.sharding.Mesh(jax.devices()[:4], ("d",))
    mapped = jax.shard_map(program, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    text = jax.jit(mapped).lower(np.ones(4, np.float32), 1).compile().as_text()
    found = find_collectives(text, open_loop_turns=7, exchange_rounds=3)
    assert {x.kind: x.times for x in found} == {"all-to-all": 3, "all-reduce": 7}


def test_a_program_that_the_run_lacks_has_no_collectives():
    assert find_collectives("", open_loop_turns=1) == []
