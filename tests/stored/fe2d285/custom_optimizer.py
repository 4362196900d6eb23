"""The optimizer of the stored run `custom_optimizer`."""

import optax


def momentum(learning_rate):
    """Its state has a step count and two arrays for each weight, in two classes."""
    return optax.chain(optax.ema(0.5), optax.sgd(learning_rate, momentum=0.9))
