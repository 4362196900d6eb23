import math
import re
import subprocess
import sys

import numpy as np
import pytest

from jaxrl.checkpoint.format_v1 import FORMAT_VERSION
from jaxrl.cli import main
from jaxrl.distributed.hosts import HostGroup
from jaxrl.report import excerpts
from jaxrl.report.charts import Axis, charts, curves
from jaxrl.report.folder import NEWEST_FORMAT, Folder
from jaxrl.report.overview import Overview
from jaxrl.run.workdir import Workdir
from tests.metrics import made_up
from tests.metrics.made_up import lines, report, sample, turn


def words(page):
    return " ".join(re.sub(r"<[^>]*>", " ", page.read_text()).split())


def test_a_report_needs_no_jax_and_adds_only_its_file(tmp_path):
    run = made_up.stored_run(tmp_path / "run")
    before = set(run.rglob("*"))
    code = "import sys; sys.modules['jax'] = None; from jaxrl.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", code, "report", f"--workdir={run}"], check=True)
    assert set(run.rglob("*")) - before == {run / "report.html"}
    assert "finished at step 3 (max_steps)" in words(run / "report.html")


def test_the_report_reads_the_format_that_runs_write():
    assert NEWEST_FORMAT == FORMAT_VERSION


def test_a_run_is_read_while_it_holds_its_lease_and_writes(tmp_path):
    run = made_up.stored_run(tmp_path / "run")
    (run / "summary.json").unlink()
    for name in ("metrics.jsonl", "eval.jsonl", "samples/000003.jsonl"):
        (run / name).write_bytes((run / name).read_bytes()[:-20])
    with Workdir(run, HostGroup()) as workdir:
        workdir.read_summary()
        page = report(run)
    assert "not finished: at step 2" in words(page)
    assert page.read_text().count("<article") == 3 * 16 - 1


def test_a_run_with_only_its_settings(tmp_path):
    (tmp_path / "config.json").write_bytes((made_up.STORED / "config.json").read_bytes())
    assert "no step yet" in words(report(tmp_path))


def test_a_supervised_run_shows_its_loss_and_turns(tmp_path):
    conversation = sample(reward=None, logprobs=None, completion="bye", turns=[turn(), turn()])
    steps = [{"train/loss": loss, "train/grad_norm": None} for loss in (2.5, None, 1.5)]
    text = words(report(made_up.run(tmp_path, steps, [[conversation]])))
    assert "2.5 → 1.5 loss" in text
    assert "train/loss is not finite at 1 step" in text
    assert "train/grad_norm is not finite at 3 step" in text
    assert "Turn 2: read 3 tokens, wrote 2 bye" in text
    assert "Accuracy" not in text


def test_warnings_say_when_they_held(tmp_path):
    uniform = [{"reward/uniform_groups": share} for share in [1] * 7 + [0]]
    text = words(report(made_up.run(tmp_path, [*uniform, {"train/logprob_gap_max": None}])))
    assert re.search(r"same reward.*At 3 steps from 5 to 7. It has since passed", text)
    assert re.search(r"differ by over 0.02.*At step 9. It holds at the last step", text)


def test_steps_that_compiled_are_counted_apart(tmp_path):
    steps = [
        {"perf/compilations": count, "perf/sample_seconds": seconds, "perf/update_seconds": 1}
        for count, seconds in [(9, 100), (9, 2), (9, 3), (4, 50)]
    ]
    overview = Overview("run", Folder.read(made_up.run(tmp_path, steps)))
    assert list(overview.seconds().values()) == [5, 2, 152]
    assert overview.curves()["perf/sample_seconds"].tolist() == [[2, 2], [3, 3]]


def test_a_long_curve_keeps_its_spikes_and_its_ends():
    values = np.random.default_rng(0).random(10_000)
    values[[4321, 4322]] = 50, -50
    rows = [{"step": step, "train/kl": value} for step, value in enumerate(values)]
    (chart,), _ = charts([curves(rows)])
    points = dict(chart.lines[0].points.tolist())
    assert len(points) < 700
    assert all(points[step] == values[step] for step in (0, 4321, 4322, 9999))


@pytest.mark.parametrize(
    "span", [(0, 0), (-3, -3), (7, 7), (1e-6, 1e-6), (0.1, 0.1 + 1e-16), (-1e-9, 3e38), (0, 1e-45)]
)
def test_an_axis_holds_its_values(span):
    axis = Axis.over(*span)
    assert 2 <= len(axis.ticks) <= 8
    assert all(0 <= axis.percent(value) <= 100 for value in span)


def test_samples_are_bounded_and_what_is_left_out_is_said(tmp_path):
    long = "start" + "x" * 10_000 + "end"
    episode = sample(1, turns=[turn(completion=f"reply {n}.") for n in range(1, 41)])
    last = [sample(completion=long), *[sample()] * 19, episode, *map(sample, range(2, 9))]
    page = report(made_up.run(tmp_path, samples=[[sample()]] * 90 + [last]))
    assert re.findall(r">(\d+)</button>", page.read_text()) == [str(n) for n in range(1, 92, 10)]
    assert page.read_text().count("<article") == 9 + 16 + 3
    text = words(page)
    assert "10 of the 91 files" in text
    assert re.search(r"startx+ \[… 4,008 characters left out …\] x+end", text)
    assert "4 more sample(s)" in text
    assert re.search(r"reply 23. 16 turn\(s\) left out Turn 40: [^.]* reply 40.", text)
    assert "further groups are left out" in text


def test_a_huge_group_is_read_only_up_to_the_limit(tmp_path, monkeypatch):
    size = len(lines([sample()]))
    monkeypatch.setattr(excerpts, "FILE_BYTES", math.floor(2.5 * size))
    page = report(made_up.run(tmp_path, samples=[[sample()] * 8]))
    assert page.read_text().count("<article") == 2
    assert "so samples may be missing" in words(page)


def test_a_bucket_sends_only_the_start_of_a_big_file(storage):
    big = lines(sample(draw, tokens=[1] * 25_000) for draw in range(100)).encode()
    for name in ("config.json", "metrics.jsonl"):
        storage.put(f"run/{name}", (made_up.STORED / name).read_bytes())
    storage.put("run/samples/000001.jsonl", big)
    storage.put("run/samples/final.jsonl", b"")
    before = set(storage.objects)
    assert main.run(["report", "--workdir=gs://bucket/run"]) == 0
    assert set(storage.objects) - before == {"run/report.html"}
    assert storage.objects["run/report.html"][0].count(b"25,000 tokens") == 4
    assert storage.sent["run/samples/000001.jsonl"] < len(big) / 5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "llama"}', "is not a jaxrl run"),
        ("config.json", '{"format_version": 99}', "format version 99"),
        ("config.json", "{", "Cannot read"),
        ("metrics.jsonl", '{"step": 1}\n{"st\n{"step": 3}\n', "metrics.jsonl:2 is damaged"),
        ("samples/000001.jsonl", "[]\n", "000001.jsonl:1 is damaged"),
    ],
)
def test_a_wrong_file_exits_2(tmp_path, capsys, name, content, message):
    (made_up.run(tmp_path) / name).write_text(content)
    assert main.run(["report", f"--workdir={tmp_path}"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--workdir=nowhere", "nowhere is not a jaxrl run"),
        ("--workdir=", "is empty"),
        ("--output=metrics.jsonl", "ends in .html"),
        ("--output=nowhere/x.html", "Cannot write"),
        ("--output=folder.html", "Cannot write"),
        ("--config.run.seed=1", "takes no --config.run.seed"),
        ("--config=x.py", "unrecognized arguments: --config"),
        ("--gin_file=x.gin", "unrecognized arguments: --gin_file"),
    ],
)
def test_a_wrong_flag_exits_2_and_writes_nothing(tmp_path, capsys, monkeypatch, flag, message):
    monkeypatch.chdir(made_up.run(tmp_path))
    (tmp_path / "folder.html").mkdir()
    before = set(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main.run(["report", "--workdir=.", flag]))
    assert message in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before


def test_output_takes_the_place_of_the_workdirs_file(tmp_path):
    run, output = made_up.run(tmp_path / "run"), tmp_path / "x.html"
    assert main.run(["report", f"--workdir={run}", f"--output={output}"]) == 0
    assert list(tmp_path.rglob("*.html")) == [output]
