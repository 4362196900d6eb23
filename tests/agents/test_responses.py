"""The Responses API, through the official client."""

import json

import openai
import pytest

from jaxrl.agents.api import conversations
from jaxrl.agents.api.conversations import Conversations
from jaxrl.errors import InputError
from tests.agents.scripted import MAX_NEW_TOKENS, connected
from tests.tokenization.chats import CHATML, HERMES, R1, assistant, byte_tokenizer, user
from tests.tokenization.families import FAMILIES

SCHEMA = {"type": "object", "properties": {"code": {"type": "string"}, "n": {"type": "integer"}}}
FUNCTION = {"name": "find", "description": "Find.", "parameters": SCHEMA}
TOOLS = [{"type": "function", **FUNCTION, "strict": True}]
CALL = '<tool_call>\n{"name": "find", "arguments": {"n": 1}}\n</tool_call>'
THINKING = "<think>\nhm, é\n\nso\n</think>\n\n"


@pytest.fixture
def hermes(tmp_path):
    return byte_tokenizer(tmp_path, HERMES, merges=[("h", "m")])


def kinds(response):
    return [item.type for item in response.output]


def result_of(call):
    return {"type": "function_call_output", "call_id": call.call_id, "output": "found"}


def test_text_and_instructions_give_a_message_with_its_usage(hermes):
    with connected(hermes, "yes</s>", "no</s>") as (client, policy):
        response = client.responses.create(model="any", input="a", instructions="Be brief.")
        parts = [{"type": "input_text", "text": text} for text in "bc"]
        given = [{"role": "developer", "content": "Be kind."}, user(parts)]
        client.responses.create(model="any", input=given, instructions="Be brief.")
    first, second = policy.turns
    assert (response.status, response.output_text, kinds(response)) == (
        ("completed", "yes", ["message"])
    )
    assert (response.usage.input_tokens, response.usage.output_tokens) == (
        (len(first.prompt_tokens), 4)
    )
    system = {"role": "system", "content": "Be brief."}
    assert first.observation == hermes.render([system, user("a")])
    system["content"] += "\n\nBe kind."
    assert second.observation == hermes.render([system, user("bc")])
    assert policy.warnings == []


@pytest.mark.parametrize("by_id", [False, True])
def test_items_that_are_sent_back_continue_the_sampled_tokens(hermes, by_id):
    replies = [[*f"{THINKING}So:\n{CALL}\n{CALL}", "</s>"], f"{CALL}</s>", "done</s>"]
    with connected(hermes, *replies) as (client, policy):
        given, previous, responses = [user("a")], openai.omit, []
        for _ in replies:
            response = client.responses.create(
                model="any", input=given, tools=TOOLS, previous_response_id=previous
            )
            results = [result_of(item) for item in response.output if item.type == "function_call"]
            given = results if by_id else [*given, *response.output, *results]
            previous = response.id if by_id else previous
            responses.append(response)
    assert list(map(kinds, responses)) == [
        ["reasoning", "message", "function_call", "function_call"],
        ["function_call"],
        ["message"],
    ]
    thought, _, call, other = responses[0].output
    assert (thought.content[0].text, responses[0].output_text) == ("hm, é\n\nso", "So:")
    assert (call.name, json.loads(call.arguments)) == ("find", {"n": 1})
    assert call.call_id != other.call_id
    reasoning_tokens = responses[0].usage.output_tokens_details.reasoning_tokens
    assert reasoning_tokens == len(THINKING.rstrip().encode())
    first, second, third = policy.turns
    assert second.continues(first)
    assert third.continues(second)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_each_family_reads_the_same_tokens_as_in_a_chat(tmp_path, family):
    tokenizer = family.tokenizer(tmp_path)
    replies = [family.reply.replace("@", "12").replace("#", "0")] * 2
    with connected(tokenizer, *replies) as (client, by_items):
        output = client.responses.create(model="any", input="a", tools=TOOLS).output
        given = [user("a"), *output, result_of(output[-1])]
        client.responses.create(model="any", input=given, tools=TOOLS)
    with connected(tokenizer, *replies) as (client, by_chat):
        chat = {"model": "any", "tools": [{"type": "function", "function": FUNCTION}]}
        message = client.chat.completions.create(messages=[user("a")], **chat).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "found"}
        client.chat.completions.create(messages=[user("a"), message, result], **chat)
    assert by_items.turns == by_chat.turns


def test_reasoning_from_elsewhere_reaches_the_template_under_its_own_key(tmp_path):
    template = CHATML.replace("{% generation %}", "{% generation %}({{ m.reasoning_content }})")
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}
    with connected(byte_tokenizer(tmp_path, template), "c</s>") as (client, policy):
        client.responses.create(model="any", input=[user("a"), thought, assistant("b"), user("c")])
    assert "assistant\n(hm)b</s>" in policy.turns[0].observation


@pytest.mark.parametrize("is_episode", [False, True])
@pytest.mark.parametrize(
    ("template", "reply", "options", "texts"),
    [
        (HERMES, "<b>é</b></s>", {}, ["<b>é</b>"]),
        (HERMES, "<th</s>", {}, ["<th"]),
        (HERMES, f" {THINKING}yes</s>", {}, ["hm, é\n\nso", "yes"]),
        (HERMES, THINKING, {"max_output_tokens": 10}, ["hm", ""]),
        (HERMES, f"{THINKING}{CALL}</s>", {"tools": TOOLS}, ["hm, é\n\nso", '{"n": 1}']),
        (R1, "let me think\n</think>\nyes</s>", {}, ["let me think", "yes"]),
        (R1, "an answer and no thinking</s>", {}, ["an answer and no thinking"]),
    ],
)
def test_a_stream_adds_up_to_the_whole_response(
    tmp_path, is_episode, template, reply, options, texts
):
    tokenizer = byte_tokenizer(tmp_path, template)
    options = options | {"model": "any", "input": "a"}
    with connected(tokenizer, reply, reply, is_episode=is_episode) as (client, _):
        whole = client.responses.create(**options)
        with client.responses.stream(**options) as stream:
            events = list(stream)

    def text_of(item):
        return item.arguments if item.type == "function_call" else item.content[0].text

    assert [text_of(item) for item in whole.output] == texts
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    output = events[-1].response.output
    assert [text_of(item) for item in output[-len(texts) :]] == texts
    for index, item in enumerate(output):
        first, *own, last = (e for e in events if getattr(e, "output_index", None) == index)
        assert (first.type, last.type) == (
            "response.output_item.added",
            "response.output_item.done",
        )
        assert "".join(getattr(event, "delta", "") for event in own) == text_of(last.item)
        assert text_of(last.item) == text_of(item)
    if not is_episode and texts[-1] == "yes":
        assert sum(event.type.endswith(".delta") for event in events) > 4


@pytest.mark.parametrize(
    ("is_episode", "limit", "status"),
    [(True, 3, "incomplete"), (True, 999, "completed"), (False, None, "incomplete")],
)
def test_in_an_episode_only_the_requests_own_limit_leaves_a_response_incomplete(
    hermes, is_episode, limit, status
):
    with connected(hermes, "a" * MAX_NEW_TOKENS, is_episode=is_episode) as (client, _):
        response = client.responses.create(model="any", input="a", max_output_tokens=limit)
    assert (response.status, response.output[0].status) == (status, "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_logprobs_and_token_ids_come_on_request(hermes):
    wishes = {"include": ["message.output_text.logprobs"], "extra_body": {"return_token_ids": True}}
    with connected(hermes, "hm.</s>") as (client, policy):
        response = client.responses.create(model="any", input="a", **wishes)
    entries = response.output[0].content[0].logprobs
    assert [(e.token, e.logprob) for e in entries] == [("hm", 0), (".", -1), ("</s>", -2)]
    assert response.prompt_token_ids + response.token_ids == policy.turns[0].sequence


def test_a_warning_names_the_inner_field_that_is_ignored(hermes):
    wishes = {"text": {"format": {"type": "text"}}, "reasoning": {"effort": "low"}}
    with connected(hermes, "a</s>") as (client, policy):
        client.responses.create(model="any", input="a", **wishes)
    assert policy.warnings == ["the endpoint ignores a request's reasoning.effort"]


def test_a_bad_request_is_refused_by_name(hermes):
    image = {"type": "input_image", "image_url": "data:"}
    mistakes = [
        ({"input": None}, "input must be text or a list"),
        ({"input": []}, "input must have at least one"),
        ({"input": ["a"]}, r"input\[0\] must be an object"),
        ({"input": [{"content": "a"}]}, r"input\[0\].role must be"),
        ({"input": [user([image])]}, r"input\[0\].content must be text"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "type .+item_reference"),
        ({"input": [{"type": "function_call", "name": "f"}]}, r"input\[0\].arguments must be"),
        ({"input": [{"type": "reasoning", "encrypted_content": "jaxrl:é"}]}, "not as it was"),
        ({"instructions": ["a"]}, "instructions must be text"),
        ({"tools": [{"type": "web_search"}]}, "type .+web_search"),
        ({"tools": [{"type": "function", "function": FUNCTION}]}, r"tools\[0\].name must be"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"background": True}, "background is not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens must be"),
        ({"previous_response_id": ["a"]}, "previous_response_id="),
    ]
    with connected(hermes, "a</s>") as (client, _):
        unstored = client.responses.create(model="any", input="a", store=False)
        mistakes.append(({"previous_response_id": unstored.id}, "not a stored response"))
        for fields, message in mistakes:
            with pytest.raises(openai.BadRequestError, match=message):
                client.responses.create(model="any", input="a", extra_body=fields)


def test_stored_conversations_share_their_messages_and_the_oldest_go(monkeypatch):
    monkeypatch.setattr(conversations, "_KEPT_CHARACTERS", 3000)
    stored = Conversations()
    for count in (1, 2, 3):
        stored.add(str(count), [user("a") for _ in range(count)])
    assert stored.get("3") == [user("a")] * 3
    assert stored.get("3")[1] is stored.get("2")[1]
    with pytest.raises(InputError, match="not a stored response"):
        stored.get("1")
