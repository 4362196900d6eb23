"""The sampler: it turns prompts into responses, by continuous batching over a paged KV cache.

Each `step` asks the scheduler which sequences to advance, runs them on the devices for a few tokens
(a dispatch), and hands the tokens back to the scheduler. Sequences that begin alike share the
cache's pages, so a group's prompt is computed once.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jaxrl.config.keywords import parse_keywords
from jaxrl.distributed.program import Program
from jaxrl.errors import InputError, RunError
from jaxrl.models.model import Model, refuse_path
from jaxrl.models.network import Params
from jaxrl.sampler.batches import Dispatch, lay_out, without_padding
from jaxrl.sampler.build import build_runner, default_demand
from jaxrl.sampler.mask_reader import check_host_memory
from jaxrl.sampler.requests import group_requests
from jaxrl.sampler.runner import DeviceState, Results
from jaxrl.sampler.schedule import Decoded, Schedule
from jaxrl.sampler.scheduler import Scheduler
from jaxrl.sampler.sequence import Completion, Output, Request
from jaxrl.sampler.sizes import Demand
from jaxrl.sampler.stop_strings import StopStrings
from jaxrl.sampling_masks import MASKS_FIELD
from jaxrl.types import TokenCounts

SAMPLER_SETTINGS = (
    "rollout.max_context_tokens",
    "rollout.slots_per_replica",
    "rollout.cache_tokens_per_replica",
    "rollout.stop_strings",
)


@dataclass
class _Session:
    """The cache and the sequences in it. It ends before the parameters change."""

    scheduler: Scheduler
    state: DeviceState
    prepared: tuple[list[Schedule], Dispatch] | None = None
    launched: deque[tuple[list[Schedule], Dispatch, Results]] = field(default_factory=deque)
    mask_bytes: int = 0


class Sampler:
    """Samples responses from a model, on all its devices.

    The keywords are the settings in `SAMPLER_SETTINGS`. Every host must make the same calls, and
    gets the same results. `sample` is the simple way in. The built-in loop uses `generate`, which
    can also stream a response, or pause it for a later step. That loop knows how many sequences of
    what length it will ask for, and gives that as `demand`, by which the cache is sized.
    """

    def __init__(self, model: Model, *, demand: Demand | None = None, **settings: Any) -> None:
        refuse_path("Sampler", model)
        self._model = model
        self._settings = parse_keywords("Sampler", settings, SAMPLER_SETTINGS).rollout
        self._demand = demand or default_demand(
            model, self._settings.max_context_tokens, self._settings.slots_per_replica
        )
        self._stop_strings = StopStrings(self._settings.stop_strings, model.vocabulary.decode)
        self.runner = build_runner(model, self._demand, self._settings)
        self.sizes = self.runner.sizes
        self.replicas = self.runner.mesh.shape["replica"]
        self._params: Params | None = None
        self._version = 0
        self._open_session: _Session | None = None

    def set_params(self, params: Params, version: int = 0) -> None:
        """Sample with these parameters from now on. Each token is marked with their `version`.

        The sampler casts them to the compute type, and starts with no request and an empty cache.
        So it keeps nothing of older parameters, and a run is the same after a restart.
        """
        placed = self._model.place(params)
        self.release()
        self._params = self.runner.cast(placed)
        self._version = version

    def release(self) -> None:
        """Free the cache and the sampler's copy of the parameters, so that an update has room."""
        self._open_session = None
        self._params = None

    def sample(
        self, prompts: Sequence[Sequence[int]], n: int = 1, **options: Any
    ) -> list[list[Completion]]:
        """Sample `n` responses to each prompt, and then free the cache.

        The options are `max_new_tokens`, `temperature`, `top_p`, `top_k`, `keep_sampling_mask`,
        `seed` and `first_index`. The samples are numbered in order from `first_index`, and a
        sample's random numbers depend only on the seed and its number. So give each call its own
        seed, or its own numbers.
        """
        requests = group_requests(self._model, prompts, n, self._demand.longest_tokens, **options)
        try:
            outputs = {new.sample_index: new for step in self.generate(requests) for new in step}
        finally:
            self._open_session = None
        completions = [self._completion(outputs[request.sample_index]) for request in requests]
        return [completions[start : start + n] for start in range(0, len(completions), n)]

    def generate(self, requests: Iterable[Request]) -> Iterator[list[Output]]:
        """Yield the outputs of each dispatch, until all requests have ended.

        The caller may `submit` further requests in between.
        """
        self.submit(requests)
        while self.has_work:
            yield self.step()

    def submit(self, requests: Iterable[Request]) -> None:
        requests = list(requests)
        truncation = self.runner.truncation.covering(request.params for request in requests)
        if truncation != self.runner.truncation:  # Top-p and top-k are compiled only on demand.
            self.runner = build_runner(self._model, self._demand, self._settings, truncation)
        self._session.scheduler.submit(requests)

    def cancel(self, sample_index: int) -> None:
        self._session.scheduler.cancel(sample_index)

    def forget(self, group: int) -> None:
        """Say that a group's episodes have ended, so that others can have their room."""
        self._session.scheduler.forget(group)

    def step(self) -> list[Output]:
        """Launch the next dispatch, and return the outputs of the oldest.

        On accelerators (`lookahead`) one dispatch stays running while the host handles the one
        before and prepares the one after, so the devices never wait for the host.
        """
        session = self._session
        assert self._params is not None
        prepared = session.prepared or self._prepare()
        if prepared:
            schedules, dispatch = prepared
            session.state, results = self.runner.launch(self._params, session.state, dispatch)
            session.launched.append((schedules, dispatch, results))
        left_running = 1 if self.sizes.lookahead and prepared else 0
        outputs = []
        if len(session.launched) > left_running:
            outputs = self._finish(*session.launched.popleft())
        session.prepared = self._prepare() if self.sizes.lookahead else None
        return outputs

    def programs(self) -> dict[str, Program]:
        """Every program that the sampler may run, by name."""
        return self.runner.programs()

    @property
    def counts(self) -> TokenCounts:
        """The work done since `set_params`."""
        return self._open_session.scheduler.counts if self._open_session else TokenCounts()

    @property
    def has_work(self) -> bool:
        session = self._session
        return session.scheduler.has_work or bool(session.prepared or session.launched)

    @property
    def _session(self) -> _Session:
        """The open session. The first request after `set_params` allocates its cache."""
        if self._params is None:
            raise InputError("The sampler has no parameters; call set_params first.")
        if self._open_session is None:
            self.runner.compile()  # A GPU's compiler needs memory that the cache will take.
            self._model.make_room()
            scheduler = Scheduler(self.sizes, self.replicas, self._stop_strings)
            self._open_session = _Session(scheduler=scheduler, state=self.runner.new_state())
        return self._open_session

    def _prepare(self) -> tuple[list[Schedule], Dispatch] | None:
        with TraceAnnotation("schedule"):
            schedules = self._session.scheduler.schedule()
            return None if schedules is None else (schedules, lay_out(schedules, self.sizes))

    def _finish(
        self, schedules: list[Schedule], dispatch: Dispatch, results: Results
    ) -> list[Output]:
        """Wait for a dispatch, and give its tokens to the scheduler."""
        with TraceAnnotation("decode"):
            extended, sampled = jax.device_get((results.extended, results.sampled))
        by_replica = jax.tree.map(lambda x: x.reshape(self.replicas, -1, *x.shape[1:]), sampled)
        by_replica.fields["policy_versions"] = np.full_like(by_replica.tokens, self._version)
        decoded = Decoded(**by_replica._asdict())
        is_sampled = np.arange(decoded.tokens.shape[-1]) < decoded.counts[..., None]
        if not np.isfinite(decoded.fields["sampled_logprobs"][is_sampled]).all():
            raise RunError(
                f"The model's output is not finite after {self._version} update(s). "
                "Check its weights, or lower optimizer.learning_rate."
            )
        if results.masks:
            masks = results.masks.collect()
            decoded = decoded._replace(masks=masks)
            self._session.mask_bytes += sum(of_replica.entries.nbytes for of_replica in masks)
            check_host_memory(self._session.mask_bytes)
        if self.sizes.routes and extended:
            routes = without_padding(dispatch.extends, extended, self.replicas)
            self._session.scheduler.record_routes(schedules, routes)
        return self._session.scheduler.update(schedules, decoded)

    def _completion(self, output: Output) -> Completion:
        assert output.stop_reason is not None
        tokens = output.tokens.tolist()
        return Completion(
            tokens=tokens,
            logprobs=output.fields["sampled_logprobs"],
            text=self._model.tokenizer.completion(tokens),
            stop_reason=output.stop_reason,
            routes=output.routes,
            sampling_masks=output.fields.get(MASKS_FIELD),
        )
