"""Answer the endpoint's requests with a model that does not train."""

import contextlib
import itertools
import queue
from collections.abc import Callable
from dataclasses import dataclass, replace

from jaxrl.agents.episode import Address
from jaxrl.agents.history import ChatFormat, TokenHistory
from jaxrl.agents.requests import ChatRequest, Ended
from jaxrl.config.schema import Config
from jaxrl.distributed.mesh import batch_shards, platform
from jaxrl.distributed.processes import is_leader, on_leader, together
from jaxrl.errors import InputError, Interrupted, LimitReached
from jaxrl.run.inference import checked_setup, load_weights, showing_progress
from jaxrl.run.judges import chat_format
from jaxrl.run.setup import Setup
from jaxrl.run.signals import StopRequest
from jaxrl.run.snapshot import Snapshot
from jaxrl.run.state import check_hosts_agree
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import Output, Request, SamplingParams
from jaxrl.types import Turn

_IDLE_SECONDS = 0.25
_LOWEST_TEMPERATURE = 1e-5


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
            setup.check_kernels(progress.warn)
            sampler = _serving_sampler(setup)
            defaults = replace(setup.rollout_params, key=setup.eval_params.key)
            desk = _Desk(sampler, chat_format(setup, progress.warn), defaults)
            if is_leader():
                endpoint = stack.enter_context(contextlib.closing(Endpoint("policy", port)))
                stack.callback(desk.close)
                address = endpoint.admit_at_root(desk.asked.put, key)
        sampler.set_params(*load_weights(setup, snapshot, progress))
        progress.doing("serving")
        with (stop := StopRequest()).listening(), contextlib.suppress(Interrupted):
            if is_leader():
                announce(address)
            while True:
                stop.check()
                ended, requests = on_leader(desk.changes)
                for sample_index in ended:
                    sampler.cancel(sample_index)
                sampler.submit(requests)
                outputs = sampler.step()
                for output in outputs if is_leader() else ():
                    desk.take(output)


def _serving_sampler(setup: Setup) -> Sampler:
    slots = setup.config.rollout.slots_per_replica or (4 if platform(setup.mesh) == "cpu" else 64)
    return setup.sampler(setup.demand(slots * batch_shards(setup.mesh), 1, None), any_top_p=True)


@dataclass
class _Job:
    question: ChatRequest
    dialogue: TokenHistory
    turn: Turn
    characters_sent: int = 0


class _Desk:
    """The requests that wait, and those that are being answered."""

    def __init__(self, sampler: Sampler, chat: ChatFormat, defaults: SamplingParams) -> None:
        self.asked: queue.SimpleQueue[ChatRequest] = queue.SimpleQueue()
        self._chat = chat
        self._defaults = defaults
        self._at_once = sampler.sizes.slots * sampler.replicas
        self._jobs: dict[int, _Job] = {}
        self._counter = itertools.count()

    def changes(self) -> tuple[list[int], list[Request]]:
        """The jobs that are answered or abandoned, and the new ones. If idle, it waits a moment."""
        ended = [index for index, job in self._jobs.items() if job.question.reply.done()]
        for index in ended:
            del self._jobs[index]
        requests = []
        with contextlib.suppress(queue.Empty):
            while len(self._jobs) < self._at_once:
                question = self.asked.get(timeout=0 if self._jobs else _IDLE_SECONDS)
                try:
                    requests.append(self._admit(question))
                except (InputError, LimitReached) as error:
                    question.answer(error)
        return ended, requests

    def _admit(self, question: ChatRequest) -> Request:
        index = 1 + next(self._counter) % (2**31 - 1)
        dialogue = TokenHistory(self._chat)
        turn = dialogue.open_turn(question)
        self._jobs[index] = _Job(question, dialogue, turn)
        wishes = question.wishes
        defaults = self._defaults
        room = self._chat.context_tokens - len(turn.prompt_tokens)
        temperature = defaults.temperature if wishes.temperature is None else wishes.temperature
        top_p = defaults.top_p if wishes.top_p is None else wishes.top_p
        is_greedy = temperature < _LOWEST_TEMPERATURE or top_p == 0
        params = replace(
            defaults,
            max_new_tokens=min(room, wishes.max_tokens or defaults.max_new_tokens),
            temperature=0.0 if is_greedy else temperature,
            top_p=1.0 if is_greedy else top_p,
        )
        return Request(
            sample_index=index,
            prompt=turn.prompt_tokens,
            params=params,
            keeps_pages=True,
            streams=True,
        )

    def take(self, gain: Output) -> None:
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
