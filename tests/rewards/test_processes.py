"""Rewards that fork, leave processes or never return: no score moves, and nothing is left."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from jaxrl.errors import RunError
from tests.helpers import reward
from tests.rewards.scoring import pool, score

UNRULY = """
import asyncio, gc, multiprocessing, os, subprocess, sys, time
from multiprocessing.connection import Connection
from jaxrl.rewards.tasks import Outcome, Reply, Task

def forks(sample):
    if sample.completion and not os.fork():
        eval(sample.completion)
        return 99
    if sample.completion:
        return -os.waitstatus_to_exitcode(os.wait()[1])
    return sample.sample_index

async def forks_later(sample):
    await asyncio.sleep(0)
    return forks(sample)

def answers_for_another(sample):
    if sample.completion:
        (connection,) = (x for x in gc.get_objects() if isinstance(x, Connection))
        connection.send(Reply(Task((0,), (77,)), [Outcome({0: 77.0}, {})]))
    return sample.sample_index

def terminates(sample):
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    process.start()
    time.sleep(0.1)
    process.terminate()
    process.join()
    return 1

def closes_the_loop(sample):
    asyncio.get_event_loop().close()
    return 0

def leaves_a_daemon(sample):
    script = "sleep 600 & echo $! > $0.new; mv $0.new $0"
    subprocess.run(["sh", "-c", script, sample.row["file"]], start_new_session=True)
    return eval(sample.completion)
"""


@pytest.fixture
def unruly(tmp_path):
    file = tmp_path / "unruly.py"
    file.write_text(UNRULY)
    return lambda *names: [f"{file}:{name}" for name in names]


@pytest.mark.parametrize("name", ["forks", "forks_later"])
def test_a_forked_child_never_answers(unruly, name):
    texts = ["", "1 / 0", "", "", "0", "", "sys.exit(3)", ""]
    with pool(unruly(name)) as rewards:
        for _ in range(2):
            assert [s.reward for s in score(rewards, texts)] == [0, -1, 2, 3, 0, 5, -3, 7]


def test_a_reply_for_another_sample_is_never_taken(unruly):
    with pool(unruly("answers_for_another")) as rewards:
        scores = score(rewards, ["", "now", "", ""])
    assert [s.reward for s in scores] == [0, None, 2, 3]
    assert "did not answer for this sample" in scores[1].failure


def test_a_reward_can_end_its_own_child_and_close_the_event_loop(unruly):
    functions = [*unruly("terminates", "closes_the_loop"), *reward("asynchronous")]
    with pool(functions, timeout_seconds=20) as rewards:
        assert score(rewards, "a")[0].parts == (1, 0, 0.25)


@pytest.mark.parametrize("name", ["all_obey", "all_obey_later"])
def test_a_group_has_the_time_of_all_its_samples_and_fails_alone(name):
    slow = "time.sleep(0.4) or 1"
    with pool([f"group:{spec}" for spec in reward(name)], timeout_seconds=1) as rewards:
        scores = score(rewards, [*[slow] * 4, "1", "crash", "1", "1", "2"], group_size=4)
    assert [s.reward for s in scores] == [1] * 4 + [None] * 4 + [2]


def test_a_failure_shows_the_users_frames_only():
    with pool(reward("always_raises")) as rewards:
        (result,) = score(rewards, "a")
    files = [line for line in result.failure.splitlines() if line.lstrip().startswith("File")]
    assert len(files) == 1
    assert "in always_raises" in files[0]


def test_a_process_that_cannot_be_replaced_is_no_mistake_in_the_input(unruly):
    (spec,) = unruly("forks")
    with pool([spec, *reward("obeys")]) as rewards:
        Path(spec.rpartition(":")[0]).unlink()
        with pytest.raises(RunError, match="a new one fails"):
            score(rewards, ["os.kill(os.getppid(), 9)", ""])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux finds a daemon's ancestor")
@pytest.mark.parametrize("ending", ["close", "timeout"])
def test_what_a_reward_started_ends_with_its_process(unruly, tmp_path, ending):
    file = tmp_path / "pid"
    with pool(unruly("leaves_a_daemon"), timeout_seconds=1) as rewards:
        score(rewards, ["1" if ending == "close" else "time.sleep(600)"], row={"file": str(file)})
        assert psutil.pid_exists(int(file.read_text())) == (ending == "close")
    assert not psutil.pid_exists(int(file.read_text()))


TRAINER = """
import sys
from jaxrl.config.schema import RewardConfig
from jaxrl.rewards.pool import RewardPool
from jaxrl.types import Sample, Submission
pool = RewardPool(RewardConfig((sys.argv[1],), workers_per_host=1, timeout_seconds=600))
sample = Sample(completion="9**9**9**9", row={"file": sys.argv[2]})
pool.submit([Submission.of(sample)])[0].result()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux finds a daemon's ancestor")
def test_a_reward_that_holds_the_gil_ends_when_the_trainer_is_killed(unruly, tmp_path):
    file = tmp_path / "pid"
    trainer = subprocess.Popen([sys.executable, "-c", TRAINER, *unruly("leaves_a_daemon"), file])
    try:
        while not file.exists():
            assert trainer.poll() is None
            time.sleep(0.01)
        time.sleep(0.2)
        started = psutil.Process(trainer.pid).children(recursive=True)
    finally:
        trainer.kill()
        trainer.wait()
    supervisor, *others = started
    assert int(file.read_text()) in [process.pid for process in others]
    _, alive = psutil.wait_procs(others, timeout=60)
    for process in alive:
        os.kill(process.pid, 9)
    assert not alive
    deadline = time.monotonic() + 60
    while is_alive(supervisor):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_alive(process):
    """An orphan that has ended stays a zombie until the system reaps it."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
