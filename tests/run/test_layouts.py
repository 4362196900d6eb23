import functools
import json
import shutil
from dataclasses import replace

import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu

from jaxrl.kernels.backends import Kernels, PagedKernel
from jaxrl.kernels.gpu.by_sequence import cudnn_attention
from jaxrl.kernels.tpu.attention import tpu_packed_attention
from jaxrl.kernels.tpu.paged import tpu_attention
from jaxrl.sampler.sampling import choose_tokens
from jaxrl.storage.paths import locate
from jaxrl.trainer.sizes import BatchSizer
from tests import helpers
from tests.helpers import Folder, assert_same_to_rounding, write_rows

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {
        "data__train": write_rows(folder / "train", 3),
        "data__eval": {"one": write_rows(folder / "a", 1), "three": write_rows(folder / "b", 3)},
        "rollout__prompts_per_step": 5,
        "rollout__stop_strings": ["1", "23"],
        "run__max_epochs": 4,
        "run__max_steps": None,
        "eval__temperature": 1.0,
        "eval__samples_per_prompt": 2,
    }


@pytest.fixture(scope="module")
def one_device(tmp_path_factory, options):
    return helpers.train(tmp_path_factory.mktemp("one"), **options)


@pytest.mark.parametrize(
    ("shape", "micro_batch"),
    [
        ((2, 2, 2), 24),
        pytest.param((8, 1, 1), 16, marks=pytest.mark.slow),
        pytest.param((1, 8, 1), None, marks=pytest.mark.slow),
    ],
)
def test_any_mesh_gives_the_one_device_run(train, options, one_device, shape, micro_batch):
    mesh = dict(zip(("mesh__data", "mesh__fsdp", "mesh__tensor"), shape, strict=True))
    run = train(devices=8, optimizer__micro_batch_tokens_per_shard=micro_batch, **mesh, **options)
    assert_same_to_rounding(run, one_device)


def test_two_processes_give_the_one_device_run(tmp_path, hosts, options, one_device):
    arguments = "train", f"--workdir={tmp_path}", *helpers.flags(**options)
    leader, follower = helpers.finish_all(hosts(2, *arguments, devices=2))
    assert "step 3/3" in leader[1]
    assert (leader[0], *follower) == ("", "", "")
    assert_same_to_rounding(Folder(tmp_path), one_device)
    last = one_device.evaluations[-1]
    assert [last[f"eval/{name}prompts"] for name in ("", "one/", "three/")] == [4, 1, 3]


@pytest.mark.pod
@pytest.mark.slow
def test_four_slurm_tasks_with_three_rows_give_the_one_device_run(tmp_path, options, one_device):
    address = helpers.free_address()
    slurm = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "4",
        "JAX_COORDINATOR_PORT": address.partition(":")[2],
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    arguments = "train", f"--workdir={tmp_path}", *helpers.flags(mesh__tensor=2, **options)
    tasks = [
        helpers.start(*arguments, env=slurm | {"SLURM_PROCID": i, "SLURM_LOCALID": i})
        for i in "0123"
    ]
    try:
        helpers.finish_all(tasks)
    finally:
        for task in tasks:
            task.kill()
    assert json.loads((tmp_path / "config.json").read_text())["layout"]["processes"] == 4
    assert_same_to_rounding(Folder(tmp_path), one_device)
    assert {"reward/pass@4", "correct/length_p50"} < one_device.metrics[0].keys()


@pytest.mark.pod
@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_an_accelerators_kernels_and_scanned_layers_give_the_same_run(
    train, tmp_path, monkeypatch, platform
):
    kernels = {
        "tpu": Kernels(
            "Pallas", tpu_packed_attention, PagedKernel("Pallas", tpu_attention, tpu_attention)
        ),
        "gpu": Kernels(
            "cuDNN's stand-in", functools.partial(cudnn_attention, implementation="xla")
        ),
    }[platform]
    model = shutil.copytree(locate("example:reverse"), tmp_path / "model")
    mixed = {"model_type": "gemma3_text", "sliding_window": 3, "sliding_window_pattern": 2}
    config = json.loads((model / "config.json").read_text()) | mixed | {"head_dim": 8}
    (model / "config.json").write_text(json.dumps(config))
    plain = train("plain", model__path=model)

    shape = BatchSizer._shape
    monkeypatch.setattr(BatchSizer, "_shape", lambda *a: replace(shape(*a), scan_layers=True))
    monkeypatch.setattr("jaxrl.models.model.choose_kernels", lambda *_: kernels)
    with pltpu.force_tpu_interpret_mode(True):
        run = train(devices=4, mesh__tensor=2, model__remat=True, model__path=model)
    assert kernels.packed_name in (run.path / "config.json").read_text()
    assert_same_to_rounding(run, plain)
    assert helpers.model(helpers.config(model__kernels="xla")).kernels == Kernels()


@pytest.mark.usefixtures("own_programs")
@pytest.mark.parametrize("shards", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_the_lengths_of_correct_samples_reach_the_log(train, monkeypatch, shards):
    def stop_at_100_plus_index(logits, params, *rest):
        _, fields = choose_tokens(logits, params, *rest)
        return jnp.where(params.key_position == 99 + params.sample_index, 2, 5), fields

    monkeypatch.setattr("jaxrl.sampler.runner.choose_tokens", stop_at_100_plus_index)
    run = train(
        devices=shards,
        mesh__data=shards,
        rollout__max_new_tokens=110,
        rollout__slots_per_replica=3,
        reward__functions=helpers.reward("odd"),
        run__max_steps=1,
    )
    assert [len(s["tokens"]) for s in run.samples if s["reward"]] == [101, 103, 105, 107]
    (metrics,) = run.metrics
    names = "count", "length_mean", "length_p25", "length_p50", "length_p75"
    assert [metrics[f"correct/{name}"] for name in names] == [4, 104, 102.5, 104, 105.5]
    assert [metrics[f"reward/pass@{k}"] for k in (1, 2, 4)] == pytest.approx([0.5, 5 / 6, 1])
