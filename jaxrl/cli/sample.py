"""Complete a prompt with a run's checkpoint, or with a config's starting model."""

import argparse
import sys

from jaxrl.cli.flags import add_processes, add_step, join_processes, read_model
from jaxrl.errors import InputError
from jaxrl.metrics.progress import printable


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", metavar="DIR", help="a run's folder, which is only read")
    add_step(parser)
    parser.add_argument("--prompt", metavar="TEXT", required=True)
    parser.add_argument("--count", metavar="N", type=int, default=1, help="completions (default 1)")
    add_processes(parser)


def run(flags: argparse.Namespace) -> None:
    if not flags.prompt.strip():
        raise InputError("--prompt is empty.")
    if flags.count < 1:
        raise InputError(f"--count must be at least 1, not {flags.count}.")
    hosts = join_processes(flags)
    config, checkpoint = read_model(flags, hosts)
    from jaxrl.run.inference import sample

    text = "\n---\n".join(sample(config, checkpoint, hosts, flags.prompt, flags.count))
    if hosts.is_leader:
        print(printable(text) if sys.stdout.isatty() else text)
