import errno
import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrl.cli import main
from jaxrl.errors import InputError
from tests import helpers

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

SHARD = "model-00001-of-00001.safetensors"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return helpers.train(folder, model__dtype="bfloat16", checkpoint__every_steps=1)


@pytest.fixture
def copy(run, tmp_path):
    return helpers.Folder(shutil.copytree(run.path, tmp_path / "run"))


def export(run, output, *flags):
    return main.run(["export", f"--workdir={run.path}", f"--output={output}", *flags])


@pytest.mark.parametrize(("flags", "dtype"), [([], "bfloat16"), (["--dtype=float32"], "float32")])
def test_an_export_has_the_runs_compute_type_unless_given_another(run, tmp_path, flags, dtype):
    before = run.contents()
    (link := tmp_path.with_name(f"{tmp_path.name}-link")).symlink_to(tmp_path)
    assert export(run, link, *flags) == 0
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == dtype
    exported = load_file(tmp_path / SHARD)
    for name, weight in run.arrays().items():
        np.testing.assert_array_equal(exported.pop(name), weight.astype(dtype), strict=True)
    assert not exported
    assert run.contents() == before


def test_an_export_to_a_bucket_starts_another_run(run, storage):
    assert export(run, "gs://bucket/out", "--dtype=float32") == 0
    model = helpers.model(
        helpers.config(model__path="gs://bucket/out", model__random_weights=False)
    )
    assert model.tokenizer.fingerprint == helpers.model(helpers.config()).tokenizer.fingerprint
    params = {name: np.array(param) for name, param in model.starting_params().items()}
    np.testing.assert_equal(params, run.arrays())


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(run, tmp_path, monkeypatch, capsys):
    assert export(run, run.path) == 2
    assert export(run, tmp_path / "out", "--adapter") == 2
    assert export(run, tmp_path / "out", "--config.model.dtype=float32") == 2
    monkeypatch.setattr("jaxrl.models.hf.export._json", lambda _: open(tmp_path))  # noqa: SIM115
    assert export(run, tmp_path / "out") == 2
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("not an empty folder", "no adapter", "Cannot export"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("in_bucket", [False, True])
def test_an_export_that_finds_no_room_exits_1_and_can_be_repeated(
    run, tmp_path, storage, capsys, in_bucket
):
    output = "gs://bucket/out" if in_bucket else tmp_path / "out"
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with mock.patch("jaxrl.models.hf.export._json", side_effect=full):
        assert export(run, output) == 1
    assert capsys.readouterr().err == f"jaxrl: error: Cannot export to {output}: {full.strerror}.\n"
    assert export(run, output) == 0


def test_what_a_killed_export_left_does_not_block_the_next(run, tmp_path):
    (tmp_path / ".export-abc").mkdir()
    assert export(run, tmp_path) == 0


def assert_exported(output, arrays):
    np.testing.assert_equal(load_file(output / SHARD), arrays)


@pytest.mark.parametrize(
    ("folder", "workdir", "path", "step"),
    [
        ("", "run", "run/checkpoints/1", 1),
        ("", "link", "./run/checkpoints/1/", 1),
        ("run", ".", "checkpoints/1", 1),
        ("run/samples", "..", "../../link", 2),
    ],
)
def test_a_model_path_within_the_workdir_chooses_the_checkpoint(
    copy, tmp_path, monkeypatch, folder, workdir, path, step
):
    (tmp_path / "link").symlink_to(copy.path)
    monkeypatch.chdir(tmp_path / folder)
    flags = [f"--workdir={workdir}", f"--config.model.path={path}", "--dtype=float32"]
    assert main.run(["export", "--output=out", *flags]) == 0
    assert_exported(tmp_path / folder / "out", copy.arrays(step=step))


def test_a_run_is_a_model_by_its_relative_path(copy, monkeypatch):
    monkeypatch.chdir(copy.path / "samples")
    config = helpers.config(model__path="../checkpoints/1", model__random_weights=False)
    params = helpers.model(config).starting_params()
    np.testing.assert_equal({name: np.array(x) for name, x in params.items()}, copy.arrays(step=1))


COMMANDS = [
    ["export", "--output=out"],
    ["eval", "--config.data.eval=example:reverse/eval.jsonl"],
    ["sample", "--prompt=1"],
    ["serve", "--port=0"],
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_other_weights_beside_a_workdir_are_refused(
    run, copy, tmp_path, monkeypatch, capsys, command
):
    monkeypatch.chdir(tmp_path)
    assert export(run, "exported") == 0
    for path in ("exported", run.path / "checkpoints" / "1"):
        assert main.run([*command, "--workdir=run", f"--config.model.path={path}"]) == 2
        assert "name different weights" in capsys.readouterr().err


def test_the_starting_model_may_have_moved(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert export(run, "start") == 0
    second = helpers.train(
        tmp_path / "second",
        model__path="start",
        model__random_weights=False,
        model__dtype="bfloat16",
        run__max_steps=1,
    )
    os.rename("start", "moved")
    assert export(second, "out", "--config.model.path=moved", "--dtype=float32") == 0
    assert_exported(tmp_path / "out", second.arrays())


@pytest.mark.parametrize("command", COMMANDS[:3], ids=lambda command: command[0])
def test_a_command_that_only_reads_names_the_damage_and_moves_nothing(
    copy, tmp_path, monkeypatch, capsys, command
):
    monkeypatch.chdir(tmp_path)
    (copy.path / "checkpoints/2/weights/manifest.ocdbt").write_bytes(b"")
    before = copy.contents()
    with helpers.only_devices(1):
        assert main.run([*command, "--workdir=run"]) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert "checkpoints/2, which is damaged" in message
    assert message.endswith(f"model.path={copy.path}/checkpoints/1")
    assert copy.contents() == before


def test_nor_does_a_run_move_the_checkpoint_that_it_starts_from(copy, train):
    shutil.rmtree(copy.path / "checkpoints/2/weights")
    before = copy.contents()
    with pytest.raises(InputError, match="checkpoints/2, which is damaged"):
        train("second", model__path=copy.path, model__random_weights=False)
    assert copy.contents() == before
