"""The records that travel through a step. This module does not import JAX.

A `Draw` is a prompt taken from the data. Each of its samples is a `Trajectory` in its `Group`.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy import ndarray

Messages = list[dict[str, Any]]
StopReason = Literal["stop", "length"]
WaitCause = Literal["agents", "rewards"]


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
    step: int = 0
    """The step in which its prompt was drawn. In an evaluation, the step that is evaluated."""
    source: str | None = None
    """The name of its training source or evaluation set, if that has one."""
    is_eval: bool = False


@dataclass(frozen=True, kw_only=True)
class Submission:
    """A finished sample as a scorer gets it, with the texts that each kind of reward reads."""

    sample: Sample
    group: int
    """The index of its draw."""
    prompt: str | Messages
    """The prompt as the chat template got it."""
    text: str
    """The response without special tokens, as TRL and verl decode it."""
    tagged_text: str
    """The same, but with the special tokens that a built-in reward looks for."""
    opening: str = ""
    """The start of the assistant's turn that the prompt holds."""
    columns: tuple[str, ...] = ()
    """The columns of all the rows of its data set."""

    @classmethod
    def of(cls, sample: Sample, group: int = 0) -> Submission:
        """The submission of a sample that is plain text, with nothing around its prompt."""
        text = sample.completion
        return cls(sample=sample, group=group, prompt=sample.prompt, text=text, tagged_text=text)


@dataclass(frozen=True)
class Turn:
    """One of the assistant's messages, and all that the model reads before it."""

    prompt_tokens: list[int]
    tokens: list[int]
    stop_reason: StopReason | None = "stop"
    """None while the turn is still being sampled."""
    observation: str = ""
    """In an episode, the prompt's text from where it leaves the earlier turns."""
    completion: str = ""
    routes: ndarray | None = field(default=None, compare=False)
    """The sampler's choice of experts, from the first position that the turn before lacks."""
    stop_strings: tuple[str, ...] = ()
    """The agent's own stop strings. `tokens` and `completion` keep the one that ends the turn."""
    max_tokens: int | None = None
    """The agent's own limit on the turn's tokens, if it is below the run's."""

    @property
    def is_truncated(self) -> bool:
        """Whether a limit of the run's cut the turn off, and not one that the agent chose."""
        return self.stop_reason == "length" and self.max_tokens is None

    @property
    def sequence(self) -> list[int]:
        return self.prompt_tokens + self.tokens

    def continues(self, before: Turn) -> bool:
        """Whether this turn's prompt begins with all that the turn `before` read and wrote."""
        read = before.sequence
        return self.prompt_tokens[: len(read)] == read


def route_parts(turns: Sequence[Turn], positions: int | None = None) -> list[ndarray] | None:
    """The routes of the last turn's first `positions`, or of all; None if any are unknown.

    They are views of the turns' own arrays, in order. A position is a token that the model has
    read, so a turn's last token is none.
    """
    parts = []
    for turn in reversed(turns):
        if turn.routes is None:
            return None
        read = len(turn.prompt_tokens) + len(turn.tokens) - 1
        start = read - len(turn.routes)
        positions = read if positions is None else positions
        parts.append(turn.routes[: max(0, positions - start)])
        positions = min(positions, start)
        if not positions:
            return parts[::-1]
    return None


def first_routes(turns: Sequence[Turn], positions: int | None = None) -> ndarray | None:
    """The `route_parts` as one array."""
    from numpy import concatenate  # Reward processes import this module, and need no NumPy.

    parts = route_parts(turns, positions)
    return None if parts is None else concatenate(parts)


def shared_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the longest prefix that two lists of tokens, or two texts, share."""
    length = min(len(a), len(b))
    block = 256  # Slices are compared many times as fast as their tokens one by one.
    for start in range(0, length, block):
        end = min(length, start + block)
        if a[start:end] != b[start:end]:
            return next(at for at in range(start, end) if a[at] != b[at])
    return length


@dataclass(frozen=True)
class Prompt:
    """A row of data, tokenized."""

    content: str | Messages
    answer: str | None
    row: dict[str, Any]
    tokens: list[int]
    turns: tuple[Turn, ...] = ()
    """The turns that supervised training imitates. The first one's prompt is `tokens`."""
    pair: tuple[Turn, ...] = ()
    """Of a preference row, the chosen and then the rejected side. Both follow `tokens`."""
    framed: str | Messages | None = None
    """`content` with `data.system_prompt` and `data.prompt_template` applied."""
    opening: str = ""
    """The start of the assistant's turn that `tokens` end with, and that a response continues.

    It is what the chat template writes there, such as `<think>`, or the row's own unfinished reply.
    """
    columns: tuple[str, ...] = ()
    """The columns of all the rows of its data set."""


@dataclass(frozen=True)
class Draw:
    """One prompt taken from the data. `index` counts draws across epochs."""

    index: int
    epoch: int
    row_index: int
    """The row's position in its source's files."""
    prompt: Prompt
    source: str | None = None
    """The name of the training source or evaluation set, if that has one."""
    position: int = 0
    """How many rows its source had given before it, across epochs."""
    step: int = 0
    """The step in which it was drawn, or the one that it evaluates."""
    is_eval: bool = False

    def sample_indices(self, group_size: int) -> range:
        return range(self.index * group_size, (self.index + 1) * group_size)


@dataclass(frozen=True, kw_only=True)
class DrawRef:
    """What a checkpoint keeps of a draw. The data gives the rest again."""

    index: int
    source: str | None
    position: int
    step: int


@dataclass(frozen=True)
class Score:
    """A finite reward with each function's part in it, or the reason why there is none."""

    reward: float | None
    parts: tuple[float | None, ...] = ()
    """None stands for a function of TRL's that abstained."""
    failure: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Further finite numbers about the sample, each under a name of the form `<function>/<key>`."""

    @property
    def correct(self) -> bool:
        return self.reward is not None and (self.parts[0] or 0) >= 1

    def with_metrics(self, metrics: Mapping[str, float]) -> Score:
        return replace(self, metrics={**self.metrics, **metrics})


NOT_YET_SCORED = Score(None)


def as_reward(value: Any) -> float:
    """The number that a user's function returned, or NaN if it returned something else."""
    try:
        return math.nan if value is None or isinstance(value, str | bytes) else float(value)
    except Exception:  # a conversion is the user's own code too
        return math.nan


def as_metrics(function_name: str, returned: Mapping[Any, Any]) -> dict[str, float]:
    """The finite numbers beside `reward` in a dict that a user's function returned.

    The key `mean` is left out, because `reward/<function>/mean` is the reward's own metric.
    """
    numbers = {key: as_reward(returned[key]) for key in returned if key not in ("reward", "mean")}
    return {
        f"{function_name}/{key}": value for key, value in numbers.items() if math.isfinite(value)
    }


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """All that is known of one sample: a single response, or the turns of a conversation."""

    sample_index: int
    tokens: ndarray
    """The policy's own tokens. In a conversation, those of all its turns."""
    fields: Mapping[str, Any]
    """Named arrays with an entry for each token.

    The sampler gives `sampled_logprobs`, `entropies` and `policy_versions`. If it keeps them, it
    also gives `sampling_masks`, which are sliced and joined as an array is.
    """
    stop_reason: StopReason | None
    """None while it is half sampled, or while its agent is still running."""
    completion: str = ""
    score: Score = NOT_YET_SCORED
    advantage: float | None = None
    """Set for the samples that are trained on, and only for them."""
    turns: tuple[Turn, ...] = ()
    is_episode: bool = False
    """Whether the turns are an agent's, and not a row's."""
    routes: ndarray | None = None
    """The sampler's choice of experts for a single response and its prompt. Turns have their own.

    Its shape is [positions, expert layers, active experts].
    """

    @property
    def longest_turn(self) -> int:
        return max((len(turn.tokens) for turn in self.turns), default=len(self.tokens))

    def extended(self, tokens: ndarray, fields: Mapping[str, Any]) -> Trajectory:
        """A copy with these tokens and their fields appended."""
        from numpy import concatenate  # Reward processes import this module, and need no NumPy.

        if len(self.tokens):
            tokens = concatenate([self.tokens, tokens])
            fields = {name: concatenate([self.fields[name], fields[name]]) for name in fields}
        return replace(self, tokens=tokens, fields=fields)

    def truncated(self, length: int) -> Trajectory:
        """A copy with only the first `length` tokens and their fields."""
        fields = {name: values[:length] for name, values in self.fields.items()}
        lost = len(self.tokens[length:])
        routes = None if self.routes is None else self.routes[: len(self.routes) - lost]
        return replace(self, tokens=self.tokens[:length], fields=fields, routes=routes)

    def without_routes(self) -> Trajectory:
        turns = tuple(replace(turn, routes=None) for turn in self.turns)
        return replace(self, routes=None, turns=turns)

    def as_sample(self, draw: Draw) -> Sample:
        """The finished trajectory as a user's function sees it. The row is not copied."""
        assert self.stop_reason is not None
        return Sample(
            prompt=draw.prompt.content,
            completion=self.completion,
            answer=draw.prompt.answer,
            row=draw.prompt.row,
            tokens=self.tokens.tolist(),
            stop_reason=self.stop_reason,
            sample_index=self.sample_index,
            step=draw.step,
            source=draw.source,
            is_eval=draw.is_eval,
        )


@dataclass(frozen=True)
class Group:
    """A draw and its samples, in index order. It has none before its first round."""

    draw: Draw
    trajectories: tuple[Trajectory, ...] = ()

    @property
    def scored(self) -> list[Trajectory]:
        """The samples that have a reward."""
        return [sample for sample in self.trajectories if sample.score.reward is not None]

    @property
    def rewards(self) -> list[float]:
        """The rewards of the scored samples."""
        rewards = (trajectory.score.reward for trajectory in self.trajectories)
        return [reward for reward in rewards if reward is not None]

    @property
    def scored_samples(self) -> list[Sample]:
        """The scored samples as a user's function sees them, with a copy of the row."""
        draw = copy.deepcopy(self.draw)
        return [trajectory.as_sample(draw) for trajectory in self.scored]

    @property
    def correct_count(self) -> int:
        return sum(trajectory.score.correct for trajectory in self.trajectories)

    @property
    def finished(self) -> bool:
        return bool(self.trajectories) and all(sample.stop_reason for sample in self.trajectories)


def all_trajectories(groups: Iterable[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories]


def failures(groups: Iterable[Group]) -> list[str]:
    """Why each unscored sample is so. Tracebacks come first, as they say the most."""
    causes = [sample.score.failure for sample in all_trajectories(groups) if sample.score.failure]
    return sorted(causes, key=lambda cause: "Traceback" not in cause)


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """The counts of where every drawn group went, since the run began. They must add up."""

    drawn: int = 0
    trained: int = 0
    filtered: int = 0
    """It includes the rows that were skipped as solved, of which nothing was sampled."""
    failed: int = 0
    pending: int = 0

    def __post_init__(self) -> None:
        if self.drawn != self.trained + self.filtered + self.failed + self.pending:
            raise RuntimeError(f"Groups went missing: {self}.")


@dataclass(frozen=True, kw_only=True)
class CollectorState:
    """All that the collector keeps from one step to the next."""

    source_state: Mapping[str, Any]
    """The state of the prompt source, with that of its Grain iterators."""
    ledger: Ledger = field(default_factory=Ledger)
    ready: tuple[Group, ...] = ()
    """The groups that are finished and kept, by the round that finished them and then by draw."""
    running: tuple[Group, ...] = ()
    """The unfinished groups, in the order of their draws."""


@dataclass
class TokenCounts:
    """The work of a rollout with one version of the parameters, over all the sampler's replicas."""

    decoded_tokens: int = 0
    decode_steps: int = 0
    """The decode steps that ran one after another."""
    prefill_tokens: int = 0
    """The positions that `extend` computed."""
    recomputed_tokens: int = 0
    """The prefill tokens that had been computed before."""
    preempted_tokens: int = 0
    """The recomputed tokens that a preemption had cost."""
    evicted_tokens: int = 0
    """The recomputed tokens that had left the pool while their sequence waited."""
    preemptions: int = 0
    held_tokens: int = 0
    """The room in the pages that sequences hold, summed over the dispatches."""
    live_tokens: int = 0
    """The distinct tokens in those pages, summed likewise."""
    given_tokens: int = 0
    """The response tokens that came from the data, and so were not sampled."""
    wait_seconds: Mapping[WaitCause, float] = field(default_factory=dict)
    """The time in which the sampler had nothing to do, by what it waited for."""
