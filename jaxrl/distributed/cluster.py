"""A job with several processes: detecting the others, connecting to them, and leaving them.

Only the environment and the machine's own devices decide. JAX's detection is never left to search,
as it may ask a metadata server.
"""

import atexit
import contextlib
import glob
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from jax._src import api, cloud_tpu_init

from jaxrl.errors import InputError, RunError

_GPU_FILES = "/dev/nvidia[0-9]*"
_ADDRESSES = "TPU_PROCESS_ADDRESSES"
_ADDRESSES_PATH = "TPU_PROCESS_ADDRESSES_PATH"


def detect(env: Mapping[str, str]) -> dict[str, Any] | None:
    """Arguments for `jax.distributed.initialize`, or None for a lone process."""
    platforms = env.get("JAX_PLATFORMS") or "tpu"
    if cloud_tpu_init.running_in_cloud_tpu_vm and "tpu" in platforms:
        hosts = _addresses_in_file(env) or env.get(_ADDRESSES) or env.get("TPU_WORKER_HOSTNAMES")
        if hosts:
            alone = "," not in hosts and int(env.get("MEGASCALE_NUM_SLICES") or 1) == 1
            return None if alone else {"cluster_detection_method": "gketpu"}
        # On a TPU VM the metadata server describes the slice, to the TPU runtime as well.
        return None if "TPU_SKIP_MDS_QUERY" in env else {"cluster_detection_method": "gcetpu"}

    count = int(env.get("OMPI_COMM_WORLD_SIZE", 1))
    if count > 1:
        method = "ompi"
        rank = env["OMPI_COMM_WORLD_RANK"]
        local_rank = int(env.get("OMPI_COMM_WORLD_LOCAL_RANK", 0))
        local_count = int(env.get("OMPI_COMM_WORLD_LOCAL_SIZE", count))
    elif "SLURM_STEP_NODELIST" in env:
        count = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1"))
        method = "slurm"
        rank = env.get("SLURM_PROCID", "0")
        local_rank = int(env.get("SLURM_LOCALID", 0))
        local_count = -(-count // int(env.get("SLURM_STEP_NUM_NODES", 1)))
    if count == 1:
        return None
    return {
        "cluster_detection_method": method,
        "num_processes": count,
        "process_id": int(rank),
        "local_device_ids": _local_gpus(env, local_rank, local_count),
    }


def _addresses_in_file(env: Mapping[str, str]) -> str | None:
    """The addresses of a TPU slice's processes, if the environment names a file that has them."""
    path = env.get(_ADDRESSES_PATH)
    if not path:
        return None
    try:
        addresses = Path(path).read_text().strip()
    except OSError as error:  # The platform writes the file, so it may yet come.
        raise RunError(f"Cannot read {_ADDRESSES_PATH}={path}: {error.strerror}.") from error
    if not addresses:
        raise RunError(f"The file {_ADDRESSES_PATH}={path} is empty.")
    return addresses


def _local_gpus(env: Mapping[str, str], local_rank: int, local_count: int) -> list[int]:
    """This process's share of its node's GPUs. An empty list means all that are visible.

    Left to itself, JAX would use one GPU, even for a node's only process.
    """
    listed = env.get("CUDA_VISIBLE_DEVICES")
    visible = len(listed.split(",") if listed else glob.glob(_GPU_FILES)) or local_count
    is_bound = "SLURM_GPUS_PER_TASK" in env or int(env.get("SLURM_GPUS_ON_NODE", 0)) > visible
    if local_count == 1 or visible < local_count or (listed and is_bound):
        return []  # There is nothing to share out, or the launcher has done it.
    share = visible // local_count
    return list(range(local_rank * share, (local_rank + 1) * share))


def join(address: str | None, count: int | None, index: int | None, heartbeat_seconds: int) -> bool:
    """Connect to the given or detected processes, and return whether there are others."""
    if count == 1:
        return False
    options: dict[str, Any] | None
    if count is None:
        options = detect(os.environ)
    else:
        options = {
            "cluster_detection_method": "deactivate",
            "num_processes": count,
            "process_id": index,
        }
    if options is None:
        if address:
            raise InputError(
                "Give --coordinator_address, --num_processes and --process_id together."
            )
        return False

    # JAX's own handler would swallow SIGTERM; the loop has one that all hosts obey together.
    jax.config.update("jax_enable_preemption_service", False)
    if address and address.startswith(("127.", "localhost:", "[::1]")):
        options["coordinator_bind_address"] = address
    if options["cluster_detection_method"] == "gketpu" and (
        addresses := _addresses_in_file(os.environ)
    ):
        os.environ[_ADDRESSES] = addresses  # Before 0.12.2, JAX does not read the file.
    if address and "num_processes" in options:
        options["cluster_detection_method"] = "deactivate"
    if options["cluster_detection_method"] == "ompi" and "OMPI_MCA_orte_hnp_uri" not in os.environ:
        raise InputError(
            "Open MPI 5 does not say where process 0 runs; give --coordinator_address=HOST:PORT."
        )
    with _waiting():
        jax.distributed.initialize(address, heartbeat_timeout_seconds=heartbeat_seconds, **options)
    return jax.process_count() > 1


def leave(seconds: float) -> None:
    """Disconnect together with the other processes, or give up on them after `seconds`.

    Until they have all disconnected, the end of one aborts the others, and their exit statuses are
    lost. So does JAX's own limit on this wait, of 300 seconds.
    """
    if not jax.distributed.is_initialized():
        return
    sys.stdout.flush()
    waiting = threading.Thread(target=jax.distributed.shutdown, daemon=True)
    waiting.start()
    waiting.join(seconds)
    if waiting.is_alive():
        atexit.unregister(api.clean_up)  # It would wait for them again.


@contextlib.contextmanager
def _waiting() -> Iterator[None]:
    """A context for waiting for the other processes, which prints a notice after 30 seconds.

    No Python handler runs while JAX waits, so signals get their default action and end the process.
    """
    notice = "waiting for the other processes, for up to 5 minutes; --num_processes=1 runs alone"
    timer = threading.Timer(30, lambda: print(notice, file=sys.stderr, flush=True))
    previous = {
        number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGTERM)
    }
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        for number, handler in previous.items():
            signal.signal(number, handler)
