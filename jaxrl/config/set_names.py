"""Checks of the settings that refer to training sources and evaluation sets by their names."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from jaxrl.config.schema import Config
from jaxrl.errors import InputError, suggest


def check_mixture(config: Config) -> None:
    """Refuse `data.weights` where it has no sources to weigh, or leaves the run no end."""
    weights = config.data.weights
    if weights is None:
        return
    if not isinstance(config.data.train, dict):
        raise InputError(
            "data.weights needs named sources: make data.train a map of names to files."
        )
    if config.run.max_steps is None or config.run.max_epochs is not None:
        raise InputError(
            "With data.weights each source wraps on its own, so the run has no epochs. Set "
            "run.max_steps, and leave run.max_epochs unset."
        )
    if isinstance(weights, dict):
        check_weights(weights, config.data.sources, "data.weights")


def check_weights(weights: Any, sources: Collection[str], setting: str) -> dict[str, float]:
    """The weights as numbers by name, if they are one for each source and not all 0."""
    if not isinstance(weights, Mapping):
        raise InputError(f"{setting} must be a map from sources to numbers, not {weights!r:.200}.")
    for name, weight in weights.items():
        if name not in sources:
            raise InputError(f"{setting}: {_none_of(str(name), 'the sources', sources)}")
        if not _is_weight(weight):
            raise InputError(f"{setting}: {name} must be a number from 0 up, not {weight!r:.100}.")
    for name in sources:
        if name not in weights:
            raise InputError(f"{setting} lacks the source {name}; a weight of 0 leaves it out.")
    if not any(weights.values()):
        raise InputError(f"{setting}: all weights are 0.")
    return {name: float(weight) for name, weight in weights.items()}


def unknown_names(config: Config) -> list[str]:
    """A sentence for each entry of `eval.by_set` or `reward.by_source` that names no data."""
    eval_sets = [name for name in config.data.eval_sets if name]
    known = [name for name in config.data.sources if name] + eval_sets
    problems = [
        f"eval.by_set: {_none_of(name, 'the sets of data.eval', eval_sets)}"
        for name in config.eval.by_set or {}
        if name not in eval_sets
    ]
    return problems + [
        f"reward.by_source: {_none_of(name, 'the names in data.train and data.eval', known)}"
        for name in config.reward.by_source or {}
        if name not in known
    ]


def _is_weight(value: Any) -> bool:
    """Whether it is a finite number from 0 up, or an array of one, as optax's schedules give."""
    try:
        return not isinstance(value, str | bytes) and 0 <= float(value) < math.inf
    except (TypeError, ValueError, OverflowError):
        return False


def _none_of(name: str, kind: str, known: Collection[str]) -> str:
    listed = ", ".join(known) or "there are no names"
    return f"{name} is none of {kind} ({listed}).{suggest(name, known)}"
