import hashlib
import json

import numpy as np
import pytest

from jaxrl.config.parse import parse
from jaxrl.data.prompt_source import PromptSource
from jaxrl.data.tasks import TaskSet
from jaxrl.errors import InputError, RunError

GOOD = b'{"prompt": "1=", "answer": 4}\n'


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def questions(*texts):
    return [{"prompt": text, "answer": str(i)} for i, text in enumerate(texts)]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": "9 * 2 = 18\n#### 18"},
        {
            "data_source": "openai/gsm8k",
            "prompt": [user("Q")],
            "reward_model": {"style": "rule", "ground_truth": "18"},
            "extra_info": {"question": "other", "answer": "other"},
        },
        {"prompt": [user("Q")], "label": "18", "metadata": {}},
        {"input": "Q", "label": 18},
        {"prompt": "Q", "solution": "18", "completion": "other"},
        {"prompt": "Q", "completion": "18"},
        {"prompt": [user("Q")], "completion": [assistant("18")]},
        {"messages": [user("Q"), assistant("So\n#### 18")]},
        {"messages": [user("Q"), assistant("other")], "answer": "18"},
        {"Problem": "Q", "input": "other", "Answer": "18", "solution": "other"},
        {"prompt": "Q", "answer": "other", "reward_model": {"ground_truth": "18"}},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}], "answer": 18},
    ],
)
def test_each_trainers_layout_gives_the_same_tokens_and_answer(load, tokenizer, row):
    (prompt,) = load([row])
    assert (tokenizer.decode(prompt.tokens), prompt.answer, prompt.row) == ("u:Q\n>", "18", row)


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        ("4", "4"),
        ("1.50", "1.50"),
        ("1e3", "1e3"),
        ("-0", "-0"),
        ('"007"', "007"),
        ("false", "false"),
        ('["é", 1]', '["é", 1]'),
        (r'"#### Title\ntext"', "#### Title\ntext"),
        ('"a#### 1"', "a#### 1"),
    ],
)
@pytest.mark.parametrize("layout", ["%s\n", "[%s]"])
def test_an_answer_is_text_as_the_file_spells_it(load, layout, written, answer):
    assert load((layout % f'{{"question": "1", "answer": {written}}}').encode())[0].answer == answer


def test_keys_may_be_dotted_paths(load):
    (prompt,) = load(b'{"a": {"b": "12"}, "c": ["x"]}', prompt_key="a.b", answer_key="c.0")
    assert (prompt.content, prompt.answer) == ("12", "x")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "1"}, r"no prompt.*\['text'\].*data.prompt_key"),
        ({"prompt": "1"}, "no answer"),
        ({"prompt": 5}, "prompt must be text"),
        ({"prompt": " "}, "prompt is empty"),
        ({"prompt": [{"role": "user"}]}, "message 1"),
        ({"prompt": [assistant("2")], "answer": 1}, "the prompt has only the assistant's"),
        ({"prompt": "1", "answer": 1, "tools": "saw"}, "tools .* must be a list"),
        ({"prompt": "\ud83d", "answer": 1}, ".*surrogate"),
    ],
)
def test_a_bad_row_is_reported_with_its_file_and_line(load, row, message):
    with pytest.raises(InputError, match=f"d.jsonl:2: {message}"):
        load(GOOD + json.dumps(row).encode())


def test_messages_need_a_chat_template(load, make_tokenizer):
    with pytest.raises(InputError, match="no chat template"):
        load(questions([user("1")]), tokenizer=make_tokenizer(None))


def test_a_rows_tools_and_template_arguments_override_the_models(load, tokenizer):
    rows = questions("a", "b", "c")
    rows[1] |= {"tools": '["own"]', "chat_template_kwargs": {"mood": "?"}}
    rows[2] |= {"tools": None}
    prompts = load(rows, arguments={"tools": ["all"], "mood": "!"})
    assert [tokenizer.decode(p.tokens) for p in prompts] == [
        *('["all"]!u:a\n>', '["own"]?u:b\n>', '["all"]!u:c\n>')
    ]


def test_the_system_prompt_and_template_frame_each_prompt(load, tokenizer, make_tokenizer):
    framing = {"system_prompt": "S", "prompt_template": r"{prompt} \boxed{} {answer}"}
    own = [{"role": "system", "content": "own"}, user("a"), assistant("b"), user("c")]
    prompts = load(questions("{prompt}", own), **framing)
    assert [tokenizer.decode(p.tokens) for p in prompts] == [
        "s:S\nu:{prompt} \\boxed{} {answer}\n>",
        "s:own\nu:a\na:b\nu:c \\boxed{} {answer}\n>",
    ]
    assert [p.content for p in prompts] == ["{prompt}", own]
    (plain,) = load(questions("a"), tokenizer=make_tokenizer(None), **framing)
    assert tokenizer.decode(plain.tokens) == "S\n\na \\boxed{} {answer}"


def test_the_limit_counts_the_template_and_nothing_is_cut(load, tokenizer):
    rows = questions("1234", "12345")
    with pytest.raises(InputError, match=r"Python>\[1\]: the prompt has 9 tokens"):
        load(rows, limit=8)
    prompts = load(rows, limit=8, long_prompts="drop")
    assert [tokenizer.decode(p.tokens) for p in prompts] == ["u:1234\n>"]
    assert (prompts.dropped, prompts.lengths.tolist()) == (1, [8])
    with pytest.raises(InputError, match=r"Every prompt .* the shortest has 8"):
        load(rows, limit=7, long_prompts="drop")


def test_rows_keep_their_place_when_others_are_dropped(load):
    prompts = load(questions("long", "a", "long", "b"), limit=5, long_prompts="drop")
    draws = PromptSource({"": prompts}, seed=0, shuffle=False, epochs=None).take(3)
    assert [(d.row_index, d.prompt.content, d.epoch) for d in draws] == [
        *((1, "a", 0), (3, "b", 0), (1, "a", 1))
    ]
    assert list(prompts.answers()) == [(f"<4 rows from Python>[{i}]", str(i)) for i in (1, 3)]


def test_the_fingerprint_follows_what_the_run_trains_on(load):
    rows, drop = questions("a", "bb", "ccc"), {"long_prompts": "drop"}
    changes = [{}, {"system_prompt": "{prompt}!"}, {"prompt_template": "{prompt}!"}]
    changes += [drop | {"limit": 5}, drop | {"limit": 6}, {"answer_key": "prompt"}]
    assert len({load(rows, **change).fingerprint for change in changes}) == len(changes)
    assert load(rows, **drop).fingerprint == load(rows).fingerprint


@pytest.mark.parametrize(
    ("column", "hashed"), [("answer", "1"), ("Answer", None), ("completion", None)]
)
def test_the_fingerprint_is_the_one_that_stored_runs_hold(load, column, hashed):
    row = {"prompt": "é", column: "#### 1"}
    stored = hashlib.sha256(json.dumps([row, "é", hashed], sort_keys=True).encode())
    assert load(json.dumps(row).encode()).fingerprint == stored.hexdigest()


def test_rows_from_python_are_checked_and_left_as_they_are(load):
    row = {"prompt": np.array([user("a")]), "answer": np.float32(0.1), "tags": ("x",)}
    (prompt,) = load((row,))
    assert prompt.row == {"prompt": [user("a")], "answer": 0.1, "tags": ["x"]}
    assert row["tags"] == ("x",)
    with pytest.raises(InputError, match=r"\[1\]: a row must be a mapping"):
        load([row, "text"])
    with pytest.raises(InputError, match=r"\[0\]: a row cannot hold a set"):
        load([row | {"tags": {"x"}}])


def test_a_drawn_prompt_may_outgrow_its_length_but_not_the_limit(load):
    prompts = load(rows := questions("a", "b"), limit=6)
    rows[1]["prompt"] = "bb"
    assert len(prompts[1].tokens) == 6 > prompts.lengths.max()
    rows[1]["prompt"] = "bbb"
    with pytest.raises(RunError, match=r"\[1\]: the prompt has 7 tokens and may have 1 to 6"):
        prompts[1]


def test_an_agents_rows_have_no_tokens_and_none_is_too_long(tokenizer):
    rows = [*questions("a long question"), {"task": 3}]
    config = parse({"data": {"train": rows}}).data
    tasks = TaskSet(config.train, config, tokenizer, 1, needs_answers=False)
    assert [(task.row, task.tokens) for task in tasks] == [(row, []) for row in rows]
    assert (tasks.lengths.tolist(), tasks.dropped) == ([0, 0], 0)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "answer": None, "label": "algebra"}, "no answer under answer;"),
        ({"prompt": "Q", "answer": float("nan")}, "no answer"),
        ({"prompt": "Q", "answer": " "}, "no answer"),
        ({"prompt": "Q", "label": "algebra"}, "label would be the answer of some rows"),
        ({"instruction": "Add", "input": "1, 2", "answer": "3"}, "instruction and input"),
        ({"prompt": json.dumps([user("Q")]), "answer": "3"}, "messages printed as text"),
    ],
)
def test_a_gap_is_never_filled_from_another_column(load, row, message):
    with pytest.raises(InputError, match=rf"\[1\]: .*{message}"):
        load([{"prompt": "Q", "answer": "1", "label": "sums"}, row])
