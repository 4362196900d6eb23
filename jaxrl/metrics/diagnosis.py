"""Tells from a run's metrics that it is going wrong, and what to change."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping

_WINDOW_STEPS = 5
_PATIENCE_STEPS = 20
_GAP_LIMITS = {"float32": 0.02, "bfloat16": 2.0}
_GROUP_BASELINES = ("group_std", "group_mean", "leave_one_out")
_IGNORE_REWARDS = ("one", "zero")

SOLVED = (
    "the run has solved its training prompts: nearly every group is all correct, so further steps "
    "teach little; lower run.max_steps, or put harder prompts in data.train"
)
UNIFORM = (
    "in nearly every group all samples get the same reward, so there is almost no gradient; check "
    "reward.functions or the agent against the samples, raise rollout.samples_per_prompt or "
    "rollout.temperature, or put prompts in data.train that the model solves only sometimes"
)
CONSTANT = (
    "all samples get the same reward, so there is nothing to learn from; check reward.functions or "
    "the agent against the samples, raise rollout.temperature, or put prompts in data.train that "
    "the model solves only sometimes"
)
TRUNCATED = (
    "most answers are cut off at the length limit, and the reward is not rising; raise "
    "rollout.max_new_tokens, or end answers with rollout.stop_strings, or penalise long ones with "
    "algorithm.overlong_tokens; episodes are also cut by rollout.max_turns and max_context_tokens"
)
COLLAPSED = (
    "the entropy has collapsed before the task is solved, so the model has stopped exploring; "
    "lower optimizer.learning_rate, or raise algorithm.entropy_weight or algorithm.kl_weight"
)


class Diagnosis:
    """Watches a run's metrics for known problems. It must see every step, in order."""

    def __init__(self, dtype: str, advantage: str | None) -> None:
        """Takes the resolved `model.dtype` and `algorithm.advantage`."""
        self._gap_limit = _GAP_LIMITS[dtype]
        self._advantage = advantage
        self._window: deque[Mapping[str, float]] = deque(maxlen=_WINDOW_STEPS)
        self._peak_entropy = 0.0
        self._truncated_steps = 0
        self._reward_before = 0.0

    def observe(self, metrics: Mapping[str, float]) -> list[str]:
        """The warnings that hold at this step. One cause always has the same text."""
        self._window.append(metrics)
        found: list[str] = []
        if len(self._window) == _WINDOW_STEPS and self._advantage not in _IGNORE_REWARDS:
            found += self._learning_warnings()
        # The sampler and the trainer use different kernels, and so check each other.
        if not metrics.get("train/logprob_gap_max", 0) <= self._gap_limit:
            found.append(
                f"the sampler and the trainer differ by over {self._gap_limit} in a "
                "log-probability, more than rounding explains; try model.kernels=xla"
            )
        return found

    def _learning_warnings(self) -> Iterator[str]:
        solved = self._mean("reward/pass@1") >= 0.9
        if self._mean("reward/uniform_groups") >= 0.95:
            if solved:
                yield SOLVED
            # Any other baseline also learns from the differences between groups.
            elif self._advantage in _GROUP_BASELINES or self._mean("reward/std") < 1e-9:
                yield UNIFORM
        elif self._is_reward_constant():  # Groups of one are never counted as uniform.
            yield SOLVED if solved else CONSTANT
        if self._is_stuck_at_the_limit() and not solved:
            yield TRUNCATED
        entropy = self._mean("train/entropy")
        self._peak_entropy = max(self._peak_entropy, entropy)
        if entropy < max(0.005, min(0.05, self._peak_entropy / 10)) and not solved:
            yield COLLAPSED

    def _is_reward_constant(self) -> bool:
        means = {metrics.get("reward/mean") for metrics in self._window}
        return self._mean("reward/std") < 1e-9 and len(means) == 1

    def _is_stuck_at_the_limit(self) -> bool:
        """Whether most answers are cut off while the reward does not rise.

        A model that has yet to learn to stop is cut off too, but its reward rises meanwhile.
        """
        if not self._mean("length/truncated") > 0.5:
            self._truncated_steps = 0
            return False
        reward = self._mean("reward/mean")
        spread = self._mean("reward/std")
        if not self._truncated_steps:
            self._reward_before = reward
        if not self._window[-1].get("critic/warming_up"):  # Until then no reward can rise.
            self._truncated_steps += 1
        has_waited = self._truncated_steps >= _PATIENCE_STEPS
        return (has_waited or spread < 1e-9) and reward - self._reward_before <= spread / 10

    def _mean(self, name: str) -> float:
        """A metric's mean over the window. If a step lacks it, NaN, which passes no limit."""
        return statistics.fmean(metrics.get(name, math.nan) for metrics in self._window)
