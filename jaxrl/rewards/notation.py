"""Bring an answer's notation to a plain form, and read it if it is a number or a time of day."""

import re
from decimal import Decimal
from typing import NamedTuple

_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox)\s*\{([^{}]*)\}")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\?\$|[€£¥]|(?<!\\)\\[()\[\]]|(?<!\\)\\! *", ""),
        (r"(?<!\\)\\[,;: ]|[~\s]+", " "),
        (r" ?\{ ?, ?\}(?=\d{3}\b)", ","),
        (r"(?<=\d)\{,\}(?=\d)", "."),
        (r"\\%| percent(?:age)?\b", "%"),
        ("°", r"^{\\circ}"),
        (r"\u00d7|(?<=\d) x (?=\d)", r"\\times "),
        (r"√(\d+|\w)", r"\\sqrt{\1}"),
        (r"\*\*", "^"),
        (r"\\(?:begin|end)\{align(?:ed)?\*?\}|(?:\\\\ ?)?&(?= ?=)", ""),
        (r"(?<=[a-zA-Z]{2})!+ ?$", ""),
        (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    ]
]
WORD = r"""
    (?<![\\a-zA-Z]) (?! (?:arc)?(?:sin|cos|tan)\b | log\b | inf(?:inity)?\b )
    (?= [a-zA-Z]*? (?P<letter>[a-zA-Z]) (?:[aeiou] | (?P=letter) | s\b) ) [a-zA-Z]{3,}
"""
"""A verbose pattern for a word of prose. A product such as `abc` or `mgh` is none: a word has a
vowel after its first letter, a double letter or a plural s."""

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_UNIT = re.compile(
    rf"""
    (?: (?<=[\d}}%]) | (?<=hundred) | (?<=housand) | (?<=illion) ) [ ]
    (?!{"|".join(_SCALES)}) (?: {WORD} | (?:[kcm]m|[km]g|and(?=[ ]\w\w))\b )
    (?: [ /] (?!or\b) [a-zA-Z]+ )*+ (?: \^\{{?[23]\}}? )? $
    """,
    re.VERBOSE,
)
_NUMBER = re.compile(
    rf"""
    (?P<value> [-+]? (?: (?: [1-9]\d{{0,2}} (?:[, ]\d{{3}})+ | \d+ ) (?:\.\d+)? | \.\d+ )
               (?: [eE][-+]?\d{{1,3}} )? )
    (?: \ * (?: (?P<percent>%) | (?P<scale>{"|".join(_SCALES)}) ) )?
    """,
    re.VERBOSE | re.ASCII,
)
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_TIME = re.compile(r"(\d\d?)(?: ?: ?([0-5]\d))?(?: ?([ap])\.? ?m\.?)?", re.IGNORECASE)


class Number(NamedTuple):
    """An answer that is a plain number, with or without a percent sign."""

    value: Decimal
    percent: bool

    @property
    def is_rounded(self) -> bool:
        """Whether it has six digits, and the six decimal places to which math-verify rounds."""
        places = f"{self.value:f}".partition(".")[2]
        return min(len(places), len(self.value.as_tuple().digits)) >= 6

    def equals(self, other: "Number") -> bool:
        """Whether both are the same number. 50% is both 50 and 0.5: data sets write either."""
        if self.value == other.value or self.percent == other.percent:
            return self.value == other.value
        if self.percent:
            return self.value == other.value * 100
        return other.value == self.value * 100


class Time(NamedTuple):
    """An answer that is a time of day. `half` is "a" or "p", or empty if it is not stated."""

    hour: int
    minute: int
    half: str

    @property
    def may_be_ratio(self) -> bool:
        """Whether it could also be a ratio, as 7:32 could and 7:05 could not."""
        return not self.half and self.minute >= 10

    def equals(self, other: "Time | None") -> bool:
        """Whether both are the same time. Either may leave out "a.m." or "p.m."."""
        if other is None or {self.half, other.half} == {"a", "p"}:
            return False
        return self.hour == other.hour and self.minute == other.minute


def tidy(answer: str) -> str:
    """The answer without delimiters, currency signs, spacing commands and closing punctuation."""
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    answer = answer.strip().rstrip(".,; ")
    # math-verify drops trailing text as a unit, and with it the 19 of `18 \text{ or 19}`.
    if _TEXT.fullmatch(answer) or re.search(r"(?<!\^)\d", " ".join(_TEXT.findall(answer))):
        return unwrap_text(answer).rstrip(".")
    return answer


def unwrap_text(answer: str) -> str:
    """The answer with each LaTeX text command replaced by its content."""
    return " ".join(_TEXT.sub(r" \1 ", answer).split())


def without_unit(tidied: str) -> str:
    """The answer without the words that follow its last number, as in "3/4 cups" or "9 km/h"."""
    return _UNIT.sub("", tidied)


def same_text(first: str, second: str) -> bool:
    """Whether two tidied answers are the same, but for letter case, spaces and text commands."""
    left, right = (_IDLE_SPACE.sub("", unwrap_text(text)).casefold() for text in (first, second))
    return left == right


def read_time(tidied: str) -> Time | None:
    """The time in "5:15", "5:15 p.m." or "5"; None for anything else."""
    match = _TIME.fullmatch(without_unit(unwrap_text(tidied)))
    if not match:
        return None
    return Time(hour=int(match[1]), minute=int(match[2] or 0), half=(match[3] or "").lower())


def read_number(tidied: str) -> Number | None:
    """The number in "1,250", "12.5%", "2 million" or "18 eggs"; None for anything else."""
    match = _NUMBER.fullmatch(without_unit(unwrap_text(tidied)))
    if not match:
        return None
    value = Decimal(re.sub("[, ]", "", match["value"]))
    if match["scale"]:
        value = value.scaleb(_SCALES[match["scale"]])
    return Number(value=value, percent=bool(match["percent"]))


def is_number(answer: str) -> bool:
    """Whether the answer is a plain number as it stands, so that `math` can surely read it."""
    return bool(_NUMBER.fullmatch(answer))
