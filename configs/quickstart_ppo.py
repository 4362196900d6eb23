"""The quickstart's task by PPO: a critic is the baseline, so one sample for a prompt is enough."""

import jaxrl


def get_config():
    config = jaxrl.default_config()
    config.model.path = "example:reverse"
    config.model.random_weights = True
    config.data.train = "example:reverse/train.jsonl"
    config.data.eval = "example:reverse/eval.jsonl"
    config.rollout.prompts_per_step = 256
    config.rollout.samples_per_prompt = 1
    config.rollout.max_new_tokens = 4
    config.reward.functions = ["exact", "jaxrl.examples.rewards:matching_places"]
    config.reward.weights = [0.1, 1.0]
    config.algorithm.name = "ppo"
    config.algorithm.entropy_weight = 0.1
    config.optimizer.learning_rate = 1e-3
    config.run.max_steps = 300
    config.eval.every_steps = 50
    return config
