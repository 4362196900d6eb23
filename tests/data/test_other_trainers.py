"""What other trainers act on in a row reaches the model or the loss, or is named at the start."""

import csv
import hashlib
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxrl.config.parse import parse
from jaxrl.data.conversations import ConversationSet
from jaxrl.data.prompts import PromptSet
from jaxrl.data.tasks import TaskSet
from jaxrl.errors import InputError
from tests.helpers import write_rows
from tests.tokenization.chats import CALL, MISTRAL, QWEN3, R1, assistant, byte_tokenizer, user

# It knows four roles, and skips any other.
STRICT = (
    "{{ tools | tojson if tools }}{{ '!' if enable_thinking is false }}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "{{ m.role[0] }}:{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</s>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
NO_CALLS = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
ADD = {"name": "add", "arguments": '{"a": 1}'}
PLAIN = {"messages": [user("Q"), assistant("A")]}


def said(role, content):
    return {"role": role, "content": content}


def save(rows, path):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if path.suffix == ".parquet":
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in columns}), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            for row in rows:
                writer.writerow(
                    {k: json.dumps(v) if type(v) is dict else v for k, v in row.items()}
                )
    else:
        write_rows(path, rows)
    return path


@pytest.fixture
def read(tmp_path):
    """Rows as a set of this kind. `read.tokenizer` is the tokenizer of the last call."""

    def read(kind, rows, form="jsonl", template=STRICT, arguments=None, **data):
        read.tokenizer = byte_tokenizer(tmp_path / "model", template)
        config = parse({"data": {"train": save(rows, tmp_path / f"d.{form}"), **data}}).data
        answers = {} if kind is ConversationSet else {"needs_answers": False}
        return kind(
            config.train, config, read.tokenizer, 500, template_arguments=arguments, **answers
        )

    return read


@pytest.fixture(params=["exact", "estimated"])
def _any_size(request, monkeypatch):
    if request.param == "estimated":
        monkeypatch.setattr("jaxrl.data.prompts.EXACT_ROWS", 0)
        monkeypatch.setattr("jaxrl.data.lengths._CHECKED_ROWS", 2)
        monkeypatch.setattr("jaxrl.data.chats._SPREAD_ROWS", 1)


def trained(read, prompt):
    """All that the last turn reads, and what each turn trains."""
    decode = read.tokenizer.decode
    return decode(prompt.turns[-1].prompt_tokens), [decode(turn.tokens) for turn in prompt.turns]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "middle",
    [
        [CALL, said("tool", "3")],
        [said("assistant", None) | {"tool_calls": [{"function": ADD}]}, said("tool", "3")],
        [said("assistant", "") | {"tool_calls": json.dumps([ADD])}, said("ipython", "3")],
        [said("assistant", None) | {"function_call": ADD}, said("function", "3")],
        [said("tool_call", json.dumps(ADD)), said("tool_response", "3")],
        [
            {"from": "function_call", "value": json.dumps(ADD)},
            {"from": "observation", "value": "3"},
        ],
    ],
)
def test_every_spelling_of_a_tool_call_gives_the_same_tokens(read, middle, form):
    rows = [{"messages": [said("developer", "S"), said("human", "Q"), *middle, said("GPT", "A")]}]
    context = 's:S</s>u:Q</s>a:add{"a": 1}</s>t:3</s>a:'
    conversations = read(ConversationSet, rows, form)
    assert trained(read, conversations[0]) == (context, ['add{"a": 1}</s>', "A</s>"])
    (prompt,) = read(PromptSet, rows, form)
    assert (read.tokenizer.decode(prompt.tokens), prompt.answer) == (context, "A")
    assert conversations.unused.warnings() == []


def test_calls_of_their_own_join_the_message_before_them_also_at_the_end(read):
    call = said("tool_call", json.dumps(ADD))
    rows = [{"messages": [user("Q"), *rest]} for rest in ([assistant("So"), call, call], [call])]
    first, second = read(ConversationSet, rows)
    assert trained(read, first)[1] == ['Soadd{"a": 1}add{"a": 1}</s>']
    assert trained(read, second)[1] == ['add{"a": 1}</s>']
    assert [prompt.content for prompt in read(PromptSet, rows)] == [[user("Q")]] * 2
    with pytest.raises(InputError, match="must not differ in loss"):
        read(ConversationSet, [{"messages": [user("Q"), assistant("So"), call | {"loss": False}]}])


def test_sharegpts_conversations_are_read(read):
    talk = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
    (prompt,) = read(ConversationSet, [{"conversations": talk, "system": "S"}])
    assert trained(read, prompt) == ("s:S</s>u:Q</s>a:", ["A</s>"])


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_a_marked_message_is_read_and_not_trained(read, form):
    def row(first, second):
        return {"messages": [user("1"), assistant("2") | first, user("3"), assistant("4") | second]}

    flags = [{"weight": 0}, {"loss": False}, {"step_loss_mask": 0}, {"loss_scale": 0.0}]
    rows = [row(flag, {"weight": 1}) for flag in flags] + [row({}, {"weight": 0}), row({}, {})]
    *marked, last_marked, unmarked = read(ConversationSet, rows, form)
    whole = "u:1</s>a:2</s>u:3</s>a:"
    assert [trained(read, prompt) for prompt in marked] == [(whole, ["4</s>"])] * 4
    assert (trained(read, last_marked), last_marked.answer) == (("u:1</s>a:", ["2</s>"]), "2")
    assert trained(read, unmarked) == (whole, ["2</s>", "4</s>"])


@pytest.mark.parametrize("answer", [{"completion": [assistant("4")]}, {"answer": "4"}])
def test_a_prompts_own_replies_are_trained_only_if_marked(read, answer):
    marks = [{}, {"loss": True}]
    rows = [{"prompt": [user("1"), assistant("2") | mark, user("3")]} | answer for mark in marks]
    assert [trained(read, prompt)[1] for prompt in read(ConversationSet, rows)] == [
        ["4</s>"],
        ["2</s>", "4</s>"],
    ]


def test_a_completion_continues_the_prompts_last_message(read):
    row = {"prompt": [user("Q"), assistant("It is")], "completion": [assistant(" 4.")]}
    (prompt,) = read(ConversationSet, [row])
    assert (trained(read, prompt), prompt.answer) == (("u:Q</s>a:It is", [" 4.</s>"]), " 4.")


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_columns_beside_the_prompt_reach_the_model(read, form):
    functions = json.dumps([{"name": "f"}])
    added = [
        ({}, "s:D</s>"),
        ({"system": "S"}, "s:S</s>"),
        ({"System Prompt": "S"}, "s:S</s>"),
        ({"history": [["1", "2"]]}, "s:D</s>u:1</s>a:2</s>"),
        ({"history": []}, "s:D</s>"),
        ({"enable_thinking": False}, "!s:D</s>"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "!s:D</s>"),
        ({"functions": functions}, '[{"type": "function", "function": {"name": "f"}}]s:D</s>'),
    ]
    rows = [{"query": "Q", "response": "A"} | columns for columns, _ in added]
    expected = [f"{start}u:Q</s>a:" for _, start in added]
    prompts = read(PromptSet, rows, form, system_prompt="D")
    assert [read.tokenizer.decode(prompt.tokens) for prompt in prompts] == expected
    conversations = read(ConversationSet, rows, form, system_prompt="D")
    assert [trained(read, prompt)[0] for prompt in conversations] == expected
    assert prompts.unused.warnings() == conversations.unused.warnings() == []


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_each_unused_column_is_named_once_with_its_first_row(read, form):
    columns = {
        "agent_name": "tool_agent",
        "extra_info": {"index": 1, "tools_kwargs": {"calc": {"x": 1}}},
        "images": ["a.png"],
        "rejected": "B",
        "completion_mask": [0, 1],
        "weight": 0,
        "history": "of the patient",
        "instruction": "Be brief.",
        "tool_choice": "required",
        "metadata": {"rm_type": "f1"},
    }
    usual = {"prompt": "Q", "answer": "A", "extra_info": {"index": 0}, "images": []}
    usual |= {"agent_name": "single_turn_agent"}
    place = {"jsonl": "d.jsonl:6", "parquet": "d.parquet, row 6", "csv": "d.csv:7"}[form]
    for kind in (PromptSet, ConversationSet):
        warnings = read(kind, [usual] * 5 + [usual | columns] * 2, form).unused.warnings()
        text = "\n".join(warnings)
        assert text.count("first at") == text.count(f"{place})") == len(columns)
        assert all(f" {column}" in text for column in columns)
        (of_agents,) = [line for line in warnings if "rollout.agent" in line]
        assert "agent_name" in of_agents
        assert "extra_info.tools_kwargs" in of_agents


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": [user("Q"), assistant("A"), user("more")]}, "a closing 'user' message"),
        ({"messages": [user("Q") | {"weight": 1}, assistant("A")]}, "weight on a 'user' message"),
        ({"messages": [user("Q") | {"name": "Ann"}, assistant("A")]}, "a message's name"),
        ({"messages": [user("Q") | {"images": ["a"]}, assistant("A")]}, "a message's images"),
        ({"messages": [user("Q"), assistant("A") | {"thinking": "t"}]}, "reasoning_content"),
        ({"messages": [said("system", "S"), *PLAIN["messages"]], "system": "other"}, "system"),
        (PLAIN | {"tools": [{"name": "f"}]}, "tools"),
        (PLAIN | {"enable_thinking": True}, "enable_thinking"),
        (PLAIN | {"chat_template_kwargs": {"effort": "low"}}, "effort"),
        (PLAIN | {"response": "other"}, "response"),
        (PLAIN | {"label": 0}, "label"),
    ],
)
def test_a_lesser_part_that_has_no_effect_is_named(read, row, name):
    (warning,) = read(ConversationSet, [PLAIN, row], template=NO_CALLS).unused.warnings()
    assert warning.startswith(f"not used: {name} (first at ")


def test_ktos_label_is_not_silently_the_answer(read):
    row = {"prompt": "Q", "completion": "A", "label": True}
    (warning,) = read(PromptSet, [row]).unused.warnings()
    assert "data.answer_key" in warning


def test_an_agents_rows_name_what_the_agent_cannot_or_must_pass_on(read):
    row = {"agent_name": "tool_agent", "image": "python:3", "system": "S", "enable_thinking": False}
    first, second = read(TaskSet, [row]).unused.warnings()
    assert first.startswith("not used: system (")
    assert second.startswith("not used: enable_thinking (")


def test_the_warning_comes_before_the_first_step(fake_train, tmp_path, capsys):
    rows = [{"prompt": "1=", "answer": "1", "agent_name": "tool_agent"}] * 4
    fake_train(data__train=write_rows(tmp_path / "d.jsonl", rows), run__max_steps=1)
    before, _, _ = capsys.readouterr().err.partition("loading")
    assert before.count("set rollout.agent") == 1


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("kind", [PromptSet, ConversationSet])
@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        (STRICT, [said("critic", "Too long"), user("Q")], "the 'critic' message 'Too long'"),
        (MISTRAL, [user("Q"), said("system", "S"), user("Q")], "the 'system' message 'S'"),
        (MISTRAL, [user("Q"), said("tool", "Q"), user("Q")], "the 'tool' message 'Q'"),
        (MISTRAL, [user("Q"), CALL, user("Q")], "the arguments of the call of 'add'"),
        (NO_CALLS, [user("Q"), CALL, user("Q")], "the assistant's tool calls"),
        (STRICT.replace("in messages", "in messages[-2:]"), [user("Q")] * 3, "the 'user' message"),
    ],
)
def test_a_message_that_the_template_drops_is_refused_by_line(read, kind, template, messages, lost):
    rows = [{"prompt": [user("Q")], "answer": "A"}] * 20
    rows[13] = {"prompt": messages, "answer": "A"}
    with pytest.raises(InputError, match=rf"d\.jsonl:14: the chat template leaves out {lost}"):
        read(kind, rows, template=template)


@pytest.mark.parametrize("kind", [PromptSet, ConversationSet])
@pytest.mark.parametrize(
    "template",
    [
        QWEN3,
        MISTRAL,
        R1,
        *(NO_CALLS.replace("content", f"content | {f}") for f in ("tojson", "upper")),
    ],
    ids=["qwen3", "mistral", "r1", "json", "upper"],
)
def test_a_template_may_trim_escape_merge_and_drop_earlier_thinking(read, kind, template):
    earlier = assistant("<think>t</think> 2 ")
    messages = [said("system", " S\n"), user('"é"\n'), earlier, user("3"), assistant("4")]
    rows = read(kind, [{"messages": messages}], template=template)
    assert (len(rows), rows.unused.warnings()) == (1, [])


OPENS = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}assistant:Well,"
ALWAYS = STRICT.replace(
    "{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"
)


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize(
    ("template", "thinks", "begun", "ending", "opening"),
    [
        (STRICT, True, None, "a:", ""),
        (QWEN3, True, None, "assistant\n", ""),
        (QWEN3, False, None, "assistant\n", "<think></think>"),
        (R1, True, None, "<A>", "<think>\n"),
        (OPENS, True, None, "assistant:", "Well,"),
        (ALWAYS.replace("'a:'", "'a:<think></think>'"), True, None, "a:", "<think></think>"),
        (STRICT, True, "It is ", "u:Q</s>a:", "It is "),
        (MISTRAL, True, "It is ", "[/INST] ", "It is"),
        (QWEN3, True, "It is", "assistant\n", "<think></think>It is"),
        (R1, True, "<think>t</think>It is", "<A>", "<think>t</think>It is"),
        (None, True, None, "Q", ""),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_the_opening_is_what_the_prompt_holds_of_the_reply(
    read, template, thinks, begun, ending, opening
):
    rows = [{"prompt": [user("Q"), assistant(begun)] if begun else "Q"}] * 9
    prompts = read(PromptSet, rows, template=template, arguments={"enable_thinking": thinks})
    assert prompts[4].opening == opening
    assert read.tokenizer.decode(prompts[4].tokens).endswith(ending + opening)
    assert min(prompts.lengths) >= len(prompts[4].tokens) - 2


def test_a_prompt_that_ends_in_a_call_cannot_be_continued(read):
    with pytest.raises(InputError, match=r"d\.jsonl:1: the prompt ends with a tool call"):
        read(PromptSet, [{"prompt": [user("Q"), CALL]}])


def test_the_framed_prompt_has_the_settings_and_the_content_has_not(read):
    (prompt,) = read(PromptSet, [{"prompt": "Q"}], system_prompt="S", prompt_template="{prompt}?")
    assert (prompt.content, prompt.framed) == ("Q", [said("system", "S"), user("Q?")])


BEGUN = [user("Q"), assistant("A")]
FOREIGN = [said("human", "Q"), said("assistant", None) | {"tool_calls": [{"function": ADD}]}]


@pytest.mark.parametrize(
    ("kind", "row", "prompt", "answer"),
    [
        (PromptSet, {"prompt": "Q", "system": "S", "history": [["1", "2"]]}, "Q", None),
        (PromptSet, {"prompt": [*FOREIGN, user("3")]}, [*FOREIGN, user("3")], None),
        (
            PromptSet,
            {"messages": [user("Q"), said("gpt", "A")]},
            [user("Q"), said("gpt", "A")],
            None,
        ),
        (ConversationSet, {"prompt": BEGUN, "completion": "B"}, [user("Q")], "A"),
        (ConversationSet, {"messages": [*BEGUN, user("3")]}, [user("Q")], "A"),
        (TaskSet, {"prompt": BEGUN, "answer": "A"}, "", None),
        (TaskSet, {"query": "Q", "answer": "A"}, "", None),
        (TaskSet, {"messages": [{"from": "human", "value": "Q"}], "answer": "A"}, "", None),
    ],
)
def test_rows_that_are_read_differently_keep_their_stored_fingerprint(
    read, kind, row, prompt, answer
):
    stored = hashlib.sha256(json.dumps([row, prompt, answer], sort_keys=True).encode())
    assert read(kind, [row]).fingerprint == stored.hexdigest()
