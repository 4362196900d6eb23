"""Qwen3.5 4B with LoRA on one H100, with responses of up to 16k tokens, on maths problems.

Give the rows with --config.data.train. docs/pods.md has this job's memory.
"""

import jaxrl


def get_config():
    config = jaxrl.default_config()
    config.model.path = "Qwen/Qwen3.5-4B"
    config.model.remat = True
    config.model.lora_rank = 32
    config.data.max_prompt_tokens = 512
    config.rollout.prompts_per_step = 32
    config.rollout.samples_per_prompt = 8
    config.rollout.max_new_tokens = 16384
    config.reward.functions = ["jaxrl.examples.rewards:last_number"]
    config.optimizer.learning_rate = 1e-5
    config.optimizer.warmup_updates = 10
    config.run.max_steps = 500
    config.eval.every_steps = 50
    config.checkpoint.every_seconds = 900
    return config
