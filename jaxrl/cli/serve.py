"""Offer a run's checkpoint, or a config's starting model, as an OpenAI-compatible API."""

import argparse
import json
import os

from jaxrl.agents.episode import Address
from jaxrl.cli.flags import add_processes, add_step, join_processes, read_model
from jaxrl.errors import InputError

_KEY_VARIABLE = "JAXRL_API_KEY"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", metavar="DIR", help="a run's folder, which is only read")
    add_step(parser)
    parser.add_argument(
        "--port", metavar="N", type=int, default=8000, help="on 127.0.0.1; 0 for any (default 8000)"
    )
    parser.epilog = f"The API key is ${_KEY_VARIABLE}, or else a random one that is printed."
    add_processes(parser)


def run(flags: argparse.Namespace) -> None:
    if not 0 <= flags.port < 2**16:
        raise InputError(f"--port must be from 0 to 65535, not {flags.port}.")
    key = os.environ.get(_KEY_VARIABLE, "").strip() or None
    hosts = join_processes(flags)
    config, checkpoint = read_model(flags, hosts)
    from jaxrl.serve.server import serve

    def announce(address: Address) -> None:
        shown = {"base_url": address.base_url} if key else address._asdict()
        print(json.dumps(shown), flush=True)

    serve(config, checkpoint, hosts, port=flags.port, key=key, announce=announce)
