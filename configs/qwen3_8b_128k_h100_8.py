"""Qwen3 8B on eight H100s, with sequences of up to 128k tokens. All eight share each row.

Give the rows with --config.data.train. docs/pods.md has this job's memory.
"""

import jaxrl


def get_config():
    config = jaxrl.default_config()
    config.model.path = "Qwen/Qwen3-8B"
    config.model.long_rope = True  # Without YaRN, the context is 40,960 tokens.
    config.model.remat = True
    config.mesh.sequence = 8
    config.data.max_prompt_tokens = 98304
    config.rollout.prompts_per_step = 32
    config.rollout.samples_per_prompt = 8
    config.rollout.max_new_tokens = 32768
    config.reward.functions = ["jaxrl.examples.rewards:last_number"]
    config.optimizer.learning_rate = 1e-6
    config.optimizer.warmup_updates = 10
    config.run.max_steps = 500
    config.eval.every_steps = 50
    config.checkpoint.every_seconds = 900
    return config
