"""The frequencies of rotary position embeddings (RoPE), and their scaling to longer contexts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl.errors import InputError

_ORIGINAL = "original_max_position_embeddings"
# For each type: the settings that it needs, and those that it may have.
_TYPES: dict[str, tuple[set[str], set[str]]] = {
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL}, set()),
    "yarn": ({"factor"}, {"attention_factor", "beta_fast", "beta_slow", _ORIGINAL}),
}


@dataclass(frozen=True)
class RopeScaling:
    """How a model stretches RoPE beyond its original context. The default does not stretch it.

    The fields have their names in transformers.
    """

    rope_type: str = "default"
    factor: float = 1.0
    original_max_position_embeddings: float = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float = 1.0
    """A factor on both queries and keys."""

    def frequencies(self, theta: float, head_dim: int) -> np.ndarray:
        """The angle per position, for each pair of a head's dimensions.

        Linear scaling divides all frequencies by `factor`. Llama 3 and YaRN divide only those that
        make few turns in the original context, keep those that make many, and blend in between.
        """
        pairs = np.arange(head_dim // 2)
        unscaled = theta ** (-2 * pairs / head_dim)
        # A frequency times this is the number of turns that it makes in the original context.
        turns_per_frequency = self.original_max_position_embeddings / (2 * math.pi)
        if self.rope_type == "llama3":
            turns = unscaled * turns_per_frequency
            band = (self.low_freq_factor, self.high_freq_factor)
            return unscaled * np.interp(turns, band, (1 / self.factor, 1))
        if self.rope_type == "yarn":

            def pair_that_makes(turns: float) -> float:
                return head_dim / 2 * math.log(turns_per_frequency / turns, theta)

            first = max(0, math.floor(pair_that_makes(self.beta_fast)))
            last = min(head_dim - 1, math.ceil(pair_that_makes(self.beta_slow)))
            band = (first, max(last, first + 1e-3))
            return unscaled * np.interp(pairs, band, (1, 1 / self.factor))
        return unscaled / self.factor


def read_scaling(settings: Mapping[str, Any], context: int, where: str) -> RopeScaling:
    """The scaling in a config's `rope_scaling`, or in its `rope_parameters` without the theta.

    `context` is the model's context length, and `where` begins each error message.
    """
    values = {name: value for name, value in settings.items() if value is not None}
    old_name = values.pop("type", "default")
    kind = values.pop("rope_type", old_name)
    if not isinstance(kind, str) or kind not in _TYPES:
        raise InputError(f"{where} of type {kind!r} is not supported.")
    needed, optional = _TYPES[kind]
    missing = sorted(needed - values.keys())
    if missing:
        raise InputError(f"{where} lacks {', '.join(missing)}.")
    for name, value in values.items():
        if (name, value) in (("partial_rotary_factor", 1), ("truncate", True)):
            continue  # These values change nothing.
        if name not in needed | optional or type(value) not in (int, float) or value <= 0:
            raise InputError(
                f"{where}: {name}={value!r} is not supported for the type {kind!r}. "
                "To go without it, remove it from a copy of the model's folder."
            )
    values = {name: float(values[name]) for name in values.keys() & (needed | optional)}
    if kind == "yarn":
        values.setdefault(_ORIGINAL, context)
        values.setdefault("attention_factor", 1 + 0.1 * math.log(max(1, values["factor"])))
    scaling = RopeScaling(rope_type=kind, **values)
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise InputError(f"{where}: high_freq_factor must be above low_freq_factor.")
    return scaling
