"""Start `jaxrl` processes without waiting for their imports, which take seconds.

A server imports the package once, without starting JAX, and forks for each command. The child is
a process like any other: it joins its peers, takes signals, and exits with its status.
"""

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

_POLL_SECONDS = 0.005
_START_SECONDS = 300


class ForkedProcess:
    """The part of `subprocess.Popen` that the tests use. The process reports through a folder."""

    def __init__(self, folder):
        self._folder = folder
        self.returncode = None
        self.pid = int(self._wait_for("pid", _START_SECONDS))

    def poll(self):
        return self.wait() if (self._folder / "status").exists() else None

    def wait(self, timeout=None):
        self.returncode = int(self._wait_for("status", timeout))
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return (self._folder / "stdout").read_text(), (self._folder / "stderr").read_text()

    def send_signal(self, number):
        try:
            if self.poll() is None:
                os.kill(self.pid, number)
        except ProcessLookupError:
            self.wait()

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _wait_for(self, name, timeout):
        started = time.monotonic()
        while not (self._folder / name).exists():
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired("jaxrl", timeout)
            time.sleep(_POLL_SECONDS)
        return (self._folder / name).read_text()


class ForkServer:
    """The tests' end of the server. Closing it kills the processes that are left."""

    def __init__(self, folder, variables):
        """`variables` are added to the environment that the libraries are imported in."""
        self._folder = folder
        self._variables = variables | {"TF_CPP_MIN_LOG_LEVEL": "2"}
        self._started = []
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.fork_server"],
            cwd=Path(__file__).parents[1],
            env=os.environ | self._variables,
            stdin=subprocess.PIPE,
            text=True,
        )

    def start(self, *arguments, devices=1, env=None):
        """Like `helpers.start`."""
        folder = self._folder / str(len(self._started))
        folder.mkdir()
        command = {
            "folder": str(folder),
            "arguments": [str(argument) for argument in arguments],
            "devices": devices,
            "environment": os.environ | self._variables | (env or {}),
        }
        print(json.dumps(command), file=self._server.stdin, flush=True)
        self._started.append(ForkedProcess(folder))
        return self._started[-1]

    def close(self):
        for process in self._started:
            process.kill()
        self._server.communicate()


def _report(file, number):
    unfinished = file.with_suffix(".unfinished")
    unfinished.write_text(str(number))
    unfinished.rename(file)


def _next_command():
    """Return only in a new child, with its command. Its parent stays to report how it ends."""
    for line in sys.stdin:
        command = json.loads(line)
        if os.fork():
            continue
        pid = os.fork()
        if not pid:
            return command
        _report(Path(command["folder"], "pid"), pid)
        _, status = os.waitpid(pid, 0)
        _report(Path(command["folder"], "status"), os.waitstatus_to_exitcode(status))
        os._exit(0)
    os._exit(0)


def _serve():
    import jax

    from jaxrl.cli.main import main

    importlib.import_module("jaxrl.run.lifecycle")
    importlib.import_module("jaxrl.run.inference")
    gc.freeze()
    command = _next_command()

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(command["folder"], name), os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(command["environment"])
    jax.config.update("jax_num_cpu_devices", command["devices"])
    sys.argv[1:] = command["arguments"]
    main()


if __name__ == "__main__":
    _serve()
