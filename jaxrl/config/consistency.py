"""Checks of the settings as a whole: those that contradict each other, and those without effect."""

import math

from jaxrl.config.parse import flatten
from jaxrl.config.resolve import SUPERVISED_SETTINGS, ResolvedConfig, resolve
from jaxrl.config.schema import Config
from jaxrl.config.set_names import check_mixture, unknown_names
from jaxrl.errors import InputError

_CLIPS = ("algorithm.clip_low", "algorithm.clip_high")
_CORRECTION_BOUNDS = ("algorithm.correction_level", "algorithm.correction_high")
_OVERLONG = ("algorithm.overlong_tokens", "algorithm.overlong_penalty")
_CRITIC = (
    "algorithm.gamma",
    "algorithm.gae_lambda",
    "critic.path",
    "critic.learning_rate",
    "critic.warmup_steps",
)
_DECAY = ("optimizer.decay_updates", "optimizer.final_rate_fraction")
_ADAMW = ("optimizer.beta1", "optimizer.beta2", "optimizer.epsilon", "optimizer.weight_decay")
_EPISODES = (
    "rollout.endpoint",
    "rollout.tool_format",
    "rollout.eager_turns",
    "rollout.max_turns",
    "rollout.max_context_tokens",
    "rollout.agent_timeout_seconds",
    "rollout.limit_reward",
)
_TOKEN_LOSS = (
    "algorithm.surrogate",
    *_CLIPS,
    "algorithm.dual_clip",
    "algorithm.aggregation",
    "algorithm.normaliser_tokens",
    "algorithm.kl_weight",
    "algorithm.kl_estimator",
    "algorithm.entropy_weight",
)
_PROMPTS = (
    "data.system_prompt",
    "data.prompt_template",
    "data.max_prompt_tokens",
    "data.long_prompts",
)


def check_training(config: ResolvedConfig) -> None:
    """Refuse settings that no training run could keep to."""
    check_mixture(config)
    for problem in unknown_names(config):
        raise InputError(problem)
    if config.checkpoint.keep_best and not config.data.eval_sets:
        raise InputError("checkpoint.keep_best needs evaluations, and data.eval is not set.")
    rollout = config.rollout
    algorithm = config.algorithm
    per_step = rollout.prompts_per_step
    in_flight = rollout.prompts_in_flight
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
    minibatches = config.optimizer.minibatches_per_step
    if minibatches > per_step:
        raise InputError(
            f"optimizer.minibatches_per_step={minibatches} is above "
            f"rollout.prompts_per_step={per_step}, and a group is never split."
        )
    steps = math.ceil(in_flight / per_step)
    least_staleness = steps * config.updates_per_step - 1
    if rollout.max_staleness_updates < least_staleness:
        raise InputError(
            f"rollout.max_staleness_updates={rollout.max_staleness_updates} must be at least "
            f"{least_staleness}: training the {in_flight} groups in flight takes {steps} step(s) "
            f"of {config.updates_per_step} update(s)."
        )
    if algorithm.overlong_tokens > rollout.max_new_tokens:
        raise InputError(
            f"algorithm.overlong_tokens={algorithm.overlong_tokens} is above "
            f"rollout.max_new_tokens={rollout.max_new_tokens}."
        )
    if algorithm.name == "distill" and not algorithm.teacher_path:
        raise InputError("distill needs algorithm.teacher_path: the model to learn from.")
    if algorithm.supervised and algorithm.teacher_path:
        raise InputError(
            f"algorithm.teacher_path needs sampled responses, which {algorithm.name} has not."
        )


def check_evaluation_samples(config: Config) -> None:
    """Refuse `jaxrl eval --samples` where an evaluation has none."""
    if config.algorithm.supervised:
        raise InputError(
            f"--samples: {config.algorithm.name} is evaluated by its loss, and samples nothing. "
            "To sample, add --config.algorithm.name=grpo."
        )


def changed_scoring(config: Config) -> list[str]:
    """The settings of the reward functions that were changed from their defaults."""
    defaults = flatten(Config())
    changed = [name for name, value in flatten(config).items() if value != defaults[name]]
    scoring = [name for name in changed if name.startswith("reward.")]
    return [name for name in scoring if name != "reward.max_unscored_share"]


def unused_settings(given: Config) -> list[str]:
    """The settings that were changed from their defaults, and that others leave without effect."""
    config = resolve(given)
    algorithm = config.algorithm
    values = flatten(given)
    defaults = flatten(Config())
    sampling = {name for name in values if name.startswith(("rollout.", "reward.", "eval."))}
    sampling -= {"rollout.prompts_per_step", "eval.every_steps"}
    if all(own.keys() <= {"every_steps"} for own in (config.eval.by_set or {}).values()):
        sampling.discard("eval.by_set")
    temperatures = [config.eval.of_set(name).temperature for name in config.data.eval_sets]
    is_synchronous = config.rollout.prompts_in_flight == config.rollout.prompts_per_step
    names = {*config.data.sources, *config.data.eval_sets}
    has_own_rewards = bool(names) and names <= set(config.reward.by_source or {})
    # Each rule is a condition, and the settings that have no effect when it holds.
    rules = [
        (bool(config.rollout.agent), _PROMPTS),
        (not config.rollout.agent, _EPISODES),
        (not config.rollout.keeps_masks, ["rollout.keep_sampling_mask"]),
        (bool(config.rollout.agent) and is_synchronous, ["rollout.round_tokens"]),
        (algorithm.supervised, [*sampling, *SUPERVISED_SETTINGS, "algorithm.mask_truncated"]),
        (algorithm.pairwise, [*_TOKEN_LOSS, "data.answer_key"]),
        (not algorithm.pairwise, ["algorithm.dpo_beta"]),
        (algorithm.surrogate not in ("clipped", "sequence_clipped", "cispo"), _CLIPS),
        (algorithm.surrogate not in ("clipped", "sequence_clipped"), ["algorithm.dual_clip"]),
        (algorithm.aggregation != "fixed_length", ["algorithm.normaliser_tokens"]),
        (algorithm.correction == "none", _CORRECTION_BOUNDS),
        (algorithm.correction == "truncate_carried" and is_synchronous, _CORRECTION_BOUNDS),
        (algorithm.correction != "mask", ["algorithm.correction_low"]),
        (not algorithm.kl_weight, ["algorithm.kl_estimator"]),
        (not algorithm.overlong_tokens, ["algorithm.overlong_penalty"]),
        (not algorithm.min_scored, _OVERLONG),
        (not algorithm.teacher_path, ["algorithm.teacher_weight"]),
        (not algorithm.has_critic, _CRITIC),
        (config.updates_per_step == 1, [*_CLIPS, "algorithm.dual_clip"]),  # the ratio is 1
        (algorithm.supervised or config.run.epoch_limit == 1, ["data.skip_solved_above"]),
        (has_own_rewards, ["reward.functions"]),
        (has_own_rewards and isinstance(config.reward.weights, tuple), ["reward.weights"]),
        (not any(temperatures), ["eval.top_p", "eval.top_k"]),
        (config.optimizer.function is not None, _ADAMW),
        (config.optimizer.decay == "constant", _DECAY),
        (not config.model.lora_rank, ["model.lora_alpha", "model.lora_targets"]),
    ]
    unused = {name for holds, names in rules if holds for name in names}
    return [name for name, value in values.items() if name in unused and value != defaults[name]]
