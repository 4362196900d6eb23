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
    from jaxrl.distributed.hosts import HostGroup

    # A process that left by itself, on a signal or a mistake, would leave the others waiting.
    hosts = HostGroup()
    with hosts.catch_signals():
        join_processes(flags)
        with hosts.sync_errors():
            config = read_config(flags)
        from jaxrl.run.lifecycle import train

        if hosts.count > 1:
            train(config, flags.workdir, hosts)
            return
    # A lone process has nothing to save yet, so a signal may end it at once.
    hosts.check_interrupt()
    train(config, flags.workdir, hosts)
