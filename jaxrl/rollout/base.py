"""What the collector and the loop ask of a rollout, and what a rollout asks of a scorer."""

import abc
import contextlib
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Protocol

import jax

from jaxrl.distributed.hosts import HostGroup
from jaxrl.models.network import Params
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import SamplingParams
from jaxrl.types import Draw, Group, Score, Submission, TokenCounts, WaitCause


class Scorer(Protocol):
    """Gives finished samples their rewards, in the background, while decoding goes on."""

    @property
    def needs_groups(self) -> bool:
        """Whether a reward compares the samples of a group, so that `submit` takes whole groups."""

    def submit(self, submissions: Sequence[Submission]) -> list[Future[dict[int, Score]]]:
        """Start to score. Each future holds some of the scores, by sample index."""

    def keeps_token(self, token: str) -> bool:
        """Whether this special token belongs in a submission's `tagged_text`."""

    def check_columns(self, setting: str, columns: Collection[str], source: str | None) -> None:
        """Refuse the data of a setting if it lacks a column that one of its rewards takes."""

    def set_progress(self, steps_done: int, last_step: int) -> None:
        """Note how far the run is, for the reward functions that ask."""

    def unreadable_answers(
        self, answers: Iterable[tuple[str, str | None]], source: str | None
    ) -> list[str]:
        """A line for each (place, answer) of the data that could never be scored."""


class Rollout(abc.ABC):
    """Makes the samples of groups, a round at a time. All hosts get all samples."""

    @abc.abstractmethod
    def set_params(self, params: Params, version: int) -> None:
        """Start a collection, in which this version of the policy samples."""

    @abc.abstractmethod
    def advance(self, groups: Sequence[Group], tokens: int) -> list[Group]:
        """One round: each unfinished sample gains `tokens` tokens, or ends and is scored.

        The samples of a group that stays unfinished may lag behind, until `catch_up`.
        """

    def catch_up(self, groups: Sequence[Group]) -> list[Group]:
        """After the last round, the unfinished groups with all the tokens of their rounds."""
        return list(groups)

    @abc.abstractmethod
    def release(self) -> TokenCounts:
        """End the collection, free its memory, and return the work that it did."""


class SampledRollout(Rollout):
    """A rollout whose tokens come from the sampler."""

    def __init__(
        self, *, sampler: Sampler, sampling: SamplingParams, group_size: int, hosts: HostGroup
    ) -> None:
        self._sampler = sampler
        self._sampling = sampling
        self.group_size = group_size
        self._hosts = hosts
        self._wait_seconds: dict[WaitCause, float] = defaultdict(float)

    def set_params(self, params: Params, version: int) -> None:
        self._sampler.set_params(params, version)
        self._wait_seconds.clear()

    def release(self) -> TokenCounts:
        counts = replace(self._sampler.counts, wait_seconds=dict(self._wait_seconds))
        self._sampler.release()
        return counts

    @abc.abstractmethod
    def complete(self, draws: Sequence[Draw]) -> list[Group]:
        """One finished group for each draw, in order, as an evaluation wants them.

        They have no routes, which would be many times larger than all else of a held-out set.
        """

    @contextlib.contextmanager
    def _waiting_for(self, cause: WaitCause) -> Iterator[None]:
        """Count the block as the sampler's idle time, and name it in a trace."""
        started = time.perf_counter()
        with jax.profiler.TraceAnnotation(f"waiting for {cause}"):
            yield
        self._wait_seconds[cause] += time.perf_counter() - started
