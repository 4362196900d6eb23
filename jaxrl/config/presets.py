"""Fill the settings left at None from the algorithm's preset, and check them as a whole."""

import math
from typing import Any

from jaxrl.config.parse import flatten, updated
from jaxrl.config.schema import Config
from jaxrl.errors import InputError


def _last_fifth(config: Config) -> int:
    """max_new_tokens // 5"""
    return config.rollout.max_new_tokens // 5


_DAPO = {
    "algorithm.aggregation": "token_mean",
    "algorithm.overlong_tokens": _last_fifth,
    "rollout.drop_uniform_groups": True,
}
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {
        "algorithm.advantage": "group_std",
        "algorithm.surrogate": "clipped",
        "algorithm.clip_low": 0.2,
        "algorithm.clip_high": 0.2,
        "algorithm.aggregation": "sequence_mean",
        "algorithm.kl_estimator": "k3",
        "algorithm.overlong_tokens": 0,
        "rollout.drop_uniform_groups": False,
    },
    "dr_grpo": {"algorithm.advantage": "group_mean", "algorithm.aggregation": "fixed_length"},
    "dapo": {"algorithm.clip_high": 0.28, **_DAPO},
    "gspo": {
        "algorithm.surrogate": "sequence_clipped",
        "algorithm.clip_low": 3e-4,
        "algorithm.clip_high": 4e-4,
    },
    "rloo": {
        "algorithm.advantage": "leave_one_out",
        "algorithm.surrogate": "reinforce",
        "algorithm.aggregation": "fixed_length",
        "algorithm.normaliser_tokens": 1,
        "algorithm.kl_estimator": "k1",
    },
    "cispo": {
        "algorithm.surrogate": "cispo",
        "algorithm.clip_low": 1.0,
        "algorithm.clip_high": 4.0,
        **_DAPO,
    },
    "reinforce_pp": {
        "algorithm.advantage": "batch_std",
        "algorithm.aggregation": "token_mean",
        "algorithm.kl_estimator": "k1",
    },
    "sft": {
        "algorithm.advantage": "one",
        "algorithm.surrogate": "reinforce",
        "algorithm.aggregation": "token_mean",
    },
    "distill": {"algorithm.advantage": "zero", "algorithm.aggregation": "token_mean"},
}

# Supervised training samples nothing and scores nothing, so it takes these as they are here.
_SUPERVISED = {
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
_CLIPS = ("algorithm.clip_low", "algorithm.clip_high")
_DECAY = ("optimizer.decay_updates", "optimizer.final_rate_fraction")
_EPISODES = ("endpoint", "max_turns", "max_context_tokens", "agent_timeout_seconds")
_PROMPTS = ("system_prompt", "prompt_template", "max_prompt_tokens", "long_prompts")
_ADAMW = ("optimizer.beta1", "optimizer.beta2", "optimizer.epsilon", "optimizer.weight_decay")


def resolve(config: Config) -> Config:
    """With a value for each setting that the preset, or another setting, decides."""
    if config.algorithm.supervised:
        config = updated(config, _SUPERVISED)
    rollout = config.rollout
    in_flight = rollout.prompts_in_flight or rollout.prompts_per_step
    is_asynchronous = in_flight > rollout.prompts_per_step
    waits = 2 * math.ceil(in_flight / rollout.prompts_per_step) if is_asynchronous else 0
    defaults = {
        "rollout.prompts_in_flight": in_flight,
        "rollout.round_tokens": math.ceil(rollout.max_new_tokens / (16 if is_asynchronous else 1)),
        "rollout.max_staleness_updates": (waits + 1) * config.updates_per_step - 1,
        "algorithm.normaliser_tokens": rollout.max_new_tokens,
        **PRESETS["grpo"],
        **PRESETS[config.algorithm.name],
    }
    given = flatten(config)
    unset = {name: value for name, value in defaults.items() if given[name] is None}
    return updated(config, {n: v(config) if callable(v) else v for n, v in unset.items()})


def check_training(config: Config) -> None:
    """Refuse resolved settings that no run could keep to."""
    rollout, algorithm = config.rollout, config.algorithm
    per_step, in_flight = rollout.prompts_per_step, rollout.prompts_in_flight or 0
    if rollout.samples_per_prompt < algorithm.min_scored:
        raise InputError(
            f"rollout.samples_per_prompt={rollout.samples_per_prompt} leaves {algorithm.name} no "
            f"baseline; it must be at least {algorithm.min_scored}."
        )
    if algorithm.advantage == "batch_std" and per_step * rollout.samples_per_prompt == 1:
        raise InputError(
            f"A step of one sample leaves {algorithm.name} no baseline; "
            "raise rollout.prompts_per_step."
        )
    if rollout.drop_uniform_groups and rollout.samples_per_prompt == 1:
        raise InputError(
            "rollout.drop_uniform_groups would drop every group of rollout.samples_per_prompt=1."
        )
    if in_flight < per_step:
        raise InputError(
            f"rollout.prompts_in_flight={in_flight} is below rollout.prompts_per_step={per_step}."
        )
    if (parts := config.optimizer.minibatches_per_step) > per_step:
        raise InputError(
            f"optimizer.minibatches_per_step={parts} is above rollout.prompts_per_step={per_step}, "
            "and a group is never split."
        )
    steps = math.ceil(in_flight / per_step)
    if (rollout.max_staleness_updates or 0) < (needed := steps * config.updates_per_step - 1):
        raise InputError(
            f"rollout.max_staleness_updates={rollout.max_staleness_updates} must be at least "
            f"{needed}: training the {in_flight} groups in flight takes {steps} step(s) of "
            f"{config.updates_per_step} update(s)."
        )
    if (algorithm.overlong_tokens or 0) > rollout.max_new_tokens:
        raise InputError(
            f"algorithm.overlong_tokens={algorithm.overlong_tokens} is above "
            f"rollout.max_new_tokens={rollout.max_new_tokens}."
        )
    if algorithm.name == "distill" and not algorithm.teacher_path:
        raise InputError("distill needs algorithm.teacher_path: the model to learn from.")
    if algorithm.supervised and algorithm.teacher_path:
        raise InputError("algorithm.teacher_path needs sampled responses, which sft has not.")


def unused_settings(given: Config) -> list[str]:
    """The settings that were changed from their defaults, and that others leave without effect."""
    config = resolve(given)
    a, values, defaults = config.algorithm, flatten(given), flatten(Config())
    sampling = [n for n in values if n.startswith(("rollout.", "reward.", "eval."))]
    sampling = [n for n in sampling if n not in ("rollout.prompts_per_step", "eval.every_steps")]
    bounds = ("algorithm.correction_level", "algorithm.correction_high")
    overlong = ("algorithm.overlong_tokens", "algorithm.overlong_penalty")
    carries = config.rollout.prompts_in_flight != config.rollout.prompts_per_step
    scoring = [n for n in values if n.startswith("reward.") and n != "reward.max_unscored_share"]
    rules = [
        (bool(config.rollout.agent), [*scoring, *(f"data.{name}" for name in _PROMPTS)]),
        (not config.rollout.agent, [f"rollout.{name}" for name in _EPISODES]),
        (a.supervised, [*sampling, *_SUPERVISED, "algorithm.mask_truncated"]),
        (a.surrogate not in ("clipped", "sequence_clipped", "cispo"), _CLIPS),
        (a.surrogate not in ("clipped", "sequence_clipped"), ["algorithm.dual_clip"]),
        (a.aggregation != "fixed_length", ["algorithm.normaliser_tokens"]),
        (a.correction == "none" or (a.correction == "truncate_carried" and not carries), bounds),
        (a.correction != "mask", ["algorithm.correction_low"]),
        (not a.kl_weight, ["algorithm.kl_estimator"]),
        (not a.overlong_tokens, ["algorithm.overlong_penalty"]),
        (not a.min_scored, overlong),
        (not a.teacher_path, ["algorithm.teacher_weight"]),
        (config.updates_per_step == 1, [*_CLIPS, "algorithm.dual_clip"]),  # the ratio is 1
        (config.optimizer.function is not None, _ADAMW),
        (config.optimizer.decay == "constant", _DECAY),
        (not config.model.lora_rank, ["model.lora_alpha", "model.lora_targets"]),
    ]
    idle = {name for holds, names in rules if holds for name in names}
    return [name for name, value in values.items() if name in idle and value != defaults[name]]
