"""The scripts with real jaxrl processes on loopback."""

import contextlib
import shlex
import socket
import sys

import pytest

from tests import helpers
from tests.helpers import Folder, assert_identical, finish, flags, wait_for, write_rows
from tests.launch.world import World

pytestmark = pytest.mark.pod

STEPS = 5
REWARD = """
import os, pathlib, time

def reward(sample):
    # With a gate, step 4 waits here until the test has preempted it.
    if "GATE" in os.environ and sample.sample_index >= 24:
        gate = pathlib.Path(os.environ["GATE"])
        gate.with_name("reached").touch()
        while gate.exists():
            time.sleep(0.05)
    return sum(sample.tokens) % 3 / 2 + sample.sample_index % 4 / 100
"""


@pytest.fixture(scope="module")
def prepare():
    def prepare(world, more_flags=""):
        jaxrl = f'{shlex.quote(sys.executable)} -m jaxrl "$@" {more_flags}'
        world.install("jaxrl", f"#!/bin/sh\nexec {jaxrl}")
        world.export(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", **helpers.cache_variables())
        world.export(PYTHONPATH=str(helpers.ROOT))  # this checkout, whichever is installed
        (world.task / "task.py").write_text(REWARD)
        write_rows(world.task / "rows.jsonl", 5)
        settings = flags(
            reward__functions=["task.py:reward"],
            reward__timeout_seconds=300,
            run__max_steps=STEPS,
            checkpoint__every_steps=2,
        )
        return "--", f"--workdir={world.path / 'run'}", *settings, "--config.data.train=rows.jsonl"

    return prepare


@pytest.fixture(scope="module")
def unbroken(prepare, tmp_path_factory):
    with contextlib.closing(World(tmp_path_factory.mktemp("unbroken"))) as world:
        world.run("local.sh", "--processes=2", *prepare(world))
    return Folder(world.path / "run")


@pytest.mark.slow
def test_the_local_script_trains_one_run_to_its_end(unbroken):
    assert unbroken.column("step") == list(range(1, STEPS + 1))
    assert unbroken.summary["step"] == STEPS


@pytest.mark.skipif(sys.platform != "linux", reason="TPU workers run Linux")
@pytest.mark.slow
def test_a_pod_that_is_preempted_gives_the_unbroken_run(world, prepare, unbroken):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    train = prepare(
        world, f"--coordinator_address={address} --num_processes=2 --process_id=$WORKER"
    )
    gate, workdir = world.path / "gate", world.path / "run"
    gate.touch()
    pod = "pod", "--zone=z", "--type=v4-16", "--spot", "--shared-workdir", "--env=GATE"
    options = "--poll=1", "--max-failures=1"
    process = world.start("tpu.sh", "run", *pod, *options, *train, env={"GATE": str(gate)})

    wait_for((world.path / "reached").exists, process)
    wait_for((workdir / "checkpoints" / "2").exists, process)
    first_step = workdir / "samples" / "000001.jsonl"
    written = first_step.stat().st_mtime_ns
    world.suspend()  # the deletion that follows kills the workers without notice
    wait_for(lambda: sum(call[0] == "create" for call in world.calls("gcloud")) == 2, process)
    gate.unlink()
    finish(process)

    assert first_step.stat().st_mtime_ns == written, "it started over"
    assert_identical(Folder(workdir), unbroken)
    assert world.tpu is None
