"""Count a run's steps and tokens. With a topology, compile it and check that it fits."""

import argparse
import json
import sys
from typing import Any

from jaxrl.cli.flags import read_config
from jaxrl.errors import InputError
from jaxrl.metrics.progress import printable


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--topology", metavar="NAME", help="such as h100-8, v5e-64 or v5p:4x4x12")
    parser.add_argument("--slices", metavar="N", type=int, default=1, help="of that TPU topology")
    parser.add_argument("--json", action="store_true", help="print one object")


def run(flags: argparse.Namespace) -> None:
    if flags.slices < 1 or (flags.slices > 1 and flags.topology is None):
        raise InputError("--slices must be at least 1, and needs --topology.")
    config = read_config(flags)
    import jax

    jax.config.update("jax_platforms", "cpu")  # even on a TPU VM, leave the chips alone
    from jaxrl.plan.pod import PodPlan
    from jaxrl.plan.text import render
    from jaxrl.plan.topology import pod_devices
    from jaxrl.plan.workload import Workload

    devices = None if flags.topology is None else pod_devices(flags.topology, flags.slices)
    workload = Workload(config)
    plan: dict[str, Any] = workload.counts() | {"notes": workload.notes}
    if devices:
        pod = PodPlan(workload, devices)
        pod.compile(lambda activity: print(activity, file=sys.stderr, flush=True))
        plan |= {"topology": flags.topology, "slices": flags.slices} | pod.describe()
    print(json.dumps(plan) if flags.json else printable(render(plan)), flush=True)
    if devices and not plan["fits"]:
        raise InputError(pod.advice())
