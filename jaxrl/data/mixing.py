"""Whose turn it is among weighted sources.

Grain's own mixer rounds its weights, and cannot change them from step to step.
"""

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
_CREDIT_DENOMINATOR = 10**18
"""Weights that keep changing would otherwise make the credits ever longer fractions."""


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
    """Smooth weighted round-robin, in exact arithmetic.

    At each turn every source gains its share as credit. The one with the most is chosen, and pays
    1. With fixed weights the choices repeat, and every period has exactly those shares.
    """

    def __init__(self, names: Collection[str]) -> None:
        self.credits = dict.fromkeys(names, Fraction(0))

    def choose(self, weights: Mapping[str, Fraction]) -> str:
        """One of the sources in `weights`. The others keep their credit for later."""
        if len(weights) == 1:
            return next(iter(weights))
        total = sum(weights.values())
        for name, weight in weights.items():
            credit = self.credits[name] + weight / total
            self.credits[name] = credit.limit_denominator(_CREDIT_DENOMINATOR)
        chosen = max(sorted(weights), key=self.credits.__getitem__)
        self.credits[chosen] -= 1
        return chosen
