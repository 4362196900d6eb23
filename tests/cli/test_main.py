import json
import os
import pty
import re

import pytest

from jaxrl.cli import main
from jaxrl.metrics.progress import printable
from jaxrl.models.model import Model
from tests import helpers
from tests.helpers import ROOT, finish, flags, start

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")


@pytest.fixture
def cli(capsys):
    def cli(*arguments, status=0):
        with helpers.only_devices(1):
            result = main.run(list(map(str, arguments)))
        captured = capsys.readouterr()
        assert result == status, captured.err
        return captured

    return cli


def test_flags_win_over_bindings_and_bindings_over_files(cli, monkeypatch):
    seen = []
    monkeypatch.setattr("jaxrl.run.lifecycle.train", lambda config, *_: seen.append(config))
    cli(
        *("train", "--workdir", "w", "--config.run.seed", "3", "--config.log.samples"),
        f"--gin_file={ROOT}/configs/quickstart.gin",
        "--gin_bindings=jaxrl.run.seed = 2",
        "--gin_bindings=jaxrl.run.max_steps = 2",
    )
    (config,) = seen
    assert (config.run.seed, config.run.max_steps, config.log.samples) == (3, 2, True)
    assert config.rollout.prompts_per_step == 32


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config=nowhere.py", "nowhere.py does not exist"),
        ("--config.run.sed=1", "Did you mean run.seed"),
        ("--config.run.seed=x", "must be an integer"),
        ("--config.model.path=./nowhere", "is not a folder"),
        ("--config.data.train=None", "data.train is not set"),
        ("--config.data.eval=nowhere", "No data file matches nowhere"),
        ("--config.reward.functions=nope", "'nope' is not built in"),
        ("--config.rollout.samples_per_prompt=1", "no baseline"),
        ("--config.rollout.max_new_tokens=256", "context of 256"),
        ("--config.optimizer.micro_batch_tokens_per_shard=5", "at least 12"),
        ("--num_processes=2", "together"),
    ],
)
def test_a_mistake_exits_2_before_any_weights_load(cli, tmp_path, monkeypatch, flag, message):
    monkeypatch.delattr(Model, "load_params")
    error = cli("train", f"--workdir={tmp_path}/run", *flags(), flag, status=2).err
    assert message in error
    assert "Traceback" not in error
    assert not (tmp_path / "run").exists()


def test_eval_and_sample_read_a_run_from_any_directory(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    helpers.write_rows(tmp_path / "d.jsonl", 5)
    settings = flags(data__eval="d.jsonl", eval__temperature=1)
    cli("train", "--workdir=run", *settings)
    run = helpers.Folder(tmp_path / "run")
    before = run.contents()
    assert json.loads(cli("eval", *settings).out) == run.evaluations[0]
    monkeypatch.chdir("/")
    assert json.loads(cli("eval", "--workdir", run.path).out) == run.evaluations[-1]
    completions = cli("sample", "--workdir", run.path, "--prompt=12=", "--count=3").out
    assert len(set(completions.split("\n---\n"))) == 3
    assert run.contents() == before
    assert "no checkpoint" in cli("eval", "--workdir", tmp_path, status=2).err


def test_a_terminal_gets_a_live_display(tmp_path):
    ours, theirs = pty.openpty()
    process = start(
        "train", f"--workdir={tmp_path}", *flags(), stderr=theirs, env={"TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while True:
            shown += terminal.read(4096)
    finish(process)
    assert re.search(r"\x1b\[2K.*compiling the gradient", shown.decode(), re.DOTALL)
    assert re.search(r"step 2/2  reward \S+  accuracy \S+%  \S+ tokens/s  \S+ left", shown.decode())


def test_the_heartbeat_outlasts_the_100_seconds_that_busy_gpu_nodes_have_missed():
    assert main._parser().parse_args(["train", "--workdir=w"]).heartbeat_seconds > 100


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\r[bold]é\n") == "a\\x1b[2J\\r[bold]é\n"
