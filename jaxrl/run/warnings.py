"""Warnings: things that a user should hear of, though the run can go on."""

import itertools

from jaxrl.config.consistency import changed_scoring, unused_settings
from jaxrl.config.schema import Config, OptimizerConfig, RolloutConfig
from jaxrl.data.named_sets import NamedSets, label
from jaxrl.data.prompt_source import PromptSource
from jaxrl.metrics.progress import Progress
from jaxrl.rollout.base import Scorer
from jaxrl.trainer.optimizer import scheduled_rate
from jaxrl.types import TokenCounts

_CHECKED_ROWS = 100_000
_LISTED_ROWS = 5
_MOST_WAITING_SHARE = 0.3
_NEGLIGIBLE_SECONDS = 0.25
"""In a step that is hardly longer, a wait is the cost of a message, which no setting lowers."""


def warn_of_rows(progress: Progress, scorer: Scorer | None, setting: str, sets: NamedSets) -> None:
    for source, prompts in sets.items():
        name = label(setting, source)
        if prompts.dropped:
            total = len(prompts) + prompts.dropped
            progress.warn(f"{name}: dropped {prompts.dropped} overlong prompt(s) of {total}")
        for warning in prompts.unused.warnings():
            progress.warn(f"{name}: {warning}")
        answers = itertools.islice(prompts.answers(), _CHECKED_ROWS)
        lines = scorer.unreadable_answers(answers, source) if scorer else []
        if lines:
            listed = "".join(f"\n  {line}" for line in lines[:_LISTED_ROWS])
            progress.warn(
                f"{name}: {len(lines)} answer(s) cannot be read, so their samples will be "
                f"unscored. The first:{listed}"
            )


def warn_of_settings(progress: Progress, given: Config) -> None:
    names = unused_settings(given)
    if names:
        progress.warn(f"with the other settings, these have no effect: {', '.join(names)}")
    metric = given.checkpoint.keep_best or ""
    if metric.endswith("/loss") and not metric.startswith("-"):
        progress.warn(f"checkpoint.keep_best keeps the highest {metric}; -{metric} is the lowest")


def warn_of_solved_sources(progress: Progress, source: PromptSource) -> None:
    for name in source.solved_sources:
        progress.warn(
            f"every row of {label('data.train', name)} is solved, by data.skip_solved_above, so no "
            "more are drawn from it"
        )


def warn_of_unused_rewards(progress: Progress, config: Config) -> None:
    names = changed_scoring(config)
    if names:
        progress.warn(
            f"until the agent calls episode.score, these have no effect: {', '.join(names)}"
        )


def warn_of_recomputation(progress: Progress, counts: TokenCounts) -> None:
    if counts.preempted_tokens + counts.evicted_tokens > counts.decoded_tokens:
        progress.warn(
            "the KV cache is so full that more tokens are computed again than are sampled; lower "
            "rollout.slots_per_replica or prompts_in_flight, or raise cache_tokens_per_replica"
        )


def warn_of_waiting(
    progress: Progress,
    settings: RolloutConfig,
    counts: TokenCounts,
    step_seconds: float,
    *,
    agents_score: bool = False,
) -> None:
    """`agents_score` says that agents call `episode.score`, and so may be waiting for rewards."""
    for cause, seconds in counts.wait_seconds.items():
        if seconds <= max(_MOST_WAITING_SHARE * step_seconds, _NEGLIGIBLE_SECONDS):
            continue
        if cause == "rewards":
            advice = "rewards; raise reward.workers_per_host to score more samples at once"
        elif settings.eager_turns:
            advice = (
                "agents and their tools; raise rollout.prompts_in_flight or prompts_per_step, so "
                "that other episodes fill that time"
            )
        else:
            advice = (
                "agents and their tools; set rollout.eager_turns, so that no episode waits for "
                "the slowest tool of each turn"
            )
        if agents_score:
            advice += "; if they wait for episode.score, raise reward.workers_per_host"
        progress.warn(
            f"for over {_MOST_WAITING_SHARE:.0%} of a step (perf/wait_seconds), the devices waited "
            f"for {advice}"
        )


def warn_of_short_step(progress: Progress) -> None:
    progress.warn(
        "a step has fewer groups than rollout.prompts_per_step, because rollout.max_refills ran "
        "out; see data/trained, data/filtered and data/failed"
    )


def warn_of_staleness(progress: Progress) -> None:
    progress.warn(
        "groups carried over from before the resume are older than rollout.max_staleness_updates "
        "now allows; they are trained on first"
    )


def warn_of_schedule(progress: Progress, schedule: OptimizerConfig, done: int, left: int) -> None:
    """`done` and `left` count updates."""
    if left > 0 and not scheduled_rate(schedule, done + left - 1):
        progress.warn(
            "the learning rate will be 0 before the run ends; see "
            "optimizer.learning_rate, decay_updates and final_rate_fraction"
        )
