"""The flags that commands share: settings, the workdir, and the other processes."""

import argparse
import dataclasses
import os
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxrl.config.files import read_file
from jaxrl.config.parse import flatten, from_text, parse
from jaxrl.config.paths import absolutize_paths
from jaxrl.config.schema import Config, MeshConfig
from jaxrl.errors import InputError
from jaxrl.storage.paths import locate_workdir

if TYPE_CHECKING:
    from jaxrl.checkpoint.ref import CheckpointRef
    from jaxrl.distributed.hosts import HostGroup

_OVERRIDE = "--config."


def add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "settings", "--config.SECTION.NAME=VALUE overrides any setting, in the files or not."
    )
    group.add_argument("--config", metavar="FILE", help="a Python file with get_config()")
    group.add_argument("--gin_file", metavar="FILE", action="append", default=[], help="repeatable")
    group.add_argument(
        "--gin_bindings", metavar="BINDING", action="append", default=[], help="repeatable"
    )


def add_step(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--step",
        metavar="N|best",
        help="this step's checkpoint, or the best by checkpoint.keep_best; by default the newest",
    )


def add_processes(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "several processes",
        "TPU pods, Slurm and Open MPI are detected. Elsewhere give the first three flags.",
    )
    group.add_argument("--coordinator_address", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--num_processes", metavar="N", type=int, help="1 turns detection off")
    group.add_argument("--process_id", metavar="I", type=int, help="from 0")
    group.add_argument(
        "--heartbeat_seconds",
        metavar="S",
        type=int,
        default=300,
        help="a process that is silent this long ends the others (default 300)",
    )


def split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Take out `--config.a.b=value`, `--config.a.b value` and, for true, `--config.a.b`."""
    rest = []
    overrides = {}
    queue = list(arguments)
    while queue:
        argument = queue.pop(0)
        if not argument.startswith(_OVERRIDE):
            rest.append(argument)
            continue
        name, equals, text = argument.removeprefix(_OVERRIDE).partition("=")
        if equals or (queue and not queue[0].startswith("--")):
            overrides[name] = from_text(name, text if equals else queue.pop(0))
        else:
            overrides[name] = True
    return rest, overrides


def read_config(flags: argparse.Namespace) -> Config:
    return parse({}, _given_values(flags))


def _given_values(flags: argparse.Namespace) -> dict[str, Any]:
    """The flags' settings. The later wins: --config, gin files and bindings, overrides."""
    values: dict[str, Any] = {}
    gin_files = list(flags.gin_file)
    if flags.config and flags.config.endswith(".gin"):
        gin_files.insert(0, flags.config)
    elif flags.config:
        values |= read_file(flags.config)
    if gin_files or flags.gin_bindings:
        from jaxrl.config.gin_files import read_gin

        values |= read_gin(gin_files, flags.gin_bindings)
    return values | flags.overrides


def read_model(
    flags: argparse.Namespace, hosts: "HostGroup"
) -> "tuple[Config, CheckpointRef | None]":
    """The settings and checkpoint for a command that does not train.

    The checkpoint is the workdir's newest, unless `--step` or a `model.path` names another.
    """
    from jaxrl.checkpoint.ref import find_checkpoint, own_checkpoint_named_by
    from jaxrl.run.best_step import find_best_step

    if flags.step is not None and not re.fullmatch("best|[0-9]{1,18}", flags.step):
        raise InputError(f"--step must be a step's number or best, not {flags.step!r}.")
    if not flags.workdir:
        if flags.step is not None:
            raise InputError("--step chooses among a run's checkpoints, so it needs --workdir.")
        if not (flags.config or flags.gin_file or flags.gin_bindings or flags.overrides):
            raise InputError("Give --workdir for a trained model, or --config for a starting one.")
        return absolutize_paths(read_config(flags)), None
    workdir = locate_workdir(flags.workdir)
    given = _given_values(flags)
    path = parse({}, {"model.path": given.get("model.path")}).model.path
    named = hosts.broadcast(lambda: own_checkpoint_named_by(path, workdir))
    if named:
        del given["model.path"]
    step = named.step if named else None
    if flags.step is not None and step is not None:
        raise InputError("--step and model.path both name a checkpoint; give only one of them.")
    if flags.step == "best":
        newest = find_checkpoint(workdir, hosts).state
        metric = parse({}, flatten(newest.config) | given).checkpoint.keep_best
        step = hosts.broadcast(lambda: find_best_step(workdir, newest.step, metric))
    elif flags.step is not None:
        step = int(flags.step)
    checkpoint = find_checkpoint(workdir, hosts, step)
    # The run's mesh belongs to the machines that trained it.
    stored = dataclasses.replace(checkpoint.state.config, mesh=MeshConfig())
    return absolutize_paths(parse({}, flatten(stored) | given)), checkpoint


def join_processes(flags: argparse.Namespace) -> "HostGroup":
    """Connect to the other processes, if there are any."""
    address = flags.coordinator_address
    count = flags.num_processes
    index = flags.process_id
    if count != 1 and (count, index) != (None, None) and None in (address, count, index):
        raise InputError("Give --coordinator_address, --num_processes and --process_id together.")
    if index is not None and not 0 <= index < count:
        raise InputError(f"--process_id={index} must be from 0 to --num_processes={count} less 1.")
    if address is not None and not re.fullmatch(r".+:\d+", address):
        raise InputError(f"--coordinator_address={address} must be HOST:PORT.")
    if flags.heartbeat_seconds < 1:
        raise InputError(f"--heartbeat_seconds must be at least 1, not {flags.heartbeat_seconds}.")
    import jax

    from jaxrl.distributed.cluster import join
    from jaxrl.distributed.compilation import configure_cache
    from jaxrl.distributed.hosts import HostGroup

    several = join(address, count, index, flags.heartbeat_seconds)
    configure_cache()
    if several and jax.default_backend() == "cpu":
        _reserve_stdout()
    return HostGroup()


def _reserve_stdout() -> None:
    """Gloo announces each connection on file descriptor 1. Keep only what Python prints."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
