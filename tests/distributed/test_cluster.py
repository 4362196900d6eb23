import os
from unittest import mock

import jax
import pytest
from jax._src import cloud_tpu_init
from jax._src.clusters.cloud_tpu_cluster import GkeTpuCluster

from jaxrl.distributed import cluster
from jaxrl.errors import RunError
from tests import helpers

SLURM = {
    "SLURM_STEP_NODELIST": "a,b",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_NTASKS": "8",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
}
OMPI = {
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, None),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}, None),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "KUBERNETES_SERVICE_HOST": "c"}, None),
        (SLURM, ("slurm", 8, 5, [1])),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}, ("slurm", 8, 5, [2, 3])),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "1"}, ("slurm", 8, 5, [])),
        (SLURM | {"SLURM_STEP_NUM_NODES": "8", "SLURM_LOCALID": "0"}, ("slurm", 8, 5, [])),
        (
            SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_PER_TASK": "4"},
            ("slurm", 8, 5, []),
        ),
        (SLURM | OMPI, ("ompi", 4, 3, [2, 3])),
    ],
)
def test_launchers_are_detected_and_share_out_the_gpus(monkeypatch, env, expected):
    monkeypatch.setattr(cloud_tpu_init, "running_in_cloud_tpu_vm", False)
    monkeypatch.setattr(cluster.glob, "glob", lambda _: ["a GPU"] * 4)
    found = cluster.detect(env)
    assert (found and tuple(found.values())) == expected


@pytest.mark.parametrize(
    ("env", "method"),
    [
        ({}, "gcetpu"),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, "gketpu"),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, "gketpu"),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, None),
        ({"TPU_SKIP_MDS_QUERY": "1"}, None),
        ({"JAX_PLATFORMS": "cpu"}, None),
    ],
)
def test_a_machine_with_tpu_chips_is_asked_about_its_pod(monkeypatch, env, method):
    monkeypatch.setattr(cloud_tpu_init, "running_in_cloud_tpu_vm", True)
    assert (cluster.detect(env) or {}).get("cluster_detection_method") == method


def test_a_lone_process_never_starts_the_distributed_runtime(monkeypatch):
    monkeypatch.delattr(jax.distributed, "initialize")
    assert not cluster.join(None, None, None, 20)
    monkeypatch.setattr(cluster, "detect", lambda _: {"cluster_detection_method": "slurm"})
    assert not cluster.join(None, 1, None, 20)


def test_an_open_mpi_that_names_no_launcher_is_asked_for_an_address(fork, tmp_path):
    process = fork("train", f"--workdir={tmp_path}", env=OMPI)
    assert "give --coordinator_address" in helpers.finish(process, 2)[1]


def test_a_short_heartbeat_does_not_shorten_the_wait_at_the_end():
    with mock.patch.object(cluster, "jax", **{"process_count.return_value": 2}) as fake:
        cluster.join("127.0.0.1:1", 2, 0, heartbeat_seconds=6)
    options = fake.distributed.initialize.call_args.kwargs
    assert options["heartbeat_timeout_seconds"] == 6
    assert "shutdown_timeout_seconds" not in options


def test_a_file_of_tpu_addresses_comes_first_and_reaches_jax(monkeypatch, tmp_path):
    monkeypatch.setattr(cloud_tpu_init, "running_in_cloud_tpu_vm", True)
    file = tmp_path / "addresses"
    env = {"TPU_PROCESS_ADDRESSES_PATH": str(file), "TPU_PROCESS_ADDRESSES": "a:1"}
    with pytest.raises(RunError, match="Cannot read TPU_PROCESS_ADDRESSES_PATH"):
        cluster.detect(env)
    file.write_text("\n")
    with pytest.raises(RunError, match="is empty"):
        cluster.detect(env)
    file.write_text("a:1\n")
    assert cluster.detect(env | {"TPU_PROCESS_ADDRESSES": "a:1,b:1"}) is None

    file.write_text(" a:1,b:1\n")
    with mock.patch.dict(os.environ, env, clear=True), mock.patch.object(cluster, "jax") as fake:
        fake.process_count.return_value = 2
        assert cluster.join(None, None, None, 20)
        assert GkeTpuCluster._get_worker_list_in_slice() == ["a:1", "b:1"]
    assert fake.distributed.initialize.call_args.kwargs["cluster_detection_method"] == "gketpu"
