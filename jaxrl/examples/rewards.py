"""Rewards for the example tasks. They give credit where `exact` gives none."""

import re
from decimal import Decimal

from jaxrl.types import Sample

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def matching_places(sample: Sample) -> float:
    """The share of the answer's characters that are in place. Its end counts as one of them."""
    wanted = [*(sample.answer or ""), "stop"]
    given = [*sample.completion, sample.stop_reason]
    return sum(a == b for a, b in zip(given, wanted, strict=False)) / len(wanted)


def number_only(sample: Sample) -> float:
    """Half for starting with a digit, and the other half for being only a number."""
    text = sample.completion.strip()
    return (text[:1].isdecimal() + text.isdecimal()) / 2


def last_number(sample: Sample) -> float | None:
    """1 if the last number in the completion is the answer. Unscored if that is not a number."""
    answer = _NUMBER.fullmatch((sample.answer or "").strip())
    if not answer:
        return None
    numbers = _NUMBER.findall(sample.completion)
    if not numbers:
        return 0.0
    return float(_as_decimal(numbers[-1]) == _as_decimal(answer[0]))


def _as_decimal(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
