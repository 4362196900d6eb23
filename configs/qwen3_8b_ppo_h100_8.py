"""Qwen3 8B by PPO, with a critic of the same size, on eight H100s, with responses of 16k tokens.

Give the rows with --config.data.train. docs/algorithms.md has this job's memory.
"""

import jaxrl


def get_config():
    config = jaxrl.default_config()
    config.model.path = "Qwen/Qwen3-8B"
    config.model.remat = True
    config.data.max_prompt_tokens = 512
    config.rollout.prompts_per_step = 2048
    config.rollout.samples_per_prompt = 1
    config.rollout.max_new_tokens = 16384
    config.reward.functions = ["jaxrl.examples.rewards:last_number"]
    config.algorithm.name = "ppo"
    config.critic.learning_rate = 5e-6
    config.critic.warmup_steps = 20
    config.optimizer.learning_rate = 1e-6
    config.optimizer.warmup_updates = 10
    config.run.max_steps = 500
    config.eval.every_steps = 50
    config.checkpoint.every_seconds = 900
    return config
