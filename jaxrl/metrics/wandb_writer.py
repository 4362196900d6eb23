"""Send metrics to Weights & Biases, from a thread that training never waits for."""

import importlib.util
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxrl.errors import InputError

_OPEN_SECONDS = 30
_CLOSE_SECONDS = 20
_MODES_WITHOUT_LOGIN = ("offline", "dryrun", "disabled")


def check_wandb() -> None:
    """Refuse a missing library. A missing login is the writer's to find, and only a warning."""
    if importlib.util.find_spec("wandb") is None:
        raise InputError("log.wandb_project needs the extra: pip install 'jaxrl[wandb]'.")


class WandbWriter:
    """Sends a run's metrics to Weights & Biases in the background.

    Writers with one `run_id` continue one W&B run. `folder` is local, for W&B's own files.
    """

    def __init__(
        self,
        project: str,
        run_id: str,
        name: str,
        config: Mapping[str, Any],
        folder: str | os.PathLike[str],
        say: Callable[[str], None] = lambda text: print(text, file=sys.stderr),
    ) -> None:
        self._identity: dict[str, Any] = {
            "project": project,
            "id": run_id,
            "name": name,
            "config": dict(config),
        }
        self._folder = Path(folder)
        self._say = say
        self._rows: queue.SimpleQueue[dict[str, float] | None] = queue.SimpleQueue()
        self._warned = False
        self._thread = threading.Thread(target=self._send, name="wandb", daemon=True)
        self._thread.start()

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._rows.put({**metrics, "step": step})

    def close(self) -> None:
        self._rows.put(None)
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            self._warn(f"no answer in {_CLOSE_SECONDS} s")

    def _send(self) -> None:
        """The thread's loop. After a failure, the next row tries again with all that is unsent."""
        run = None
        closing = False
        unsent: deque[dict[str, float]] = deque()
        while not closing:
            try:
                run = run or self._open()
            except InputError as error:
                self._warn(str(error))
            except Exception as error:  # nothing that W&B does may stop training
                self._warn(repr(error))
            closing = self._receive(unsent)
            try:
                while run and unsent:
                    run.log(unsent[0])
                    unsent.popleft()
                if run and closing:
                    run.finish()
            except Exception as error:
                self._warn(repr(error))

    def _receive(self, unsent: deque[dict[str, float]]) -> bool:
        """Wait for a row and take all that have come. True once the writer is closed."""
        while (row := self._rows.get()) is not None:
            unsent.append(row)
            if self._rows.empty():
                return False
        return True

    def _open(self) -> Any:
        os.environ.setdefault("WANDB_SILENT", "true")  # the login ignores the run's settings
        import wandb

        # Left to itself, `wandb.init` would prompt for a missing key.
        needs_login = wandb.setup().settings.mode not in _MODES_WITHOUT_LOGIN
        if needs_login and not wandb.login(prompt=False, verify=False):
            raise InputError(
                "there is no login: run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline"
            )
        options: dict[str, Any] = {"console": "off", "show_warnings": False}
        if "finish_timeout" in wandb.Settings.model_fields:
            options["finish_timeout"] = _CLOSE_SECONDS / 2
        self._folder.mkdir(parents=True, exist_ok=True)
        run = wandb.init(
            **self._identity,
            dir=self._folder,
            resume="allow",
            reinit="create_new",
            allow_val_change=True,
            settings=wandb.Settings(init_timeout=_OPEN_SECONDS, **options),
        )
        # W&B drops a row whose own step is not the newest, as after a resume, so ours is a metric.
        run.define_metric("*", step_metric="step")
        return run

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            self._say(f"warning: Weights & Biases may miss metrics ({cause}); the workdir has all")
