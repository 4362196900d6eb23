"""The chat requests that wait for the sampler, and those that it is answering."""

import contextlib
import itertools
import queue
from dataclasses import dataclass, field, replace

from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.history import TokenHistory
from jaxrl.agents.requests import ChatRequest, Ended, Piece
from jaxrl.errors import InputError, LimitReached
from jaxrl.sampler.sequence import Output, Request, SamplingParams
from jaxrl.tokenization.limits import is_oversized
from jaxrl.types import Turn

_IDLE_SECONDS = 0.25
_LOWEST_TEMPERATURE = 1e-5


@dataclass(kw_only=True)
class _Job:
    """A chat request that is being answered."""

    request: ChatRequest
    history: TokenHistory
    turn: Turn
    logprobs: list[float] = field(default_factory=list)
    characters_sent: int = 0


class RequestQueue:
    """Turns chat requests into the sampler's requests, and the sampler's outputs into responses."""

    def __init__(self, *, chat: ChatFormat, defaults: SamplingParams, at_once: int) -> None:
        self._chat = chat
        self._defaults = defaults
        self._at_once = at_once
        self._waiting: queue.SimpleQueue[ChatRequest] = queue.SimpleQueue()
        self._jobs: dict[int, _Job] = {}
        self._counter = itertools.count()

    def put(self, request: ChatRequest) -> None:
        """Any thread may call this. A huge request is refused here, and not by the sampler's."""
        limit = self._chat.context_tokens
        prompt = request.prompt if isinstance(request.prompt, str) else request.messages
        if is_oversized(prompt, limit):
            message = f"The request is far too large for rollout.max_context_tokens={limit}."
            request.answer(LimitReached(message))
        else:
            self._waiting.put(request)

    def changes(self) -> tuple[list[int], list[Request]]:
        """The jobs that are answered or abandoned, and the new ones. If idle, it waits a moment."""
        ended = [index for index, job in self._jobs.items() if job.request.response.done()]
        for index in ended:
            del self._jobs[index]
        admitted = []
        with contextlib.suppress(queue.Empty):
            while len(self._jobs) < self._at_once:
                request = self._waiting.get(timeout=0 if self._jobs else _IDLE_SECONDS)
                try:
                    admitted.append(self._admit(request))
                except (InputError, LimitReached) as error:
                    request.answer(error)
                    break  # Otherwise a stream of refused requests would hold up the other clients.
        return ended, admitted

    def take(self, output: Output) -> None:
        """Add an output to its job, and answer the request or stream what is new."""
        job = self._jobs[output.sample_index]
        request = job.request
        tokens = job.turn.tokens + output.tokens.tolist()
        text = self._chat.tokenizer.completion(tokens)
        job.turn = replace(job.turn, tokens=tokens, stop_reason=output.stop_reason, completion=text)
        job.logprobs += output.fields["sampled_logprobs"].tolist()
        if job.turn.stop_reason:
            call_index = output.sample_index % 10**4
            request.answer(job.history.close_turn(request, job.turn, call_index, job.logprobs))
        elif request.on_text and not job.history.tools(request):
            # What may yet become a stop string, or a whole character, is held back.
            text = job.history.text(request, job.turn).rstrip("\N{REPLACEMENT CHARACTER}")
            held_back = max(map(len, request.overrides.stop), default=1) - 1
            piece = text[job.characters_sent : max(0, len(text) - held_back)]
            if piece:
                job.characters_sent += len(piece)
                request.on_text(
                    Piece(piece, job.turn.prompt_tokens, job.history.thinking_of_prompt)
                )

    def close(self) -> None:
        requests = [job.request for job in self._jobs.values()]
        requests += [self._waiting.get() for _ in range(self._waiting.qsize())]
        for request in requests:
            request.answer(Ended("The server has stopped."))

    def _admit(self, request: ChatRequest) -> Request:
        index = 1 + next(self._counter) % (2**31 - 1)
        history = TokenHistory(self._chat)
        turn = history.open_turn(request)
        self._jobs[index] = _Job(request=request, history=history, turn=turn)
        asked = request.overrides
        defaults = self._defaults
        room = self._chat.context_tokens - len(turn.prompt_tokens)
        temperature = defaults.temperature if asked.temperature is None else asked.temperature
        top_p = defaults.top_p if asked.top_p is None else asked.top_p
        is_greedy = temperature < _LOWEST_TEMPERATURE or top_p == 0
        params = replace(
            defaults,
            max_new_tokens=min(room, asked.max_tokens or defaults.max_new_tokens),
            temperature=0.0 if is_greedy else temperature,
            top_p=1.0 if is_greedy else top_p,
            stop_strings=turn.stop_strings,
        )
        return Request(
            sample_index=index,
            prompt=turn.prompt_tokens,
            params=params,
            keeps_pages=True,
            streams=True,
        )
