"""The `jaxrl` program: pick the command, and turn how it ends into an exit status."""

import argparse
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from jaxrl.cli import eval as evaluate
from jaxrl.cli import export, plan, report, sample, serve, train
from jaxrl.cli.flags import add_settings, split_overrides
from jaxrl.cli.reaper import Reaper
from jaxrl.cli.shutdown import exit_process
from jaxrl.distributed.gpu_memory import raise_gpu_memory_share
from jaxrl.errors import InputError, Interrupted, RunError, SharedInputError, SharedRunError
from jaxrl.metrics.progress import printable

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "sample": sample,
    "serve": serve,
    "export": export,
    "plan": plan,
    "report": report,
}
_HOSTS_SECONDS = 240
"""The wait for hosts that are ending too. The leader may still be uploading records or metrics."""
_ALONE_SECONDS = 2
"""The wait of a host that ends by itself, as the others may be waiting for it to go on."""


class _Ending(NamedTuple):
    status: int
    is_shared: bool
    """Whether every host is known to have ended at the same point."""


class _InterruptedAlone(Interrupted):
    """A signal has come to this host, outside the parts in which the hosts stop together."""


def main() -> NoReturn:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    raise_gpu_memory_share()
    for library in ("absl", "huggingface_hub.utils._http", "huggingface_hub.file_download"):
        logging.getLogger(library).setLevel(logging.ERROR)
    reaper = Reaper()
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        ending = _run(sys.argv[1:])
    except SystemExit as request:  # from argparse, or from the user's code
        ending = _Ending(status=_requested_status(request), is_shared=False)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # The status is settled, and what follows is brief.
    if sys.modules.get("jax"):
        from jaxrl.distributed.cluster import leave

        leave(_HOSTS_SECONDS if ending.is_shared else _ALONE_SECONDS)
    exit_process(ending.status, reaper)


def run(arguments: Sequence[str]) -> int:
    """Run a command in this process, and return its exit status."""
    return _run(arguments).status


def _run(arguments: Sequence[str]) -> _Ending:
    try:
        rest, overrides = split_overrides(arguments)
        flags = _parser().parse_args(rest, argparse.Namespace(overrides=overrides))
        _COMMANDS[flags.command].run(flags)
    except (InputError, RunError) as error:
        print(f"jaxrl: error: {printable(str(error))}", file=sys.stderr)
        return _Ending(
            status=2 if isinstance(error, InputError) else 1,
            is_shared=isinstance(error, SharedInputError | SharedRunError),
        )
    except (_InterruptedAlone, KeyboardInterrupt):
        return _Ending(status=75, is_shared=False)
    except Interrupted:
        return _Ending(status=75, is_shared=True)
    except Exception:
        traceback.print_exc()
        return _Ending(status=1, is_shared=False)
    return _Ending(status=0, is_shared=True)


def _requested_status(request: SystemExit) -> int:
    """As in Python's own exit, anything but a number is a message."""
    if isinstance(request.code, int | None):
        return request.code or 0
    print(request.code, file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "jaxrl", description="Reinforcement learning for language models on JAX meshes."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        text = module.__doc__
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        module.add_flags(command)
        if module is not report:
            add_settings(command)
    return parser


def _interrupt(*_: Any) -> NoReturn:
    """Before the loop takes over the signals there is nothing to save."""
    raise _InterruptedAlone
