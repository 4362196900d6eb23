"""gcloud's queued-resources commands, with folders for workers.

It takes only flags that gcloud 528 has, and only formats that it knows the output of.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

WORLD = Path(os.environ["WORLD"])
TPU = WORLD / "tpu.json"


def parse():
    if sys.argv[1:4] != ["compute", "tpus", "queued-resources"]:
        sys.exit(f"ERROR: not a queued-resources command: {sys.argv[1:4]}")
    action = sys.argv[4]
    parser = argparse.ArgumentParser(f"gcloud {action}", allow_abbrev=False)
    add = parser.add_argument
    add("--zone", required=True)
    add("--project")
    add("--format")
    add("--quiet", action="store_true", required=True)  # or gcloud asks questions
    if action in ("create", "delete", "describe", "ssh"):
        add("name")
    if action == "create":
        nodes = parser.add_mutually_exclusive_group(required=True)
        nodes.add_argument("--node-id")
        nodes.add_argument("--node-count", type=int, choices=range(2, 257))
        add("--accelerator-type", required=True)
        add("--runtime-version", required=True)
        add("--service-account")
        add("--network")
        add("--spot", action="store_true")
        add("--reserved", action="store_true")
    if action == "delete":
        add("--force", action="store_true")
    if action in ("ssh", "scp"):
        add("--node", default="0")
        add("--worker", default="0")
        add(f"--{action}-flag", action="append")
        add("--batch-size", default=os.environ.get("DEFAULT_BATCH_SIZE", "64"))
        add("--tunnel-through-iap", action="store_true")
    if action == "ssh":
        add("--command", required=True)
    if action == "scp":
        add("paths", nargs="+")
    return action, parser.parse_args(sys.argv[5:])


def save(tpu):
    (WORLD / "tpu.new").write_text(json.dumps(tpu))
    (WORLD / "tpu.new").replace(TPU)


def take(name):
    """Use up one of the mishaps that the test has planned."""
    for file in WORLD.glob(f"{name}.*"):
        file.unlink()
        return True
    return False


def find(name):
    tpu = json.loads(TPU.read_text()) if TPU.exists() else {}
    if tpu.get("name") != name:
        sys.exit(f"ERROR: NOT_FOUND: {name}")
    return tpu


def create(flags):
    if TPU.exists():
        sys.exit("ERROR: ALREADY_EXISTS")
    if take("no_quota"):
        sys.exit("ERROR: Quota limit has been exceeded")
    match = re.fullmatch(r"(v4|v5p|v5litepod|v6e)-(\d+)", flags.accelerator_type)
    if not match:
        sys.exit("ERROR: no such accelerator type")
    size = int(match[2])
    hosts = size // 8 if match[1] in ("v4", "v5p") or size == 8 else max(size // 4, 1)
    for node in range(flags.node_count or 1):
        for worker in range(hosts):
            (WORLD / "workers" / f"{node}-{worker}").mkdir(parents=True)
    save(vars(flags) | {"state": "WAITING_FOR_RESOURCES", "initiator": ""})


def list_(flags):
    assert flags.format == "value(name.basename(),state.state,state.stateInitiator)"
    if take("outage"):
        sys.exit("ERROR: the network is down")
    print("pod-of-another\tSUSPENDED\tSERVICE")
    if TPU.exists():
        tpu = json.loads(TPU.read_text())
        print(tpu["name"], tpu["state"], tpu["initiator"], sep="\t")
        if tpu["state"] == "WAITING_FOR_RESOURCES":
            save(tpu | {"state": "FAILED" if take("stockout") else "ACTIVE"})


def describe(flags):
    tpu = find(flags.name)
    answers = {
        "json": json.dumps({"spot": {}} if tpu["spot"] else {}, indent=2),
        "value(state.failedData.error.message)": "There is no more capacity in the zone",
        "value(tpu.nodeSpec[0].node.acceleratorType,tpu.nodeSpec.len())": (
            f"{tpu['accelerator_type']}\t{tpu['node_count'] or 1}"
        ),
    }
    print(answers[flags.format])


def delete(flags):
    if find(flags.name)["state"] == "ACTIVE" and not flags.force:
        sys.exit("ERROR: the queued resource has nodes")
    for home in (WORLD / "workers").iterdir():
        job = home / "jaxrl-job"
        if (job / "pid").exists() and not (job / "status").exists():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(os.getpgid(int((job / "pid").read_text())), signal.SIGKILL)
    shutil.rmtree(WORLD / "workers")
    TPU.unlink()


def reach(name, flags):
    """Each chosen worker's number and home. Like gcloud, only warn of a TPU that is not up."""
    if find(name)["state"] != "ACTIVE" or take("unreachable"):
        print("WARNING: Could not prepare all nodes", file=sys.stderr)
        return
    for index, home in enumerate(sorted((WORLD / "workers").iterdir())):
        node, worker = home.name.split("-")
        if flags.node in ("all", node) and flags.worker in ("all", worker):
            yield index, home


def scp(flags):
    name, folder = flags.paths[-1].split(":")
    for _, home in reach(name, flags):
        for source in flags.paths[:-1]:
            shutil.copy(source, home / folder)


def ssh(flags):
    # As over ssh, none of the caller's variables arrive.
    machine = json.loads((WORLD / "environment.json").read_text())
    workers = list(reach(flags.name, flags))
    batch_size = len(workers) if flags.batch_size == "all" else int(flags.batch_size)
    statuses = []
    while workers:  # A batch must end before the next begins.
        shells = [
            subprocess.Popen(
                ["bash", "-c", flags.command],
                cwd=home,
                env=machine | {"HOME": str(home), "WORKER": str(index)},
            )
            for index, home in workers[:batch_size]
        ]
        statuses += [shell.wait() for shell in shells]
        del workers[:batch_size]
    sys.exit(max(statuses, default=0))


with open(WORLD / "gcloud.jsonl", "a") as log:
    log.write(json.dumps(sys.argv[4:]) + "\n")
action, flags = parse()
commands = {"list": list_} | {f.__name__: f for f in (create, describe, delete, scp, ssh)}
commands[action](flags)
