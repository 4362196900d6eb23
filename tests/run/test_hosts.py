"""Several real processes on loopback, and what goes wrong among them."""

import os
import shutil
import signal

import pytest

from tests import helpers
from tests.helpers import Folder, finish, finish_all, flags, wait_for, write_rows

pytestmark = [pytest.mark.pod, pytest.mark.usefixtures("shared_programs", "inline_rewards")]

SAMPLES_PER_STEP = 12
# Only a hang reaches this. The default heartbeat of 300 s would.
NO_HANG = 90


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("data") / "d", 7)
    return {
        "data__train": data,
        "data__eval": data,
        "reward__functions": helpers.reward("gated"),
        "rollout__prompts_per_step": 3,
        "run__max_steps": None,
        "run__max_epochs": 2,
        "checkpoint__every_steps": 2,
    }


@pytest.fixture(scope="module")
def launch(fork_hosts, options):
    def launch(workdir, own=lambda _: (), **changes):
        settings = flags(**options | changes)
        return fork_hosts(
            2, "train", f"--workdir={workdir}", "--heartbeat_seconds=6", *settings, own=own
        )

    return launch


@pytest.fixture(scope="module")
def unbroken(launch, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    finish_all(launch(workdir))
    return Folder(workdir)


@pytest.fixture
def stalled(launch, tmp_path_factory, monkeypatch):
    """Launch, and return once the rollout of a step is stuck, with a way to let it go on."""
    gates = tmp_path_factory.mktemp("gates")
    monkeypatch.setenv("GATES", str(gates))

    def stalled(step, *arguments, **options):
        (gate := gates / str((step - 1) * SAMPLES_PER_STEP)).touch()
        (gates / "reached").unlink(missing_ok=True)
        processes = launch(*arguments, **options)
        wait_for((gates / "reached").exists, processes[0])
        return processes, gate.unlink

    return stalled


def test_a_signal_on_the_last_host_stops_all_and_one_host_resumes(
    stalled, unbroken, options, tmp_path
):
    processes, release = stalled(4, tmp_path)
    processes[-1].send_signal(signal.SIGTERM)
    for process in processes:
        assert "Traceback" not in finish(process, 75, NO_HANG)[1]
    assert Folder(tmp_path).saved_steps == [2, 3]
    release()
    helpers.train(tmp_path, **options)
    helpers.assert_same_to_rounding(Folder(tmp_path), unbroken)


@pytest.mark.slow
def test_a_dead_or_failing_host_ends_the_other_and_no_bit_changes(
    launch, stalled, unbroken, options, tmp_path
):
    workdir = tmp_path / "run"
    for step, victim in ((2, 0), (4, 1)):
        processes, release = stalled(step, workdir)
        processes[victim].kill()
        assert processes[1 - victim].wait(NO_HANG) not in (0, 2, 75)
        release()

    own_copy = shutil.copy(options["data__train"], tmp_path / "copy")
    processes, release = stalled(4, workdir, own=lambda i: [f"--config.data.train={own_copy}"] * i)
    os.remove(own_copy)
    release()
    for process in processes:
        errors = finish(process, 1, NO_HANG)[1]
        assert f"On process 1: Cannot read {own_copy} any more" in errors
        assert "Traceback" not in errors
    assert Folder(workdir).saved_steps[-1] == 4

    finish_all(launch(workdir))
    helpers.assert_identical(Folder(workdir), unbroken)


def test_a_leader_that_is_late_and_a_host_that_is_stuck_both_exit_75(fork_hosts, tmp_path):
    """The leader waits for Weights & Biases for longer than a host that ends alone would wait."""
    (tmp_path / "config.py").write_text(
        """
import atexit, signal, sys, threading, time, unittest.mock
from jaxrl.cli import shutdown
from jaxrl.metrics import wandb_writer
from jaxrl.run import lifecycle

wandb_writer._CLOSE_SECONDS = 3
shutdown.GRACE_SECONDS = 0.3
sys.modules["wandb"] = unittest.mock.MagicMock(__spec__="wandb")
sys.modules["wandb"].init.side_effect = lambda **_: time.sleep(600)
threading.Thread(target=time.sleep, args=(600,)).start()
atexit.register(print, "the handler ran")

def stop_at_once(run_steps=lifecycle.run_steps, **parts):
    signal.raise_signal(signal.SIGTERM)
    return run_steps(**parts)

lifecycle.run_steps = stop_at_once

def get_config():
    return {"log": {"wandb_project": "unreachable"}}
"""
    )
    arguments = f"--workdir={tmp_path}/run", f"--config={tmp_path}/config.py", *flags()
    ends = finish_all(fork_hosts(2, "train", *arguments), 75)
    assert "no answer in 3 s" in ends[0][1]
    assert [out for out, _ in ends] == ["the handler ran\n"] * 2


@pytest.mark.slow
def test_a_run_in_a_bucket_survives_a_kill(launch, stalled, unbroken, options, storage, tmp_path):
    with open(options["data__train"], "rb") as file:
        storage.put("data/a.jsonl", file.read())
    remote = {"data__train": "gs://bucket/data/*.jsonl", "data__eval": "gs://bucket/data/a.jsonl"}
    processes, release = stalled(4, "gs://bucket/run", **remote)
    wait_for(lambda: "run/checkpoints/2/commit_success.txt" in storage.objects, processes[0])
    assert storage.objects["run/metrics.jsonl"][0].count(b"\n") >= 2
    for process in processes:
        process.kill()
    storage.put("run/checkpoints/4/state/metadata", b"half of a save")
    release()
    finish_all(launch("gs://bucket/run", **remote))
    assert "run/.lock" not in storage.objects
    helpers.assert_identical(Folder(storage.copy_out("run", tmp_path)), unbroken)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--workdir={}/elsewhere", "do not share the workdir"),
        ("--config=nowhere.py", "On process 1: The config file nowhere.py does not exist"),
        ("--config.run.seed=1", "Processes 0 and 1 differ in run.seed"),
        ("--config.algorithm.teacher_path=x", "differ in algorithm.teacher_path"),
        ("--config.data.eval=nowhere", "On process 1: No data file matches nowhere"),
    ],
)
def test_a_mistake_on_one_host_exits_2_on_all_before_weights_load(launch, tmp_path, flag, message):
    processes = launch(tmp_path / "run", own=lambda i: [flag.format(tmp_path)] * i)
    for _, error in finish_all(processes, 2):
        assert message in error
        assert "loading" not in error
        assert "Traceback" not in error


def test_eval_refuses_hosts_with_different_data(fork_hosts, tmp_path):
    files = [write_rows(tmp_path / f"d{i}", [{"prompt": str(i)}]) for i in range(2)]
    processes = fork_hosts(2, "eval", *flags(), own=lambda i: [f"--config.data.eval={files[i]}"])
    assert all("differ in data.eval" in error for _, error in finish_all(processes, 2))
