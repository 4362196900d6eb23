"""Every random key starts here, from the seed and a purpose: never from a host or a slot."""

import enum

import numpy as np


class Purpose(enum.IntEnum):
    """The values are part of what a seed means, and must not change."""

    WEIGHTS = 1
    SHUFFLE = 2
    TRAIN = 3
    EVAL = 4
    MINIBATCHES = 5


def root_key(seed: int, purpose: Purpose) -> np.ndarray:
    """Two unsigned 32-bit words: a raw Threefry key, equal on every host."""
    return np.random.SeedSequence([seed, int(purpose)]).generate_state(2)
