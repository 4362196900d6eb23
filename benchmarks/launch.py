"""Run one driver in a fresh process, and keep what came of it."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.job import Job, Step
from benchmarks.memory import read_field

_ROOT = Path(__file__).parents[1]
_OFFLINE = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "TPU_SKIP_MDS_QUERY": "1",
    "WANDB_MODE": "disabled",
}
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Outcome:
    """How a driver's process went, with its report if it gave one."""

    started_at: float
    wall_seconds: float
    cpu_seconds: float
    exit_peak_bytes: int
    """Of the main process over its whole life, so with jaxrl's closing checkpoint."""
    failure: str | None = None
    steps: list[Step] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    device: str = "cpu"

    @property
    def first_step_seconds(self) -> float:
        """From the start of the process."""
        return self.steps[0].ended_at - self.started_at

    @property
    def timed(self) -> list[tuple[Step, float]]:
        """Steps with their durations, logging included. The first counts only if it is alone."""
        first, *later = self.steps
        pairs = zip(self.steps, later, strict=False)
        timed = [(step, step.ended_at - previous.ended_at) for previous, step in pairs]
        return timed or [(first, first.sample_seconds + first.update_seconds)]


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """The repository comes last, so that PYTHONPATH can choose another jaxrl."""
    folders = [extra.get("PYTHONPATH"), os.environ.get("PYTHONPATH"), str(_ROOT)]
    path = os.pathsep.join(filter(None, folders))
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    return inherited | _OFFLINE | dict(extra) | {"PYTHONPATH": path}


def launch(
    python: str,
    module: str,
    job: Job,
    log: Path,
    env: Mapping[str, str],
    memory_bytes: float | None = None,
) -> Outcome:
    """A process that outgrows `memory_bytes`, by default what is free, is ended."""
    limit = memory_bytes or 0.95 * read_field("meminfo", "MemAvailable")
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        source, target = Path(scratch, "job.json"), Path(scratch, "report.json")
        source.write_text(json.dumps(asdict(job)))
        command = [python, "-P", "-m", module, str(source), str(target)]
        # Its own temporary folder, so that nothing outlives a killed run.
        variables = environment({**env, "TMPDIR": scratch})
        started, failure = time.time(), None
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables
        )
        try:
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                if read_field(f"{process.pid}/status", "VmRSS") > limit:
                    failure = f"out of memory: over {limit / 2**30:.1f} GiB"
                    os.kill(process.pid, signal.SIGKILL)
                time.sleep(_POLL_SECONDS)
            _, status, usage = ended
            process.returncode = os.waitstatus_to_exitcode(status)
        finally:
            process.kill()
            process.wait()
        cost = time.time() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
        if process.returncode:
            return Outcome(started, *cost, failure or _cause(process.returncode, log))
        report = json.loads(target.read_text())
    return Outcome(started, *cost, **report | {"steps": [Step(**s) for s in report["steps"]]})


def _cause(status: int, log: Path) -> str:
    if status == -signal.SIGKILL:
        return "killed, probably out of memory"
    text = log.read_text(errors="replace").strip()
    last = [text.rpartition("\n")[2], *re.findall(r"^[\w.]*Error: .*", text, re.MULTILINE)][-1]
    return f"exit status {status}: {last[:200]}"
