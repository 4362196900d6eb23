import math
import re
import subprocess
import sys

import numpy as np
import pytest

from jaxrl.checkpoint.format_v1 import FORMAT_VERSION
from jaxrl.cli import main
from jaxrl.distributed.hosts import HostGroup
from jaxrl.report import answers, excerpts
from jaxrl.report.answers import Comparison
from jaxrl.report.charts import Axis, curves
from jaxrl.report.folder import NEWEST_FORMAT, Folder
from jaxrl.report.layout import lay_out
from jaxrl.report.lines import skip_while
from jaxrl.report.overview import Overview
from jaxrl.report.sources import shares
from jaxrl.report.timing import Timing
from jaxrl.run.workdir import Workdir
from jaxrl.storage.paths import locate
from tests.helpers import ROOT
from tests.metrics import made_up
from tests.metrics.made_up import answer, evaluations, lines, report, sample, sets, turn, words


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


@pytest.mark.parametrize(
    "run", sorted(ROOT.glob("tests/stored/*/resumed/*/run")), ids=lambda run: run.parent.name
)
def test_a_released_run_has_a_report(tmp_path, run):
    page = tmp_path / "report.html"
    assert main.run(["report", f"--workdir={run}", f"--output={page}"]) == 0
    assert "train/loss" in words(page)
    assert "<article" in page.read_text()
    assert "Sources" not in words(page)


def test_a_real_sft_run_shows_nothing_of_sampling_or_advantages(tmp_path):
    (run,) = ROOT.glob("tests/stored/*/resumed/sft/run")
    page = tmp_path / "report.html"
    assert main.run(["report", f"--workdir={run}", f"--output={page}"]) == 0
    text = words(page).partition("All settings")[0].rpartition("jaxrl report")[2]
    assert "reading rows" in text
    assert "Turn 1: read" in text
    assert not re.findall("advantage|sampling|truncated|Answer", text)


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
    assert list(overview.timing.totals().values()) == [5, 2, 152]
    assert overview.curves()["perf/sample_seconds"].tolist() == [[2, 2], [3, 3]]


def timed(sample, wait, update, compilations=0):
    seconds = {"sample": sample, "wait": wait, "update": update}
    return {f"perf/{name}_seconds": seconds[name] for name in seconds} | {
        "perf/compilations": compilations
    }


def test_waiting_is_taken_out_of_sampling(tmp_path):
    steps = [timed(100, 60, 20, 9), timed(5, 2, 1, 9), timed(7, 3, 2, 9), timed(1, None, 0, 9)]
    overview = Overview("run", Folder.read(made_up.run(tmp_path, steps)))
    assert overview.timing.totals() == {
        "sampling": 8,
        "waiting for rewards and tools": 5,
        "updating": 3,
        "steps that compiled": 120,
    }
    assert overview.curves()["perf/wait_seconds"][:2].tolist() == [[2, 2], [3, 3]]


def test_a_long_runs_seconds_are_stacked_as_means():
    steps = [{"step": step, **timed(4 + step % 2, 1, 2)} for step in range(1, 4001)]
    bands = [line.band for line in Timing(steps).chart().lines]
    assert [np.unique(band[:, 1:], axis=0).tolist() for band in bands] == [
        [[0, 3.5]],
        [[3.5, 4.5]],
        [[4.5, 6.5]],
    ]
    assert len(bands[0]) == 400


def test_a_steps_shares_come_from_the_counts_since_the_start():
    counts = [(3, 1), (4, 4), (4, 4), (0, 9), (2, 9)]  # Step 3 draws nothing; 4 has other data.
    steps = [
        {"step": step, "source/a/drawn": a, "source/b/drawn": b}
        for step, (a, b) in enumerate(counts, start=1)
    ]
    found = curves(shares(steps, ["a", "b"]))["source/a/share"]
    assert found.tolist() == [[1, 0.75], [2, 0.25], [5, 1]]


def test_each_metric_is_in_the_chart_of_its_kind():
    """A set, a function or its metric may be named like something else."""
    expected = {
        "main": {"Accuracy": ["eval/accuracy"]},
        "sets": {
            "reward: accuracy": ["eval/reward/accuracy", "eval/reward/pass@4"],
            "Reward by set": ["eval/a.b/reward_mean", "eval/reward/reward_mean"],
        },
        "sources": {"Solved rows skipped": ["source/loss/skipped"]},
        "critic": {"critic/loss": ["critic/loss"]},
        "dpo": {"Margin": ["train/margin", "eval/margin"]},
        "rewards": {
            "reward/reward/mean": ["eval/reward/reward/mean", "eval/reward/reward/reward/mean"],
            "reward/f/accuracy": ["reward/f/accuracy", "eval/reward/f/accuracy"],
        },
        "other": {
            "reward/f/epoch by source": ["source/loss/reward/f/epoch", "source/x/reward/f/epoch"],
            "eval/unscored": ["eval/unscored", "eval/a.b/unscored"],
        },
    }
    names = [name for part in expected.values() for group in part.values() for name in group]
    row = dict.fromkeys(["step", *names, "eval/accuracy_stderr", "eval/a.b/reward_stderr"], 1)
    layout = lay_out(
        [curves([row])], set_names=["reward", "a.b"], source_names=["loss", "x"], best_steps={}
    )
    found = {part: {c.title: c.names for c in getattr(layout, part)} for part in expected}
    assert found == expected
    assert [chart.is_share for chart in layout.main + layout.rewards] == [True, False, False]


def test_the_number_of_charts_is_bounded(tmp_path):
    metrics = {f"reward/agent/calls_{n}": n for n in range(150)} | {"reward/last/mean": 1}
    page = report(made_up.run(tmp_path, [metrics]))
    assert page.read_text().count("<figure") == 24 + 120
    assert "that it returns. reward/last/mean" in words(page)
    assert "7 more metric(s) have no chart: reward/agent/calls_143, " in words(page)


@pytest.mark.parametrize(
    ("metric", "said"),
    [
        ("eval/loss", "step 0 highest eval/loss: 3"),
        ("-eval/loss", "step 2 lowest eval/loss: 1"),
        ("-eval/other", "No best step: no evaluation has a finite eval/other."),
    ],
)
def test_the_best_step_is_the_earliest_with_the_best_finite_value(tmp_path, metric, said):
    run = made_up.run(tmp_path, checkpoint={"keep_best": metric})
    evaluations(run, enumerate({"eval/loss": loss} for loss in (3, None, 1, 3, 1)))
    assert said in words(report(run))


def test_answers_are_bounded_and_what_is_left_out_is_said(tmp_path):
    run = made_up.run(tmp_path, data=sets("a", "b", "c"), checkpoint={"keep_best": "eval/accuracy"})
    records = [
        *(answer("a", row) for row in range(40)),
        *(answer("b", 0, correct=n < 3, completion="x" * 10_000) for n in range(8)),
        answer("c", 0),
    ]
    metrics = {step: {"eval/accuracy": step == 13} for step in range(41)}
    page = report(evaluations(run, metrics, dict.fromkeys(metrics, records)))
    assert page.read_text().count("<article") == 5 * (21 + 2 + 1)
    steps = re.findall("<h4>Step (.*?)</h4>", page.read_text())
    assert steps[:5] == ["0", "13 (best)", "20", "30", "40"]
    text = words(page)
    assert "5 of the 41 files in eval_samples/" in text
    assert text.count("rows after the first 21 are left out") == 1
    assert re.search(r"3 of 8 correct; 6 left out[^…]*… 4,000 char[^…]*…[^…]*… 7,000 char", text)


def test_answers_come_from_the_evaluations_that_have_all_sets(tmp_path):
    metrics = {}
    records = {}
    for step in range(29):
        names = ["often", "rare"] if step % 9 == 0 else ["often"]
        metrics[step] = {f"eval/{name}/prompts": 1 for name in names}
        metrics[step] |= {"eval/prompts": 2} if "rare" in names else {}
        records[step] = [answer(name, 0, completion=f"{name}@{step}") for name in names]
    run = made_up.run(tmp_path, data=sets("often", "rare"))
    text = words(report(evaluations(run, metrics, records)))
    assert re.findall(r"often@(\d+)", text) == ["0", "9", "18", "27", "28"]
    assert re.findall(r"rare@(\d+)", text) == ["0", "9", "18", "27"]
    assert text.count("Step 28 This set was not evaluated at this step.") == 1


def test_sets_beyond_the_limit_are_named(tmp_path):
    names = [f"set{n}" for n in range(18)]
    run = made_up.run(tmp_path, data=sets(*names))
    page = report(evaluations(run, answers={0: [answer(name, 0) for name in names]}))
    assert page.read_text().count("<article") == 16
    assert "No answers are shown for set16, set17." in words(page)


def test_a_set_of_huge_samples_does_not_hide_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "FILE_BYTES", 2)
    records = [answer(name, row, correct=True) for name in "ab" for row in (0, 0, 1, 1)]
    page = report(evaluations(made_up.run(tmp_path, data=sets("a", "b")), answers={0: records}))
    assert words(page).count("1 of the first 1 correct") == 2
    assert words(page).count("were read from an evaluation; the rest are left out") == 2


def test_the_search_finds_the_end_of_a_stretch_wherever_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl.report.lines._CHUNK_BYTES", 16)
    sizes = np.random.default_rng(0).choice([0, 5, 40, 900], 60)
    texts = [lines([{"n": n, "text": "x" * size}]) for n, size in enumerate(sizes)]
    path = tmp_path / "file"
    path.write_text("".join(texts) + '{"n": 0, "te')
    for last in range(60):
        end = skip_while(path, len(texts[0]), "n", lambda record, last=last: record["n"] <= last)
        assert end == len("".join(texts[: last + 1]))


def test_a_bucket_sends_little_of_a_big_evaluation(storage, tmp_path):
    run = made_up.run(tmp_path, data=sets("a", "b", "c"))
    storage.put("run/config.json", (run / "config.json").read_bytes())
    line = lines([answer("SET", -1, completion="x" * 20_000)]).encode()
    big = b"".join(
        line.replace(b"SET", name).replace(b'"row_index": -1', b'"row_index": %d' % row)
        for name, rows in ((b"a", 2000), (b"b", 2), (b"c", 1000))
        for row in range(rows)
    )
    storage.put("run/eval_samples/000000.jsonl", big)
    found = Comparison(Folder.read(locate("gs://bucket/run"))).sets
    assert {name: list(found[name].rows) for name in found} == {
        "a": list(range(21)),
        "b": [0, 1],
        "c": list(range(21)),
    }
    assert storage.sent["run/eval_samples/000000.jsonl"] < len(big) / 8


def test_an_evaluation_is_read_while_it_is_written(tmp_path):
    records = [answer("a", 0), answer("b", 0, completion="unfinished")]
    run = made_up.run(tmp_path, data=sets("a", "b"))
    evaluations(run, {0: {"eval/accuracy": 0}}, {0: records, 5: records, 9: []})
    (run / "eval_samples/000005.jsonl").write_text(lines(records)[:-9])
    text = words(report(run))
    absent = "This row is not among those read from this evaluation."
    assert f"unfinished Step 5 {absent} Step 9 {absent}" in text
    assert text.count(absent) == 3


def test_a_row_whose_prompt_changed_says_so(tmp_path):
    by_step = {0: [answer(None, 0, prompt="old")], 1: [answer(None, 0, prompt="new")]}
    text = words(report(evaluations(made_up.run(tmp_path), answers=by_step)))
    assert re.search(r"Row 0 new Answer \d+ Step 0 The row had another prompt: old", text)
    assert text.count("another prompt") == 1


def test_a_long_curve_keeps_its_spikes_and_its_ends():
    values = np.random.default_rng(0).random(10_000)
    values[[4321, 4322]] = 50, -50
    rows = [{"step": step, "train/kl": value} for step, value in enumerate(values)]
    (chart,) = lay_out([curves(rows)], set_names=[], source_names=[], best_steps={}).main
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
        ("eval_samples/000000.jsonl", "{}\n", "000000.jsonl:1 is damaged"),
    ],
)
def test_a_wrong_file_exits_2(tmp_path, capsys, name, content, message):
    (evaluations(made_up.run(tmp_path)) / name).write_text(content)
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
