"""Several sets of prompts by name: a run's training sources, or its evaluation sets."""

import hashlib
import json
from collections.abc import Mapping

import numpy as np

from jaxrl.data.prompts import PromptSet

NamedSets = Mapping[str, PromptSet]
"""A set that the user has not named has the empty name."""


def fingerprint(sets: NamedSets) -> str:
    """A hash of the sets' names and rows. For a set without a name, it is that set's own."""
    if "" in sets:
        return sets[""].fingerprint
    pairs = [(name, prompts.fingerprint) for name, prompts in sets.items()]
    return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()


def joined_lengths(sets: NamedSets) -> np.ndarray:
    return np.concatenate([prompts.lengths for prompts in sets.values()])


def label(setting: str, name: str) -> str:
    """What messages call one set of a setting."""
    return f"{setting} {name}".strip()
