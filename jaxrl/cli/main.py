"""The `jaxrl` program: pick the command, and turn how it ends into an exit status."""

import argparse
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from jaxrl.cli import eval as evaluate
from jaxrl.cli import export, plan, report, sample, serve, train
from jaxrl.cli.flags import add_settings, split_overrides
from jaxrl.distributed.gpu_memory import raise_gpu_memory_share
from jaxrl.errors import InputError, Interrupted, RunError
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


def main() -> NoReturn:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    raise_gpu_memory_share()
    for library in ("absl", "huggingface_hub.utils._http", "jax._src.xla_bridge"):
        logging.getLogger(library).setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, _interrupt)
    status = run(sys.argv[1:])
    if status not in (0, 75) and _is_distributed():
        # A normal exit would wait for the other processes, which may be waiting for this one.
        sys.stdout.flush()
        sys.stderr.flush()
        # The end of the coordinator aborts the others: let those with an error report it first.
        time.sleep(2)
        os._exit(status)
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    try:
        rest, overrides = split_overrides(arguments)
        flags = _parser().parse_args(rest, argparse.Namespace(overrides=overrides))
        _COMMANDS[flags.command].run(flags)
    except (InputError, RunError) as error:
        print(f"jaxrl: error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (Interrupted, KeyboardInterrupt):
        return 75
    except Exception:
        traceback.print_exc()
        return 1
    return 0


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
    raise Interrupted


def _is_distributed() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
