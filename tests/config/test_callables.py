"""Functions as the values of settings: their text, their equality and their digest."""

import copy
import dataclasses
import functools
import hashlib
import json
import os
import pickle
import subprocess
import sys

import pytest

import jaxrl
from jaxrl.config.callables import GivenFunction
from jaxrl.config.functions import digest_files, find_function
from jaxrl.config.parse import flatten, parse, updated
from jaxrl.config.paths import absolutize_paths
from jaxrl.config.schema import FUNCTION_SETTINGS


def scaled(sample, scale=1):
    return scale


@dataclasses.dataclass
class Scaled:
    scale: int = 1

    def __call__(self, sample):
        return self.scale


def held(config, name):
    value = flatten(config)[name]
    return value[-1] if isinstance(value, tuple) else value


@pytest.mark.parametrize("name", sorted(set(FUNCTION_SETTINGS) - {"reward.by_source"}))
@pytest.mark.parametrize(
    ("function", "function_name"),
    [
        (scaled, "scaled"),
        (lambda sample: 0, "lambda"),
        (functools.partial(scaled, scale=2), "scaled"),
        (Scaled(), "Scaled"),
    ],
)
def test_a_function_passes_through_a_config(name, function, function_name):
    section, key = name.split(".")
    config_dict = jaxrl.default_config()
    config_dict[section][key] = function
    sources = [
        config_dict,
        {section: {key: function}},
        {name: function},
        updated(jaxrl.Config(), {name: function}),
    ]
    for source in sources:
        config = parse(dataclasses.asdict(copy.deepcopy(absolutize_paths(parse(source)))))
        assert held(config, name) == f"<function from Python>:{function_name}"
        assert find_function(name, held(config, name)) is function


def test_a_function_passes_through_a_sources_list_of_rewards():
    given = jaxrl.default_config()
    given.reward.by_source = {"a": ["exact", scaled], "b": scaled}
    config = parse(dataclasses.asdict(copy.deepcopy(absolutize_paths(parse(given)))))
    _, spec = config.reward.all_functions
    assert config.reward.by_source == {"a": ("exact", spec), "b": (spec,)}
    assert find_function("reward.by_source", spec) is scaled


def test_a_config_file_and_its_overrides_may_hold_functions(tmp_path):
    (tmp_path / "c.py").write_text(
        "SCORE = 3\ndef get_config():\n"
        "    return {'reward': {'functions': ['exact', lambda sample: SCORE]}}"
    )
    config = jaxrl.load_config(tmp_path / "c.py", {"rollout.agent": scaled})
    assert find_function("reward.functions", config.reward.functions[1])(None) == 3
    assert find_function("rollout.agent", config.rollout.agent) is scaled


def test_a_function_is_refused_where_none_is_named_or_if_it_takes_other_arguments():
    with pytest.raises(jaxrl.InputError, match=r"data\.prompt_key must be text"):
        parse({"data": {"prompt_key": scaled}})
    with pytest.raises(jaxrl.InputError, match=r"must take \(rewards, samples\)"):
        find_function("rollout.group_filter", GivenFunction(Scaled()), "rewards", "samples")


def test_two_lambdas_differ_but_each_equals_its_stored_text():
    first = parse({"algorithm": {"surrogate": lambda *_: 1}})
    second = parse({"algorithm": {"surrogate": lambda *_: 2}})
    assert first == parse(first)
    assert first.algorithm.surrogate != second.algorithm.surrogate
    assert len({first.algorithm, second.algorithm}) == 2
    stored = parse(json.loads(json.dumps(dataclasses.asdict(first))))
    assert flatten(stored) == flatten(first) == flatten(pickle.loads(pickle.dumps(first)))
    with pytest.raises(jaxrl.InputError, match=r"again.*--config\.algorithm\.surrogate=FILE"):
        find_function("algorithm.surrogate", stored.algorithm.surrogate)


PROGRAM = """
import functools, re, threading
LIMIT = 10
PATTERN = re.compile("a+")
lock = threading.Lock()
seen = []
calls = 0

@functools.cache
def helper(text):
    return text in {"yes", "no", "maybe", "never"} or [PATTERN.match(word) for word in text]

class Judge:
    def __init__(self, bonus):
        self.bonus = bonus
        self.count = 0

    def __call__(self, text):
        self.count += 1
        return self.bonus + 100

def make(judge, offset):
    def reward(text, scale, power=1):
        global calls
        with lock:
            calls += 1
            seen.append(text)
        return scale * judge(text) + offset + (len(text) < LIMIT) + bool(helper(text))
    return reward

reward = functools.partial(make(Judge(bonus=5), offset=7), scale=2)
"""


def define(program, file="<cell 1>"):
    namespace = {"__name__": "__main__"}
    exec(compile(program, file, "exec"), namespace)
    return GivenFunction(namespace["reward"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("scale * judge", "scale / judge"),
        ("LIMIT = 10", "LIMIT = 11"),
        ('"a+"', '"b+"'),
        ('"maybe"', '"perhaps"'),
        ("PATTERN.match", "PATTERN.search"),
        ("+ 100", "+ 101"),
        ("bonus=5", "bonus=6"),
        ("offset=7", "offset=8"),
        ("scale=2", "scale=3"),
        ("power=1", "power=2"),
    ],
)
def test_the_digest_follows_the_code_and_its_constants(old, new):
    assert digest_files([define(PROGRAM)]) != digest_files([define(PROGRAM.replace(old, new))])


def test_the_digest_ignores_state_the_file_and_the_process():
    used = define("\n\n" + PROGRAM, "<cell 9>")
    used.function("a")
    report = (
        "from jaxrl.config.functions import GivenFunction, digest_files\n"
        "print(digest_files([GivenFunction(reward)]))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM + report], env=os.environ | {"PYTHONHASHSEED": "1"}
    )
    assert digest_files([used]) == digest_files([define(PROGRAM)]) == printed.decode().strip()


def test_the_digest_of_named_functions_is_that_of_their_files(tmp_path):
    (tmp_path / "r.py").write_bytes(b"code")
    specs = ["exact", None, "module:f", f"{tmp_path}/r.py:f", f"trl:{tmp_path}/r.py:g"]
    assert digest_files(specs) == hashlib.sha256(b"codecode").hexdigest()
