"""The resolved config: every setting that a preset or another setting decides has its value."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from jaxrl.config.parse import flatten, updated
from jaxrl.config.presets import PRESETS
from jaxrl.config.schema import (
    Advantage,
    AlgorithmConfig,
    Config,
    CriticConfig,
    Function,
    RolloutConfig,
    Surrogate,
)

SUPERVISED_SETTINGS = {
    "rollout.samples_per_prompt": 1,
    "rollout.prompts_in_flight": None,
    "rollout.max_staleness_updates": None,
    "rollout.drop_uniform_groups": None,
    "rollout.group_filter": None,
    "rollout.agent": None,
    "algorithm.advantage": None,
    "algorithm.overlong_tokens": None,
    "algorithm.correction": "none",
}
"""Supervised training samples and scores nothing, so these replace whatever the user has set."""

_ASYNCHRONOUS_ROUNDS = 16
"""The rounds in which an asynchronous sample reaches its greatest length, by default."""


@dataclass(frozen=True, kw_only=True)
class ResolvedRollout(RolloutConfig):
    """The `rollout` section of a resolved config."""

    prompts_in_flight: int
    round_tokens: int
    max_staleness_updates: int
    drop_uniform_groups: bool


@dataclass(frozen=True, kw_only=True)
class ResolvedAlgorithm(AlgorithmConfig):
    """The `algorithm` section of a resolved config."""

    advantage: Advantage | Function
    surrogate: Surrogate | Function
    clip_low: float
    clip_high: float
    aggregation: Literal["sequence_mean", "token_mean", "fixed_length"]
    normaliser_tokens: int
    kl_estimator: Literal["k1", "k2", "k3"]
    overlong_tokens: int


@dataclass(frozen=True, kw_only=True)
class ResolvedCritic(CriticConfig):
    """The `critic` section of a resolved config. Without a critic it has no path or warm-up."""

    learning_rate: float


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig(Config):
    """A config with its preset applied. What is still None is off, or follows from the devices."""

    rollout: ResolvedRollout
    algorithm: ResolvedAlgorithm
    critic: ResolvedCritic


def resolve(config: Config) -> ResolvedConfig:
    if config.algorithm.supervised:
        config = updated(config, SUPERVISED_SETTINGS)
    if config.algorithm.pairwise:
        config = updated(config, {"rollout.samples_per_prompt": 2})
    rollout = config.rollout
    in_flight = rollout.prompts_in_flight or rollout.prompts_per_step
    is_asynchronous = in_flight > rollout.prompts_per_step
    rounds = _ASYNCHRONOUS_ROUNDS if is_asynchronous else 1
    longest_sample = rollout.max_new_tokens * (rollout.max_turns if rollout.agent else 1)
    round_tokens = min(rollout.max_new_tokens, math.ceil(longest_sample / rounds))
    if rollout.agent and not is_asynchronous:
        config = updated(config, {"rollout.round_tokens": longest_sample})
    waiting_steps = 2 * math.ceil(in_flight / rollout.prompts_per_step) if is_asynchronous else 0
    defaults = {
        "rollout.prompts_in_flight": in_flight,
        "rollout.round_tokens": round_tokens,
        "rollout.max_staleness_updates": (waiting_steps + 1) * config.updates_per_step - 1,
        "algorithm.normaliser_tokens": rollout.max_new_tokens,
        "critic.learning_rate": 2 * config.optimizer.learning_rate,
        **PRESETS["grpo"],
        **PRESETS[config.algorithm.name],
    }
    given = flatten(config)
    unset = {
        name: default(config) if callable(default) else default
        for name, default in defaults.items()
        if given[name] is None
    }
    config = updated(config, unset)
    if not config.algorithm.has_critic:
        config = updated(config, {"critic.path": None, "critic.warmup_steps": 0})
    sections: dict[str, Any] = vars(config) | {
        "rollout": ResolvedRollout(**vars(config.rollout)),
        "algorithm": ResolvedAlgorithm(**vars(config.algorithm)),
        "critic": ResolvedCritic(**vars(config.critic)),
    }
    return ResolvedConfig(**sections)
