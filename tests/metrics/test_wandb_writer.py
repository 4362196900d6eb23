import importlib.util
import os
import subprocess
import sys
import threading
from unittest import mock

import pytest

from jaxrl import InputError
from jaxrl.metrics import wandb_writer
from jaxrl.metrics.wandb_writer import WandbWriter, check_wandb


@pytest.fixture(autouse=True)
def _empty_home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "NETRC", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def wandb(monkeypatch):
    library = mock.MagicMock(__spec__=mock.Mock())
    monkeypatch.setitem(sys.modules, "wandb", library)
    monkeypatch.setenv("WANDB_SILENT", "true")  # the writer would set it for later tests
    return library


def test_a_missing_library_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"jaxrl\[wandb\]"):
        check_wandb()


@pytest.mark.parametrize(
    ("mode", "has_login", "starts"),
    [("online", False, False), ("online", True, True), ("offline", False, True)],
)
def test_a_missing_login_is_one_warning_and_no_prompt(wandb, tmp_path, mode, has_login, starts):
    said = []
    wandb.setup.return_value.settings.mode = mode
    wandb.login.return_value = has_login
    writer = WandbWriter("project", "id", "name", {}, tmp_path, said.append)
    writer.write(1, {})
    writer.close()
    assert wandb.init.called == starts
    assert ["wandb login" in text for text in said] == ([] if starts else [True])
    assert all(call.kwargs["prompt"] is False for call in wandb.login.call_args_list)


def test_a_resume_continues_the_run_and_no_row_uses_the_step_of_wandb(wandb, tmp_path):
    for steps in ([1, 2, 2], [2, 3]):
        writer = WandbWriter("project", "id", "name", {}, tmp_path)
        for step in steps:
            writer.write(step, {"x": 0.5})
        writer.close()
    run = wandb.init.return_value
    assert [(c.kwargs["id"], c.kwargs["resume"]) for c in wandb.init.call_args_list] == [
        ("id", "allow")
    ] * 2
    assert run.log.call_args_list == [mock.call({"x": 0.5, "step": s}) for s in (1, 2, 2, 2, 3)]
    run.define_metric.assert_called_with("*", step_metric="step")
    assert run.finish.call_count == 2


def test_rows_from_an_outage_are_sent_after_it_with_one_warning(wandb, tmp_path):
    run, said, back = mock.Mock(), [], threading.Event()
    outages = [OSError("down"), OSError("down")]

    def init(**_):
        if outages:
            raise outages.pop()
        back.set()
        return run

    wandb.init.side_effect = init
    writer, step = WandbWriter("project", "id", "name", {}, tmp_path, said.append), 0
    while not back.wait(0.01) and step < 1000:
        writer.write(step := step + 1, {})
    writer.close()
    assert run.log.call_args_list == [mock.call({"step": s + 1}) for s in range(step)]
    assert len(said) == 1


def test_a_server_that_never_answers_blocks_neither_writing_nor_closing(
    wandb, tmp_path, monkeypatch
):
    said, release = [], threading.Event()
    monkeypatch.setattr(wandb_writer, "_CLOSE_SECONDS", 0.1)
    wandb.init.side_effect = lambda **_: release.wait(30) and mock.Mock()
    writer = WandbWriter("project", "id", "name", {}, tmp_path, said.append)
    writer.write(1, {})
    writer.close()
    release.set()
    assert "no answer" in said[0]


def test_the_real_library_stores_the_rows_offline_and_prints_nothing(tmp_path):
    if not importlib.util.find_spec("wandb"):
        pytest.skip("needs the extra `wandb`")
    script = """if True:
        from jaxrl.metrics.wandb_writer import WandbWriter
        writer = WandbWriter("project", "abc", "name", {"run": {"seed": 1}}, "files")
        writer.write(2, {"reward/mean": 0.125})
        writer.write(1, {"eval/accuracy": 0.375})
        print("our", "own")
        writer.close()
    """
    env = os.environ | {"WANDB_MODE": "offline", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "our own\n", "")
    (log,) = tmp_path.glob("files/wandb/offline-run-*/run-abc.wandb")
    assert [text in log.read_bytes() for text in (b"0.125", b"0.375", b"our own")] == [1, 1, 0]
