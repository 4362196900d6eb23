import pytest

import jaxrl
from tests.helpers import ROOT


def load(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return jaxrl.load_config(tmp_path / name)


def test_the_two_quickstart_files_are_one_config():
    python, gin = (jaxrl.load_config(ROOT / "configs" / f"quickstart.{x}") for x in ("py", "gin"))
    assert python == gin != jaxrl.Config()


def test_a_python_file_may_leave_out_anything(tmp_path):
    text = "from ml_collections import ConfigDict\n"
    text += "def get_config(seed='1'):\n    return ConfigDict({'run': {'seed': int(seed)}})"
    assert load(tmp_path, "c.py", text).rollout == jaxrl.Config().rollout
    config = jaxrl.load_config(f"{tmp_path}/c.py:7", {"run.max_steps": 3})
    assert (config.run.seed, config.run.max_steps) == (7, 3)


def test_a_file_may_give_a_map_as_a_value(tmp_path):
    text = "def get_config():\n    return {'data': {'eval': {'easy': 'a.jsonl'}}}"
    assert load(tmp_path, "c.py", text).data.eval == {"easy": ("a.jsonl",)}


def test_gin_has_includes_macros_and_blocks(tmp_path):
    (tmp_path / "base.gin").write_text("import jaxrl\nN = 2\njaxrl.run.seed = %N\n")
    text = "include 'base.gin'\nN = 5\njaxrl.rollout:\n  top_k = %N\n  top_p = 0.5\n"
    config = load(tmp_path, "c.gin", text)
    assert (config.run.seed, config.rollout.top_k, config.rollout.top_p) == (5, 5, 0.5)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.gin", "SEED = 1\nSEDE = 2\njaxrl.run.seed = %SEED", "SEDE is never used"),
        ("c.gin", "jaxrl.run.seed = %SEED", "SEED is not set"),
        ("c.gin", "A = %A\njaxrl.run.seed = %A", "refers to itself"),
        ("c.gin", "jaxrl.run.sed = 1", "Did you mean run.seed"),
        ("c.gin", "train/jaxrl.run.seed = 1", "scopes"),
        ("c.gin", "jaxrl.run.seed = @f()", "plain values"),
        ("c.gin", "jaxrl.run.seed = = 1", "c.gin"),
        ("c.gin", "include 'c.gin'", "includes itself"),
        ("c.py", "x = 1", "must define get_config"),
        ("c.py", "def get_config():\n    return 1 / 0", "c.py:2: ZeroDivisionError"),
        ("c.yaml", "", "must end in .py or .gin"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, message):
    with pytest.raises(jaxrl.InputError, match=message):
        load(tmp_path, name, text)
