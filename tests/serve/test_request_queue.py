import pytest

from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.requests import make_request
from jaxrl.errors import LimitReached
from jaxrl.sampler.requests import rollout_params
from jaxrl.serve.request_queue import RequestQueue
from tests import helpers
from tests.tokenization.chats import CHATML, byte_tokenizer, user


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
