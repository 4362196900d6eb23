import importlib.util
import shutil
from pathlib import Path

import pytest

from jaxrl.errors import InputError
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.tokenization.turns import chat_turns, plain_turn, turn_texts
from jaxrl.types import Turn
from tests.helpers import TODAY
from tests.tokenization.chats import (
    CALL,
    CHATML,
    MISTRAL,
    QWEN3,
    R1,
    assistant,
    byte_tokenizer,
    spelled,
    user,
)
from tests.tokenization.test_tokenizer import make

SYSTEM = {"role": "system", "content": "S"}


@pytest.fixture
def texts(tmp_path):
    def texts(template, *messages, stops=(), **arguments):
        tokenizer = byte_tokenizer(tmp_path, template, stops=stops)
        return spelled(tokenizer, chat_turns(tokenizer, list(messages), arguments))

    return texts


@pytest.mark.parametrize("model", ["bytes", "smollm2"])
def test_the_trained_tokens_are_those_of_the_transformers_mask(tmp_path, request, model):
    transformers = pytest.importorskip("transformers")
    messages = [SYSTEM, user("Café?"), assistant("Oui, 12 €."), user("And\n"), assistant("数学")]
    if model == "smollm2":
        for file in request.getfixturevalue("smollm2").glob("*.json"):
            shutil.copy(file, tmp_path)
        tokenizer = Tokenizer(tmp_path, TODAY)
        marked = CHATML.replace("<s>", "<|im_start|>").replace("</s>", "<|im_end|>")
    else:
        tokenizer, marked = byte_tokenizer(tmp_path, CHATML), CHATML
        messages[4:4] = [CALL, {"role": "tool", "content": "3"}]
    reference = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{tmp_path}/tokenizer.json")
    expected = reference.apply_chat_template(
        messages, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
    )
    ids, mask = expected["input_ids"], [0] * len(expected["input_ids"])
    for turn in chat_turns(tokenizer, messages, {}):
        start, end = len(turn.prompt_tokens), len(turn.prompt_tokens) + len(turn.tokens)
        assert turn.prompt_tokens + turn.tokens == ids[:end]
        mask[start:end] = [1] * len(turn.tokens)
    assert mask == expected["assistant_masks"]


def test_thinking_is_trained_in_its_turn_and_gone_from_later_ones(texts):
    first = "<s>user\n1</s>\n<s>assistant\n"
    assert texts(QWEN3, user("1"), assistant("<think> t </think>2"), user("3"), assistant("4")) == [
        (first, "<think>t</think>2</s>"),
        (f"{first}2</s>\n<s>user\n3</s>\n<s>assistant\n", "<think></think>4</s>"),
    ]


@pytest.mark.parametrize(
    ("content", "read", "written"),
    [("2", "<think></think>", "2</s>"), ("<think>t</think>2", "<think>", "t</think>2</s>")],
)
def test_with_thinking_off_a_turn_has_one_thinking_block(texts, content, read, written):
    turns = texts(QWEN3, user("1"), assistant(content), enable_thinking=False)
    assert turns == [(f"<s>user\n1</s>\n<s>assistant\n{read}", written)]


def test_a_system_message_that_moves_is_read_by_every_turn(texts):
    assert texts(MISTRAL, SYSTEM, user("1"), assistant("2"), user("1"), CALL) == [
        ("<s>[INST] S|1[/INST]", " 2</s>"),
        ("<s>[INST] 1[/INST] 2</s>[INST] S|1[/INST]", "[CALL]add</s>"),
    ]


@pytest.mark.parametrize(
    ("content", "written"),
    [
        ("<think>\nt</think>2", "t</think>2</s>"),
        ("<think>t</think>2", "t</think>2</s>"),
        ("t</think>2", "t</think>2</s>"),
        ("<think>cut off", "cut off</s>"),
    ],
)
def test_thinking_that_the_generation_prompt_opens_is_kept_and_opened_once(texts, content, written):
    assert texts(R1, user("1"), assistant(content)) == [("<U>1<A><think>\n", written)]


def test_a_line_break_in_the_generation_prompt_is_not_written_again(texts):
    template = R1.replace("<A>", "<A>\n").replace("<think>\\n", "<think>")
    turns = texts(template, user("1"), assistant("t</think>2"))
    assert turns == [("<U>1<A>\n<think>", "t</think>2</s>")]


@pytest.mark.parametrize("head", ["", "</think>", "<think></think>"])
@pytest.mark.parametrize("content", ["2", "<b>2"])
def test_a_reply_without_thinking_is_not_put_into_open_thinking(texts, head, content):
    template = R1.replace("<A>{{", f"<A>{head}{{{{")
    assert texts(template, user("1"), assistant(content)) == [("<U>1<A>", f"{head}{content}</s>")]


@pytest.mark.parametrize(
    ("content", "read", "written"),
    [
        ("2", "</think>", "2</s>"),
        ("<think>t</think>2", "", "<think>t</think>2</s>"),
        ("t</think>2", "<think>", "t</think>2</s>"),
    ],
)
def test_thinking_does_not_follow_a_prompt_that_closed_it(texts, content, read, written):
    template = R1.replace("<A>{{", "<A></think>{{").replace("<think>\\n", "</think>")
    assert texts(template, user("1"), assistant(content)) == [(f"<U>1<A>{read}", written)]


@pytest.mark.parametrize("model", ["glm4_7", "nemotron_3_nano", "olmo3_think", "deepseekv3"])
def test_a_plain_reply_is_what_a_thinking_models_own_template_writes(tmp_path, model):
    trl = importlib.util.find_spec("trl") or pytest.skip("needs trl")
    template = Path(trl.origin).with_name("chat_templates") / f"{model}.jinja"
    tokenizer = byte_tokenizer(tmp_path, template.read_text(), bos_token="<s>")
    messages = [user("Q"), assistant("Yes.")]
    ((_, context, reply),) = turn_texts(tokenizer, messages, {}, {1: 0})
    assert context + reply == tokenizer.render(messages, {"add_generation_prompt": False})
    assert tokenizer.render(messages[:1], {"add_generation_prompt": True}).startswith(context)


def test_a_tool_call_that_the_template_leaves_out_is_not_trained_as_silence(texts):
    with pytest.raises(InputError, match="leaves out the assistant's tool calls"):
        texts(QWEN3, user("1"), CALL | {"content": ""})


@pytest.mark.parametrize(
    ("ending", "content", "written"),
    [
        ("</s>\n", "a</s>b", "a</s>b</s>"),
        ("</s>\n", "a</s>", "a</s></s>"),
        ("<end>\n</s>", "a", "a<end>"),
        ("<end>\n</s>", "a</s><end>b", "a</s><end>b<end>"),
        ("", "a", "a</s>"),
        ("", "a</s>b", "a</s>b</s>"),
        ("", "a</s>", "a</s>"),
    ],
)
def test_a_turn_ends_with_the_templates_first_stop_token_or_eos(texts, ending, content, written):
    template = "{% for m in messages %}{{ m.content }}" + ending + "{% endfor %}"
    ((_, reply),) = texts(template, user("Q"), assistant(content), stops=["<end>"])
    assert reply == written


@pytest.mark.parametrize(("left", "right"), [("a", "b"), ("\n", "\n")])
def test_no_token_spans_the_prompt_and_the_reply(tmp_path, left, right):
    tokenizer = byte_tokenizer(tmp_path, None, merges=[("a", "b"), ("Ċ", "Ċ")])
    first, second, joined = tokenizer.encode([left, right, left + right])
    assert len(joined) == 1
    turn = plain_turn(tokenizer, left, f"{right}c")
    assert turn == Turn(first, [*second, *tokenizer.encode(["c</s>"])[0]])


def test_plain_text_has_one_bos_and_one_eos(tmp_path):
    assert plain_turn(make(tmp_path, "json"), "hi", " yes") == Turn([1, 3], [4, 2])


@pytest.mark.parametrize(("prompt", "reply"), [("hi", " yes"), ("hi y", "es"), ("hi ", "yes")])
def test_sentencepiece_puts_no_space_before_the_reply(tmp_path, prompt, reply):
    tokenizer = make(tmp_path, "sentencepiece")
    turn = plain_turn(tokenizer, prompt, reply)
    assert [turn.prompt_tokens] == tokenizer.encode([prompt])
    assert tokenizer.decode(turn.prompt_tokens + turn.tokens) == "<s> hi yes</s>"


@pytest.mark.parametrize(
    ("template", "settings", "message"),
    [
        (CHATML, {"eos_token": None}, "no EOS"),
        ("{{ messages[0].content }}{{ '>' if add_generation_prompt }}", {}, "does not write"),
        ("{{ messages[0].content }}>", {}, "does not write"),
        ("{{ messages[1].content if messages[1] }}", {}, "no tokens before"),
    ],
)
def test_a_model_that_cannot_be_taught_a_turn_is_refused(tmp_path, template, settings, message):
    with pytest.raises(InputError, match=message):
        chat_turns(byte_tokenizer(tmp_path, template, **settings), [user("Q"), assistant("A")], {})
