"""Write a run's checkpoint as a Hugging Face folder."""

import argparse
import sys

from jaxrl.cli.flags import add_step, read_model
from jaxrl.errors import InputError
from jaxrl.metrics.progress import printable
from jaxrl.storage.paths import locate_workdir


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workdir", metavar="DIR", required=True, help="the run, which is only read"
    )
    add_step(parser)
    parser.add_argument("--output", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="by default the run's compute type",
    )
    parser.add_argument(
        "--adapter", action="store_true", help="write LoRA as a PEFT adapter, instead of merging it"
    )


def run(flags: argparse.Namespace) -> None:
    if not (flags.workdir and flags.output):
        raise InputError("--workdir and --output must not be empty.")
    import jax

    jax.config.update("jax_platforms", "cpu")  # the accelerators may be training
    from jaxrl.checkpoint.ref import first_model
    from jaxrl.distributed.hosts import HostGroup
    from jaxrl.run.inference import export

    hosts = HostGroup()
    config, checkpoint = read_model(flags, hosts)
    assert checkpoint is not None
    output = locate_workdir(flags.output)
    export(
        config, checkpoint, hosts, output, dtype=flags.dtype, as_adapter=flags.adapter, warn=_warn
    )
    print(printable(f"exported step {checkpoint.state.step} to {output}"), file=sys.stderr)
    base = config.model.path
    if flags.adapter and first_model(base) != base:
        _warn(f"the adapter belongs on the run {base}; export that too, as its base")


def _warn(message: str) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr)
