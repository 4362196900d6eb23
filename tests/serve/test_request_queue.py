import json

import numpy as np
import pytest

from jaxrl.agents.api.call import Site
from jaxrl.agents.api.completions import ChatCompletion
from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.requests import make_request
from jaxrl.errors import LimitReached
from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sequence import Output
from jaxrl.serve.request_queue import RequestQueue
from tests import helpers
from tests.tokenization.chats import CHATML, byte_tokenizer, user
from tests.tokenization.families import GLM


@pytest.fixture
def queue(tmp_path):
    chat = ChatFormat(byte_tokenizer(tmp_path, CHATML), {}, 100, pytest.fail)
    return RequestQueue(chat=chat, defaults=rollout_params(helpers.config()), at_once=4)


def test_a_huge_request_is_refused_without_the_samplers_thread(queue):
    request = make_request([user("a" * 2**21)], None)
    queue.put(request)
    assert isinstance(request.response.exception(timeout=0), LimitReached)


def test_the_sampler_gets_a_step_after_each_refused_request(queue):
    requests = [make_request([user(text)], None) for text in ("a", "a" * 200, "a" * 200)]
    for request in requests:
        queue.put(request)
    _, admitted = queue.changes()
    assert len(admitted) == 1
    assert [request.response.done() for request in requests] == [False, True, False]


def test_a_streamed_call_comes_as_a_call_with_its_types_and_never_as_text(tmp_path):
    tokenizer = GLM.tokenizer(tmp_path)
    chat = ChatFormat(tokenizer, {}, 999, pytest.fail)
    queue = RequestQueue(chat=chat, defaults=rollout_params(helpers.config()), at_once=1)
    tool = {"name": "find", "parameters": {"properties": {"code": {"type": "string"}}}}
    body = {"messages": [user("a")], "tools": [{"function": tool}], "stream": True}
    site = Site(submit=queue.put, model="policy", is_episode=False)
    completion = ChatCompletion(json.dumps(body).encode(), site)
    completion.request.on_text = pytest.fail
    queue.put(completion.request)
    _, (request,) = queue.changes()
    for token in tokenizer.encode([GLM.reply.replace("@", "12")])[0]:
        reason = "stop" if token in tokenizer.stop_ids else None
        output = Output(
            sample_index=request.sample_index,
            tokens=np.array([token]),
            fields={"sampled_logprobs": np.zeros(1)},
            stop_reason=reason,
        )
        queue.take(output)
    chunks = completion.last_events(completion.request.response.result(timeout=0))
    text, call, end = (chunk["choices"][0] for chunk in chunks)
    assert text["delta"] == {"content": "<think>hm</think>"}
    assert call["delta"]["tool_calls"][0]["function"]["arguments"] == '{"code": "12", "n": 3}'
    assert end["finish_reason"] == "tool_calls"
