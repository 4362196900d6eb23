"""A data file that changes under a run: the run saves, and then stops with the cause."""

import pytest

from jaxrl.config.parse import parse
from jaxrl.data.prompt_source import PromptSource
from jaxrl.data.prompts import PromptSet
from jaxrl.errors import SharedRunError
from jaxrl.rollout.collector import Collector
from jaxrl.run.monitor import Monitor
from tests import fakes, helpers
from tests.helpers import write_rows

CHANGES = {
    "edited": (lambda file: file.write_text(file.read_text().replace("=", "1")), "changed while"),
    "cut": (lambda file: file.write_text(""), "changed while"),
    "renamed": (lambda file: file.rename(file.with_name("other")), "No such file"),
}


def after_step_two(monkeypatch, change):
    log_step = Monitor.log_step

    def log_and_change(self, step, *rest):
        log_step(self, step, *rest)
        if step == 2:
            change()

    monkeypatch.setattr(Monitor, "log_step", log_and_change)


@pytest.mark.parametrize(
    ("setting", "way"), [*(("train", way) for way in CHANGES), ("eval", "renamed")]
)
def test_the_last_step_is_saved_and_the_run_resumes(
    fake_train, tmp_path, monkeypatch, setting, way
):
    change, cause = CHANGES[way]
    file = tmp_path / "d.jsonl"
    options = {f"data__{setting}": write_rows(file, 8), "run__max_steps": 3, "eval__every_steps": 2}
    after_step_two(monkeypatch, lambda: change(file))
    with pytest.raises(SharedRunError, match=rf"d\.jsonl.*{cause}"):
        fake_train(**options)
    assert helpers.Folder(tmp_path / "run").saved_steps == [2]
    write_rows(file, 8)
    assert fake_train(**options).column("step") == [1, 2, 3]


def test_rows_from_a_bucket_outlast_their_object(load, storage):
    storage.put("d.jsonl", b'{"prompt": "1=", "answer": "1"}\n')
    prompts = load("gs://bucket/d.jsonl")
    storage.objects.clear()
    assert prompts[0].content == "1="


def test_all_hosts_stop_if_the_file_of_one_is_gone(tmp_path, tokenizer):
    def collect(hosts):
        file = tmp_path / f"{hosts.index}.jsonl"
        data = parse({"data": {"train": write_rows(file, 4)}}).data
        prompts = PromptSet(data.train, data, tokenizer, 100, needs_answers=True)
        source = PromptSource({"": prompts}, seed=0, shuffle=False, epochs=None)
        if hosts.index == 1:
            file.unlink()
        Collector(source, helpers.config(), hosts=hosts).collect(None, version=0, step=1)

    errors = fakes.on_hosts(3, collect)
    assert {type(error) for error in errors} == {SharedRunError}
    assert {str(error).partition(" any more")[0] for error in errors} == {
        f"On process 1: Cannot read {tmp_path}/1.jsonl"
    }
