"""The records that travel through a step. Values stay with their sample's index."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy import ndarray

Messages = list[dict[str, Any]]
StopReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Sample:
    """What a reward function sees. Each field has a default, so that tests can build one."""

    prompt: str | Messages = ""
    """The prompt as it stands in the row."""
    completion: str = ""
    """The response as text, without the stop token."""
    answer: str | None = None
    """The row's answer as text, or None if it has none."""
    row: dict[str, Any] = field(default_factory=dict)
    """This call's own copy of the input row."""
    tokens: list[int] = field(default_factory=list)
    """The response's ids; a sampled stop token is the last."""
    stop_reason: StopReason = "stop"
    sample_index: int = 0


@dataclass(frozen=True)
class Turn:
    """One of the assistant's messages, and all that the model reads before it."""

    prompt_tokens: list[int]
    tokens: list[int]
    stop_reason: StopReason | None = "stop"
    """None while an episode waits for it."""
    observation: str = ""
    """In an episode, the prompt's text from where it leaves the earlier turns."""
    completion: str = ""

    @property
    def sequence(self) -> list[int]:
        return self.prompt_tokens + self.tokens

    def continues(self, before: Turn) -> bool:
        read = before.sequence
        return self.prompt_tokens[: len(read)] == read


def shared_length(a: list[int], b: list[int]) -> int:
    """Of the longest start that both have."""
    if a[: (length := min(len(a), len(b)))] == b[:length]:
        return length
    return next(at for at in range(length) if a[at] != b[at])


@dataclass(frozen=True)
class Prompt:
    """A row of data, tokenized."""

    content: str | Messages
    answer: str | None
    row: dict[str, Any]
    tokens: list[int]
    turns: tuple[Turn, ...] = ()
    """What supervised training imitates. The first follows `tokens`."""


@dataclass(frozen=True)
class Draw:
    """One prompt taken from the stream. `index` counts draws across epochs."""

    index: int
    epoch: int
    row_index: int
    prompt: Prompt

    def sample_indices(self, group_size: int) -> range:
        return range(self.index * group_size, (self.index + 1) * group_size)


@dataclass(frozen=True)
class Score:
    """A finite reward with each function's part in it, or the reason why there is none."""

    reward: float | None
    parts: tuple[float, ...] = ()
    failure: str | None = None

    @property
    def correct(self) -> bool:
        return self.reward is not None and self.parts[0] >= 1


NOT_YET_SCORED = Score(None)


def as_reward(value: Any) -> float:
    """What a user's function returned; NaN if that is no number."""
    try:
        return math.nan if value is None or isinstance(value, str | bytes) else float(value)
    except Exception:  # a conversion is the user's own code too
        return math.nan


@dataclass(frozen=True)
class Trajectory:
    """Everything that is known of one sample. The arrays have one entry per token."""

    sample_index: int
    tokens: ndarray
    logprobs: ndarray
    entropies: ndarray
    policy_versions: ndarray
    stop_reason: StopReason | None
    """None while it is half sampled."""
    completion: str = ""
    score: Score = NOT_YET_SCORED
    advantage: float | None = None
    """Set for the samples that are trained on, and only for them."""
    turns: tuple[Turn, ...] = ()
    """If it is a conversation; `tokens` then holds those of all turns."""
    is_episode: bool = False
    """An agent's conversation. It has a stop reason once the agent has ended."""

    @property
    def longest_reply(self) -> int:
        return max((len(turn.tokens) for turn in self.turns), default=len(self.tokens))

    @property
    def arrays(self) -> tuple[ndarray, ndarray, ndarray, ndarray]:
        return self.tokens, self.logprobs, self.entropies, self.policy_versions

    def with_arrays(self, arrays: Iterable[ndarray]) -> Trajectory:
        tokens, logprobs, entropies, versions = arrays
        return replace(
            self, tokens=tokens, logprobs=logprobs, entropies=entropies, policy_versions=versions
        )

    def as_sample(self, prompt: Prompt) -> Sample:
        """It shares the prompt's row."""
        assert self.stop_reason is not None
        return Sample(
            prompt=prompt.content,
            completion=self.completion,
            answer=prompt.answer,
            row=prompt.row,
            tokens=self.tokens.tolist(),
            stop_reason=self.stop_reason,
            sample_index=self.sample_index,
        )


@dataclass(frozen=True)
class Group:
    """The samples of one draw, in index order; none before its first round."""

    draw: Draw
    trajectories: tuple[Trajectory, ...]

    @property
    def rewards(self) -> list[float]:
        """The rewards of the scored samples."""
        return [r.score.reward for r in self.trajectories if r.score.reward is not None]

    @property
    def scored_samples(self) -> list[Sample]:
        """For a user's function, beside `rewards`."""
        prompt = copy.deepcopy(self.draw.prompt)
        return [r.as_sample(prompt) for r in self.trajectories if r.score.reward is not None]

    @property
    def finished(self) -> bool:
        return bool(self.trajectories) and all(r.stop_reason for r in self.trajectories)


@dataclass
class SamplerCounts:
    """What the sampler did with one version of the weights, over all its replicas."""

    decoded_tokens: int = 0
    decode_steps: int = 0
    """Those that ran one after another."""
    prefill_tokens: int = 0
    """The positions that `extend` computed."""
    recomputed_tokens: int = 0
    """Those of them that had been computed before."""
    preempted_tokens: int = 0
    """Those of them that a preemption had cost."""
    evicted_tokens: int = 0
    """Those of them that had left the pool while their sequence paused or waited for its turn."""
    preemptions: int = 0
    held_tokens: int = 0
    """The room in the pages that sequences hold, summed over the dispatches."""
    live_tokens: int = 0
    """The distinct tokens in those pages, summed likewise."""


@dataclass
class Work:
    """What a collection did, for the `perf/` metrics."""

    new_tokens: int = 0
    """Sampled, or for supervised training read."""
    sampler: SamplerCounts = field(default_factory=SamplerCounts)


def failures(groups: Iterable[Group]) -> list[str]:
    """Why each unscored sample is so. Tracebacks come first, as they say the most."""
    causes = [r.score.failure for group in groups for r in group.trajectories if r.score.failure]
    return sorted(causes, key=lambda cause: "Traceback" not in cause)
