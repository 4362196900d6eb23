"""The `math` reward. Plain numbers and text are compared here, and the rest by math-verify."""

import contextlib
import functools
import json
import re

from jaxrl.rewards import formulas
from jaxrl.rewards.cost import MAX_CHARACTERS, within_limits
from jaxrl.rewards.extraction import STATEMENT, count_words, final_answers, marked_answers, visible
from jaxrl.rewards.notation import (
    read_number,
    read_time,
    same_text,
    tidy,
    unwrap_text,
    without_unit,
)
from jaxrl.types import Sample

_MAX_GOLD_WORDS = 5
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+%?")
_IN_BASE = re.compile(r"\d[\dA-F]*_\{?(\d+)\}?")
_NAME = re.compile(r"[a-zA-Z]+(?:[ '-][a-zA-Z]+)*")
_QUANTITIES = re.compile(r"(?:[\d.]+ [a-z]+,?(?: and)? ?)+")
# Arithmetic or a label before a result, which need not be valid LaTeX.
_WORKING = re.compile(r"(?:\\[a-z]+(?:\{[a-zA-Z ]+\})?|[^a-zA-Z,;<>!=])*+")
_SEVERAL_PARTS = re.compile(r"[,;]|\b(?:and|or|pm)\b")


def math(sample: Sample) -> float | None:
    """1 if every final answer in the completion is the gold one. None if that is unreadable."""
    golds = _read_golds(sample.answer or "")
    if not golds:
        return None
    # A marked answer is compared whole, as text, before any formula is picked out of it.
    marked = [tidy(answer) for answer in marked_answers(visible(sample.completion))]
    for gold in [tidy(sample.answer or ""), *golds]:
        if marked and all(same_text(gold, answer) for answer in marked):
            return 1.0
    has_parts = any(_SEVERAL_PARTS.search(gold) and not read_number(gold) for gold in golds)
    answers = list(dict.fromkeys(map(tidy, final_answers(sample.completion, has_parts))))
    return float(within_limits(lambda: any(_is_right(gold, answers) for gold in golds), False))


@functools.lru_cache(maxsize=4096)
def _read_golds(answer: str) -> list[str]:
    """The readable answers that a row accepts. A JSON list of strings offers several."""
    offered = [answer]
    if re.match(r'\s*\[.*"', answer, re.DOTALL):
        with contextlib.suppress(ValueError):
            offered = [str(item) for item in json.loads(answer)]
    golds = [within_limits(functools.partial(_read_gold, item), None) for item in offered]
    return [gold for gold in golds if gold]


def _read_gold(answer: str) -> str | None:
    """A gold answer in plain form; None for a sentence, broken LaTeX or an undefined value."""
    if marked_answers(answer) or STATEMENT.search(answer):
        answer = ", ".join(dict.fromkeys(final_answers(answer)))
    gold = tidy(answer)
    if read_number(gold) or read_time(gold):
        return gold
    # Words beside a formula make a sentence, unless they are units, as in "1 hour 20 minutes".
    may_have_words = _QUANTITIES.fullmatch(gold) or not re.search(r"[\d$]", answer)
    is_sentence = count_words(without_unit(answer)) > (_MAX_GOLD_WORDS if may_have_words else 1)
    is_broken = gold.count("{") != gold.count("}") or not re.search(r"\w|[<>=∅∞]", gold)
    return None if is_sentence or is_broken or formulas.is_undefined(gold) else gold


def _is_right(gold: str, answers: list[str]) -> bool:
    """Whether each answer is the gold one, or they are its parts."""
    if len(answers) < 2:
        return any(_equal(gold, answer) for answer in answers)
    together = ", ".join(answers)
    if len(together) > MAX_CHARACTERS:
        return False
    if all(_equal(gold, answer) for answer in answers):
        return True
    return not read_number(gold) and _equal(gold, together)


def _equal(gold: str, answer: str) -> bool:
    if same_text(gold, answer):
        return True
    # 2,5 may be a list, or else a decimal.
    if _has_decimal_comma(gold) and "," not in answer and _equal(gold.replace(",", "."), answer):
        return True
    if _has_decimal_comma(answer) and "," not in gold and _equal(gold, answer.replace(",", ".")):
        return True
    wanted = read_number(gold)
    given = read_number(answer)
    if wanted and given and not (wanted.is_rounded or given.is_rounded):
        return wanted.equals(given)
    time = read_time(gold)
    if time and not wanted and not time.may_be_ratio:
        return time.equals(read_time(answer))
    if _is_name(gold) and _NAME.fullmatch(unwrap_text(answer)):
        return False  # as a product of letters, a word would equal its anagrams
    gold_in_base = _IN_BASE.fullmatch(gold)
    answer_in_base = _IN_BASE.fullmatch(answer)
    if gold_in_base and answer_in_base and gold_in_base[1] != answer_in_base[1]:
        return False  # math-verify drops the base
    if wanted:
        answer = re.sub(r"(?<=\d),(?=\d{3}\b)", "", answer)
        working, equals, result = answer.rpartition("=")
        if equals and _WORKING.fullmatch(working):
            return _equal(gold, result.strip())
    return formulas.equal(_as_formula(gold), _as_formula(answer))


def _has_decimal_comma(answer: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(answer)) and not read_number(answer)


def _is_name(gold: str) -> bool:
    """Whether letters spell a word or a label, as "no" and "BCA" do, and not a product."""
    return bool(_NAME.fullmatch(gold)) and (
        count_words(gold) > 0 or gold.lower() == "no" or (gold.isupper() and len(gold) > 2)
    )


def _as_formula(answer: str) -> str:
    """The answer without its unit, and with a plain number in the form that the parser reads."""
    number = read_number(answer)
    return f"{number.value:f}" + r"\%" * number.percent if number else without_unit(answer)
