"""The `choice` reward, for multiple choice by letter."""

import re

from jaxrl.rewards.extraction import STATEMENT, marked_answers, visible
from jaxrl.rewards.notation import tidy, unwrap_text
from jaxrl.types import Sample

_ALONE = re.compile(r"[(\[]?([A-Za-z])[)\].:]*")
_LABEL = re.compile(r"^ *\(?([A-Z])(?:[).:](?!\w)| *$)|(?<!\w)\(([A-Z])\)", re.MULTILINE)
# "A" and "I" are also words.
_LETTER = r"\(?(?![AI] (?!or\b|and\b|because|since|as\b|is\b)[a-z])([A-Z])(?![\w'\u2019])\)?"
_FIRST = re.compile(rf"(?:(?i:option|choice) )?{_LETTER}")
_FURTHER = re.compile(rf"(?:\A[ ,/&]+|\A ?,? and |\b[Oo]r (?:[a-z]+ )?){_LETTER}")


def choice(sample: Sample) -> float | None:
    """1 if the completion picks the gold letter and no other. None if the gold is no letter."""
    gold = gold_letter(sample.answer or "")
    if gold is None:
        return None
    text = visible(sample.completion)
    parts = marked_answers(text) or STATEMENT.split(text)[1:]
    picked = {letter for part in parts for letter in _opening_letters(part)}
    return float((picked or _labels(text)) == {gold})


def gold_letter(answer: str) -> str | None:
    """The letter in "B", "(b)" or "B. Paris"."""
    answer = tidy(answer)
    match = _ALONE.fullmatch(answer) or re.match(r"\(?([A-Z])[).:] ", answer)
    return match[1].upper() if match else None


def _opening_letters(text: str) -> list[str]:
    """The letters that the first line begins by picking: both in "B or C, I think"."""
    line = unwrap_text(tidy(text.strip().partition("\n")[0]))
    alone = _ALONE.fullmatch(line)
    if alone:
        return [alone[1].upper()]
    letters = []
    match = _FIRST.match(line)
    while match:
        letters.append(match[1])
        line = line[match.end() :]
        match = _FURTHER.search(line)
    return letters


def _labels(text: str) -> set[str]:
    """The options that a completion without an announced answer names."""
    labels = {at_start or inside for at_start, inside in _LABEL.findall(text)}
    return labels | set(_opening_letters(text))
