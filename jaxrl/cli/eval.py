"""Evaluate a run's checkpoint, or a config's starting model, and print JSON."""

import argparse
import itertools
import json

from jaxrl.cli.flags import add_processes, add_step, join_processes, read_model
from jaxrl.config.consistency import check_evaluation_samples
from jaxrl.errors import InputError
from jaxrl.storage.failures import explaining
from jaxrl.storage.paths import is_in_bucket, locate_workdir, write_atomically


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", metavar="DIR", help="a run's folder, which is only read")
    add_step(parser)
    parser.add_argument("--samples", metavar="FILE", help="write all samples to a new .jsonl file")
    add_processes(parser)


def run(flags: argparse.Namespace) -> None:
    hosts = join_processes(flags)
    config, checkpoint = read_model(flags, hosts)
    from jaxrl.run.inference import evaluate
    from jaxrl.run.sample_records import sample_records

    if flags.samples is not None:
        check_evaluation_samples(config)
        hosts.broadcast(lambda: _check_new_file(flags.samples))
    result = evaluate(config, checkpoint, hosts)
    if not hosts.is_leader:
        return
    print(json.dumps(result.metrics))
    if flags.samples is not None:
        records = sample_records(itertools.chain(*result.groups.values()))
        with explaining(f"Cannot write {flags.samples}"):
            lines = "".join(json.dumps(record) + "\n" for record in records)
            write_atomically(locate_workdir(flags.samples), lines.encode())


def _check_new_file(name: str) -> None:
    with explaining(f"Cannot write {name}"):
        path = locate_workdir(name)
        if not name.endswith(".jsonl") or path.is_file():
            raise InputError(f"--samples={name} must name a .jsonl file that does not exist yet.")
        if not is_in_bucket(path):
            path.parent.mkdir(parents=True, exist_ok=True)
