"""The shape of the package, as docs/architecture.md describes it."""

import ast
from pathlib import Path

import jaxrl

PACKAGE = Path(jaxrl.__file__).parent
FIRST_TO_READ = [
    "run/loop.py",
    "algorithms/policy_gradient.py",
    "trainer/trainer.py",
    "sampler/sampler.py",
    "models/transformer.py",
]
# The attributes that tell a run's mode, each with the settings section that has it.
MODE_QUESTIONS = {
    "supervised": None,
    "pairwise": ("algorithm",),
    "teacher_path": None,
    "has_critic": None,
    "agent": ("rollout", "settings", "config"),
    "name": ("algorithm",),
}


def asks_for_the_mode(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr in MODE_QUESTIONS:
            owners = MODE_QUESTIONS[node.attr]
            if owners is None or ast.unparse(node.value).endswith(owners):
                return True
    return False


def test_only_the_config_the_resume_check_and_the_builder_ask_for_the_mode():
    asking = {
        file.relative_to(PACKAGE).as_posix()
        for file in PACKAGE.rglob("*.py")
        if file.parent.name != "config" and asks_for_the_mode(file.read_text())
    }
    assert {name for name in asking if not name.startswith("run/builder/")} == {"run/resume.py"}


def test_the_five_files_that_explain_a_step_stay_short():
    lengths = [len((PACKAGE / name).read_text().splitlines()) for name in FIRST_TO_READ]
    assert sum(lengths) < 1200
    assert lengths[0] <= 60
