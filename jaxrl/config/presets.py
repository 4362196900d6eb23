"""The presets: for each `algorithm.name`, the settings in which it differs from `grpo`."""

from typing import Any

from jaxrl.config.schema import Config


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
    "dpo": {"algorithm.advantage": "one", "algorithm.surrogate": "reinforce"},
    "ppo": {
        "algorithm.advantage": "gae",
        "algorithm.aggregation": "token_mean",
        "algorithm.kl_estimator": "k1",
    },
}
