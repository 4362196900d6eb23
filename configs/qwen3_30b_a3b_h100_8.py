"""Qwen3 30B-A3B on eight H100s, with responses of up to 16k tokens, on maths problems.

Give the rows with --config.data.train. docs/pods.md has this job's memory.
"""

import jaxrl


def get_config():
    config = jaxrl.default_config()
    config.model.path = "Qwen/Qwen3-30B-A3B"
    config.model.remat = True
    config.mesh.expert = 8
    config.data.max_prompt_tokens = 512
    config.rollout.prompts_per_step = 64
    config.rollout.samples_per_prompt = 16
    config.rollout.max_new_tokens = 16384
    config.reward.functions = ["jaxrl.examples.rewards:last_number"]
    config.optimizer.learning_rate = 1e-6
    config.optimizer.warmup_updates = 10
    config.run.max_steps = 500
    config.eval.every_steps = 50
    config.checkpoint.every_seconds = 900
    return config
