from pathlib import Path

import numpy as np
import pytest

from jaxrl import InputError
from jaxrl.config.callables import wrap_functions
from tests.rewards import foreign_rewards
from tests.rewards.scoring import inline, pool, score

FILE = Path(__file__).with_name("foreign_rewards.py")


def test_a_trl_function_gets_messages_ids_columns_and_progress():
    prompt = [{"role": "user", "content": "Q"}]
    row = {"prompt": prompt, "level": 3, "answer": 18}
    with pool([f"trl:{FILE}:trl_chat", f"trl:{FILE}:trl_progress"]) as rewards:
        rewards.set_progress(3, 12)
        (result,) = score(rewards, "A", prompt=prompt, row=row, tokens=[5, 6], answer="18")
    assert result.parts == (1, 0.25), result.failure


def test_an_async_trl_function_gets_text_for_a_text_prompt_and_may_decline():
    with pool([f"trl:{FILE}:trl_text"]) as rewards:
        assert [s.reward for s in score(rewards, ["0.5", "None"], prompt="Q")] == [0.5, None]


def test_a_trl_function_must_return_a_list():
    with pool([f"trl:{FILE}:trl_scalar"]) as rewards:
        assert "expected a list" in score(rewards, "A")[0].failure


def test_verl_functions_get_the_row_as_it_is_stored():
    row = {
        "data_source": "sums",
        "reward_model": {"ground_truth": {"target": [1, 2]}},
        "extra_info": {"index": 4},
    }
    with pool([f"verl:{FILE}:verl_{kind}" for kind in ("plain", "dict", "batch")]) as rewards:
        (result,) = score(rewards, "A", row=row, answer="as text")
    assert result.parts == (1, 1, 1), result.failure


def test_a_verl_function_in_a_module_also_scores_rows_of_another_layout():
    with pool(["verl:tests.rewards.foreign_rewards:verl_answer"]) as rewards:
        assert [s.reward for s in score(rewards, "78", answer="7")] == [1, 0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("@:trl_text", "written for trl as trl:"),
        ("@:verl_plain", "written for verl as verl:"),
        ("trl:@:verl_plain", "takes no `completions`"),
        ("verl:@:verl_with_settings", "threshold"),
        ("trl:@:trl_singular", "TRL gives `prompts`"),
        ("group:@:trl_text", "written for trl as trl:tests"),
        ("trl:@:get_repeat_penalty", "make the reward function.*'size'"),
        ("verl:@:verl_plane", "Did you mean verl_plain"),
    ],
)
def test_a_function_of_the_wrong_kind_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        inline([spec.replace("@", "tests.rewards.foreign_rewards")])


def test_a_rewards_neighbour_hides_no_installed_package(tmp_path):
    (tmp_path / "math_verify.py").write_text("")
    (tmp_path / "mine.py").write_text("def reward(sample):\n    return 0\n")
    with pool((f"{tmp_path}/mine.py:reward", "math")) as rewards:
        assert score(rewards, ["1/2"], answer="0.5")[0].parts == (0, 1)


TEXTS = ["7", "it is 7", "no no no no 8", "7 7 7", "x", "the sum is 7 I think"]


@pytest.mark.parametrize("solution", ["7", ""])
def test_functions_in_the_style_of_open_r1_give_what_trl_gets_from_them(solution):
    names = ["matches_solution", "shorter_is_better", "get_repeat_penalty", "ScaledLength"]
    arguments = {"get_repeat_penalty": {"size": 1, "worst": -2}, "ScaledLength": {"scale": 0.1}}
    weights = (1, 0.5, 2, 1)
    prompt = [{"role": "user", "content": "3 + 4?"}]
    specs = [f"trl:{FILE}:{name}" for name in names]
    with pool(specs, arguments=arguments, weights=weights, workers_per_host=2) as rewards:
        scores = score(rewards, TEXTS, group_size=3, prompt=prompt, row={"solution": solution})

    functions = [getattr(foreign_rewards, name) for name in names]
    functions[2:] = [functions[2](size=1, worst=-2), functions[3](scale=0.1)]
    expected = []
    for group in (TEXTS[:3], TEXTS[3:]):
        completions = [[{"role": "assistant", "content": text}] for text in group]
        given = {"prompts": [prompt] * 3, "completions": completions, "solution": [solution] * 3}
        expected += zip(*(function(**given) for function in functions), strict=True)
    assert [s.parts for s in scores] == expected
    sums = np.nansum(np.array(expected, float) * weights, axis=1)
    assert [s.reward for s in scores] == pytest.approx(sums)


def test_only_trls_functions_may_abstain_and_not_all_of_them():
    def trl(completions, **_):
        return [eval(text)[0] for text in completions]

    def other(completions, **_):
        return [eval(text)[1] for text in completions]

    texts = ["None, 2", "1, float('nan')", "None, None", "float('inf'), 1"]
    with inline(wrap_functions([trl, other])) as rewards:
        scores = score(rewards, texts)
    assert [s.reward for s in scores] == [2, 1, None, None]
    assert [s.correct for s in scores] == [False, True, False, False]
    with inline(wrap_functions([trl, lambda sample: eval(sample.completion)[1]])) as rewards:
        assert [s.reward for s in score(rewards, ["None, 2", "1, None"])] == [2, None]


def test_a_group_function_and_verls_batch_function_get_whole_groups():
    def rank(samples, offset):
        return [
            offset + len(samples) * 10 + at if s.completion else None
            for at, s in enumerate(samples)
        ]

    def batch(data_sources, solution_strs, ground_truths, extra_infos, bonus):
        return [{"score": len("".join(solution_strs)) + bonus}] * len(solution_strs)

    arguments = {"rank": {"offset": 100}, "batch": {"bonus": 0.5}}
    with inline(wrap_functions([rank, batch, "exact"]), arguments=arguments) as rewards:
        scores = score(rewards, ["a", "bb", "", "ccc"], group_size=2, answer="a")
    assert [s.parts for s in scores] == [(120, 3.5, 1), (121, 3.5, 0), (), (121, 3.5, 0)]


def test_arguments_go_to_a_function_by_its_name_or_by_its_place():
    def scaled(sample, scale, shift=0):
        return scale + shift

    def make(low=1, scale=1):
        return lambda sample: low * scale

    arguments = {"scaled": {"scale": 2}, "scaled_1": {"shift": 5}, "make": {"scale": 3}}
    with inline(wrap_functions([scaled, scaled, make]), arguments=arguments) as rewards:
        assert score(rewards, "a")[0].parts == (2, 7, 3)


@pytest.mark.parametrize(
    ("spec", "arguments", "message"),
    [
        ("exact", {"exact": {"a": 1}}, "built in"),
        ("exact", {"exatc": {}}, "Did you mean exact"),
        (f"verl:{FILE}:verl_dict", {"verl_dict": 3}, "map of keyword arguments"),
        (f"verl:{FILE}:verl_dict", {"verl_dict": {"methd": 1}}, "unexpected keyword .*methd"),
        (f"trl:{FILE}:trl_progress", {"trl_progress": {"a": 1}}, "unexpected keyword"),
    ],
)
def test_arguments_that_nothing_takes_are_refused(spec, arguments, message):
    with pytest.raises(InputError, match=message):
        inline([spec], arguments=arguments)


@pytest.mark.parametrize("has_init", [True, False])
def test_a_file_with_relative_imports_is_loaded_as_part_of_its_package(tmp_path, has_init):
    folder = tmp_path / "my-project" / "scoring"
    folder.mkdir(parents=True)
    if has_init:
        (folder / "__init__.py").write_text("")
        (folder.parent / "__init__.py").write_text("")
    (folder.parent / "base.py").write_text("ONE = 1\n")
    (folder / "near.py").write_text("TWO = 2\n")
    (folder / "rewards.py").write_text(
        "from ..base import ONE\n"
        "def f(completions, **_):\n"
        "    from . import near\n"
        "    return [ONE + near.TWO]\n"
    )
    with inline([f"trl:{folder}/rewards.py:f"]) as rewards:
        assert score(rewards, "a")[0].reward == 3


@pytest.mark.parametrize("imports", ["", "try: from . import near\nexcept ImportError: pass"])
def test_a_file_that_needs_no_relative_import_does_not_need_its_package(tmp_path, imports):
    (tmp_path / "__init__.py").write_text("import not_installed\n")
    (tmp_path / "alone.py").write_text(f"{imports}\ndef f(sample):\n    return 1\n")
    with inline([f"{tmp_path}/alone.py:f"]) as rewards:
        assert score(rewards, "a")[0].reward == 1


def test_a_function_that_reads_only_the_first_entry_is_called_for_each_sample():
    async def later(solution_strs):
        return [2 * len(solution_strs[0])]

    with inline(wrap_functions([lambda completions: [len(completions[0])], later])) as rewards:
        assert [s.parts for s in score(rewards, ["a", "bbb", "cc"])] == [(1, 2), (3, 6), (2, 4)]
