"""A folder in which the launch scripts meet stand-ins, and never a real cloud or cluster."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT, finish, read_lines, wait_for

STANDINS = {
    "gcloud": "gcloud",
    "uv": "uv",
    "jaxrl": "jaxrl",
    "kubectl": "recorder",
    "scontrol": "recorder",
    "sbatch": "slurm",
    "srun": "slurm",
}
TOKENS = {"HF_TOKEN": "hf_secret1 'x\" $y", "WANDB_API_KEY": "secret2"}
AWKWARD = [
    "--a=two  spaces ",
    "--b=it's \"quoted\" ''",
    "--c=$HOME $(HF_TOKEN) $$ `id` ${x}",
    "--d=one\n  two\n\n",
    "--e=; exit 9 & | > # !x",
    "--f=back\\slash\\n\\\\ \\",
    "--g=\t\r\x01\x7f é 数 \x85 \u2028 \u2029 : - {x} %s",
    "",
    "*",
    "~",
    "true",
]


@contextlib.contextmanager
def _children_hear_signals():
    """Tests that run in the background or under nohup ignore these, and so would their children.

    A child inherits an ignored signal, but not a handler. A `preexec_fn` could reset them too, but
    it would make every start copy this process's memory maps, which JAX has made large.
    """
    numbers = (signal.SIGINT, signal.SIGHUP)
    ignored = [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    try:
        yield
    finally:
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)


class World:
    def __init__(self, path):
        self.path, self.task, self.processes = path, path / "my task", []
        for folder in ("bin", "home", "tmp", self.task.name):
            (path / folder).mkdir()
        for name, source in STANDINS.items():
            code = (Path(__file__).parent / "standins" / f"{source}.py").read_text()
            self.install(name, f"#!{sys.executable} -IS\n{code}")
        self.install("python3", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"')
        self.install("ssh-add", "#!/bin/sh\nexit 2")
        (self.task / "task.py").touch()
        self.environment = {
            "PATH": f"{path / 'bin'}:/usr/bin:/bin",
            "HOME": str(path / "home"),
            "TMPDIR": str(path / "tmp"),
            "LANG": "C.UTF-8",
            "WORLD": str(path),
        }
        self.export()

    def install(self, name, text):
        (self.path / "bin" / name).write_text(text)
        (self.path / "bin" / name).chmod(0o755)

    def export(self, **variables):
        """Set variables here and on every worker."""
        self.environment |= variables
        (self.path / "environment.json").write_text(json.dumps(self.environment))

    def plan(self, *starts):
        """For each start, how each trainer ends: a status, "wait" for a signal, or "hang"."""
        (self.path / "plan.json").write_text(json.dumps(starts))

    def mishap(self, name, times=1):
        for number in range(times):
            (self.path / f"{name}.{number}").touch()

    @_children_hear_signals()
    def start(self, script, *arguments, env=None, shell=("bash",)):
        process = subprocess.Popen(
            [*shell, ROOT / "launch" / script, *arguments],
            cwd=self.task,
            env=self.environment | (env or {}),
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    def run(self, script, *arguments, status=0, **options):
        return finish(self.start(script, *arguments, **options), status)

    def calls(self, program):
        file = self.path / f"{program}.jsonl"
        return read_lines(file) if file.exists() else []

    def starts(self):
        """For each trainer, a record of each of its starts."""
        return [read_lines(file) for file in sorted(self.path.glob("trainer*.jsonl"))]

    def wait_for_starts(self, counts, process):
        wait_for(lambda: [len(starts) for starts in self.starts()] == counts, process)

    def signal_trainers(self, number):
        for starts in self.starts():
            os.kill(starts[-1]["pid"], number)

    def let_trainers_finish(self):
        (self.path / "finish").touch()

    @property
    def tpu(self):
        file = self.path / "tpu.json"
        return json.loads(file.read_text()) if file.exists() else None

    def suspend(self, state="SUSPENDED", initiator="SERVICE"):
        new = self.path / "tpu.changed"
        new.write_text(json.dumps(self.tpu | {"state": state, "initiator": initiator}))
        new.replace(self.path / "tpu.json")

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        if self.tpu:
            self.run("tpu.sh", "delete", self.tpu["name"], "--zone=z")
        self.let_trainers_finish()
