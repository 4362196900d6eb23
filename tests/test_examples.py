"""The shipped configs and scripts learn, from the checkout and once installed."""

import ast
import os
import re
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.examples import build, rewards
from jaxrl.storage.paths import locate
from jaxrl.types import Sample
from tests.helpers import ROOT, Folder, assert_identical, finish, only_devices, read_lines, start
from tests.trainer import support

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


def script(name):
    return runpy.run_path(str(ROOT / "examples" / name))


def last_line_of(name):
    """Run a script as a user does."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    command = [sys.executable, ROOT / "examples" / name]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=3600)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def test_the_minimal_script_has_at_most_60_lines():
    assert len((ROOT / "examples" / "minimal_grpo.py").read_text().splitlines()) <= 60


@pytest.mark.parametrize("name", ["minimal_grpo.py", "soft_gate.py"])
def test_a_script_uses_only_public_names(name):
    used = set()
    for node in ast.walk(ast.parse((ROOT / "examples" / name).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom) and "jaxrl" in ast.unparse(node):
            assert ast.unparse(node) == "import jaxrl"
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            if ast.unparse(node.value) == "jaxrl":
                used.add(node.attr)
    assert "Trainer" in used
    assert used <= set(jaxrl.__all__)


@pytest.mark.usefixtures("shared_programs")
def test_the_minimal_scripts_first_updates_are_those_of_the_built_in_loop(tmp_path):
    changes = {"data.shuffle": False, "data.eval": (), "run.max_steps": 3}
    config = jaxrl.load_config(ROOT / "configs" / "quickstart.py", changes)
    with only_devices(1):
        jaxrl.train(config, tmp_path)
        trainer = script("minimal_grpo.py")["train"](steps=3)
    run = Folder(tmp_path)
    assert trainer.version == run.metrics[-1]["train/updates"] == 3
    # Adam's first moment is a weighted sum of the three gradients, and so shows their scale.
    support.assert_same_gradient(trainer.load().optimizer_state.mu, run.arrays("optimizer")["mu"])
    # Adam magnifies the rounding of an entry near zero, so compare each parameter's whole change.
    start = trainer.model.starting_params()
    for name, expected in run.arrays().items():
        error = np.linalg.norm(trainer.params[name] - expected)
        assert error < 1e-3 * np.linalg.norm(expected - start[name]), name


@pytest.mark.slow
def test_the_minimal_script_learns():
    correct = re.fullmatch(r"step 300: (\d+)% .*", last_line_of("minimal_grpo.py"))
    assert int(correct[1]) >= 80


def test_the_soft_gate_has_a_slope_of_one_at_a_ratio_of_one_and_fades_on_both_sides():
    soft_gate_loss = script("soft_gate.py")["soft_gate_loss"]
    ratios = np.array([0.01, 0.5, 1, 1.5, 2, 5], np.float32)
    fields = {"old_logprobs": -3.0, "advantage": 2.0, "weight": 0.5}

    def total(ratios):
        outputs = SimpleNamespace(logprobs=jnp.log(ratios) - 3, entropy=1.5)
        losses, metrics = soft_gate_loss(outputs, fields)
        return losses.sum(), (losses, metrics)

    gradient, (losses, metrics) = jax.grad(total, has_aux=True)(ratios)
    half_tanh = np.tanh(2 * (ratios - 1)) / 2
    np.testing.assert_allclose(losses, -(0.5 + half_tanh) - 0.075, atol=1e-6)
    np.testing.assert_allclose(-gradient, np.cosh(2 * (ratios - 1)) ** -2, atol=1e-5)
    np.testing.assert_allclose(metrics["ratio_max"], ratios, rtol=1e-5)


@pytest.mark.usefixtures("shared_programs")
def test_the_soft_gate_script_trains_on_a_batch_once_on_policy_and_once_off(monkeypatch):
    results = []
    forward_backward = jaxrl.Trainer.forward_backward

    def watched(*arguments):
        results.append(forward_backward(*arguments))
        return results[-1]

    monkeypatch.setattr(jaxrl.Trainer, "forward_backward", watched)
    with only_devices(1):
        script("soft_gate.py")["train"](steps=1)
    first, second = results
    assert first["ratio_max"] == pytest.approx(1, abs=1e-4)
    assert second["ratio_max"] > 1.01
    assert second["loss"] < first["loss"]


@pytest.mark.slow
def test_the_soft_gate_script_learns():
    reward = re.fullmatch(r"step 200: reward ([\d.]+), .*", last_line_of("soft_gate.py"))
    assert float(reward[1]) >= 0.8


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
