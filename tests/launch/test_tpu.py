"""tpu.sh against a stand-in gcloud, with trainers that end as each test plans."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import finish, wait_for
from tests.launch.world import AWKWARD, TOKENS

pytestmark = [
    pytest.mark.pod,
    pytest.mark.skipif(sys.platform != "linux", reason="TPU workers run Linux"),
]

POD = "pod", "--zone=z", "--type=v4-16", "--poll=0.02"
FLAGS = "--config=task.py", "--workdir=gs://bucket/run"


def command(action, *options, flags=FLAGS):
    return "tpu.sh", action, *POD, *options, "--", *flags


def count(world, action):
    return sum(call[0] == action for call in world.calls("gcloud"))


def start_counts(world):
    return [len(starts) for starts in world.starts()]


def dry_run(world, *options, **flags):
    out, _ = world.run(*command("run", "--dry-run", *options, **flags))
    return [shlex.split(line)[4:] for line in out.splitlines()]


def shipped(world):
    code = world.path / "workers/0-1/jaxrl-job/code"
    names = {str(file.relative_to(code)) for file in code.rglob("*") if file.is_file()}
    assert "jaxrl/examples/reverse/tokenizer.model" in names
    own = {"pyproject.toml", "requirements.lock", "README.md", "LICENSE"}
    return {name for name in names - own if not name.startswith("jaxrl/")}


def test_arguments_reach_every_worker_of_every_slice_unchanged_and_the_tpu_is_deleted(world):
    world.plan([0] * 4)
    world.run(*command("run", "--slices=2", flags=[*FLAGS, *AWKWARD]))
    arguments = [[start["arguments"] for start in starts] for starts in world.starts()]
    assert arguments == [[["train", *FLAGS, *AWKWARD]]] * 4
    assert world.tpu is None


def test_tokens_reach_the_trainer_and_no_command_line_output_or_readable_file(world):
    world.plan(["wait", "wait"])
    tokens = TOKENS | {"MY_KEY": "secret3"}
    process = world.start(*command("run", "--keep", "--env=MY_KEY"), env=tokens)
    world.wait_for_starts([1, 1], process)
    ours = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (folder / "cwd").resolve().is_relative_to(world.path):
                ours.append((folder / "cmdline").read_text())
    assert sum("venv/bin/jaxrl" in line for line in ours) == 2
    world.let_trainers_finish()
    seen = [*ours, *finish(process), str(world.calls("gcloud"))]
    seen += world.run(*command("logs"), env=tokens)
    seen += world.run(*command("run", "--dry-run"), env=tokens)
    seen += world.run(*command("setup"), env=tokens, shell=("bash", "-x"))

    assert not any(f"secret{n}" in text for n in (1, 2, 3) for text in seen)
    for (start,) in world.starts():
        assert tokens.items() <= start["environment"].items()
    files = [f for f in world.path.glob("workers/**/*") if f.is_file() and not f.is_symlink()]
    holders = [file for file in files if b"secret2" in file.read_bytes()]
    assert [file.stat().st_mode & 0o777 for file in holders] == [0o600, 0o600]
    assert not [file for file in files if file.name.endswith(".gz")]
    assert not list((world.path / "tmp").iterdir())


@pytest.mark.parametrize("in_git", [True, False])
def test_code_and_named_files_are_shipped_and_hidden_ignored_or_other_files_are_not(world, in_git):
    wanted = {"task.py", "my rewards/-a b.py", "x.gin", "rows.jsonl", "more/table.csv", "-t.txt"}
    others = {
        ".env",
        ".hidden/keys.py",
        "more/.env",
        "key.json",
        "local.py",
        "v/site-packages/a.py",
    }
    for name in wanted | others:
        (world.task / name).parent.mkdir(parents=True, exist_ok=True)
        (world.task / name).touch()
    (world.task / ".gitignore").write_text("local.py\n*.jsonl\n")
    if in_git:
        subprocess.run(["git", "init", "-q"], cwd=world.task, env=world.environment, check=True)
    world.run(*command("create"))
    flags = [*FLAGS, "--config.data.train=rows.jsonl"]
    world.run(*command("setup", "--ship=more", "--ship=-t.txt", flags=flags))
    assert shipped(world) == wanted | (set() if in_git else {"local.py"})


def test_step_by_step_commands_start_one_trainer_per_worker_however_often_they_are_given(world):
    world.plan(["wait", "wait"])
    world.run(*command("create"))
    world.run(*command("create"))
    assert world.run(*command("status"))[0].count(": idle") == 2
    assert "Run setup first" in world.run(*command("start"), status=1)[1]
    world.run(*command("setup"))
    for process in [world.start(*command("start")) for _ in range(3)]:
        finish(process)
    # The pod has more workers than gcloud reaches at a time, as one of over 64 has.
    follower = world.start(*command("logs", "--follow"), env={"DEFAULT_BATCH_SIZE": "1"})
    world.wait_for_starts([1, 1], follower)
    assert "--batch-size=all" in world.run(*command("logs", "--follow", "--dry-run"))[0]
    assert any("trainer 1 will end with wait" in line for line in follower.stdout)
    os.killpg(follower.pid, signal.SIGKILL)

    assert "running already" in world.run(*command("start"))[1]
    assert "other flags" in world.run(*command("start", flags=[*FLAGS, "--x"]), status=2)[1]
    assert "Stop it before" in world.run(*command("setup"), status=1)[1]
    assert world.run(*command("status"))[0].count(": running") == 2
    assert world.run(*command("stop"))[0].count(": stopped") == 2
    assert world.run(*command("logs", "--lines=1"))[0].count(": --- exit 75\n") == 2
    assert start_counts(world) == [1, 1]
    world.run(*command("delete"))
    assert "pod is ABSENT" in world.run(*command("status"))[1]


def test_a_worker_refuses_a_second_trainer_by_itself(world):
    """As when gcloud sends a command again after a broken connection."""
    world.plan(["wait", "wait"], [0, 0])
    for action in ("create", "setup", "start"):
        world.run(*command(action))
    again = world.calls("gcloud")[-1]
    gcloud = world.path / "bin" / "gcloud", "compute", "tpus", "queued-resources"
    subprocess.run([*gcloud, *again], env=world.environment, check=True, timeout=60)
    assert world.run(*command("logs"))[0].count("--- started") == 2


def test_exit_75_restarts_on_the_same_tpu_and_is_not_a_failure(world):
    world.plan([75, 75], [75, 75], [0, 0])
    world.run(*command("run", "--max-failures=1"))
    assert start_counts(world) == [3, 3]
    assert (count(world, "create"), count(world, "scp")) == (1, 1)


def test_exit_2_on_any_worker_gives_up_at_once_and_shows_the_log(world):
    world.plan([134, 2])
    _, err = world.run(*command("run"), status=2)
    assert "trainer 1 will end with 2" in err
    assert "refused the config or an input" in err
    assert start_counts(world) == [1, 1]
    assert world.tpu is None


def test_other_failures_are_retried_up_to_the_limit_and_a_hung_worker_is_killed(world):
    world.plan([1, "hang"], [0, 134], [1, 75])
    _, err = world.run(*command("run", "--max-failures=3", "--grace=1", "--keep"), status=1)
    assert "exit 137" in err
    assert "Giving up after 3 failures" in err
    assert start_counts(world) == [3, 3]
    assert "tpu.sh delete pod --zone=z" in err
    assert world.tpu


@pytest.mark.parametrize("state", ["SUSPENDED", "FAILED"])
def test_preemption_requests_again_with_the_first_code_and_forgives_failures(world, state):
    world.plan([1, 134], ["wait", "wait"], [1, 134], [0, 0])
    process = world.start(*command("run", "--spot", "--max-failures=2", "--keep"))
    world.wait_for_starts([2, 2], process)
    (world.task / "later.py").touch()
    world.suspend(state)
    assert "was preempted" in finish(process)[1]
    assert count(world, "create") == 2
    assert world.tpu["spot"]
    assert shipped(world) == {"task.py"}


def test_requests_that_keep_failing_end_with_the_clouds_reason(world):
    world.mishap("stockout", 5)
    _, err = world.run(*command("run", "--max-failures=2"), status=1)
    assert "no more capacity" in err
    assert count(world, "create") == 2
    assert "no more capacity" in world.run(*command("create"), status=1)[1]


def test_a_refused_first_request_is_not_repeated(world):
    world.mishap("no_quota")
    assert "Quota limit" in world.run(*command("run"), status=1)[1]
    assert count(world, "create") == 1


def test_a_failed_install_shows_its_cause_and_starts_nothing(world):
    (world.task / "more.txt").write_text("no-such-package")
    _, err = world.run(*command("run", "--requirements=more.txt", "--max-failures=2"), status=1)
    assert "No solution found for no-such-package" in err
    assert not world.starts()
    assert world.tpu is None


def test_a_short_outage_restarts_nothing_and_a_long_one_deletes_nothing(world):
    world.plan(["wait", "wait"])
    process = world.start(*command("run", "--max-failures=1"))
    world.wait_for_starts([1, 1], process)
    for name in ("outage", "unreachable"):
        world.mishap(name, 3)
        wait_for(lambda name=name: not any(world.path.glob(f"{name}.*")), process)
    world.mishap("outage", 40)
    assert "No answer 20 times" in finish(process, 1)[1]
    assert (count(world, "create"), count(world, "delete")) == (1, 0)
    assert start_counts(world) == [1, 1]


def test_training_outlives_its_supervisor_and_the_same_command_takes_over(world):
    world.plan(["wait", "wait"], [0, 0])
    first = world.start(*command("run"))
    world.wait_for_starts([1, 1], first)
    os.killpg(first.pid, signal.SIGTERM)
    assert "training goes on" in finish(first, 130)[1]
    second = world.start(*command("run"))
    assert any("running already" in line for line in second.stderr)
    world.signal_trainers(signal.SIGTERM)
    assert "pod is kept" in finish(second)[1]
    assert start_counts(world) == [2, 2]


def test_a_stop_or_a_deletion_by_the_user_is_not_undone(world):
    world.plan(["wait", "wait"], ["wait", "wait"])
    process = world.start(*command("run"))
    world.wait_for_starts([1, 1], process)
    world.run(*command("stop"))
    assert "was stopped" in finish(process, 75)[1]
    process = world.start(*command("run"))
    world.wait_for_starts([2, 2], process)
    world.suspend(initiator="USER")
    assert "Someone deleted pod" in finish(process, 1)[1]
    assert count(world, "create") == 1


def test_a_tpu_that_holds_the_only_copy_of_the_run_is_kept(world):
    world.plan([0])
    world.run(*command("run", "--type=v5e-8", flags=["--workdir", "runs/x"]))
    assert world.tpu


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--type=v4-16"], "2 hosts do not share"),
        (["--type=v4-8", "--slices=3"], "3 hosts do not share"),
        (["--type=v5e-8", "--spot"], "Preemption would erase"),
    ],
)
def test_a_workdir_that_is_not_shared_and_durable_is_refused(world, options, cause):
    local = ["--workdir=runs/x"]
    assert cause in world.run(*command("run", *options, flags=local), status=2)[1]
    assert not world.calls("gcloud")
    assert dry_run(world, *options, "--shared-workdir", flags=local)
    world.run(*command("create", *options))
    assert cause in world.run("tpu.sh", "start", "pod", "--zone=z", "--", *local, status=2)[1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--type=v4-32", "--node-id=pod v4-32 tpu-ubuntu2204-base"),
        ("--type=v5e-64 --spot", "--node-id=pod v5litepod-64 v2-alpha-tpuv5-lite --spot"),
        ("--type=v5litepod-8", "--node-id=pod v5litepod-8 v2-alpha-tpuv5-lite"),
        ("--type=v5p-128 --reserved", "--node-id=pod v5p-128 v2-alpha-tpuv5 --reserved"),
        ("--type=v6e-256 --slices=2", "--node-count=2 v6e-256 v2-alpha-tpuv6e"),
        ("--runtime-version=new --create-flag=--network=n", "--node-id=pod v4-16 new --network=n"),
    ],
)
def test_the_request_follows_the_type_and_the_options(world, options, expected):
    nodes, accelerator, runtime, *rest = expected.split()
    hardware = f"--accelerator-type={accelerator}", f"--runtime-version={runtime}"
    request = dry_run(world, *options.split())[0]
    assert request == ["create", "pod", nodes, *hardware, *rest, "--zone=z", "--quiet"]


def test_a_dry_run_calls_nothing_and_prints_the_calls_of_a_real_one(world):
    options = "--project=p", "--service-account=a@b", "--connect-flag=--tunnel-through-iap"
    flags = [*FLAGS, "--x=it's $y"]
    printed = dry_run(world, *options, flags=flags)
    for action in ("create", "setup", "start", "status", "logs", "stop", "delete"):
        assert world.run(*command(action, "--dry-run"))[0].startswith("gcloud compute tpus")
    assert not world.calls("gcloud")
    world.plan([0, 0])
    world.run(*command("run", *options, flags=flags))

    def distinct(calls):
        return {tuple(w for w in call if "/tmp." not in w) for call in calls if call[0] != "list"}

    assert distinct(printed) == distinct(world.calls("gcloud"))
    assert all("--project=p" in call for call in world.calls("gcloud"))


def test_an_ssh_agent_without_gclouds_key_is_refused_before_anything_is_rented(world):
    world.install("ssh-add", "#!/bin/sh\necho 256 SHA256:other me")
    world.install("ssh-keygen", "#!/bin/sh\necho 256 SHA256:wanted me")
    (world.path / "home/.ssh").mkdir()
    (world.path / "home/.ssh/google_compute_engine").touch()
    assert "Run: ssh-add" in world.run(*command("run"), status=2)[1]
    assert not world.calls("gcloud")
    world.install("ssh-add", "#!/bin/sh\necho 256 SHA256:wanted me")
    world.plan([0, 0])
    world.run(*command("run"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (command("launch"), "The command must be"),
        (("tpu.sh", "status", "My_Pod", "--zone=z"), "The name 'My_Pod'"),
        (("tpu.sh", "status", "pod"), "Give --zone"),
        (("tpu.sh", "create", "pod", "--zone=z"), "Give --type"),
        (command("run", "--type=v9-8"), "--type='v9-8'"),
        (command("run", "--type=v5p-12"), "no slice has that size"),
        (command("run", "--type=7x-128"), "launch/gke.sh"),
        (command("run", "--spot", "--reserved"), "not both"),
        (command("run", "--slices=0"), "--slices=0"),
        (command("run", "--sopt"), "Unknown option --sopt"),
        (command("run", "--env=KEY=secret1"), "name only"),
        (command("run", "--env=UNSET"), "--env=UNSET"),
        (command("run", "--ship=none"), "--ship=none does not exist"),
        (command("run", "--ship=../home"), "below the working directory"),
        (command("run", "--requirements=none"), "--requirements=none"),
        (command("run", flags=FLAGS[:1]), "with a workdir"),
        (command("run", flags=["train", *FLAGS]), "'train' is not one"),
        (command("run", flags=[*FLAGS, "--process_id=0"]), "Leave out --process_id"),
        (command("run", flags=[*FLAGS, "--config", "none.py:x"]), "none.py does not exist"),
        (command("run", flags=[*FLAGS, f"--config={__file__}"]), "needs a relative path"),
    ],
)
def test_bad_input_is_refused_by_name_before_any_call(world, arguments, cause):
    _, err = world.run(*arguments, status=2)
    assert cause in err
    assert "secret1" not in err
    assert not world.calls("gcloud")
