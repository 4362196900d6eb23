"""Bring an answer's notation to a plain form, and read it if it is just a number."""

import re
from decimal import Decimal
from typing import NamedTuple

_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox)\s*\{([^{}]*)\}")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\?\$|[€£¥]|(?<!\\)\\[()\[\]!]|\\displaystyle", ""),
        (r"(?<!\\)\\[,;: ]|[~\s]+", " "),
        (r"\{,\}", ","),
        (r"\\%| percent\b", "%"),
        ("\u2212", "-"),
        ("\u00b1", r"\\pm "),
        (r"\u00d7|(?<=\d) x (?=\d)", r"\\times "),
        (r"√(\d+|\w)", r"\\sqrt{\1}"),
        (r"(\\[dt]?frac) ?(\d) ?(\d)", r"\1{\2}{\3}"),
        (r"([_^])(\d) (?=\d)", r"\1{\2} "),
        (r"(?<=[a-zA-Z]{2})!+ ?$", ""),
        (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    ]
]
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_NUMBER = re.compile(
    r"""
    (?P<value> [-+]? (?: (?: [1-9]\d{0,2} (?:[, ]\d{3})+ | \d+ ) (?:\.\d+)? | \.\d+ )
               (?: [eE][-+]?\d{1,3} )? )
    (?: \ * (?: (?P<percent>%) | (?P<scale>hundred|thousand|million|billion|trillion) ) )?
    (?: \ + (?!or\b|sin\b|cos\b|tan\b|log\b) [a-zA-Z]{3,} (?: [ /]+ (?!or\b) [a-zA-Z]+ )* )?
    """,
    re.VERBOSE | re.ASCII,
)
_BARE_NUMBER = re.compile(r"-?\d+(?:\.\d+)?", re.ASCII)


class Number(NamedTuple):
    """An answer that is a plain number, with or without a percent sign."""

    value: Decimal
    percent: bool

    def equals(self, other: "Number") -> bool:
        """Whether both are the same number. 50% is both 50 and 0.5: data sets write either."""
        if self.value == other.value or self.percent == other.percent:
            return self.value == other.value
        if self.percent:
            return self.value == other.value * 100
        return other.value == self.value * 100


def tidy(answer: str) -> str:
    """The answer without delimiters, currency signs, spacing commands and a closing full stop."""
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    answer = answer.strip().rstrip(". ")
    # math-verify drops trailing text as a unit, and with it the 19 of `18 \text{ or 19}`.
    if _TEXT.fullmatch(answer) or any(re.search(r"\d", text) for text in _TEXT.findall(answer)):
        return unwrap_text(answer).rstrip(".")
    return answer


def unwrap_text(answer: str) -> str:
    """The answer with each LaTeX text command replaced by its content."""
    return " ".join(_TEXT.sub(r" \1 ", answer).split())


def read_number(tidied: str) -> Number | None:
    """The number in "1,250", "12.5%", "2 million" or "18 eggs"; None for anything else."""
    match = _NUMBER.fullmatch(unwrap_text(tidied))
    if not match:
        return None
    value = Decimal(re.sub("[, ]", "", match["value"]))
    if match["scale"]:
        value = value.scaleb(_SCALES[match["scale"]])
    return Number(value=value, percent=bool(match["percent"]))


def is_number(answer: str) -> bool:
    """Whether the answer is a plain number as it stands, so that `math` can surely read it."""
    return bool(_BARE_NUMBER.fullmatch(answer) or _NUMBER.fullmatch(answer))
