"""Llama 3.1 8B on eight GPUs of 80 GB, on maths problems with numbers for answers.

Give the rows with --config.data.train. Check its fit with `jaxrl plan --topology=h100-8`.
"""

import jaxrl


def get_config():
    config = jaxrl.default_config()
    config.model.path = "meta-llama/Llama-3.1-8B-Instruct"
    config.model.remat = True
    config.data.max_prompt_tokens = 512
    config.rollout.prompts_per_step = 128
    config.rollout.samples_per_prompt = 8
    config.rollout.max_new_tokens = 1024
    config.reward.functions = ["jaxrl.examples.rewards:last_number"]
    config.optimizer.learning_rate = 1e-6
    config.optimizer.warmup_updates = 10
    config.run.max_steps = 500
    config.eval.every_steps = 50
    config.checkpoint.every_seconds = 900
    return config
