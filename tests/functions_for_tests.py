"""Filters, advantages, surrogates and optimizers that the tests name in their configs."""

import numpy as np


def keep_odd_draws(rewards, samples):
    return samples[0].sample_index // len(samples) % 2 == 1


def keep_marked(rewards, samples):
    return samples[0].row["keep"]


def forgets_to_return(rewards, samples):
    samples[0].row.clear()


def unchanged(rewards, samples):
    return rewards


def per_token(rewards, samples):
    return [r / [len(s.tokens) for s in group] for r, group in zip(rewards, samples, strict=True)]


def one_too_few(rewards, samples):
    return [r[1:] for r in rewards]


def infinite(rewards, samples):
    return [r * np.inf for r in rewards]


def squared_surrogate(logprobs, old_logprobs, advantages):
    return advantages * (logprobs - old_logprobs) ** 2


def summed_surrogate(logprobs, old_logprobs, advantages):
    return (advantages * logprobs).sum()


def branches_on_the_rate(learning_rate):
    return 1 if learning_rate > 0 else 0


def keep_most_draws(rewards, samples):
    return samples[0].sample_index // len(samples) % 5 != 3


def stores_the_rate(learning_rate):
    import optax

    return optax.inject_hyperparams(optax.sgd)(learning_rate=learning_rate)


def always_a_call(text, tools):
    return "", [{"name": tools[0]["function"]["name"], "arguments": {"text": text}}]


def shifting_weights(step):
    return {"few": 3, "many": 1} if step <= 4 else {"few": 0, "many": 1 + step}


def weights_that_fail_late(step):
    return {"few": 1, "many": 1 if step < 3 else -1}
