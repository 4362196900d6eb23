"""Checkpoints whose files are damaged, out of reach, or cannot be written."""

import errno
import os
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint._src.serialization.tensorstore_utils import get_ts_context

from jaxrl.checkpoint.checksums import checksums
from jaxrl.checkpoint.faults import DamagedCheckpoint, WriteFailed
from jaxrl.checkpoint.folders import finished_steps
from jaxrl.checkpoint.manager import CheckpointManager, read_state, restore_items
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError, RunError
from jaxrl.storage.paths import locate
from tests import fakes
from tests.storage.limits import largest_file

STATE = {"format_version": 1}
ITEMS = {"weights": {name: np.random.default_rng(0).random((40, 40), "float32") for name in "abc"}}
DAMAGE = {
    "cut": lambda file, data: file.write_bytes(data[: len(data) // 2]),
    "zeroed": lambda file, data: file.write_bytes(bytes(len(data))),
    "deleted": lambda file, data: file.unlink(),
}


def save(workdir, *steps, keep=None):
    manager = CheckpointManager(workdir, keep, HostGroup())
    for step in steps:
        manager.save(step, STATE, ITEMS)
    manager.wait()


def read(workdir):
    return restore_items(workdir, read_state(workdir).step, ITEMS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("saved")
    save(workdir, 1)
    return workdir


@pytest.fixture
def workdir(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


@pytest.mark.parametrize(
    "damage", [pytest.param(name, marks=[pytest.mark.slow] * (name != "cut")) for name in DAMAGE]
)
def test_damage_to_any_file_is_named_in_silence_or_does_no_harm(workdir, damage, capfd, caplog):
    named = set()
    for file in sorted(path for path in workdir.rglob("*") if path.is_file()):
        data = file.read_bytes()
        DAMAGE[damage](file, data)
        try:
            np.testing.assert_equal(read(workdir), ITEMS)
        except DamagedCheckpoint:
            named.add(file.parent.name)
        file.write_bytes(data)
    assert named >= {"state", "weights", "d"}
    assert capfd.readouterr().err == caplog.text == ""


def test_values_that_changed_but_still_decode_are_noticed(workdir, tmp_path):
    other = {"weights": ITEMS["weights"] | {"b": ITEMS["weights"]["b"] * np.eye(40, dtype="f4")}}
    manager = CheckpointManager(tmp_path / "other", None, HostGroup())
    manager.save(1, STATE, other)
    manager.wait()
    shutil.rmtree(workdir / "checkpoints/1/weights")
    shutil.move(tmp_path / "other/checkpoints/1/weights", workdir / "checkpoints/1")
    with pytest.raises(DamagedCheckpoint, match="weights/b has other values"):
        read(workdir)


def test_a_checksum_is_the_sum_of_the_bits_however_they_are_sharded():
    array = ITEMS["weights"]["a"]
    sharding = NamedSharding(Mesh(jax.devices()[:2], "x"), PartitionSpec("x"))
    expected = {"a": {"float32": int(array.view(np.uint32).sum(dtype=np.uint32))}}
    assert checksums({"a": array}) == checksums({"a": jax.device_put(array, sharding)}) == expected


IN_DATABASE = 'Error reading "a/0.0" in OCDBT database at "x": '


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        (ValueError(f"UNKNOWN: {IN_DATABASE}read failed [os_error_code='5']"), RunError),
        (ValueError(f"ABORTED: {IN_DATABASE}All 32 retry attempts failed"), RunError),
        (ValueError(f"PERMISSION_DENIED: {IN_DATABASE}HTTP 403"), InputError),
        (OSError(errno.ESTALE, "Stale file handle"), RunError),
        (OSError(errno.EACCES, "Permission denied"), InputError),
    ],
)
def test_a_failure_of_storage_is_no_damage(saved, failure, kind):
    with (
        mock.patch("orbax.checkpoint.PyTreeCheckpointHandler.restore", side_effect=failure),
        pytest.raises(kind, match="Cannot read the checkpoint") as raised,
    ):
        read(saved)
    assert raised.type is kind


def test_nor_is_a_file_that_was_missing_for_a_moment(saved):
    answers = [FileNotFoundError(), ITEMS["weights"]]
    with mock.patch("orbax.checkpoint.PyTreeCheckpointHandler.restore", side_effect=answers):
        np.testing.assert_equal(read(saved), ITEMS)


@pytest.mark.usefixtures("no_backoff")
def test_a_bucket_that_refuses_or_is_down_gives_one_message(storage, capfd):
    workdir = locate("gs://bucket/run")
    manager = CheckpointManager(workdir, None, HostGroup())
    manager.save(1, STATE, ITEMS)
    manager.wait()
    capfd.readouterr()  # TensorStore says once that it uses the stand-in's token.
    with mock.patch.object(storage, "outage", 503), pytest.raises(RunError, match="503"):
        restore_items(workdir, 1, ITEMS)
    with mock.patch.object(storage, "outage", 403):
        manager.save(2, STATE, ITEMS)
        with pytest.raises(WriteFailed, match="Cannot save step 2 in gs://bucket/run"):
            manager.wait()
    assert finished_steps(workdir) == [1]
    assert capfd.readouterr().err == ""


def test_nor_is_a_folder_that_looks_empty_because_it_may_not_be_entered(saved):
    with (
        mock.patch("orbax.checkpoint.PyTreeCheckpointHandler.restore", side_effect=KeyError),
        mock.patch("jaxrl.checkpoint.faults.read_range", side_effect=OSError(errno.EACCES, "No")),
        pytest.raises(InputError, match="checkpoints/1: No") as raised,
    ):
        read(saved)
    assert raised.type is InputError


@pytest.mark.parametrize("limit_bytes", [0, 4000])
def test_a_save_without_room_says_so_once_and_leaves_the_others(workdir, limit_bytes, capsys):
    message = f"save step 2 in .*: {os.strerror(errno.EFBIG)}.$"
    with largest_file(limit_bytes), pytest.raises(WriteFailed, match=message):
        save(workdir, 2, keep=1)
    assert capsys.readouterr().err == ""
    assert os.listdir(workdir / "checkpoints") == ["1"]
    np.testing.assert_equal(read(workdir), ITEMS)


def test_a_save_that_fails_on_one_host_ends_the_wait_of_the_others(tmp_path):
    def wait(hosts):
        manager = CheckpointManager(tmp_path, None, hosts)
        manager.save(1, STATE, {})
        manager.wait()

    outcomes = [OSError(errno.ENOSPC, "No room"), None]
    writers = [mock.Mock(**{"close.side_effect": outcome}) for outcome in outcomes]
    with mock.patch("orbax.checkpoint.AsyncCheckpointer", side_effect=writers):
        errors = fakes.on_hosts(2, wait)
    assert [str(error) for error in errors] == [f"Cannot save step 1 in {tmp_path}: No room."] * 2


def test_saving_asks_the_kernel_for_no_lock(saved):
    assert get_ts_context()["file_io_locking"].to_json()["mode"] == "lockfile"


@pytest.mark.parametrize("in_bucket", [False, True])
def test_what_else_lies_among_the_checkpoints_is_left_alone(tmp_path, storage, in_bucket):
    workdir = locate("gs://bucket/run") if in_bucket else tmp_path
    strays = [workdir / "checkpoints" / name for name in ("9", "notes", "007/x", "best/x")]
    for stray in strays:
        if not in_bucket:
            stray.parent.mkdir(parents=True, exist_ok=True)
        stray.write_bytes(b"mine")
    save(workdir, 1, 2, keep=1)
    assert finished_steps(workdir) == [2]
    assert all(stray.is_file() for stray in strays)
    (workdir / "checkpoints/2/commit_success.txt").unlink()
    np.testing.assert_equal(read(workdir), ITEMS)


def test_a_changed_state_that_is_still_json_is_damage(workdir):
    (workdir / "checkpoints/1/state/metadata").write_text('{"format_version": 1, "more": 2}')
    with pytest.raises(DamagedCheckpoint, match="state has other values"):
        read(workdir)
