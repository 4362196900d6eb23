"""Rows for supervised training. tests/tokenization/test_turns.py has the templates."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxrl.config.parse import parse
from jaxrl.data.conversations import ConversationSet
from jaxrl.errors import InputError
from jaxrl.tokenization.tokenizer import Tokenizer
from tests.helpers import TODAY
from tests.tokenization.chats import (
    CALL,
    CHATML,
    QWEN3,
    R1,
    assistant,
    byte_tokenizer,
    spelled,
    user,
)

SHORT = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}</s>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
SOLUTION = "9 * 2 = 18\n#### 18"


@pytest.fixture
def tokenizer(tmp_path):
    return byte_tokenizer(tmp_path / "short", SHORT)


@pytest.fixture
def load(tokenizer):
    def load(train, limit=500, arguments=None, tokenizer=tokenizer, **data):
        config = parse({"data": {"train": train, **data}}).data
        return ConversationSet(config.train, config, tokenizer, limit, arguments)

    return load


@pytest.fixture(params=["exact", "estimated"])
def _any_size(request, monkeypatch):
    if request.param == "estimated":
        monkeypatch.setattr("jaxrl.data.prompts.EXACT_ROWS", 0)
        monkeypatch.setattr("jaxrl.data.lengths._CHECKED_ROWS", 4)


def chat(*texts):
    return {"messages": [(assistant if i % 2 else user)(text) for i, text in enumerate(texts)]}


@pytest.mark.parametrize(
    ("row", "data"),
    [
        (chat("Q", SOLUTION), {}),
        (chat("Q", SOLUTION, "unanswered"), {}),
        (chat("Q", SOLUTION) | {"answer": "18"}, {}),
        (chat("Q", SOLUTION) | {"prompt": "Q"}, {}),
        (chat("Q") | {"response": SOLUTION}, {}),
        (chat("Q", "other") | {"better": SOLUTION}, {"answer_key": "better"}),
        ({"chosen": chat("Q", SOLUTION)["messages"]}, {"prompt_key": "chosen"}),
        ({"question": "Q", "answer": SOLUTION}, {}),
        ({"Problem": "Q", "answer": "18", "Solution": SOLUTION}, {}),
        ({"input": "Q", "output": SOLUTION, "reward_model": {"ground_truth": "18"}}, {}),
        ({"prompt": "Q", "completion": SOLUTION, "solution": "18"}, {}),
        ({"prompt": [user("Q")], "completion": [assistant(SOLUTION)]}, {}),
        ({"prompt": "Q", "completion": [assistant([{"type": "text", "text": SOLUTION}])]}, {}),
        ({"prompt": "Q", "response": assistant(SOLUTION)}, {}),
        ({"prompt": "Q", "output": "other", "x": {"y": SOLUTION}}, {"answer_key": "x.y"}),
    ],
)
def test_each_layout_gives_the_whole_answer(load, tokenizer, row, data):
    (prompt,) = load([row], **data)
    assert spelled(tokenizer, prompt.turns) == [("u:Q</s>a:", f"{SOLUTION}</s>")]
    assert (prompt.answer, prompt.row) == (SOLUTION, row)
    assert prompt.content in ("Q", [user("Q")])


@pytest.mark.parametrize(
    "row",
    [
        chat("1", "2", "3", "45"),
        chat("1", "2", "3") | {"answer": 45},
        {"query": "3", "response": "45", "history": [["1", "2"]]},
        {"prompt": "1", "completion": chat("1", "2", "3", "45", "6")["messages"][1:]},
    ],
)
def test_every_assistant_message_is_a_turn(load, tokenizer, row):
    rows = load([row])
    assert spelled(tokenizer, rows[0].turns) == [
        ("u:1</s>a:", "2</s>"),
        ("u:1</s>a:2</s>u:3</s>a:", "45</s>"),
    ]
    assert (tokenizer.decode(rows[0].tokens), rows[0].answer) == ("u:1</s>a:", "45")
    assert rows.lengths.tolist() == [17]


def test_a_number_is_trained_as_the_file_spells_it(load, tmp_path):
    (file := tmp_path / "d.jsonl").write_text('{"prompt": "Q", "answer": 1.50}')
    assert load(file)[0].answer == "1.50"


def test_settings_and_the_rows_arguments_reach_the_template(load, tokenizer):
    rows = [chat("1", "2", "3", "4"), chat("1", "2") | {"chat_template_kwargs": {"mood": "?"}}]
    first, second = load(
        rows, arguments={"mood": "!"}, system_prompt="S", prompt_template="({prompt})"
    )
    assert spelled(tokenizer, first.turns)[1] == ("!s:S</s>u:1</s>a:2</s>u:(3)</s>a:", "4</s>")
    assert spelled(tokenizer, second.turns) == [("?s:S</s>u:(1)</s>a:", "2</s>")]
    assert first.content == rows[0]["messages"][:-1]


def test_tool_calls_in_parquet_have_none_of_arrows_nulls(load, tokenizer, tmp_path):
    messages = [user("Q"), CALL, {"role": "tool", "content": "3"}, assistant("A")]
    rows = [{"messages": messages, "tools": '["add"]'}, chat("Q", "A")]
    pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "d.parquet")
    call = json.dumps(CALL["tool_calls"][0]["function"])
    assert [spelled(tokenizer, prompt.turns) for prompt in load(file)] == [
        [
            ('["add"]u:Q</s>a:', f"{call}</s>"),
            (f'["add"]u:Q</s>a:{call}</s>t:3</s>a:', "A</s>"),
        ],
        [("u:Q</s>a:", "A</s>")],
    ]


@pytest.mark.usefixtures("_any_size")
def test_without_a_template_the_answer_follows_the_prompt(load, tmp_path):
    tokenizer = byte_tokenizer(tmp_path / "plain", None)
    rows = [{"prompt": "1+1=", "answer": 2}] * 20
    loaded = load(rows, tokenizer=tokenizer, system_prompt="S")
    assert spelled(tokenizer, loaded[7].turns) == [("S\n\n1+1=", "2</s>")]
    assert np.median(loaded.lengths) == pytest.approx(9, abs=1)
    with pytest.raises(InputError, match=r"\[20\]: .*no chat template"):
        load([*rows, chat("Q", "A")], tokenizer=tokenizer)


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("Q"), "no answer under completion or"),
        ({"prompt": "Q", "completion": " "}, "no answer under completion;"),
        (chat("1", "2", "3") | {"completion": None}, "no answer under completion;"),
        ({"prompt": "Q", "completion": []}, "completion is empty"),
        ({"prompt": "Q", "completion": [user("A")]}, "no message of the assistant's"),
        ({"prompt": "Q", "completion": str([assistant("A")])}, "printed as text"),
        (chat("1", " ", "3", "4"), "message 2 of messages is the assistant's, and is empty"),
        ({"messages": [assistant("1"), user("2"), assistant("3")]}, "opens with the assistant"),
        ({"messages": [user("1") | {"role": "gpt"}, assistant("3")]}, "opens with the assistant"),
        ({"messages": [user("1"), assistant("2") | {"weight": 0}]}, "every message .* is marked"),
        ({"messages": [user("1"), assistant("2") | {"loss_scale": 2}]}, "loss_scale=2, but"),
        ({"messages": [user("1"), assistant("2") | {"loss": [1, 0]}]}, r"loss=\[1, 0\], but"),
        ({"prompt": "Q", "completion": "A", "label": False}, "label is false"),
        (chat("Q", "A") | {"enable_thinking": "often"}, "enable_thinking must be true or false"),
        (chat("<image>Q", "A") | {"images": ["a.png"]}, "refers to images with <image>"),
        (chat([{"type": "image"}], "A"), "a part of type 'image'"),
        ({"messages": [user("Q"), {"role": "tool_call", "content": "add(1)"}]}, "a JSON object"),
        (chat("Q", "a \ud83d"), "surrogate"),
        (chat("Q", "a" * 494), r"conversation has 501 .*max_prompt_tokens, .* model's context\)"),
    ],
)
def test_a_bad_row_is_named_at_the_start(load, tmp_path, row, message):
    rows = [chat("a b c", "d e f")] * 37 + [row] + [chat("a b c", "d e f")] * 60
    (file := tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match=rf"d\.jsonl\D+38: .*{message}"):
        load(file)


def test_long_conversations_are_dropped_whole(load):
    rows = [chat("1", "2", "3", "456"), chat("1", "2", "3", "45")]
    kept = load(rows, limit=17, long_prompts="drop")
    assert (len(kept), kept.dropped, kept.row_index(0)) == (1, 1, 1)
    assert kept.fingerprint != load(rows).fingerprint
    with pytest.raises(InputError, match="Every conversation"):
        load(rows, limit=16, long_prompts="drop")


def test_the_fingerprint_covers_the_choice_of_answer(load):
    rows = [{"prompt": "Q", "solution": SOLUTION, "answer": "18"}]
    assert load(rows).fingerprint == load(rows, answer_key="solution").fingerprint
    assert load(rows).fingerprint != load(rows, answer_key="answer").fingerprint


@pytest.mark.parametrize("template", [CHATML, QWEN3, "smollm2"], ids=["chatml", "qwen3", "smollm2"])
def test_estimates_drop_the_same_rows_and_cover_the_rest(
    load, tmp_path, monkeypatch, request, template
):
    if template == "smollm2":
        tokenizer = Tokenizer(request.getfixturevalue("smollm2"), TODAY)
    else:
        tokenizer = byte_tokenizer(tmp_path / "model", template)
    generator = random.Random(0)

    def text():
        words = generator.choices(["the", "café", "12,345", "\n"], k=generator.randrange(30))
        return " ".join(["A", *words])

    def exchange():
        return [text(), generator.choice(["", f"<think>{text()}</think>"]) + text()]

    rows = [chat(*[t for _ in range(1 + i % 3) for t in exchange()]) for i in range(150)]
    truth = load(rows, limit=9999, tokenizer=tokenizer).lengths
    monkeypatch.setattr("jaxrl.data.prompts.EXACT_ROWS", 0)
    monkeypatch.setattr("jaxrl.data.lengths._CHECKED_ROWS", 4)
    limit = int(np.quantile(truth, 0.8))
    large = load(rows, limit=limit, tokenizer=tokenizer, long_prompts="drop")
    kept = np.flatnonzero(truth <= limit)
    assert [large.row_index(i) for i in range(len(large))] == kept.tolist()
    assert truth[kept].max() <= large.lengths.max() <= limit
    assert (large.lengths != truth[kept]).any()
    assert large.lengths.mean() == pytest.approx(truth[kept].mean(), rel=0.1)


def test_tags_that_are_not_read_count_for_dropping_as_they_did_in_stored_runs(load, tmp_path):
    tokenizer = byte_tokenizer(tmp_path / "model", R1)
    rows = [chat("Q", "A"), chat("Q", "AB")]
    limit = len("<U>Q<A><think>\nA") + 1
    kept = load(rows, limit=limit, tokenizer=tokenizer, long_prompts="drop")
    assert kept.lengths.tolist() == [len("<U>Q<A>A") + 1]
    assert kept.fingerprint.startswith("d25cb222fe551d5a")  # as commit fe2d285 computes it
