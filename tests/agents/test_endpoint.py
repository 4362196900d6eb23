"""The server, through the official client and by plain HTTP."""

import contextlib
import http.client
import json
import queue
import resource
import urllib.parse

import openai
import pytest

from jaxrl.agents.endpoint import REQUEST_BYTES, Endpoint
from jaxrl.agents.requests import ChatResponse, Piece, SamplingOverrides
from jaxrl.errors import InputError, LimitReached
from tests.tokenization.chats import assistant, user

CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
HELLO = {"model": "any", "messages": [user("hello")]}


def policy(request):
    text = request.messages[-1]["content"]
    if text == "long":
        request.answer(LimitReached("Too long."))
    elif request.tools:
        message = assistant("So:") | {"tool_calls": [CALL]}
        request.answer(ChatResponse(message, "tool_calls", [1] * 5, [2] * 2, [-1, -2], str))
    else:
        if request.on_text:
            request.on_text(Piece(text[:2].upper(), [1] * 5))
        request.answer(
            ChatResponse(assistant(text.upper()), "stop", [1] * 5, [2] * 2, [-1, -2], str)
        )


@pytest.fixture(scope="module")
def endpoint():
    yield (endpoint := Endpoint("policy"))
    endpoint.close()


@pytest.fixture(scope="module")
def address(endpoint):
    return endpoint.admit(policy)


@pytest.fixture(scope="module")
def client(address):
    with openai.OpenAI(**address._asdict(), max_retries=0) as client:
        yield client


def send(address, body=HELLO, path="/chat/completions", **headers):
    url = urllib.parse.urlsplit(address.base_url)
    connection = http.client.HTTPConnection(url.hostname, url.port, timeout=60)
    headers = {"Authorization": f"Bearer {address.api_key}"} | headers
    body = body if isinstance(body, bytes) else json.dumps(body)
    connection.request("POST", url.path + path, body, {k: v for k, v in headers.items() if v})
    return connection


def refusal(*arguments, **options):
    response = send(*arguments, **options).getresponse()
    error = json.loads(response.read())["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["code"], error["message"]


def test_a_completion_has_its_message_and_usage(client):
    completion = client.chat.completions.create(**HELLO)
    type(completion).model_validate(completion.model_dump())
    (choice,), usage = completion.choices, completion.usage
    assert (choice.message.content, choice.finish_reason) == ("HELLO", "stop")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 2, 7)
    assert [model.id for model in client.models.list()] == ["policy"]


def test_tools_go_in_and_calls_come_out_unless_the_request_wants_none(client):
    (choice,) = client.chat.completions.create(**HELLO, tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].model_dump()) == ("tool_calls", CALL)
    (choice,) = client.chat.completions.create(**HELLO, tools=TOOLS, tool_choice="none").choices
    assert choice.message.tool_calls is None


def test_a_stream_adds_up_to_the_same_response(client):
    options = {"stream_options": {"include_usage": True}, **HELLO}
    *chunks, last = client.chat.completions.create(stream=True, **options)
    assert [c.choices[0].delta.content for c in chunks] == ["", "HE", "LLO", None]
    assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == ("stop", 7)
    with client.chat.completions.stream(tools=TOOLS, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == ("So:", '{"a": 1}')


@pytest.mark.parametrize("stream", [False, True])
def test_a_limit_is_openais_own_error(client, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="any", messages=[user("long")], stream=stream)
    assert raised.value.code == "context_length_exceeded"


def test_it_listens_on_loopback_only(endpoint):
    assert [host for host, _ in endpoint._runner.addresses] == ["127.0.0.1"]


@pytest.mark.parametrize("streams", [False, True])
def test_an_episodes_connection_is_not_kept_for_a_client_to_share(address, streams):
    assert send(address, HELLO | {"stream": streams}).getresponse().will_close


def test_only_an_episodes_own_key_opens_it_and_only_until_it_ends(endpoint, address):
    other = endpoint.admit(policy)
    for header in ("", "Bearer", "Bearer é", f"Bearer {other.api_key}", address.api_key):
        assert refusal(address, Authorization=header)[:2] == (401, "invalid_api_key")
    assert send(other).getresponse().status == 200
    assert refusal(address, **{"api-key": other.api_key})[:2] == (401, "invalid_api_key")
    by_header = send(other, Authorization="Bearer EMPTY", **{"api-key": other.api_key})
    assert by_header.getresponse().status == 200
    endpoint.dismiss(other)
    assert refusal(other) == (410, "ended", "The episode has ended.")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"{", "not JSON"),
        (b"\xff", "not JSON"),
        (b"[" * 100_000, "nested more than 200 levels"),
        (HELLO | {"extra": json.loads("[" * 200 + "]" * 200)}, "nested more than 200 levels"),
        (HELLO | {"tools": [{}] * 50_001}, "more than 100,000 JSON values"),
        ({"messages": [user("a")] * 10_001}, "at most 10,000"),
        (HELLO | {"stop": ["a"] * 257}, "a list of up to 256"),
        ([], "a JSON object"),
        ({}, "messages must be a list"),
        (HELLO | {"n": 2}, "n must be 1"),
        (HELLO | {"temperature": "hot"}, "temperature must be a number"),
        (HELLO | {"max_tokens": 0}, "max_tokens must be a whole number"),
        (HELLO | {"max_tokens": 1.0}, "max_tokens must be a whole number"),
        (HELLO | {"top_p": True}, "top_p must be a number"),
        (HELLO | {"top_p": float("nan")}, "top_p must be a number"),
        (HELLO | {"functions": [{"name": "add"}]}, "use tools"),
        (HELLO | {"stop": [""]}, "stop must be"),
        (HELLO | {"stop": "\ud800"}, "stop must be"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_request_is_refused_by_name(address, body, message):
    status, _, text = refusal(address, body)
    assert status == 400
    assert message in text


def test_empty_and_replaced_fields_are_no_mistake(address):
    fields = {"n": 1, "functions": [], "stop": "", "max_completion_tokens": 1, "max_tokens": 0}
    assert send(address, HELLO | fields).getresponse().status == 200


def test_brackets_and_commas_within_text_count_towards_no_limit(address):
    text = '\\"[{,' * 250_000 + "\\"
    assert send(address, {"messages": [user(text), user("[" * 300)]}).getresponse().status == 200


def test_other_errors_have_openais_shape_too(address):
    assert refusal(address, b" " * (REQUEST_BYTES + 1))[:2] == (413, "request_too_large")


@pytest.mark.parametrize(("path", "status"), [("/embeddings", 404), ("/models", 405)])
def test_an_unknown_route_says_which_exist(address, path, status):
    base = urllib.parse.urlsplit(address.base_url).path
    found, code, message = refusal(address, path=path)
    assert (found, code) == (status, "unknown_route")
    assert message.startswith(f"There is no route POST {base}{path}.")
    for route in ("chat/completions", "responses", "completions"):
        assert f"POST {base}/{route}," in message


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_brings_its_overrides_and_is_cancelled_when_its_client_leaves(endpoint, stream):
    asked = queue.SimpleQueue()
    overrides = {"max_completion_tokens": 3, "temperature": 0, "stop": "x", "stream": stream}
    connection = send(endpoint.admit(asked.put), HELLO | overrides)
    request = asked.get(timeout=60)
    assert request.overrides == SamplingOverrides(3, 0, None, ("x",))
    request.response.add_done_callback(asked.put)
    connection.close()
    assert asked.get(timeout=60).cancelled()


def test_2000_episodes_wait_at_once_whatever_the_soft_limit_on_files():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < hard < 5000:
        pytest.skip("The hard limit on open files is too low.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    asked = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        endpoint = stack.enter_context(contextlib.closing(Endpoint("policy")))
        sent = (send(endpoint.admit(asked.put), {"messages": [user(str(n))]}) for n in range(2000))
        connections = [stack.enter_context(contextlib.closing(connection)) for connection in sent]
        for request in [asked.get(timeout=60) for _ in connections]:
            policy(request)
        replies = [json.load(connection.getresponse()) for connection in connections]
    assert [int(reply["choices"][0]["message"]["content"]) for reply in replies] == [*range(2000)]


def test_a_port_in_use_is_an_input_error(address):
    with pytest.raises(InputError, match=r"Cannot listen on 127\.0\.0\.1"):
        Endpoint("policy", urllib.parse.urlsplit(address.base_url).port)
