import io
import json
from dataclasses import replace
from unittest import mock

import pytest
import sentencepiece

from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.history import TokenHistory
from jaxrl.agents.requests import make_request
from jaxrl.errors import InputError, LimitReached
from jaxrl.tokenization.tokenizer import Tokenizer
from tests.helpers import TODAY
from tests.tokenization.chats import CHATML, HERMES, MISTRAL, QWEN3, assistant, byte_tokenizer, user

TOOLS = [{"type": "function", "function": {"name": "add"}}]


def new_history(tokenizer, context=999, warn=pytest.fail):
    return TokenHistory(ChatFormat(tokenizer, {}, context, warn))


def say(history, tokenizer, messages, pieces, tools=None):
    """The policy samples each piece's tokens in turn."""
    tokens = [token for ids in tokenizer.encode(pieces) for token in ids]
    request = make_request(messages, tools)
    turn = replace(history.open_turn(request), tokens=tokens, stop_reason="stop")
    turn = replace(turn, completion=tokenizer.completion(tokens))
    return turn, history.close_turn(request, turn, 0).message


@pytest.mark.parametrize("ending", [["</s>"], []])
def test_the_next_turn_reads_the_tokens_as_they_were_sampled(tmp_path, ending):
    tokenizer = byte_tokenizer(tmp_path, CHATML, merges=[("a", "b")])
    chat = new_history(tokenizer)
    first, reply = say(chat, tokenizer, [user("x")], ["a", "b", *ending])
    second, _ = say(chat, tokenizer, messages := [user("x"), reply, user("ab")], ["c"])
    assert second.continues(first)
    assert tokenizer.decode(second.prompt_tokens) == tokenizer.render(messages)
    assert second.prompt_tokens.count(tokenizer.encode(["ab"])[0][0]) == 1


def test_a_rewritten_reply_starts_a_new_sequence_with_the_templates_text(tmp_path):
    tokenizer = byte_tokenizer(tmp_path, QWEN3)
    chat = new_history(tokenizer)
    first, reply = say(chat, tokenizer, [user("x")], ["<think>hm</think>yes</s>"])
    second, _ = say(chat, tokenizer, messages := [user("x"), reply, user("y")], ["c"])
    assert not second.continues(first)
    assert tokenizer.decode(second.prompt_tokens) == tokenizer.render(messages)
    assert "hm" not in second.observation


def test_an_agent_may_go_back_to_any_earlier_reply(tmp_path):
    tokenizer = byte_tokenizer(tmp_path, CHATML, merges=[("a", "b")])
    chat = new_history(tokenizer)
    first, reply = say(chat, tokenizer, [user("x")], ["a", "b", "</s>"])
    again, _ = say(chat, tokenizer, [user("x")], ["c</s>"])
    third, _ = say(chat, tokenizer, [user("x"), reply, user("y")], ["d"])
    assert again.prompt_tokens == first.prompt_tokens
    assert third.continues(first)


def sentencepiece_tokenizer(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["[INST] x y yes [/INST]"]),
        model_writer=(model := io.BytesIO()),
        model_type="char",
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "chat_template.jinja").write_text(MISTRAL)
    return Tokenizer(tmp_path, TODAY)


def test_a_space_that_sentencepiece_hides_does_not_break_the_sequence(tmp_path):
    tokenizer = sentencepiece_tokenizer(tmp_path)
    chat = new_history(tokenizer)
    first, reply = say(chat, tokenizer, [user("x")], ["yes</s>"])
    second, _ = say(chat, tokenizer, messages := [user("x"), reply, user("y")], ["y"])
    assert reply == assistant("yes")
    assert second.prompt_tokens == tokenizer.encode([tokenizer.render(messages)])[0]
    assert second.continues(first)


def test_calls_are_parsed_only_if_there_are_tools(tmp_path):
    tokenizer = byte_tokenizer(tmp_path, HERMES)
    text = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    assert say(new_history(tokenizer), tokenizer, [user("x")], [text])[1] == assistant(text)
    _, reply = say(new_history(tokenizer), tokenizer, [user("x")], [text], TOOLS)
    (call,) = reply["tool_calls"]
    assert (reply["content"], call["type"], call["function"]["name"]) == (None, "function", "add")
    assert json.loads(call["function"]["arguments"]) == {"a": 1}


def test_a_template_without_tools_gives_a_warning(tmp_path):
    tokenizer, warnings = byte_tokenizer(tmp_path, CHATML), []
    say(new_history(tokenizer, warn=warnings.append), tokenizer, [user("x")], ["a"], TOOLS)
    assert "leaves out tools" in warnings[0]


def test_a_prompt_must_leave_room_for_one_token(tmp_path):
    tokenizer, request = byte_tokenizer(tmp_path, CHATML), make_request([user("x")], None)
    length = len(new_history(tokenizer).open_turn(request).prompt_tokens)
    new_history(tokenizer, length + 1).open_turn(request)
    with pytest.raises(LimitReached, match=f"{length} tokens.*max_context_tokens={length}"):
        new_history(tokenizer, length).open_turn(request)


def test_a_model_needs_a_template_and_a_template_that_fails_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="no chat template"):
        new_history(byte_tokenizer(tmp_path, None))
    with pytest.raises(InputError, match="ZeroDivisionError"):
        new_history(byte_tokenizer(tmp_path, "{{ 1 // 0 }}")).open_turn(
            make_request([user("")], None)
        )


def test_openais_forms_of_a_message_become_those_that_templates_expect():
    call = {"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}
    given = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"text": "b"}]},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]},
        {"role": "assistant", "content": "c", "tool_calls": []},
    ]
    parsed = {"id": "1", "function": {"name": "add", "arguments": {"a": 1}}}
    assert make_request(given, []).messages == [
        {"role": "system", "content": "ab"},
        {"role": "assistant", "content": "", "tool_calls": [parsed]},
        assistant("c"),
    ]
    assert call["function"]["arguments"] == '{"a": 1}'


def test_a_clients_spelling_of_a_call_does_not_reach_the_model(tmp_path):
    chat = ChatFormat(byte_tokenizer(tmp_path, HERMES), {}, 999, pytest.fail)

    def rendered(function):
        message = assistant("") | {"tool_calls": [{"id": "1", "function": function}]}
        return chat.render(make_request([user("a"), message], None))

    theirs = rendered({"arguments": "{}", "name": "add", "parsed_arguments": None})
    assert theirs == rendered({"name": "add", "arguments": "{}"})
    assert '{"name": "add", "arguments": {}}' in theirs


@pytest.mark.parametrize(
    ("messages", "tools", "error"),
    [
        ("hello", None, "must be a list"),
        ([], None, "at least one"),
        ([{"content": "x"}], None, r"messages\[0\] must be an object with a role"),
        ([user("x"), user(5)], None, r"messages\[1\].content must be text"),
        ([user([{"type": "image_url"}])], None, "text parts"),
        ([{"role": "assistant", "tool_calls": [5]}], None, "tool_calls must be"),
        ([user(b"x")], None, "JSON data"),
        ([user("x")], ["add"], "tools must be"),
    ],
)
def test_bad_messages_are_refused_by_name(messages, tools, error):
    with pytest.raises(InputError, match=error):
        make_request(messages, tools)


def test_a_message_that_the_template_drops_is_warned_of_once(tmp_path):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    warnings = []
    chat = ChatFormat(byte_tokenizer(tmp_path, template), {}, 999, warnings.append)
    for result in "12":
        chat.render(make_request([user("a"), {"role": "tool", "content": result}], None))
    (warning,) = warnings
    assert "leaves out the 'tool' message '1'" in warning


@pytest.mark.parametrize("template", [CHATML, QWEN3], ids=["keeping", "rewriting"])
def test_a_long_history_is_not_encoded_again_in_every_turn(tmp_path, template):
    tokenizer = byte_tokenizer(tmp_path, template)
    chat = new_history(tokenizer, context=10**5)
    messages = []
    with mock.patch.object(tokenizer._codec, "encode", wraps=tokenizer._codec.encode) as encode:
        for number in range(20):
            messages.append(user(str(number % 10) * 3000))
            turn, reply = say(chat, tokenizer, messages, ["<think>a</think>b", "</s>"])
            messages.append(reply)
    assert tokenizer.decode(turn.prompt_tokens) == tokenizer.render(messages[:-1])
    encoded = sum(len(text) for call in encode.call_args_list for text in call.args[0])
    assert encoded < 2.1 * len(turn.prompt_tokens)
