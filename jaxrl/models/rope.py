"""Rotary position embeddings (RoPE), and their scaling to longer contexts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl.errors import InputError

_ORIGINAL = "original_max_position_embeddings"
# For each type: the settings that it needs, and those that it may have.
_TYPES: dict[str, tuple[set[str], set[str]]] = {
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL}, set()),
    "yarn": (
        {"factor"},
        {"attention_factor", "beta_fast", "beta_slow", "llama_4_scaling_beta", _ORIGINAL},
    ),
    "proportional": (set(), {"factor", "partial_rotary_factor"}),
    "longrope": ({_ORIGINAL}, {"factor", "attention_factor"}),
}
# Text has one position on all axes of a multimodal RoPE, and the context is a setting of its own.
_IRRELEVANT = ("mrope_section", "mrope_interleaved", "max_position_embeddings")
_WITHOUT_EFFECT = (("partial_rotary_factor", 1), ("truncate", True), ("llama_4_scaling_beta", 0))
LONG_YARN: dict[str, Any] = {"rope_type": "yarn", "factor": 4.0, _ORIGINAL: 32768}
"""The `rope_scaling` that Qwen's makers give for long texts."""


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
    llama_4_scaling_beta: float = 0.0
    """Queries grow by this times the logarithm of how many original contexts lie behind them."""
    partial_rotary_factor: float = 1.0
    """The share of the frequencies that are not 0, in the `proportional` type."""
    short_factor: tuple[float, ...] = ()
    """LongRoPE's divisor of each frequency, within the original context."""
    long_factor: tuple[float, ...] = ()
    """The same for a longer sequence."""
    is_long: bool = False
    """Whether `model.long_rope` chose this: the long factors at all positions, or `LONG_YARN`."""

    def can_add_yarn(self, context: int) -> bool:
        """Whether `LONG_YARN` suits a model with this scaling and context, and lengthens it."""
        original = LONG_YARN[_ORIGINAL]
        return self.rope_type == "default" and original <= context < LONG_YARN["factor"] * original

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
        if self.rope_type == "longrope":
            return unscaled / np.array(self.long_factor if self.is_long else self.short_factor)
        is_turned = pairs < int(self.partial_rotary_factor * head_dim // 2)
        return np.where(is_turned, unscaled / self.factor, 0)


class Rotation(NamedTuple):
    """How RoPE turns the queries and keys of some tokens."""

    cos: Float[Array, "*batch 1 pairs"]
    sin: Float[Array, "*batch 1 pairs"]
    query_factor: Float[Array, "*batch 1 1"] | None

    def keys(self, x: Float[Array, "*batch heads dim"]) -> Array:
        return self._turn(x).astype(x.dtype)

    def queries(self, x: Float[Array, "*batch heads dim"], scale: float) -> Array:
        factor = scale if self.query_factor is None else scale * self.query_factor
        return (factor * self._turn(x)).astype(x.dtype)

    def _turn(self, x: Array) -> Array:
        pairs = self.cos.shape[-1]
        first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate([*turned, rest], -1)


@dataclass(frozen=True, kw_only=True)
class Rope:
    """One layer's RoPE. It turns the first `dim` numbers of a head."""

    theta: float
    scaling: RopeScaling
    dim: int

    def rotation(self, positions: Int[Array, "*batch"]) -> Rotation:
        scaling = self.scaling
        positions = positions[..., None, None]
        angles = positions * scaling.frequencies(self.theta, self.dim).astype(np.float32)
        # XLA:CPU would compute a cosine again for each layer and head, but it keeps the result of a
        # division. The barrier hides from it that the divisor is 1.
        one = jax.lax.optimization_barrier(jnp.ones((), jnp.float32))
        query_factor = None
        if scaling.llama_4_scaling_beta:
            contexts = jnp.maximum(positions, 0) // scaling.original_max_position_embeddings
            query_factor = 1 + scaling.llama_4_scaling_beta * jnp.log1p(contexts)
        return Rotation(
            cos=scaling.attention_factor * jnp.cos(angles) / one,
            sin=scaling.attention_factor * jnp.sin(angles) / one,
            query_factor=query_factor,
        )


def read_scaling(settings: Mapping[str, Any], context: int, where: str) -> RopeScaling:
    """The scaling in a config's `rope_scaling`, or in its `rope_parameters` without the theta.

    `context` is the model's context length, and `where` begins each error message.
    """
    values = {
        name: value
        for name, value in settings.items()
        if value is not None and name not in _IRRELEVANT
    }
    old_name = values.pop("type", "default")
    kind = values.pop("rope_type", old_name)
    if not isinstance(kind, str) or kind not in _TYPES:
        raise InputError(f"{where} of type {kind!r} is not supported.")
    lists = _take_factor_lists(values, where) if kind == "longrope" else {}
    if kind == "yarn" and values.get("mscale") and values.get("mscale_all_dim"):
        _take_mscale(values, where)
    needed, optional = _TYPES[kind]
    missing = sorted(needed - values.keys())
    if missing:
        raise InputError(f"{where} lacks {', '.join(missing)}.")
    for name, value in values.items():
        if (name, value) in _WITHOUT_EFFECT:
            continue
        is_positive = type(value) in (int, float) and 0 < value < math.inf
        if name not in needed | optional or not is_positive:
            raise InputError(
                f"{where}: {name}={value!r} is not supported for the type {kind!r}. "
                "To go without it, remove it from a copy of the model's folder."
            )
    values = {name: float(values[name]) for name in values.keys() & (needed | optional)}
    if kind == "yarn":
        values.setdefault(_ORIGINAL, context)
        values.setdefault("attention_factor", 1 + 0.1 * math.log(max(1, values["factor"])))
    if kind == "longrope":
        if values[_ORIGINAL] < 2:
            raise InputError(f"{where}: {_ORIGINAL} must be at least 2.")
        stretch = math.log(max(1, values.pop("factor", context / values[_ORIGINAL])))
        values.setdefault("attention_factor", (1 + stretch / math.log(values[_ORIGINAL])) ** 0.5)
    scaling = RopeScaling(rope_type=kind, **values, **lists)
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise InputError(f"{where}: high_freq_factor must be above low_freq_factor.")
    return scaling


def _take_factor_lists(values: dict[str, Any], where: str) -> dict[str, Any]:
    lists = {}
    for name in ("short_factor", "long_factor"):
        factors = values.pop(name, None)
        is_numbers = isinstance(factors, list) and all(type(x) in (int, float) for x in factors)
        if not is_numbers or not all(0 < factor < math.inf for factor in factors):
            raise InputError(f"{where}: {name} must be a list of numbers above 0.")
        lists[name] = tuple(map(float, factors))
    return lists


def _take_mscale(values: dict[str, Any], where: str) -> None:
    """Turn the two `mscale` settings of YaRN into the attention factor that they stand for."""
    scales = [values.pop("mscale"), values.pop("mscale_all_dim")]
    if not all(type(number) in (int, float) for number in [*scales, values.get("factor")]):
        raise InputError(f"{where}: factor, mscale and mscale_all_dim must be numbers.")
    above, below = (1 + 0.1 * scale * math.log(max(1, values["factor"])) for scale in scales)
    values.setdefault("attention_factor", above / below)
