"""The roots of all random keys. Each depends on the seed and a purpose, never on the layout."""

import enum

import numpy as np


class Purpose(enum.IntEnum):
    """What a stream of random numbers is for.

    The values are part of what a seed means, and must not change.
    """

    WEIGHTS = 1
    SHUFFLE = 2
    TRAIN = 3
    EVAL = 4
    MINIBATCHES = 5


def root_key(seed: int, purpose: Purpose) -> np.ndarray:
    """The raw Threefry key for a purpose: two unsigned 32-bit words, equal on every host."""
    return np.random.SeedSequence([seed, int(purpose)]).generate_state(2)
