"""The sampler: the host's loop between the scheduler and the devices."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jaxrl.errors import RunError
from jaxrl.models.network import Params
from jaxrl.sampler.batches import Dispatch, lay_out
from jaxrl.sampler.runner import DeviceState, ModelRunner, Program, Sampled
from jaxrl.sampler.scheduler import Decoded, Schedule, Scheduler
from jaxrl.sampler.sequence import Output, Request
from jaxrl.sampler.stop_strings import StopStrings
from jaxrl.types import SamplerCounts


@dataclass
class _Session:
    """All that belongs to one version of the weights, so that no page can outlive them."""

    weights: Params
    version: int
    scheduler: Scheduler
    state: DeviceState
    prepared: tuple[list[Schedule], Dispatch] | None = None
    launched: deque[tuple[list[Schedule], Sampled]] = field(default_factory=deque)


class Sampler:
    """Samples replies to requests, on all replicas of a mesh.

    Every host must make the same calls, and gets the same outputs.
    """

    def __init__(self, runner: ModelRunner, stop_strings: StopStrings | None = None) -> None:
        self.runner = runner
        self.sizes = runner.sizes
        self.replicas = runner.mesh.shape["replica"]
        self._stop_strings = stop_strings
        self._current: _Session | None = None

    def set_params(self, weights: Params, version: int) -> None:
        """Sample with these weights from now on. The cache starts empty, and requests are dropped.

        A page that was left over would make a run differ from one that had been resumed here.
        """
        self.release()
        self.runner.compile()
        # Moving the weights takes as much memory again, so it ends before the pool exists.
        weights = self.runner.cast(weights)
        scheduler = Scheduler(self.sizes, self.replicas, self._stop_strings)
        self._current = _Session(weights, version, scheduler, self.runner.new_state())

    def release(self) -> None:
        """Free the memory of the cache and of the sampler's weights."""
        self._current = None

    @contextlib.contextmanager
    def using(self, weights: Params, version: int) -> Iterator[None]:
        """Sample with these weights for the length of a `with` block, and then release."""
        self.set_params(weights, version)
        try:
            yield
        finally:
            self.release()

    def programs(self) -> dict[str, Program]:
        return self.runner.programs()

    @property
    def counts(self) -> SamplerCounts:
        """The work done since `set_params`."""
        return self._session.scheduler.counts

    @property
    def has_work(self) -> bool:
        session = self._session
        return session.scheduler.has_work or bool(session.prepared or session.launched)

    def generate(self, requests: Iterable[Request]) -> Iterator[list[Output]]:
        """Yield the outputs of each dispatch, until all requests have ended.

        The caller may `submit` further requests in between.
        """
        self.submit(requests)
        while self.has_work:
            yield self.step()

    def submit(self, requests: Iterable[Request]) -> None:
        requests = list(requests)
        allowed = self.runner.truncation
        for params in {request.params for request in requests}:
            if params.top_k > allowed.max_top_k or (params.top_p < 1 and not allowed.top_p):
                raise ValueError(f"The sampler was compiled for {allowed}, not for {params}.")
        self._session.scheduler.submit(requests)

    def cancel(self, sample_index: int) -> None:
        self._session.scheduler.cancel(sample_index)

    def step(self) -> list[Output]:
        """Launch a dispatch, and return the outputs of one.

        With lookahead those are the outputs of the dispatch before. The next one is then prepared
        at once, so all of the host's work, and the caller's, is done while the devices are busy.
        """
        session = self._session
        prepared = session.prepared or self._prepare()
        if prepared:
            schedules, dispatch = prepared
            session.state, sampled = self.runner.launch(session.weights, session.state, dispatch)
            session.launched.append((schedules, sampled))
        outputs = []
        if len(session.launched) > (1 if self.sizes.lookahead and prepared else 0):
            outputs = self._finish(*session.launched.popleft())
        session.prepared = self._prepare() if self.sizes.lookahead else None
        return outputs

    @property
    def _session(self) -> _Session:
        if self._current is None:
            raise RuntimeError("The sampler has no weights; call set_params first.")
        return self._current

    def _prepare(self) -> tuple[list[Schedule], Dispatch] | None:
        with TraceAnnotation("schedule"):
            schedules = self._session.scheduler.schedule()
            return None if schedules is None else (schedules, lay_out(schedules, self.sizes))

    def _finish(self, schedules: list[Schedule], sampled: Sampled) -> list[Output]:
        session = self._session
        with TraceAnnotation("decode"):
            tokens, counts, stopped, fields = jax.tree.map(
                lambda array: array.reshape(self.replicas, -1, *array.shape[1:]),
                jax.device_get(sampled),
            )
        is_sampled = np.arange(tokens.shape[-1]) < counts[..., None]
        if not np.isfinite(fields["logprobs"][is_sampled]).all():
            raise RunError(
                f"The model's output is not finite after {session.version} update(s). "
                "Check its weights, or lower optimizer.learning_rate."
            )
        fields["policy_versions"] = np.full_like(tokens, session.version)
        return session.scheduler.update(schedules, Decoded(tokens, counts, stopped, fields))
