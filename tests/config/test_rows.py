import dataclasses
import json
import pickle

import pytest

import jaxrl
from jaxrl.config.parse import flatten, parse
from jaxrl.config.paths import absolutize_paths
from jaxrl.data.source import read_source


class Uncopyable:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        raise AssertionError("read")

    def __reduce_ex__(self, protocol):
        raise AssertionError("copied")

    def to_dict(self):
        raise AssertionError("converted")


@pytest.mark.parametrize("rows", [Uncopyable(), [{"prompt": "a"}] * 3])
@pytest.mark.parametrize("named", [False, True])
def test_rows_pass_through_a_config_without_a_copy(rows, named):
    given = jaxrl.default_config()
    given.data.train = rows
    given.data.eval = {"held_out": rows, "file": "a.jsonl"} if named else rows
    config = parse(dataclasses.asdict(absolutize_paths(parse(given))))
    for (held,) in (config.data.train, config.data.eval_sets["held_out" if named else ""]):
        assert held.rows is rows or held.rows[0] is rows[0]  # a ConfigDict makes a list a tuple
    assert pickle.loads(pickle.dumps(flatten(config))) == flatten(config)


def test_a_stored_config_parses_and_says_why_it_has_no_rows():
    config = parse({"data": {"eval": Uncopyable()}})
    stored = absolutize_paths(parse(json.loads(json.dumps(dataclasses.asdict(config)))))
    assert stored == config
    with pytest.raises(jaxrl.InputError, match="given <3 rows from Python>, which it does not"):
        read_source(stored.data.eval)
