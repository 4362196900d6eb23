"""A run whose storage fails, or is not what it was."""

import contextlib
import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from jaxrl.checkpoint.faults import DamagedCheckpoint, WriteFailed
from jaxrl.errors import InputError, RunError, SharedRunError
from jaxrl.run.history import had_saved
from jaxrl.run.monitor import Monitor
from jaxrl.run.workdir import Workdir
from jaxrl.storage.stores import DiskStore
from tests import fakes, helpers
from tests.helpers import Folder, assert_identical
from tests.storage.limits import largest_file

pytestmark = pytest.mark.usefixtures("shared_programs")

RELEASED = helpers.ROOT / "tests/stored/fe2d285/resumed/sft/run"
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return {
        "data__eval": helpers.write_rows(tmp_path_factory.mktemp("data") / "d", 2),
        "run__max_steps": 5,
        "eval__every_steps": 1,
        "checkpoint__every_steps": 2,
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, options):
    return fakes.train(tmp_path_factory.mktemp("unbroken"), **options)


@pytest.fixture(scope="module")
def _stopped(tmp_path_factory, options):
    run = fakes.train(tmp_path_factory.mktemp("stopped"), **options | {"run__max_steps": 4})
    (run.path / "summary.json").unlink()
    return run


@pytest.fixture
def run(_stopped, tmp_path):
    """An unfinished run, with the checkpoints 2 and 4."""
    return Folder(shutil.copytree(_stopped.path, tmp_path / "run"))


def warnings_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]


def after_step(number, action):
    """Do something just before a step's records are written."""
    log_step = Monitor.log_step

    def act_and_log(monitor, step, *arguments):
        if step == number:
            monitor._workdir.wait_for_checkpoint()
            action()
        log_step(monitor, step, *arguments)

    return mock.patch.object(Monitor, "log_step", act_and_log)


@pytest.mark.parametrize("name", ["state/metadata", "optimizer/manifest.ocdbt"])
def test_a_damaged_checkpoint_is_set_aside(fake_train, options, unbroken, run, capsys, name):
    (run.path / "damaged/checkpoint-4").mkdir(parents=True)
    (run.path / "checkpoints/4" / name).write_bytes(bytes(50))
    assert_identical(fake_train(**options), unbroken)
    (warning,) = warnings_in(capsys)
    assert "checkpoints/4 is damaged" in warning
    assert (run.path / "damaged/checkpoint-4.2" / name).read_bytes() == bytes(50)


def test_also_in_a_bucket(options, unbroken, run, storage, tmp_path):
    (run.path / "checkpoints/4/weights/manifest.ocdbt").write_bytes(b"cut")
    (run.path / ".lock").unlink()
    for file, (content, _) in run.contents().items():
        storage.put(f"run/{file.relative_to(run.path)}", content)
    fakes.train("gs://bucket/run", **options)
    assert storage.objects["run/damaged/checkpoint-4/weights/manifest.ocdbt"][0] == b"cut"
    assert_identical(Folder(storage.copy_out("run", tmp_path / "copy")), unbroken)


@pytest.mark.parametrize("name", ["state/metadata", "weights/manifest.ocdbt"])
def test_the_only_checkpoint_stays_where_it_is(fake_train, options, run, name):
    shutil.rmtree(run.path / "checkpoints/2")
    (run.path / "checkpoints/4" / name).unlink()
    before = run.contents()
    with pytest.raises(DamagedCheckpoint, match=r"checkpoints/4, which is damaged.*none before"):
        fake_train(**options)
    assert run.contents() == before


def test_a_checkpoint_that_is_out_of_reach_stays_too(fake_train, options, run):
    before = run.contents()
    outage = OSError(errno.EIO, os.strerror(errno.EIO))
    with (
        mock.patch("orbax.checkpoint.PyTreeCheckpointHandler.restore", side_effect=outage),
        pytest.raises(RunError, match=outage.strerror),
    ):
        fake_train(**options)
    assert run.contents() == before


@pytest.mark.parametrize("leave_the_folder", [False, True])
def test_a_run_whose_checkpoints_were_moved_is_refused(
    fake_train, options, run, tmp_path, leave_the_folder
):
    (run.path / "checkpoints").rename(tmp_path / "elsewhere")
    if leave_the_folder:
        (run.path / "checkpoints/6.orbax-checkpoint-tmp").mkdir(parents=True)
    before = run.contents()
    with pytest.raises(InputError, match="its checkpoints are gone"):
        fake_train(**options)
    assert run.contents() == before


@pytest.mark.parametrize(
    ("steps", "left", "expected"),
    [
        (1, None, True),
        (3, [], True),
        (4, ["4.orbax-checkpoint-tmp"], True),
        (0, None, False),
        (2, [], False),
        (3, ["2.orbax-checkpoint-tmp"], False),
    ],
)
def test_the_records_of_a_released_run_tell_whether_it_had_saved(tmp_path, steps, left, expected):
    """It saved every 2 steps. `left` is what `checkpoints/` holds, if that is there."""
    shutil.copy(RELEASED / "config.json", tmp_path)
    lines = (RELEASED / "metrics.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "metrics.jsonl").write_text("".join(lines[:steps]))
    for name in [] if left is None else ["", *left]:
        (tmp_path / "checkpoints" / name).mkdir()
    assert had_saved(tmp_path) is expected


def test_a_run_that_never_saved_starts_again(fake_train, options, unbroken, tmp_path):
    with after_step(2, mock.Mock(side_effect=MemoryError)), pytest.raises(MemoryError):
        fake_train(**options)
    (tmp_path / "run/checkpoints").rmdir()
    assert_identical(fake_train(**options), unbroken)


@pytest.mark.parametrize(
    ("name", "change", "lost", "steps"),
    [
        ("metrics.jsonl", lambda x: x[0] + x[1][:9], "steps 2 to 4", [1, 5]),
        ("metrics.jsonl", lambda x: x[0] + b"\0\xff\n" + x[2] + x[3], "step 2", [1, 3, 4, 5]),
        ("metrics.jsonl", None, "steps 1 to 4", [5]),
        ("eval.jsonl", lambda x: x[0] + x[2], "steps 1, 3 to 4", [0, 2, 4, 5]),
    ],
)
def test_lost_records_give_a_warning_and_the_rest_is_kept(
    fake_train, options, run, capsys, name, change, lost, steps
):
    file = run.path / name
    found = change and change(file.read_bytes().splitlines(keepends=True))
    file.unlink()
    if found:
        file.write_bytes(found)
    fake_train(**options)
    (warning,) = warnings_in(capsys)
    assert f"{name} has lost the records of {lost}" in warning
    assert [record["step"] for record in helpers.read_lines(file)] == steps
    if name == "metrics.jsonl" and found:
        assert (run.path / "damaged" / name).read_bytes() == found


@pytest.mark.parametrize(
    ("name", "content"), [("summary.json", '{"ste'), ("config.json", "\0"), ("config.json", None)]
)
def test_a_damaged_description_is_written_anew(
    fake_train, options, unbroken, tmp_path, capsys, name, content
):
    file = shutil.copytree(unbroken.path, tmp_path / "run") / name
    file.unlink()
    if content:
        file.write_text(content)
    assert_identical(fake_train(**options), unbroken)
    (warning,) = warnings_in(capsys)
    assert name in warning
    assert file.read_text() == (unbroken.path / name).read_text()


@pytest.mark.parametrize("names", [("samples/", "metrics", "eval", "tensorboard"), ("eval",)])
def test_a_record_without_room_loses_neither_its_step_nor_itself(
    fake_train, options, unbroken, run, names, capsys
):
    append = DiskStore.append

    def append_unless_full(store, name, data):
        if name.startswith(names):
            raise FULL
        append(store, name, data)

    shutil.rmtree(run.path / "checkpoints/4")
    with contextlib.ExitStack() as full:
        fill = mock.patch.object(DiskStore, "append", append_unless_full)
        full.enter_context(after_step(3, lambda: full.enter_context(fill)))
        with pytest.raises(WriteFailed, match=f"Cannot write .*{names[0]}.*: {FULL.strerror}.$"):
            fake_train(**options)
    assert run.saved_steps == [2, 3]
    assert_identical(fake_train(**options), unbroken)
    assert warnings_in(capsys) == []


def test_an_append_that_fails_leaves_no_part_of_a_line(tmp_path):
    store = DiskStore(tmp_path, print)
    store.append("log", b"whole\n")
    with largest_file(10), pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
        store.append("log", b"too long\n")
    assert (tmp_path / "log").read_bytes() == b"whole\n"


def test_a_full_disk_at_the_start_is_no_reason_to_give_up(fake_train, options, run):
    with mock.patch("os.fsync", side_effect=FULL), pytest.raises(RunError, match=FULL.strerror):
        fake_train(**options)
    assert not list(run.path.glob(".*.tmp"))


def test_a_workdir_that_is_removed_gets_the_last_step_back(fake_train, options, run, unbroken):
    shutil.rmtree(run.path / "checkpoints/4")
    with (
        after_step(3, lambda: shutil.rmtree(run.path)),
        pytest.raises(WriteFailed, match="No such file"),
    ):
        fake_train(**options)
    assert run.saved_steps == [3]
    assert fake_train(**options).metrics == unbroken.metrics[2:]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gives_a_warning(tmp_path, number):
    warn = mock.Mock()
    store = DiskStore(tmp_path, warn)
    with mock.patch("fcntl.flock", side_effect=OSError(number, "no")), contextlib.closing(store):
        store.acquire_lease()
        store.sync()
    warn.assert_called_once()
    assert "cannot lock" in warn.call_args.args[0]


def test_a_read_only_workdir_is_refused(fake_train, options, run):
    with (
        mock.patch.object(Path, "mkdir", side_effect=OSError(errno.EROFS, "Read-only")),
        pytest.raises(InputError, match="as a workdir: Read-only"),
    ):
        fake_train(**options)


def test_a_failure_of_the_leaders_storage_reaches_every_host(run):
    def inspect(hosts):
        with Workdir(run.path, hosts) as workdir:
            workdir.read_summary()

    with mock.patch("fcntl.flock", side_effect=OSError(errno.EIO, "Outage")):
        errors = fakes.on_hosts(2, inspect)
    assert [type(error) for error in errors] == [SharedRunError] * 2
