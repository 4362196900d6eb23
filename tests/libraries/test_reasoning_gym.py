"""The example that trains on a task of `reasoning-gym`."""

import re
import runpy

import pytest

import jaxrl
from tests import helpers
from tests.libraries import tiny_calls

tiny_calls.require("reasoning_gym")

EXAMPLE = helpers.ROOT / "examples" / "reasoning_gym_task.py"


def test_the_reward_is_one_for_the_sum_and_no_held_out_question_is_trained_on():
    example = runpy.run_path(str(EXAMPLE))
    rows = example["make_rows"]()
    assert len({row["prompt"] for row in rows}) == len(rows) > 2 * example["EVAL_ROWS"]
    for row in rows[:20]:
        total = sum(map(int, re.findall(r"-?\d+", row["prompt"].replace("- ", "-"))))
        for text, expected in {
            f"It is {total}.": 1,
            f"<answer>{total}</answer> 7": 1,
            "": 0,
        }.items():
            assert example["verified"](jaxrl.Sample(completion=text, row=row)) == expected


@pytest.mark.usefixtures("shared_programs", "inline_rewards")
def test_the_example_trains_a_tiny_model_with_no_download(tmp_path):
    tiny = {"model.path": "example:reverse", "model.random_weights": True, "run.max_steps": 2}
    with helpers.only_devices(1):
        jaxrl.train(jaxrl.load_config(EXAMPLE, tiny), tmp_path)
    run = helpers.Folder(tmp_path)
    tiny_calls.assert_trained(run, steps=2)
    assert run.column("reward/unscored") == [0, 0]
    assert [evaluation["eval/prompts"] for evaluation in run.evaluations] == [50, 50]
