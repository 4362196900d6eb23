from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from ml_collections import ConfigDict

import jaxrl
from jaxrl.config.parse import flatten, from_text, parse
from jaxrl.config.reference import render
from jaxrl.config.resolve import resolve
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"optimizer.learning_rat": 1}, "Did you mean optimizer.learning_rate"),
        ({"run.learning_rate": 1}, "Did you mean optimizer.learning_rate"),
        ({"critc.learning_rate": 1}, "Did you mean critic.learning_rate"),
        ({"optimizer.warmup_steps": 1}, "Did you mean optimizer.warmup_updates"),
        ({"rolout.top_k": 1}, "Did you mean rollout.top_k"),
        ({"run": 1}, "run is a section"),
        ({"run.max_steps": 2.5}, "run.max_steps must be an integer"),
        ({"run.max_steps": True}, "run.max_steps must be an integer"),
        ({"run.max_steps": "3"}, "run.max_steps must be an integer"),
        ({"run.max_steps": Decimal(3)}, "run.max_steps must be an integer"),
        ({"run.seed": None}, "run.seed must be an integer"),
        ({"optimizer.epsilon": 10**400}, "must be a number"),
        ({"data.shuffle": 1}, "true or false"),
        ({"data.shuffle": np.True_}, "true or false"),
        ({"model.path": b"model"}, "must be text"),
        ({"model.lora_targets": {"q_proj"}}, "text or a list"),
        ({"model.template_arguments": {"a": float("inf")}}, "a map of plain values"),
        ({"rollout.agent": "agent.py"}, "'file.py:function' or None"),
        ({"log.profile_steps": None}, "a list of whole numbers"),
        ({"log.profile_steps": [1, 0]}, "at least 1"),
        ({"run.max_steps": 0}, "at least 1"),
        ({"rollout.top_p": 0}, "above 0"),
        ({"rollout.temperature": float("nan")}, "must be a number"),
        ({"data.shuffle": "no"}, "true or false"),
        ({"model.dtype": "float16"}, "'bfloat16' or 'float32'"),
        ({"reward.weights": [1, 2]}, "2 entries"),
        ({"reward.functions": []}, "is empty"),
        ({"reward.functions": [5]}, "text or a list"),
        ({"mesh.data": -1, "mesh.fsdp": -1}, "one may be -1"),
        ({"data.prompt_template": "Solve {question}"}, "must hold {prompt}"),
        ({"data.train": {"a": 1}}, "data.train must be text"),
        ({"data.eval": {"a/b": "x"}}, "'a/b'"),
    ],
)
def test_a_mistake_is_named(values, message):
    with pytest.raises(jaxrl.InputError, match=message):
        parse({}, values)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("optimizer.learning_rate", "1", 1.0),
        ("run.max_steps", "1e3", 1000),
        ("run.max_steps", "None", None),
        ("model.path", "123", "123"),
        ("model.path", "true", "true"),
        ("data.shuffle", "False", False),
        ("data.train", "a,b.jsonl", ("a,b.jsonl",)),
        ("data.train", "[ab]*.jsonl", ("[ab]*.jsonl",)),
        ("data.train", "['a', 'b']", ("a", "b")),
        ("data.eval", "{'x': 'a'}", {"x": ("a",)}),
        ("data.prompt_template", r"[{prompt}] \boxed{}", r"[{prompt}] \boxed{}"),
        ("data.eval", "None", ()),
        ("reward.functions", "[exact, r.py:f]", ("exact", "r.py:f")),
        ("reward.weights", "2", (2.0,)),
    ],
)
def test_the_schema_types_an_override(name, text, value):
    section, key = name.split(".")
    result = getattr(getattr(parse({}, {name: from_text(name, text)}), section), key)
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "given", "held"),
    [
        ("run.seed", np.int64(3), 3),
        ("run.seed", 3.0, 3),
        ("rollout.top_p", np.float32(0.5), 0.5),
        ("rollout.top_p", 1, 1.0),
        ("model.path", Path("a"), "a"),
        ("data.train", Path("a"), ("a",)),
        ("data.train", None, ()),
        ("data.eval", ConfigDict({"x": ["a"]}), {"x": ("a",)}),
        ("reward.weights", None, None),
        ("log.profile_steps", 2.0, (2,)),
        ("model.template_arguments", {1: ConfigDict({"a": (1, 2)})}, {"1": {"a": [1, 2]}}),
    ],
)
def test_a_value_is_held_in_one_form(name, given, held):
    assert repr(flatten(parse({}, {name: given}))[name]) == repr(held)


def test_a_preset_fills_only_what_was_left_unset():
    config = jaxrl.default_config()
    assert config.algorithm.clip_low is None
    config.algorithm.clip_high = 0.28
    algorithm = resolve(parse(config)).algorithm
    assert (algorithm.clip_low, algorithm.clip_high) == (0.2, 0.28)


def test_the_default_config_is_the_schemas():
    assert parse(jaxrl.default_config()) == parse(jaxrl.Config()) == jaxrl.Config()


def test_the_settings_page_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == render(), "run `make docs`"


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("rollout.stop_strings", "[END]", "[END]"),
        ("rollout.stop_strings", '["\\n", "]"]', ["\n", "]"]),
        ("model.template_arguments", '{"enable_thinking": false}', {"enable_thinking": False}),
    ],
)
def test_a_flag_may_be_json_and_a_stop_string_stays_text(name, text, value):
    assert from_text(name, text) == value
