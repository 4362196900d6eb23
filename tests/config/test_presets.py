from typing import get_args

import pytest

import jaxrl
from jaxrl.config.consistency import check_training, unused_settings
from jaxrl.config.parse import flatten, parse
from jaxrl.config.presets import PRESETS
from jaxrl.config.resolve import resolve
from jaxrl.config.schema import Preset
from jaxrl.errors import InputError


@pytest.mark.parametrize("name", get_args(Preset))
def test_a_preset_sets_valid_values_where_the_default_config_has_none(name):
    defaults = flatten(jaxrl.default_config())
    assert {defaults[setting] for setting in PRESETS[name]} == {None}
    config = resolve(parse({}, {"algorithm.name": name}))
    assert resolve(config) == config
    assert flatten(parse(config)) == flatten(config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm.name": "rloo", "rollout.samples_per_prompt": 1}, "leaves rloo no baseline"),
        ({"rollout.prompts_in_flight": 7}, "in_flight=7 is below"),
        ({"optimizer.minibatches_per_step": 9}, "never split"),
        ({"algorithm.overlong_tokens": 257}, "above rollout.max_new_tokens"),
        ({"algorithm.name": "distill"}, "needs algorithm.teacher_path"),
        ({"algorithm.name": "sft", "algorithm.teacher_path": "x"}, "needs sampled responses"),
        ({"algorithm.advantage": "group_sdt"}, "'group_std' or .*'file.py:function'"),
        (
            {"algorithm.name": "reinforce_pp"}
            | {"rollout.samples_per_prompt": 1, "rollout.prompts_per_step": 1},
            "step of one sample",
        ),
        (
            {"algorithm.name": "reinforce_pp"}
            | {"rollout.samples_per_prompt": 1, "rollout.drop_uniform_groups": True},
            "would drop every group",
        ),
    ],
)
def test_settings_that_no_run_could_keep_to_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        check_training(resolve(parse({}, settings)))


def test_settings_that_others_leave_without_effect_are_listed():
    settings = {"algorithm.clip_high": 0.3, "rollout.top_k": 5, "optimizer.beta1": 0.5}
    assert unused_settings(parse({}, settings)) == ["algorithm.clip_high"]
    settings["optimizer.passes_per_step"] = 2
    assert unused_settings(parse({}, settings)) == []
    for name in ("optimizer.decay_updates", "model.lora_alpha"):
        assert unused_settings(parse({}, settings | {name: 7})) == [name]
    assert unused_settings(parse({}, settings | {"algorithm.name": "rloo"})) == [
        "algorithm.clip_high"
    ]
    assert unused_settings(parse({}, settings | {"optimizer.function": "optax:sgd"})) == [
        "optimizer.beta1"
    ]
    assert "rollout.top_k" in unused_settings(parse({}, settings | {"algorithm.name": "sft"}))
