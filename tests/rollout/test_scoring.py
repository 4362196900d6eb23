"""Which text each kind of reward reads, and when and where a group is scored."""

import shutil

import numpy as np
import pytest

from jaxrl.config.callables import wrap_functions
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError
from jaxrl.rollout.scoring import RoundScoring
from jaxrl.storage.paths import locate
from jaxrl.types import Draw, Prompt, Trajectory
from tests import fakes, helpers
from tests.rewards.scoring import inline
from tests.tokenization.chats import CHATML, byte_tokenizer, user

RANKS = [f"group:{spec}" for spec in helpers.reward("ranks_lengths")]


@pytest.fixture
def parts(tmp_path):
    """Each function's value for one response, of a model that stops at </s> alone."""
    tokenizer = byte_tokenizer(tmp_path, CHATML, special=["<think>", "</think>"])

    def parts(functions, response, settings=None, **fields):
        prompt = Prompt(**{"content": "Q", "answer": "7", "row": {}, "tokens": [1]} | fields)
        (tokens,) = tokenizer.encode([f"{response}</s>"])
        with inline(wrap_functions(functions), **settings or {}) as scorer:
            scoring = RoundScoring({0: Draw(0, 0, 0, prompt)}, 1, tokenizer, scorer, HostGroup())
            sample = Trajectory(
                sample_index=0, tokens=np.array(tokens), fields={}, stop_reason="stop"
            )
            scoring.start([sample])
            score = scoring.finish()[0].score
        assert score.failure is None
        return score.parts

    return parts


def test_only_jaxrls_own_functions_see_special_tokens(parts):
    functions = [
        "exact",
        lambda completions, **_: [completions == ["7"]],
        lambda solution_str: solution_str == "7",
        lambda sample: sample.completion == "<s>7<end>",
    ]
    assert parts(functions, "<s>7<end>") == (1, 1, 1, 1)


def test_a_built_in_reward_sees_the_special_tokens_that_it_looks_for(parts):
    assert parts(["math"], r"<think>\boxed{8}</think>\boxed{7}<end>") == (1,)
    assert parts(["format"], "7<end>", {"format_pattern": r"\d\<end\>"}) == (1,)


@pytest.mark.parametrize(
    ("name", "opening", "response", "value"),
    [
        ("format", "<think>\n", "Three and four.</think><answer>7</answer>", 1),
        ("format", "", "Three and four.</think><answer>7</answer>", 0),
        ("format", "<think></think>", "<answer>7</answer>", 1),
        ("math", "<think>\n", "Perhaps it is 7", 0),
        ("math", "<think>\n", "8?</think>7", 1),
        ("math", r"It is \boxed{", "7}, not 8.", 1),
        ("exact", "<think>\n\n</think>\n\n", "7", 1),
        ("exact", "<think>\n", "7", 0),
        ("exact", "The sum is", " 7", 1),
    ],
)
def test_a_built_in_reward_judges_the_whole_turn(parts, name, opening, response, value):
    as_sampled = lambda solution_str: "<think>" not in solution_str  # noqa: E731
    assert parts([name, as_sampled], response, opening=opening) == (value, 1)


def test_a_trl_function_gets_the_framed_prompt_and_none_for_another_rows_column(parts):
    framed = [{"role": "system", "content": "S"}, user("Q")]

    def trl(prompts, completions, tests, **columns):
        is_chat = (prompts, completions[0][0]["content"]) == ([framed], "7")
        return [is_chat and (tests, columns["level"]) == ([None], [2])]

    row = {"level": 2}
    assert parts([trl], "7", framed=framed, row=row, columns=("level", "tests")) == (1,)


def assert_ranked(run, size):
    samples = run.samples
    assert len(samples) >= 4 * size
    for start in range(0, len(samples), size):
        group = samples[start : start + size]
        lengths = np.array([len(sample["tokens"]) for sample in group])
        expected = (lengths[:, None] > lengths).sum(1) + group[0]["sample_index"] / 1000
        assert [sample["reward"] for sample in group] == pytest.approx(expected)


CARRIED = {
    "reward__functions": RANKS,
    "rollout__prompts_in_flight": 5,
    "rollout__round_tokens": 2,
    "rollout__max_new_tokens": 12,
    "run__max_steps": 4,
}


def test_a_group_that_ends_over_several_rounds_and_a_resume_is_scored_whole(fake_train):
    whole = fake_train("whole", **CARRIED)
    assert_ranked(whole, 4)
    fake_train("resumed", **CARRIED | {"run__max_steps": 1})
    helpers.assert_identical(fake_train("resumed", **CARRIED), whole)


def test_each_group_is_scored_on_one_host_and_all_get_its_scores(tmp_path):
    tokenizer = byte_tokenizer(tmp_path, CHATML)
    prompt = Prompt(content="Q", answer=None, row={}, tokens=[1])
    draws = {index: Draw(index // 3, 0, 0, prompt) for index in range(9)}
    lengths = [3, 1, 2, 1, 2, 3, 2, 2, 1]

    def host(hosts):
        with inline(RANKS) as scorer:
            scoring = RoundScoring(draws, 3, tokenizer, scorer, hosts)
            for index in (8, 0, 4, 2, 3, 1, 5, 7):  # The last group stays unfinished.
                scoring.start([helpers.trajectory(index, [5] * lengths[index])])
            return {index: one.score.reward for index, one in scoring.finish().items()}

    assert fakes.on_hosts(2, host) == [{0: 2, 1: 0, 2: 1, 3: 0.003, 4: 1.003, 5: 2.003}] * 2


def test_a_system_prompt_makes_a_chat_and_a_missing_column_is_refused_at_the_start(
    fake_train, tmp_path
):
    def trl(prompts, completions, level, **_):
        assert prompts[0][0] == {"role": "system", "content": "1"}
        return [len(c[0]["content"]) + (n or 0) for c, n in zip(completions, level, strict=True)]

    shutil.copytree(locate("example:reverse"), tmp_path / "model")
    template = "{% for m in messages %}{{ m.content }}{% endfor %}="
    (tmp_path / "model/chat_template.jinja").write_text(template)
    rows = [{"prompt": "2"}, {"prompt": "3", "level": 100}]
    settings = {
        "model__path": tmp_path / "model",
        "data__train": helpers.write_rows(tmp_path / "rows.jsonl", rows),
        "data__system_prompt": "1",
        "reward__functions": [trl],
    }
    for sample in fake_train(**settings).samples:
        assert sample["reward"] == len(sample["completion"]) + 100 * sample["row_index"]
    without = helpers.write_rows(tmp_path / "other.jsonl", [{"prompt": "2", "levels": 1}])
    for name in ("train", "eval"):
        with pytest.raises(InputError, match=rf"`level`.* data.{name} .*Did you mean levels"):
            fake_train(name, **settings | {f"data__{name}": without})
