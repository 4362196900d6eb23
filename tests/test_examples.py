"""The shipped configs learn, from the checkout and once installed."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from jaxrl.examples import build, rewards
from jaxrl.storage.paths import locate
from jaxrl.types import Sample
from tests.helpers import ROOT, Folder, assert_identical, finish, read_lines, start

OUR_LINES = r"(checking|using|loading|compiling|evaluation at|step \d+/|finished at) ?[ -~]*"


def train_as_a_user(*arguments):
    return finish(start("train", *arguments, env={"XLA_FLAGS": ""}), timeout=3600)


def accuracies(workdir):
    first, *_, last = (e["eval/accuracy"] for e in Folder(workdir).evaluations)
    return first, last


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("quickstart")
    output = train_as_a_user(f"--config={ROOT}/configs/quickstart.py", f"--workdir={workdir}")
    return workdir, output


def test_the_quickstart_learns_and_prints_only_plain_lines_of_its_own(quickstart):
    workdir, (out, err) = quickstart
    first, last = accuracies(workdir)
    assert first < 0.1
    assert last >= 0.9
    assert not out
    assert [line for line in err.splitlines() if not re.fullmatch(OUR_LINES, line)] == []


@pytest.mark.slow
def test_distillation_from_the_trained_quickstart_teaches_a_fresh_model(quickstart, tmp_path):
    changes = "name=distill", f"teacher_path={quickstart[0]}", "entropy_weight=0"
    train_as_a_user(
        f"--config={ROOT}/configs/quickstart.py",
        *(f"--config.algorithm.{change}" for change in changes),
        "--config.run.seed=1",
        "--config.run.max_steps=150",
        f"--workdir={tmp_path}",
    )
    first, last = accuracies(tmp_path)
    assert first < 0.1
    assert last >= 0.7


@pytest.mark.slow
def test_the_multi_turn_example_gains_30_points(tmp_path):
    train_as_a_user(f"--config={ROOT}/configs/lookup.py", f"--workdir={tmp_path}")
    first, last = accuracies(tmp_path)
    assert last - first >= 0.3


@pytest.mark.slow
def test_the_gin_quickstart_is_the_same_run(quickstart, tmp_path):
    train_as_a_user(f"--gin_file={ROOT}/configs/quickstart.gin", f"--workdir={tmp_path}")
    assert_identical(Folder(tmp_path), Folder(quickstart[0]))


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "seed"), [("", 0), ("", 1), ("", 2), ("_lora", 0)])
def test_smollm2_gains_30_points(smollm2, tmp_path, variant, seed):
    config = f"--config={ROOT}/configs/smollm2_largest{variant}.py"
    train_as_a_user(config, f"--config.run.seed={seed}", f"--workdir={tmp_path}")
    first, last = accuracies(tmp_path)
    assert last - first >= 0.3


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_quickstart(tmp_path, source):
    def run(*command):
        subprocess.run(
            command,
            cwd=tmp_path,
            check=True,
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""},
        )

    target = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (target,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", target)
    shutil.copy(ROOT / "configs" / "quickstart.py", tmp_path)
    run("venv/bin/jaxrl", "train", "--config=quickstart.py", "--workdir=run")
    assert accuracies(tmp_path / "run")[1] >= 0.9


@pytest.mark.parametrize("task", ["reverse", "largest", "lookup"])
def test_the_example_data_is_what_its_script_writes_and_holds_out_its_evaluation(tmp_path, task):
    getattr(build, f"build_{task}")(tmp_path)
    prompts = []
    for name in ("train.jsonl", "eval.jsonl"):
        assert (tmp_path / name).read_text() == locate(f"example:{task}/{name}").read_text()
        prompts += [f"{row['prompt']} {row['answer']}" for row in read_lines(tmp_path / name)]
    assert len(prompts) == len(set(prompts))


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("-5", "5", 0),
        ("so -5.", "-5", 1),
        ("8-5", "5", 1),
        ("$1,250.", "1250", 1),
        ("1250.0", "1,250", 1),
        ("It is 9, I think, yes", "9", 1),
        ("9, or 3,4", "4", 1),
        ("about .5", "5", 0),
        ("no idea", "5", 0),
        ("5", "x", None),
    ],
)
def test_last_number_reads_signs_commas_and_points(completion, answer, expected):
    assert rewards.last_number(Sample(completion=completion, answer=answer)) == expected
