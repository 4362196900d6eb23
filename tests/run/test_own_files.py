"""What users bring, through a whole run."""

import json
import shutil
from unittest import mock

import pytest

from jaxrl.cli import main
from jaxrl.errors import InputError
from jaxrl.storage.paths import locate
from tests.helpers import write_rows

pytestmark = pytest.mark.usefixtures("shared_programs")


def test_dropped_rows_and_unreadable_answers_are_reported_before_the_weights_load(
    fake_train, tmp_path, capsys
):
    rows = [("1" * 30, "1"), ("2", "\\frac{"), ("3", "3"), ("4", "4")]
    data = write_rows(tmp_path / "d", [{"prompt": p, "answer": a} for p, a in rows])
    options = {"data__max_prompt_tokens": 8, "data__long_prompts": "drop", "data__shuffle": False}
    run = fake_train(data__train=data, reward__functions="math", run__max_steps=1, **options)
    before_loading = capsys.readouterr().err.partition("loading")[0]
    assert "data.train: dropped 1 overlong prompt(s) of 4" in before_loading
    assert f"{data}:2: math cannot read" in before_loading
    assert run.rows_drawn() == [1, 2, 3]
    assert [s["status"] for s in run.samples[::4]] == ["unscored", "trained", "trained"]
    assert run.summary["data/dropped_rows"] == 1


def test_rows_from_python_template_arguments_and_a_trl_reward(train, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(locate("example:reverse"), tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ mark }}{{ messages[0].content }}")
    (tmp_path / "theirs.py").write_text(
        "def reward(completions, bonus, trainer_state, **_):\n"
        "    return [bonus[0] + trainer_state.global_step]\n"
    )
    options = {
        "model__path": model,
        "model__template_arguments": {"mark": 99},
        "data__train": [{"prompt": "1=", "bonus": 5}],
        "reward__functions": "trl:theirs.py:reward",
    }
    run = train(**options)
    assert run.column("reward/mean") == [5, 6]
    assert len(run.samples[0]["prompt_tokens"]) == 4
    stored = json.loads((run.path / "config.json").read_text())
    assert stored["reward"]["functions"] == [f"trl:{tmp_path}/theirs.py:reward"]
    with pytest.raises(InputError, match="template arguments"):
        train(**options | {"model__template_arguments": {"mark": 1}, "run__max_steps": 3})
    assert (
        main.run(["eval", f"--workdir={run.path}", f"--config.data.eval={stored['data']['train']}"])
        == 2
    )
    assert "Python" in capsys.readouterr().err


def test_a_resume_continues_the_same_wandb_run_and_another_run_does_not(fake_train, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr("jaxrl.run.lifecycle.check_wandb", check := mock.Mock())
    monkeypatch.setattr("jaxrl.run.workdir.WandbWriter", writer := mock.Mock())
    for name, steps in (("a", 1), ("a", 2), ("b", 1)):
        fake_train(name, run__max_steps=steps, log__wandb_project="p")
    first, resumed, other = (call.args[:2] for call in writer.call_args_list)
    assert first == resumed != other
    assert [call.args[0] for call in writer.return_value.write.call_args_list] == [1, 2, 1]
    assert check.call_count == writer.return_value.close.call_count == 3
