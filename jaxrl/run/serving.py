"""Answer the endpoint's requests with a model that does not train."""

import contextlib
import itertools
import queue
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jaxrl.agents.dialogue import ChatFormat, Dialogue
from jaxrl.agents.episode import Address
from jaxrl.agents.questions import Ended, Question
from jaxrl.config.schema import Config, RolloutConfig
from jaxrl.errors import InputError, Interrupted, LimitReached
from jaxrl.parallel.gather import gather_by_index
from jaxrl.parallel.processes import is_leader, on_leader, together
from jaxrl.records import Response, Turn
from jaxrl.run.inference import checked_setup, load_weights, showing_progress
from jaxrl.run.judges import chat_format
from jaxrl.run.signals import StopRequest
from jaxrl.run.snapshot import Snapshot
from jaxrl.run.state import check_hosts_agree
from jaxrl.sampling.sampler import Decoding, Sampler
from jaxrl.sampling.scheduler import Request
from jaxrl.sampling.turns import turn_request

_ROUND_TOKENS = 8
"""Between rounds new requests join, and streams get their text."""
_IDLE_SECONDS = 0.25


def serve(
    config: Config,
    snapshot: Snapshot | None,
    port: int,
    key: str | None,
    announce: Callable[[Address], None],
) -> None:
    """Until a signal comes. Only the first host listens, and all sample."""
    from jaxrl.agents.endpoint import Endpoint

    with showing_progress() as progress, contextlib.ExitStack() as stack:
        with together():
            setup = checked_setup(config, snapshot)
            check_hosts_agree(config, setup.model_identity(), None, {})
            sampler = setup.serving_sampler()
            desk = _Desk(sampler, chat_format(setup, progress.warn), setup.config.rollout)
            if is_leader():
                endpoint = stack.enter_context(contextlib.closing(Endpoint("policy", port)))
                stack.callback(desk.close)
                address = endpoint.admit_at_root(desk.asked.put, key)
        decoding = Decoding(sampler, *load_weights(setup, snapshot, progress))
        warm_up = Request([0], [0], {0: np.zeros(1, np.int32)})  # compiles every program
        list(decoding.round([warm_up], 1))
        progress.doing("serving")
        with (stop := StopRequest()).listening(), contextlib.suppress(Interrupted):
            if is_leader():
                announce(address)
            while True:
                stop.check()
                requests = on_leader(desk.requests)
                gains = [gain for new in decoding.round(requests, _ROUND_TOKENS) for gain in new]
                table = gather_by_index(gains, (request.sample_indices[0] for request in requests))
                for gain in table.values() if is_leader() else ():
                    desk.take(gain)


@dataclass
class _Job:
    question: Question
    dialogue: Dialogue
    turn: Turn
    characters_sent: int = 0


class _Desk:
    """The requests that wait, and those that are being answered."""

    def __init__(self, sampler: Sampler, chat: ChatFormat, defaults: RolloutConfig) -> None:
        self.asked: queue.SimpleQueue[Question] = queue.SimpleQueue()
        self._sizes, self._chat, self._defaults = sampler.sizes, chat, defaults
        self._at_once = sampler.sizes.slots * sampler.programs.mesh.shape["replica"]
        self._jobs: dict[int, _Job] = {}
        self._counter = itertools.count()

    def requests(self) -> list[Request]:
        """Waits a moment if there are none."""
        self._jobs = {i: job for i, job in self._jobs.items() if not job.question.reply.done()}
        with contextlib.suppress(queue.Empty):
            while len(self._jobs) < self._at_once:
                self._admit(self.asked.get(timeout=0 if self._jobs else _IDLE_SECONDS))
        return list(itertools.starmap(self._request, self._jobs.items()))

    def _admit(self, question: Question) -> None:
        dialogue, index = Dialogue(self._chat), 1 + next(self._counter) % (2**31 - 1)
        try:
            self._jobs[index] = _Job(question, dialogue, dialogue.open_turn(question))
        except (InputError, LimitReached) as error:
            question.answer(error)

    def _request(self, index: int, job: _Job) -> Request:
        wishes, defaults = job.question.wishes, self._defaults
        room = self._chat.context_tokens - len(job.turn.prompt_tokens)
        most = min(room, wishes.max_tokens or defaults.max_new_tokens)
        request = turn_request({index: [job.turn]}, self._sizes, lambda _: most)
        assert request is not None
        temperature = defaults.temperature if wishes.temperature is None else wishes.temperature
        top_p = (defaults.top_p or 1) if wishes.top_p is None else wishes.top_p
        call = request.calls[index]._replace(settings=(temperature, top_p))
        return replace(request, calls={index: call})

    def take(self, gain: Response) -> None:
        job = self._jobs[gain.sample_index]
        question, completion = job.question, self._chat.tokenizer.completion
        tokens, stops = job.turn.tokens + gain.tokens.tolist(), question.wishes.stop
        text, reason = completion(tokens), gain.stop_reason
        if found := [text.index(stop) for stop in stops if stop in text]:
            ends = range(len(job.turn.tokens) + 1, len(tokens) + 1)
            end = next(n for n in ends if any(s in completion(tokens[:n]) for s in stops))
            text, tokens, reason = text[: min(found)], tokens[:end], "stop"
        job.turn = replace(job.turn, tokens=tokens, stop_reason=reason, completion=text)
        if reason:
            question.answer(job.dialogue.close_turn(question, job.turn, gain.sample_index % 10**4))
        elif question.on_text and not (question.tools or self._chat.arguments.get("tools")):
            # What may yet become a stop string, or a whole character, is held back.
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
            safe = text[: max(0, len(text) + 1 - max(map(len, stops), default=1))]
            if piece := safe[job.characters_sent :]:
                job.characters_sent += len(piece)
                question.on_text(piece)

    def close(self) -> None:
        questions = [job.question for job in self._jobs.values()]
        for question in questions + [self.asked.get() for _ in range(self.asked.qsize())]:
            question.answer(Ended("The server has stopped."))
