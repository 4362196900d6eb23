"""The built-in rewards, which `reward.functions` names with one word."""

import re
from collections.abc import Callable
from typing import Any

from jaxrl.config.schema import RewardConfig
from jaxrl.errors import InputError
from jaxrl.rewards.choice import choice
from jaxrl.types import Sample

Reward = Callable[[Sample], Any]


def exact(sample: Sample) -> float | None:
    """1 if the completion is the answer, apart from white space around either."""
    if sample.answer is None:
        return None
    return float(sample.completion.strip() == sample.answer.strip())


def _math(_: RewardConfig) -> Reward:
    from jaxrl.rewards.maths import math  # SymPy is slow to import

    return math


def _regex(config: RewardConfig) -> Reward:
    pattern = _compile("answer_pattern", config.answer_pattern, re.NOFLAG)

    def regex(sample: Sample) -> float | None:
        if sample.answer is None:
            return None
        matches = list(pattern.finditer(sample.completion))
        group = 1 if pattern.groups else 0
        given = matches[-1][group] if matches else None
        return float(given is not None and given.strip() == sample.answer.strip())

    return regex


def _format(config: RewardConfig) -> Reward:
    pattern = _compile("format_pattern", config.format_pattern, re.DOTALL)
    return lambda sample: float(bool(pattern.fullmatch(sample.completion)))


def _compile(setting: str, pattern: str | None, flags: re.RegexFlag) -> re.Pattern[str]:
    if not pattern:
        raise InputError(f"reward.{setting} is not set, and reward.functions needs it.")
    try:
        return re.compile(pattern, flags)
    except (re.error, OverflowError) as error:
        raise InputError(f"reward.{setting} is not a regular expression: {error}.") from error


BUILT_IN: dict[str, Callable[[RewardConfig], Reward]] = {
    "choice": lambda _: choice,
    "exact": lambda _: exact,
    "format": _format,
    "math": _math,
    "regex": _regex,
}
"""For each name, a function that makes the reward from the settings."""

READ_ANSWERS = frozenset(BUILT_IN) - {"format"}
"""The built-in rewards that need the row's answer."""
