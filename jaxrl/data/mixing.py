"""Whose turn it is among weighted sources.

Grain's own mixer rounds its weights, and cannot change them from step to step.
"""

import math
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction

from jaxrl.config.functions import find_function
from jaxrl.config.set_names import check_weights
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError, SharedRunError

Weights = Mapping[str, float]
WeightSchedule = Callable[[int], Weights]
"""The weights at a step. All hosts call it together."""

_SETTING = "data.weights"
_WEIGHT_DENOMINATOR = 10**6
"""Relative to the largest, a weight is read as a fraction this simple, so 0.3 to 0.1 is 3 to 1."""
_SCALE = 10**18
"""About what a weight of 1 is as a whole number: so much that rounding the credits is harmless."""


def load_schedule(spec: str, sources: Collection[str], hosts: HostGroup) -> WeightSchedule:
    """The user's function of the step, with its results checked. It is tried at once."""
    function = find_function(_SETTING, spec, "step")

    def checked(step: int) -> Weights | InputError:
        returned = function(step)
        try:
            return check_weights(returned, sources, f"{_SETTING} at step {step}")
        except InputError as error:
            return error

    def weights_at(step: int) -> Weights:
        weights = hosts.call_user_code(_SETTING, lambda: checked(step))
        if isinstance(weights, InputError):
            raise SharedRunError(str(weights))
        return weights

    try:
        weights_at(1)
    except SharedRunError as error:
        raise InputError(str(error)) from None
    return weights_at


def as_fractions(weights: Weights) -> dict[str, Fraction]:
    """The positive weights as exact numbers."""
    largest = Fraction(max(weights.values()))
    fractions = {}
    for name, weight in weights.items():
        if weight:
            exact = Fraction(weight) / largest
            simple = exact.limit_denominator(_WEIGHT_DENOMINATOR)
            fractions[name] = simple if abs(simple / exact - 1) < 1e-12 else exact
    return fractions


class RoundRobin:
    """Smooth weighted round-robin.

    At each turn every source gains its weight as credit. The one with the most is chosen, and pays
    the sum of the weights. With fixed weights the choices repeat, and every period has exactly
    those shares. It counts in whole numbers, as fractions would make many sources slow.
    """

    def __init__(self, credits: Mapping[str, Fraction]) -> None:
        """`credits` has each source's, in turns. They begin at 0."""
        self._price = math.lcm(*(credit.denominator for credit in credits.values()))
        """The credit that one turn costs."""
        self._credits = {name: int(credit * self._price) for name, credit in credits.items()}
        self._weights: Mapping[str, Fraction] = {}
        self._gains: dict[str, int] = {}

    def credit(self, name: str) -> Fraction:
        """A source's credit, in turns."""
        return Fraction(self._credits[name], self._price)

    def choose(self, weights: Mapping[str, Fraction]) -> str:
        """One of the sources in `weights`. The others keep their credit for later."""
        if len(weights) == 1:
            return next(iter(weights))
        if weights != self._weights:
            self._change_weights(weights)
        for name, gain in self._gains.items():
            self._credits[name] += gain
        chosen = max(self._gains, key=self._credits.__getitem__)
        self._credits[chosen] -= self._price
        return chosen

    def _change_weights(self, weights: Mapping[str, Fraction]) -> None:
        """Make the weights whole numbers, exactly if they are simple, and convert the credits."""
        denominator = math.lcm(*(weight.denominator for weight in weights.values()))
        scale = _SCALE if denominator > _SCALE else _SCALE // denominator * denominator
        self._weights = weights
        self._gains = {name: max(1, round(weights[name] * scale)) for name in sorted(weights)}
        price = sum(self._gains.values())
        self._credits = {name: round(self.credit(name) * price) for name in self._credits}
        self._price = price
