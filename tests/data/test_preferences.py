"""Rows for DPO. tests/algorithms/test_dpo_against_trl.py compares TRL's layouts with TRL."""

import json
import re

import pytest

from jaxrl.config.parse import parse
from jaxrl.data.conversations import ConversationSet
from jaxrl.data.preferences import PreferenceSet
from jaxrl.data.prompts import PromptSet
from jaxrl.errors import InputError
from tests.data.test_other_trainers import save
from tests.tokenization.chats import (
    CALL,
    MISTRAL,
    QWEN3,
    R1,
    assistant,
    byte_tokenizer,
    spelled,
    user,
)

SHORT = (
    "{% for m in messages if m.role != 'narrator' %}{{ m.role[0] }}:{{ m.content | trim }}"
    "{{ m.tool_calls[0].function | tojson if m.tool_calls }}</s>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
SYSTEM = {"role": "system", "content": "S"}
GOOD = {"prompt": "Q", "chosen": "yes", "rejected": "no"}
REPLIES = {"chosen": [assistant("yes")], "rejected": [assistant("no")]}
WHOLE = {side: [user("Q"), *messages] for side, messages in REPLIES.items()}


@pytest.fixture(params=["exact", "estimated"])
def _any_size(request, monkeypatch):
    if request.param == "estimated":
        monkeypatch.setattr("jaxrl.data.prompts.EXACT_ROWS", 0)
        # Then only the estimator can find a bad row.
        monkeypatch.setattr("jaxrl.data.prompts.settle", lambda estimates, *_: estimates)


@pytest.fixture
def read(tmp_path):
    """Rows as a set. `read.spelled(prompt)` gives the text of its prompt and of its two sides."""

    def read(rows, form="jsonl", template=SHORT, limit=200, kind=PreferenceSet, **data):
        tokenizer = byte_tokenizer(tmp_path / "model", template, merges=[("Ġ", "b")])

        def texts(prompt):
            (shared, chosen), (same, rejected) = spelled(tokenizer, prompt.pair)
            assert shared == same == tokenizer.decode(prompt.tokens)
            return shared, chosen, rejected

        read.spelled = texts
        config = parse({"data": {"train": save(rows, tmp_path / f"d.{form}"), **data}}).data
        answers = {} if kind is ConversationSet else {"needs_answers": kind is PromptSet}
        return kind(config.train, config, tokenizer, limit, **answers)

    return read


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        GOOD,
        {"Question": "Q", "Chosen": "yes", "REJECTED": "no"},
        REPLIES | {"prompt": "Q"},
        REPLIES | {"prompt": [user("Q")]},
        GOOD | {"prompt": [user("Q")]},
        GOOD | {"rejected": assistant("no")},
        WHOLE,
        WHOLE | {"prompt": None},
        WHOLE | {"prompt": "Q", "messages": WHOLE["chosen"], "score_chosen": 8.0},
        WHOLE | {"prompt": [user("Q")]},
        WHOLE | {"messages": WHOLE["chosen"]},
        REPLIES | {"messages": WHOLE["rejected"]},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
    ],
)
def test_each_layout_gives_the_same_pair(read, row, form):
    prompts = read([row], form)
    assert read.spelled(prompts[0]) == ("u:Q</s>a:", "yes</s>", "no</s>")
    assert [side.completion for side in prompts[0].pair] == ["yes", "no"]
    assert prompts.lengths.tolist() == [10]
    assert prompts.unused.warnings() == []


@pytest.mark.parametrize(
    ("row", "data"),
    [
        (GOOD | {"system": "S"}, {}),
        (WHOLE | {"system": "S"}, {}),
        (WHOLE, {"system_prompt": "S"}),
        (WHOLE | {"prompt": [SYSTEM]}, {}),
        (WHOLE | {"prompt": [SYSTEM, user("Q")]}, {}),
        ({side: [SYSTEM, *WHOLE[side]] for side in WHOLE} | {"prompt": [user("Q")]}, {}),
        (REPLIES | {"x": {"y": [SYSTEM, user("Q")]}}, {"prompt_key": "x.y"}),
    ],
)
def test_a_system_message_and_the_question_are_each_read_once(read, row, data):
    (prompt,) = read([row], **data)
    assert read.spelled(prompt)[0] == "s:S</s>u:Q</s>a:"


def test_a_table_holds_texts_and_a_number_is_a_text(read):
    row = {"prompt": "Q", "chosen": 0, "rejected": 1.5}
    for form in ("csv", "jsonl"):
        (prompt,) = read([row], form, prompt_template="{prompt}?")
        assert read.spelled(prompt) == ("u:Q?</s>a:", "0</s>", "1.5</s>")


def test_plain_text_is_cut_before_a_token_that_spans_the_prompts_end(read):
    row = {"prompt": "It is ", "chosen": "blue", "rejected": "red</s>"}
    (prompt,) = read([row], template=None)
    assert read.spelled(prompt) == ("It is", " blue</s>", " red</s>")


@pytest.mark.parametrize("template", [SHORT, None])
def test_texts_with_an_implicit_prompt_stay_plain_text(read, template):
    row = {"chosen": "Human: Q Bot: yes", "rejected": "Human: Q Bot: no"}
    (prompt,) = read([row], template=template, system_prompt="S")
    assert read.spelled(prompt) == ("S\n\nHuman: Q Bot:", " yes</s>", " no</s>")


def test_all_of_a_side_is_compared(read):
    result = {"role": "tool", "content": "2"}
    row = {"prompt": "Q", "chosen": [CALL, result, assistant("yes")], "rejected": "no"}
    (prompt,) = read([row])
    chosen = json.dumps(CALL["tool_calls"][0]["function"]) + "</s>t:2</s>a:yes</s>"
    assert read.spelled(prompt) == ("u:Q</s>a:", chosen, "no</s>")
    assert prompt.pair[0].completion == chosen


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (R1, ("<U>Q<A><think>\n", "a</think>4</s>", "b</think>4</s>")),
        (QWEN3, ("<s>user\nQ</s>\n<s>assistant\n", *(f"<think>{x}</think>4</s>\n" for x in "ab"))),
    ],
)
@pytest.mark.parametrize("opening", ["<think>", ""])
def test_a_sides_thinking_is_compared(read, template, expected, opening):
    row = {"prompt": "Q", "chosen": f"{opening}a</think>4", "rejected": f"{opening}b</think>4"}
    (prompt,) = read([row], template=template)
    assert read.spelled(prompt) == expected


def test_a_reply_without_thinking_is_not_put_into_open_thinking(read):
    (prompt,) = read([GOOD], template=R1)
    assert read.spelled(prompt) == ("<U>Q<A>", "yes</s>", "no</s>")


def test_thinking_is_not_left_open_where_the_template_also_moves_the_system_message(read):
    template = MISTRAL + "{{ '<think>' if add_generation_prompt }}"
    (prompt,) = read([GOOD | {"system": "S"}], template=template)
    assert read.spelled(prompt) == ("<s>[INST] S|Q[/INST]", " yes</s>", " no</s>")


def test_a_system_message_stays_though_the_finished_conversation_lacks_it(read):
    (prompt,) = read([GOOD | {"system": "S"}], template=MISTRAL)
    assert read.spelled(prompt) == ("<s>[INST] S|Q[/INST]", " yes</s>", " no</s>")


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "chosen": "yes"}, "no rejected; dpo needs chosen and rejected"),
        ({"prompt": "Q", "answer": "4"}, "no chosen; .* has ['prompt', 'answer']"),
        (GOOD | {"chosen": None}, "chosen is empty"),
        (GOOD | {"rejected": " "}, "rejected is empty"),
        (GOOD | {"rejected": []}, "rejected is empty"),
        (GOOD | {"chosen": True}, "chosen must be text or a list of messages, not true"),
        (GOOD | {"chosen": ["yes"]}, "message 1 of chosen needs a role"),
        (GOOD | {"chosen": json.dumps([assistant("A")])}, "chosen is a list of messages printed"),
        (WHOLE | {"chosen": [user("Q"), assistant("")]}, "message 2 of chosen .* is empty"),
        (WHOLE | {"chosen": [user("Q")]}, "chosen ends with a 'user' message"),
        (GOOD | {"rejected": "yes"}, "chosen and rejected are equal"),
        (GOOD | {"rejected": [{"from": "gpt", "value": "yes"}]}, "chosen and rejected are equal"),
        (GOOD | {"rejected": "yes "}, "chosen and rejected come out as the same tokens"),
        (REPLIES, "chosen and rejected share no prompt, as they hold only replies"),
        (WHOLE | {"chosen": [user("R"), assistant("A")]}, ".* no prompt: .* at message 1"),
        (GOOD | {"rejected": WHOLE["rejected"]}, ".* no prompt: .* in rejected is a 'user'"),
        (GOOD | {"prompt": None}, "no prompt under prompt; .* Fix the row"),
        ({"chosen": "It is", "rejected": "It was"}, "the row has no prompt column, unlike"),
        ({"prompt": "Q", "completion": "A", "label": False}, "the row has label=false and no pair"),
        (
            GOOD | {"rejected": [assistant("A"), {"role": "narrator", "content": "B"}, CALL]},
            "the chat template leaves out the 'narrator' message",
        ),
    ],
)
def test_a_bad_row_is_named_with_its_cause(read, row, message):
    with pytest.raises(InputError, match=r"d\.jsonl:2: " + message.replace("[", r"\[")):
        read([GOOD, row])


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"chosen": "yes", "rejected": "no"}, {}, "share no prompt, as their texts begin"),
        ({"chosen": " ba", "rejected": " ca"}, {}, "share no prompt, as their texts begin"),
        ({"chosen": "Q a", "rejected": "Q b"}, {"prompt_template": "{prompt}!"}, "of its own"),
        (WHOLE, {"template": None}, "the model has no chat template"),
        (WHOLE, {"prompt_key": "question"}, "no prompt under question"),
    ],
)
def test_a_layout_that_the_run_cannot_read_is_named(read, row, options, message):
    with pytest.raises(InputError, match=rf"d\.jsonl:1: .*{message}"):
        read([row], **options)


@pytest.mark.parametrize("exact_rows", [0, 100])
@pytest.mark.parametrize("side", ["chosen", "rejected"])
@pytest.mark.parametrize("length", [5, 2**21])
def test_the_limit_is_on_the_prompt_with_either_side(read, monkeypatch, exact_rows, side, length):
    monkeypatch.setattr("jaxrl.data.prompts.EXACT_ROWS", exact_rows)
    rows = [GOOD | {"chosen": "aaaa", "rejected": "cccc"}, GOOD | {side: "x" * length}, GOOD]
    with pytest.raises(InputError, match=r"d\.jsonl:2: the prompt with its longer side has .* 11 "):
        read(rows, limit=11)
    kept = read(rows, limit=11, long_prompts="drop")
    assert [kept.row_index(index) for index in range(len(kept))] == [0, 2]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (WHOLE | {"prompt": "Another"}, "prompt"),
        (WHOLE | {"prompt": [user("Another")]}, "prompt"),
        (GOOD | {"chosen": [assistant("yes") | {"weight": 0}]}, "a message's weight"),
        (GOOD | {"label": 1}, "label"),
        (GOOD | {"margin": 0.5}, "margin"),
        (GOOD | {"messages": [user("Another")]}, "messages"),
        ({"chosen": "Q a", "rejected": "Q c", "tools": [{"name": "f"}]}, "tools"),
        ({"chosen": "Q a", "rejected": "Q c", "system": "S"}, "system"),
    ],
)
def test_what_has_no_effect_is_named(read, row, name):
    prompts = read([row])
    (warning,) = prompts.unused.warnings()
    assert warning.startswith(f"not used: {name} (first at ")
    assert "Another" not in read.spelled(prompts[0])[0]


@pytest.mark.parametrize("kind", [PromptSet, ConversationSet])
def test_another_algorithm_points_to_dpo(read, kind):
    for row in (GOOD, WHOLE):
        with pytest.raises(InputError, match=r"d\.jsonl:1: .*set algorithm\.name=dpo"):
            read([row], kind=kind)
    (warning,) = read([GOOD | {"answer": "4"}], kind=kind).unused.warnings()
    assert re.search(r"chosen \(first at .*d\.jsonl:1\), rejected .*algorithm\.name=dpo", warning)
