"""`jaxrl serve`, in a process of its own."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests import helpers
from tests.run.test_episodes import options_for
from tests.tokenization.chats import user

pytestmark = pytest.mark.usefixtures("shared_programs")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = options_for(tmp_path_factory.mktemp("model")) | {"optimizer__learning_rate": 0.02}
    return helpers.train(tmp_path_factory.mktemp("run"), **options), options


@pytest.fixture(scope="module")
def client(run):
    process = helpers.start("serve", f"--workdir={run[0].path}", "--port=0")
    try:
        with openai.OpenAI(**json.loads(process.stdout.readline()), max_retries=0) as client:
            yield client
    finally:
        process.terminate()
        assert "Traceback" not in helpers.finish(process)[1]


@pytest.fixture(scope="module")
def ask(client):
    create = client.chat.completions.create
    return lambda text, **wishes: create(model="any", messages=[user(text)], **wishes)


def content(completion):
    return completion.choices[0].message.content


@pytest.fixture(scope="module")
def long_reply(ask):
    """A prompt, and its greedy reply of several rounds."""
    replies = ((str(n), ask(str(n), temperature=0, max_tokens=20)) for n in range(100))
    return next((text, r) for text, r in replies if r.usage.completion_tokens == 20)


def test_greedy_replies_are_the_checkpoints(run, ask, long_reply):
    model = helpers.model(helpers.config(**run[1]))
    text, reply = long_reply
    (prompt,) = model.tokenizer.encode([f"{text}="])
    (tokens,) = model.tokenizer.encode([content(reply)])
    logprobs = helpers.plain_logprobs(model.spec, run[0].arrays(), prompt + tokens)
    assert np.argmax(logprobs, -1)[len(prompt) - 1 : -1].tolist() == tokens
    assert (reply.usage.prompt_tokens, reply.choices[0].finish_reason) == (len(prompt), "length")


def test_more_requests_than_slots_each_get_their_own_settings(ask, long_reply):
    text, reply = long_reply
    wishes = [{"temperature": 0}, {"temperature": 2}, {"top_p": 1e-6}] * 6
    with ThreadPoolExecutor(len(wishes)) as pool:
        replies = list(pool.map(lambda w: content(ask(text, max_tokens=20, **w)), wishes))
    assert {*replies[::3], *replies[2::3]} == {content(reply)}
    assert len(set(replies[1::3])) > 3
    assert ask(text, temperature=0).usage.completion_tokens == 8


def test_a_stream_comes_in_pieces_and_a_stop_string_is_left_out(ask, long_reply):
    text, whole = long_reply[0], content(long_reply[1])
    for stop in ("never", whole[7:9], whole[-3:]):
        chunks = ask(text, temperature=0, max_tokens=20, stream=True, stop=stop)
        pieces = [piece for chunk in chunks if (piece := chunk.choices[0].delta.content)]
        assert "".join(pieces) == whole.partition(stop)[0]
        assert len(pieces) > 1 or stop in whole


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_every_route_gives_the_same_reply_with_the_checkpoints_logprobs(run, client, long_reply):
    text, whole = long_reply[0], content(long_reply[1])
    greedy = {"model": "any", "temperature": 0, "extra_body": {"return_token_ids": True}}
    with client.responses.stream(input=text, max_output_tokens=20, **greedy) as stream:
        *_, last = stream
    response = last.response
    assert (response.output_text, response.status) == (whole, "incomplete")
    prompt, tokens = response.prompt_token_ids, response.token_ids
    (choice,) = client.completions.create(
        prompt=prompt, logprobs=0, max_tokens=20, **greedy
    ).choices
    assert (choice.text, choice.token_ids) == (whole, tokens)
    spec = helpers.model(helpers.config(**run[1])).spec
    logprobs = helpers.plain_logprobs(spec, run[0].arrays(), prompt + tokens)
    expected = np.max(logprobs, -1)[len(prompt) - 1 : -1]
    np.testing.assert_allclose(choice.logprobs.token_logprobs, expected, atol=1e-4)


def test_a_prompt_beyond_the_context_is_refused_and_a_reply_ends_there(ask):
    with pytest.raises(openai.BadRequestError, match="max_context_tokens=96"):
        ask("1" * 95)
    assert ask("1" * 94, max_tokens=50).usage.total_tokens == 96
