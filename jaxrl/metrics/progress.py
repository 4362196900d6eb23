"""What a person sees of a run: a live line on a terminal, plain lines anywhere else."""

import datetime
import re
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.text import Text

from jaxrl import types

_PROGRAMS = {
    "extend": "the prefill",
    "decode": "the decoding loop",
    "accumulate": "the gradient",
    "apply_update": "the optimizer",
    "forward_only": "a forward pass",
}
"""What to call each jitted function while it compiles, by a part of its name."""
_EVAL_FORMATS = {"accuracy": ".1%", "loss": ".4f"}
_LINE_SECONDS = 1.0
_MAX_FAILURES_SHOWN = 3


def printable(text: str) -> str:
    """Spell out control characters, so that a model's or a file's text cannot drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


class Progress:
    """Shows a run's progress on standard error. A host that is not `enabled` stays silent."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._activity = ""
        self._line = ""
        self._compiling: dict[int, str] = {}  # by thread
        self._step = 0
        self._total = 0
        self._printed_at = 0.0
        self._stepped_at = 0.0
        self._durations: deque[float] = deque(maxlen=20)
        self._failures: set[str] = set()
        self._warnings: set[str] = set()
        self._live: Live | None = None
        console = Console(stderr=True)
        if enabled and sys.stderr.isatty() and console.is_interactive:
            self._spinner = Spinner("dots")
            self._live = Live(
                console=console, get_renderable=self._render, transient=True, redirect_stdout=False
            )
            self._live.start()

    def say(self, message: str) -> None:
        if self._live:
            self._live.console.print(Text(printable(message)), soft_wrap=True)
        elif self._enabled:
            print(printable(message), file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        """Say a warning, unless it has been said before."""
        if message not in self._warnings:
            self._warnings.add(message)
            self.say(f"warning: {message}")

    def doing(self, activity: str, *, announce: bool = False) -> None:
        """Show the present activity. Plain output has only the announced ones."""
        self._activity = activity
        if announce and not self._live:
            self.say(activity)

    def compiling(self, program: str | None) -> None:
        """Show that the calling thread is compiling `program`; None says that it has finished."""
        name = next((name for key, name in _PROGRAMS.items() if key in (program or "")), None)
        if name is None:
            self._compiling.pop(threading.get_ident(), None)
        elif self._live:
            self._compiling[threading.get_ident()] = f"compiling {name}"
            self._live.refresh()  # it may end before the next periodic redraw
        else:
            self.say(f"compiling {name}")

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        now = time.monotonic()
        if self._stepped_at:  # the first step's time is mostly compilation
            self._durations.append(now - self._stepped_at)
        self._step = step
        self._total = total
        self._stepped_at = now
        shown = f"loss {metrics['train/loss']:.3f}"
        if "reward/mean" in metrics:
            shown = f"reward {metrics['reward/mean']:.3f}  accuracy {metrics['reward/pass@1']:.1%}"
        speed = metrics["perf/tokens_per_second"]
        self._line = f"step {step}/{total}  {shown}  {speed:,.0f} tokens/s"
        if self._durations:
            left = round(min(statistics.fmean(self._durations) * (total - step), 1e9))
            self._line += f"  {datetime.timedelta(seconds=left)} left"
        if step == total or (not self._live and now - self._printed_at >= _LINE_SECONDS):
            self._printed_at = now
            self.say(self._line)

    def evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        parts = []
        for name, value in metrics.items():
            style = _EVAL_FORMATS.get(name.rpartition("/")[2])
            if style and "/reward/" not in name:
                error = metrics.get(f"{name}_stderr")
                spread = "" if error is None else f" +/- {error:{style}}"
                parts.append(f"{name.removeprefix('eval/')} {value:{style}}{spread}")
        prompts = f" ({metrics['eval/prompts']} prompts)" if "eval/prompts" in metrics else ""
        self.say(f"evaluation at step {step}: {', '.join(parts)}{prompts}")

    def unscored(self, groups: Sequence[types.Group]) -> None:
        """Say why samples went unscored: each reason once, and only the first few."""
        for group in groups:
            for trajectory in group.trajectories:
                failure = trajectory.score.failure
                is_new = failure not in self._failures
                if failure and is_new and len(self._failures) < _MAX_FAILURES_SHOWN:
                    self._failures.add(failure)
                    source = f" of {group.draw.source}" if group.draw.source else ""
                    row = f"row {group.draw.row_index}{source}"
                    self.say(f"warning: a sample of {row} is unscored: {failure}")

    def _render(self) -> RenderableType:
        activity = ", ".join(self._compiling.copy().values()) or self._activity
        self._spinner.update(text=Text(printable(activity)))
        if not self._line:
            return self._spinner
        bar = ProgressBar(total=self._total, completed=self._step, width=len(self._line))
        return Group(Text(self._line), bar, Text(), self._spinner)

    def close(self) -> None:
        if self._live:
            self._live.stop()
