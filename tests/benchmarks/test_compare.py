"""The command, with a stand-in for the drivers' processes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import compare
from benchmarks.job import Step
from benchmarks.launch import Outcome, environment
from benchmarks.peaks import Peaks

CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "num_key_value_heads": 1,
    "vocab_size": 100,
}
SECONDS = {"jaxrl": 10, "trl": 40, "tunix": 30, "baseline": 15, "llama": 20}


class Command:
    def __init__(self, folder):
        self.folder, self.launched, self.caches, self.failing = folder, [], [], set()
        self.answers = lambda job: "the same"
        self.inspect = lambda job, env: None

    def launch(self, python, module, job, log, env, limit):
        tool = module.rpartition(".")[2].partition("_")[0]
        tool = "baseline" if "PYTHONPATH" in env else tool
        self.inspect(job, env)
        self.launched.append((tool, job.steps))
        self.caches.append(env["XDG_CACHE_HOME"])
        if tool in self.failing:
            return Outcome(0, 1, 1, 0, "out of memory")
        count, trains, s = job.workload.samples_per_step, job.workload.trains, SECONDS[tool]
        work = [9] * count, [20] * count, [trains] * count, trains
        s *= 1.2 if job.workload.max_new_tokens == 16384 else 1
        peak = 2**31 if tool == "baseline" else 2**30
        answers = self.answers(job)
        steps = [Step(*work, s / 2, s / 2, 100 + s * i, peak, answers) for i in range(job.steps)]
        return Outcome(0, 1, 1, 2**31, None, steps, {tool: "1"})

    def __call__(self, arguments):
        self.launched.clear()
        paths = [f"--{name}={self.folder / name}" for name in ("data", "results")]
        peers = [f"--{tool}={sys.executable}" for tool in ("trl", "tunix")]
        return compare.main([*paths, *peers, f"--model={self.folder}", *arguments.split()])


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "data").write_text('{"question": "q", "answer": "a"}\n' * 40)
    command = Command(tmp_path)
    monkeypatch.setattr(compare, "launch", command.launch)
    monkeypatch.setattr(compare.peaks, "measure", lambda *_: Peaks(1e8, 1e7))
    return command


def test_tools_alternate_and_the_narrower_counts_apply(command):
    assert command("--workloads long-tail --steps 2 trl:long-tail=1 --repeats tunix=1") == 0
    jaxrl, trl, tunix = ("jaxrl", 2), ("trl", 1), ("tunix", 2)
    assert command.launched == [jaxrl, trl, tunix, trl, jaxrl, jaxrl, trl]


def test_only_the_warm_run_shares_a_cache(command):
    command("--workloads short --repeats 1")
    assert command.launched == [("jaxrl", 4), ("jaxrl", 1), ("trl", 4), ("tunix", 4)]
    assert command.caches[0] == command.caches[1]
    assert len(set(command.caches)) == 3


def test_ratios_are_to_the_better_peer_and_print_again(command, capsys):
    assert command("") == 0
    tables = capsys.readouterr().out
    assert "| jaxrl | 10.0 (10.0 to 10.0) | 5.0 (5.0 to 5.0) |" in tables
    assert tables.count("| Better peer / jaxrl | 3.00 (tunix) |") == 5
    assert tables.count("| jaxrl / floor |") == 7
    assert command("--print") == 0
    assert (capsys.readouterr().out, command.launched) == (tables, [])


def test_the_warm_run_can_be_left_out(command):
    command("--workloads short --repeats 1 --tools jaxrl --no_warm")
    assert command.launched == [("jaxrl", 4)]


@pytest.fixture
def checkout(tmp_path):
    for package in ("jaxrl", "benchmarks"):
        (tmp_path / "old" / package).mkdir(parents=True)
        (tmp_path / "old" / package / "__init__.py").write_text("OLD = True")
    return tmp_path / "old"


def test_a_baseline_alternates_with_jaxrl_and_has_its_own_ratios(command, checkout, capsys):
    assert command(f"--baseline {checkout} --workloads long-prompt --repeats 2 tunix=0") == 0
    order = " ".join(tool for tool, _ in command.launched)
    assert order == "jaxrl baseline trl baseline trl jaxrl"
    tables = capsys.readouterr().out
    assert "| baseline / jaxrl | 1.50 | 1.50 | 1.50 | 1.00 | 2.00 |" in tables
    assert "| Better peer / jaxrl | 4.00 (trl) |" in tables


def test_a_baseline_is_the_other_checkouts_jaxrl_under_this_ones_driver(command, checkout):
    code = "import jaxrl, benchmarks; print(hasattr(jaxrl, 'OLD'), hasattr(benchmarks, 'OLD'))"
    python = [sys.executable, "-P", "-c", code]
    seen = []
    command.inspect = lambda _, env: seen.append(
        subprocess.check_output(python, env=environment(env), text=True)
    )
    command(f"--baseline {checkout} --tools baseline --workloads short --repeats 1")
    assert seen == ["True False\n"]


def test_llama_cpp_runs_only_short_sampling_and_only_its_time_is_compared(command, capsys):
    assert command(f"--llama {sys.executable} --tools jaxrl llama --repeats 1") == 0
    assert command.launched.count(("llama", 4)) == 1
    assert "| llama / jaxrl | 2.00 | 2.00 |  |  |" in capsys.readouterr().out


def test_the_cap_check_gives_ratios_on_a_model_with_a_longer_context(command, capsys):
    configs = []
    command.inspect = lambda job, _: configs.append(Path(job.model, "config.json").read_text())
    assert command("--workloads cap-256 cap-16384 --repeats 1") == 0
    assert command.launched == [("jaxrl", 4)] * 2
    assert [json.loads(config)["max_position_embeddings"] for config in configs] == [32768] * 2
    assert json.loads((command.folder / "config.json").read_text()) == CONFIG
    ratios = "| cap-16384 / cap-256 | 1.20 | 1.20 | 1.20 | 1.00 | 1.00 | yes |"
    assert ratios in capsys.readouterr().out


def test_the_cap_check_fails_if_the_answers_differ(command, capsys):
    command.answers = lambda job: str(job.workload.max_new_tokens)
    assert command("--workloads cap-256 cap-16384 --repeats 1") == 1
    assert "cap-16384: run 1, step 1: not cap-256's answers" in capsys.readouterr().out


def test_a_failure_is_shown_and_a_resume_runs_only_what_is_missing(command, capsys):
    command.failing = {"tunix"}
    assert command("--workloads long-prompt --repeats 1") == 1
    assert "long-prompt: tunix run 1 failed: out of memory" in capsys.readouterr().out
    command.failing = set()
    assert command("--workloads long-prompt --repeats 1 jaxrl=2") == 0
    assert command.launched == [("tunix", 4), ("jaxrl", 4)]
    assert command("--workloads long-prompt --repeats 1 --redo trl") == 0
    assert command.launched == [("trl", 4)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--steps 1", "at least 2 for jaxrl"),
        ("--steps 2.5", "whole numbers"),
        ("--steps 9", "72 are needed"),
        ("--steps shrot=2", "neither a tool nor a workload"),
        ("--trl=missing", "--trl must name a Python"),
        ("--llama=missing", "--llama must name"),
        ("--baseline=missing", "--baseline must name a checkout"),
        ("--print", "holds no runs"),
    ],
)
def test_bad_input_is_refused_before_any_run(command, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        command(arguments)
    assert message in capsys.readouterr().err
    assert command.launched == []
