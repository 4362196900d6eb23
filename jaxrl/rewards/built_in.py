"""The built-in rewards, which `reward.functions` names with one word."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxrl.config.schema import RewardConfig
from jaxrl.errors import InputError
from jaxrl.rewards.choice import choice
from jaxrl.tokenization import thinking
from jaxrl.types import Sample, Submission

Reward = Callable[[Sample], Any]

_TAGS = thinking.TOKENS | {"<answer>", "</answer>"}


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

_MATCH_ALL_THE_TEXT = ("exact", "format")


def on_whole_turn(name: str, config: RewardConfig) -> Callable[[list[Submission]], Any]:
    """A built-in reward that judges the assistant's turn, with the start that the prompt holds."""
    reward = BUILT_IN[name](config)

    def call(submissions: list[Submission]) -> Any:
        (submission,) = submissions
        opening = submission.opening
        response = submission.tagged_text
        value = reward(replace(submission.sample, completion=opening + response))
        is_thinking = thinking.left_open(opening)
        if value == 0 and opening and not is_thinking and name in _MATCH_ALL_THE_TEXT:
            # The opening may be a lead-in, or the empty thinking of `enable_thinking=False`.
            return reward(replace(submission.sample, completion=response))
        return value

    return call


def is_tag(token: str, config: RewardConfig) -> bool:
    """Whether a built-in reward looks for this special token, which must then stay in its text."""
    patterns = (config.format_pattern, config.answer_pattern or "")
    return token in _TAGS or any(token in pattern.replace("\\", "") for pattern in patterns)
