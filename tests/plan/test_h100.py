"""XLA's real GPU compiler, with no GPU."""

import dataclasses
import json
import os
import re
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding

import jaxrl
from jaxrl.config.schema import MeshConfig
from jaxrl.distributed.chips import CHIPS
from jaxrl.distributed.mesh import device_bytes, training_mesh
from jaxrl.kernels.attention import AttentionOptions, TreeMask
from jaxrl.kernels.gpu.attention import hopper_packed_attention
from jaxrl.plan.collectives import find_collectives
from jaxrl.plan.programs import plan_phases
from jaxrl.plan.topology import pod_devices
from jaxrl.plan.traffic import conditionals, open_loops, step_bytes
from jaxrl.plan.workload import Workload
from tests.helpers import ROOT, finish, flags, start

GIB = 2**30
MIB = 2**20
ONE_MIB = (512, 512)
"""The shape of a float32 array of that size."""
CACHE = (1000, 8, 16, 256)
CACHE_BYTES = 1000 * 8 * 16 * 256 * 4

pytestmark = pytest.mark.usefixtures("gpu_compiler")


def array(shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def compile_for_h100(function, *arguments, gpus=1, **options):
    """The HLO of `function`, which each GPU runs whole. Its first argument is donated."""
    mesh = Mesh(pod_devices(f"h100-{gpus}", 1), ("gpus",))
    whole = NamedSharding(mesh, jax.P())
    if gpus > 1:
        function = jax.shard_map(
            function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
        )
    jitted = jax.jit(function, in_shardings=whole, out_shardings=whole, donate_argnums=0)
    return jitted.lower(*arguments).compile(options).as_text()


def compile_steps(step, state, *inputs, **options):
    """The HLO of eight turns of `state = step(turn, state, *inputs)`."""

    def program(state, *inputs):
        return jax.lax.fori_loop(0, 8, lambda turn, state: step(turn, state, *inputs), state)

    return compile_for_h100(program, state, *inputs, **options)


def about(size):
    """Loop counters and indices move a few bytes more."""
    return pytest.approx(size, abs=1024)


def read_first_page(cache):
    """A Mosaic GPU kernel that takes the whole cache and touches 512 bytes of it."""
    from jax.experimental.pallas import mosaic_gpu

    def kernel(cache_ref, result_ref):
        result_ref[...] = cache_ref[0, 0, 0, :128] * 2

    return mosaic_gpu.kernel(kernel, out_type=array((128,)))(cache)


@pytest.mark.parametrize(("count", "hosts"), [(1, 1), (4, 1), (8, 1), (24, 3)])
def test_h100s_come_in_hosts_of_eight(count, hosts):
    devices = pod_devices(f"h100-{count}", 1)
    assert training_mesh(MeshConfig(), devices).shape["fsdp"] == count
    assert len({device.process_index for device in devices}) == hosts
    assert CHIPS[devices[0].device_kind].hbm_bytes_per_second == 3.35e12


@pytest.mark.parametrize(("share", "gib"), [("", 71), ("0.75", 59)])
def test_an_h100_has_its_share_of_79_gib(monkeypatch, share, gib):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", share)
    assert device_bytes(training_mesh(MeshConfig(), pod_devices("h100-2", 1))) == gib * GIB


def test_the_command_plans_a_run_on_two_h100s():
    with_the_compiler = {"PYTHONPATH": os.pathsep.join(sys.path)}
    settings = flags(model__dtype="bfloat16")
    process = start("plan", "--json", "--topology=h100-2", *settings, env=with_the_compiler)
    out, error = finish(process)
    plan = json.loads(out)
    assert plan["fits"]
    assert plan["hbm_bytes"] == 71 * GIB
    assert "attention by cuDNN" in plan["layout"]
    assert plan["memory_bytes"]["update"]["temporaries"] > 0
    assert plan["collectives"]["per_update"]["all-gather"]["bytes"] > plan["parameters"] / 2
    assert [line for line in error.splitlines() if not line.startswith("compiling ")] == []


def test_the_shipped_config_attends_with_the_mosaic_kernels():
    workload = Workload(jaxrl.load_config(f"{ROOT}/configs/qwen3_8b_h100_8.py"))
    workload.spec = dataclasses.replace(workload.spec, num_hidden_layers=2)
    engine = workload.engine(pod_devices("h100-8", 1))
    gradient = plan_phases(workload, engine)["update"].programs["gradient"]
    text = gradient.program.lower().as_text(debug_info=True)
    assert set(re.findall(r"packed_attention_(forward|dq|dkv)", text)) == {"forward", "dq", "dkv"}
    # The forward kernel, its one repeat under remat, and the two for the gradients.
    assert text.count("custom_call @mosaic_gpu") == 4


@pytest.mark.parametrize(
    ("tokens", "dim", "options"),
    [
        (2**17, 128, AttentionOptions()),
        (2048, 64, AttentionOptions(window=100, soft_cap=50.0)),
        pytest.param(2048, 128, AttentionOptions(), marks=pytest.mark.slow),
        pytest.param(2048, 256, AttentionOptions(), marks=pytest.mark.slow),
        pytest.param(2**14, 64, AttentionOptions(), marks=pytest.mark.slow),
        pytest.param(2**14, 256, AttentionOptions(4096, 50.0), marks=pytest.mark.slow),
    ],
)
def test_training_attention_compiles_to_one_forward_pass_and_no_loop(tokens, dim, options):
    def with_gradients(q, k, v, mask):
        output, pull_back = jax.vjp(lambda *x: hopper_packed_attention(*x, mask, options), q, k, v)
        return output, pull_back(output)

    q, k = (array((1, tokens, heads, dim), "bfloat16") for heads in (4, 1))
    mask = TreeMask(*[array((1, tokens), "int32")] * 2)
    text = compile_for_h100(with_gradients, q, k, k, mask)
    launches = re.findall(r'target="mosaic_gpu.*/packed_attention_(\w+)/', text)
    assert sorted(launches) == [*(["dk", "dq", "dv"] if dim == 256 else ["dkv", "dq"]), "forward"]
    assert " while(" not in text


def test_merged_and_asynchronous_collectives_count_their_results():
    def program(x, y):
        gathered = jax.lax.all_gather((x, y), "gpus")
        return x, gathered, jax.lax.psum_scatter(x, "gpus", tiled=True)

    text = compile_for_h100(program, array(ONE_MIB), array(ONE_MIB), gpus=4)
    sizes = {"all-gather": 0, "reduce-scatter": 0}
    for collective in find_collectives(text, open_loop_turns=1):
        sizes[collective.kind] += collective.result_bytes
    assert sizes == {"all-gather": 8 * MIB, "reduce-scatter": MIB // 4}


def test_a_step_reads_its_operands_and_writes_its_result():
    text = compile_steps(lambda _, x, y: jnp.sin(x) + y, array(ONE_MIB), array(ONE_MIB))
    assert step_bytes(text) == about(3 * MIB)
    assert open_loops(text) == 0
    assert conditionals(text) == 0


def test_a_program_without_a_loop_has_no_step():
    with pytest.raises(ValueError, match="no loop"):
        step_bytes(compile_for_h100(jnp.sin, array(ONE_MIB)))


def test_a_gather_reads_only_its_rows():
    def step(turn, x, table, rows):
        return x + table[rows + turn]

    text = compile_steps(step, array((32, 8192)), array((1000, 8192)), array((32,), "int32"))
    assert step_bytes(text) == about(3 * MIB)


def test_a_slice_and_an_update_in_place_move_only_their_part():
    def step(turn, results, inputs):
        return jax.lax.dynamic_update_index_in_dim(results, jnp.sin(inputs[turn * turn]), turn, 0)

    text = compile_steps(step, array((8, *ONE_MIB)), array((64, *ONE_MIB)))
    assert step_bytes(text) == about(2 * MIB)


def test_inner_loops_count_for_each_turn():
    def step(_, x, turns):
        x = jax.lax.fori_loop(0, 5, lambda _, x: jnp.sin(x), x)
        return jax.lax.fori_loop(0, turns, lambda _, x: jnp.cos(x), x)

    text = compile_steps(step, array(ONE_MIB), array((), "int32"))
    assert open_loops(text) == 1
    assert step_bytes(text, open_loop_turns=7) == about((5 + 7) * 2 * MIB)


def test_a_conditional_counts_as_its_costliest_branch():
    def sines(count):
        return lambda x: jax.lax.fori_loop(0, count, lambda _, x: jnp.sin(x), x)

    def compile_branches(*counts):
        branches = [sines(count) for count in counts]
        return compile_steps(lambda turn, x: jax.lax.switch(turn % 3, branches, x), array(ONE_MIB))

    # XLA adds copies around the branches, the same in both programs.
    short = compile_branches(2, 5, 3)
    long = compile_branches(4, 9, 6)
    assert conditionals(short) == 1
    assert step_bytes(long) - step_bytes(short) == about((9 - 5) * 2 * MIB)


def test_a_cublas_product_does_not_count_its_workspace():
    def step(_, x, weights):
        return x @ weights @ weights

    text = compile_steps(step, array(ONE_MIB), array(ONE_MIB), xla_gpu_enable_triton_gemm=False)
    assert "__cublas" in text
    assert step_bytes(text) == about(2 * 3 * MIB)


def test_a_collective_reads_and_writes_once():
    text = compile_steps(lambda _, x: jax.lax.psum(jnp.sin(x), "gpus"), array(ONE_MIB), gpus=2)
    assert step_bytes(text) == about(2 * 2 * MIB)


def test_the_cache_counts_only_for_the_tokens_written_if_a_mosaic_kernel_reads_it():
    def step(turn, state, pages, new):
        cache, total = state
        cache = cache.at[pages, :, turn].set(new)
        return cache, total + read_first_page(cache)[0]

    new = array((128, 8, 256))  # 1 MiB
    text = compile_steps(step, (array(CACHE), array(())), array((128,), "int32"), new)
    expected = 2 * MIB + 512 + 512  # the tokens in and out, their pages, the kernel's result
    assert step_bytes(text, [CACHE]) == about(expected)
    assert step_bytes(text) == about(expected + CACHE_BYTES)


def test_the_cache_counts_in_full_if_anything_else_passes_over_it():
    def step(_, state):
        cache, total = state
        cache = jnp.sin(cache)
        return cache, total + read_first_page(cache)[0]

    text = compile_steps(step, (array(CACHE), array(())))
    assert step_bytes(text, [CACHE]) == about(2 * CACHE_BYTES)


def test_a_copy_of_the_cache_is_counted():
    def step(turn, caches):
        _, current = caches
        return current, current.at[turn, 0, 0, 0].set(1)

    text = compile_steps(step, (array(CACHE), array(CACHE)))
    assert step_bytes(text, [CACHE]) >= 2 * CACHE_BYTES
