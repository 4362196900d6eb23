"""An endpoint in front of a policy that says what a test tells it to."""

import contextlib
from dataclasses import replace

import numpy as np
import openai

from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.endpoint import Endpoint
from jaxrl.agents.history import TokenHistory
from jaxrl.agents.requests import SamplingOverrides
from jaxrl.errors import InputError, LimitReached
from jaxrl.sampler.sequence import Output, SamplingParams
from jaxrl.serve.request_queue import RequestQueue

MAX_NEW_TOKENS = 200


class Policy:
    """Says the next of `replies`, a text or a list of texts that are each encoded on their own.

    Its nth token has the log-probability -n.
    """

    def __init__(self, tokenizer, is_episode):
        self.tokenizer = tokenizer
        self.replies = []
        self.turns = []
        self.warnings = []
        fixed = SamplingOverrides(MAX_NEW_TOKENS, 1.0, 1.0) if is_episode else None
        chat = ChatFormat(tokenizer, {}, 2000, self.warnings.append, fixed_sampling=fixed)
        self._history = TokenHistory(chat)
        defaults = SamplingParams(key=(0, 0), max_new_tokens=MAX_NEW_TOKENS)
        self._queue = RequestQueue(chat=chat, defaults=defaults, at_once=1)

    def answer_in_episode(self, request):
        try:
            turn = self._history.open_turn(request)
        except (InputError, LimitReached) as error:
            return request.answer(error)
        limit = min(request.overrides.max_tokens or MAX_NEW_TOKENS, MAX_NEW_TOKENS)
        tokens, reason = self._sample(limit, turn.stop_strings)
        text = self.tokenizer.completion(tokens)
        self.turns.append(replace(turn, tokens=tokens, stop_reason=reason, completion=text))
        logprobs = [-float(n) for n in range(len(tokens))]
        request.answer(self._history.close_turn(request, self.turns[-1], len(self.turns), logprobs))

    def answer_token_by_token(self, request):
        self._queue.put(request)
        for asked in self._queue.changes()[1]:
            tokens, reason = self._sample(asked.params.max_new_tokens, asked.params.stop_strings)
            for n, token in enumerate(tokens):
                output = Output(
                    sample_index=asked.sample_index,
                    tokens=np.array([token]),
                    fields={"sampled_logprobs": np.array([-float(n)])},
                    stop_reason=reason if n + 1 == len(tokens) else None,
                )
                self._queue.take(output)

    def _sample(self, limit, stops):
        reply = self.replies.pop(0)
        pieces = self.tokenizer.encode([reply] if isinstance(reply, str) else reply)
        tokens = []
        for token in (token for piece in pieces for token in piece):
            tokens.append(token)
            text = self.tokenizer.decode(tokens)
            if token in self.tokenizer.stop_ids or any(stop in text for stop in stops):
                return tokens, "stop"
            if len(tokens) == limit:
                return tokens, "length"
        raise AssertionError("The reply does not end.")


@contextlib.contextmanager
def connected(tokenizer, *replies, is_episode=True):
    """The official client, which checks each answer against its own types, and the policy."""
    policy = Policy(tokenizer, is_episode)
    policy.replies += replies
    with contextlib.closing(Endpoint("policy")) as endpoint:
        if is_episode:
            address = endpoint.admit(policy.answer_in_episode)
        else:
            address = endpoint.admit_at_root(policy.answer_token_by_token, None)
        strict = {"max_retries": 0, "_strict_response_validation": True}
        with openai.OpenAI(**address._asdict(), **strict) as client:
            yield client, policy
