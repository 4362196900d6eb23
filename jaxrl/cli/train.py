"""Train a model, or resume the run in the workdir."""

import argparse

from jaxrl.cli.flags import add_processes, join_processes, read_config
from jaxrl.errors import InputError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", metavar="DIR", required=True, help="the run's folder")
    add_processes(parser)


def run(flags: argparse.Namespace) -> None:
    if not flags.workdir:
        raise InputError("--workdir is empty.")
    from jaxrl.distributed.processes import together
    from jaxrl.run.signals import StopRequest

    # A process that left by itself, on a signal or a mistake, would leave the others waiting.
    stop = StopRequest()
    with stop.listening():
        several = join_processes(flags)
        with together():
            config = read_config(flags)
        from jaxrl.run.loop import train

        if several:
            train(config, flags.workdir, stop)
            return
    stop.check()
    train(config, flags.workdir)
