"""Nothing that the user's code leaves running keeps the program alive, or outlives it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.helpers import finish, flags, wait_for

NO_HANG = 90

START_PROCESSES = """
import json, multiprocessing, os, pathlib, subprocess, time

folder = pathlib.Path(__file__).parent
fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
fork.start()
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True)
deaf = subprocess.check_output("trap '' TERM; sleep 600 >/dev/null & echo $!", shell=True)
(folder / "new").write_text(json.dumps([fork.pid, child.pid, int(orphan), int(deaf)]))
(folder / "new").rename(folder / "pids")
"""
BLOCK_THE_EXIT = """
import atexit, concurrent.futures, pathlib, threading, time
from jaxrl.cli import shutdown

shutdown.GRACE_SECONDS = 0.3
folder = pathlib.Path(__file__).parent
concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 600)
threading.Thread(target=time.sleep, args=(600,)).start()
atexit.register(print, "the handler ran", end="")
atexit.register(time.sleep, 600)
shutdown.unclosed = (folder / "unclosed").open("w")
shutdown.unclosed.write("kept")
"""


@pytest.fixture
def config(tmp_path):
    def config(*parts):
        (tmp_path / "config.py").write_text("\n".join(parts))
        return f"--config={tmp_path}/config.py"

    return config


@pytest.fixture
def left_running(tmp_path):
    def left_running():
        alive = []
        for pid in json.loads((tmp_path / "pids").read_text()):
            with contextlib.suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    return left_running


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("def get_config(): return {}", 0),
        ("raise SystemExit('no')", 1),
        ("raise ValueError", 2),
        ("import signal; signal.raise_signal(signal.SIGTERM)", 75),
    ],
)
def test_stuck_threads_and_handlers_change_no_status(fork, config, tmp_path, ending, status):
    out, err = finish(fork("plan", config(BLOCK_THE_EXIT, ending), *flags()), status, NO_HANG)
    assert out.endswith("the handler ran")
    assert (tmp_path / "unclosed").read_text() == "kept"
    assert "a thread did not end" in err
    assert "an exit handler did not end" in err
    assert "Traceback" not in err


def test_a_handler_that_cannot_be_interrupted_is_abandoned(fork, config):
    code = """
import atexit, contextlib, time
from jaxrl.cli import shutdown

shutdown.GRACE_SECONDS = 0.1

@atexit.register
def stay():
    while True:
        with contextlib.suppress(BaseException):
            time.sleep(600)
"""
    assert "must define get_config" in finish(fork("plan", config(code)), 2, NO_HANG)[1]


def test_a_thread_that_is_nearly_done_finishes(fork, config):
    code = "import threading; threading.Timer(0.2, print, ['done']).start()"
    out, err = finish(fork("plan", config(code)), 2, NO_HANG)
    assert out == "done\n"
    assert "warning" not in err


@pytest.mark.parametrize("grace", [0.3, 0.05], ids=["within the grace", "after the grace"])
def test_processes_end_with_the_program(fork, config, left_running, grace):
    code = config(START_PROCESSES, BLOCK_THE_EXIT, f"shutdown.GRACE_SECONDS = {grace}")
    finish(fork("plan", code), 2, NO_HANG)
    assert left_running() == []


def wait_until_none(left_running):
    deadline = time.monotonic() + NO_HANG
    while left_running() and time.monotonic() < deadline:
        time.sleep(0.05)
    return left_running()


def test_processes_end_when_the_program_is_killed(fork, config, left_running, tmp_path):
    process = fork("plan", config(START_PROCESSES, "time.sleep(600)"))
    wait_for((tmp_path / "pids").exists, process)
    assert len(left_running()) == 4
    process.kill()
    assert process.wait(NO_HANG) == -signal.SIGKILL
    assert wait_until_none(left_running) == []


def test_processes_end_when_the_program_is_killed_while_it_ends_them(fork, config, left_running):
    kill_when_asked_to_end = """
script = "trap 'kill -KILL $PPID; exit' TERM; echo; sleep 600 & wait"
subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE).stdout.readline()
"""
    process = fork("plan", config(START_PROCESSES, kill_when_asked_to_end))
    assert process.wait(NO_HANG) == -signal.SIGKILL
    assert wait_until_none(left_running) == []


def test_a_child_that_the_program_inherits_from_its_shell_is_spared(tmp_path):
    script = 'exec > >(cat > "$1.new"; mv "$1.new" "$1"); exec "$0" -m jaxrl --help'
    log = tmp_path / "log"
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    # The pipe of standard error stays open until the child has ended.
    shell = subprocess.run(
        ["bash", "-c", script, sys.executable, log], env=buffered, stderr=subprocess.PIPE
    )
    assert (shell.returncode, shell.stderr) == (0, b"")
    assert "usage: jaxrl" in log.read_text()
