"""Evaluate a run's latest checkpoint, or a config's starting model, and print JSON."""

import argparse
import json

from jaxrl.cli.flags import add_processes, join_processes, read_model


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", metavar="DIR", help="a run's folder, which is only read")
    add_processes(parser)


def run(flags: argparse.Namespace) -> None:
    hosts = join_processes(flags)
    config, checkpoint = read_model(flags, hosts)
    from jaxrl.run.inference import evaluate

    metrics = evaluate(config, checkpoint, hosts)
    if hosts.is_leader:
        print(json.dumps(metrics))
