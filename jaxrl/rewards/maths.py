"""The `math` reward. Plain numbers and words are compared here, and the rest by math-verify.

math-verify's own time limits are off: they need the main thread, and turn a timeout into a
wrong answer. The pool's limit applies instead.
"""

import functools
import logging
import re
from typing import Any

import math_verify
import sympy  # type: ignore[import-untyped]

from jaxrl.rewards.extraction import STATEMENT, count_words, final_answers, marked_answers
from jaxrl.rewards.notation import read_number, tidy, unwrap_text
from jaxrl.types import Sample

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its limits are off

_LATEX = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
_NAME = re.compile(r"(?i:no)|(?=.*[^\W\d]{3})[^\W\d]+(?:[ '-][^\W\d]+){0,2}")
_IN_BASE = re.compile(r"(\d[\dA-F]*)_\{?(\d+)\}?")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_EXACT_DIGITS = 60


def math(sample: Sample) -> float | None:
    """1 if every final answer in the completion is the gold one. None if that is unreadable."""
    gold = _read_gold(sample.answer or "")
    if gold is None:
        return None
    answers = list(dict.fromkeys(map(tidy, final_answers(sample.completion))))
    if answers and all(_equal(gold, answer) for answer in answers):
        return 1.0
    # A gold answer with several parts may be given one part at a time.
    return float(len(answers) > 1 and not read_number(gold) and _equal(gold, ", ".join(answers)))


@functools.lru_cache(maxsize=4096)
def _read_gold(answer: str) -> str | None:
    """The row's answer in plain form; None if nothing could be compared with it."""
    if marked_answers(answer) or STATEMENT.search(answer):
        answer = ", ".join(dict.fromkeys(final_answers(answer)))
    gold = tidy(answer)
    if read_number(gold) or _NAME.fullmatch(gold):
        return gold
    parsed = _parse(gold) if count_words(gold) < 2 else None
    return gold if parsed is not None and _verify(parsed, parsed) else None


def _equal(gold: str, answer: str) -> bool:
    wanted = read_number(gold)
    given = read_number(answer)
    if wanted and given:
        return wanted.equals(given)
    if _NAME.fullmatch(gold):  # as a product of letters, a word would equal its anagrams
        return gold.casefold() == unwrap_text(answer).casefold()
    gold_in_base = _IN_BASE.fullmatch(gold)
    answer_in_base = _IN_BASE.fullmatch(answer)
    if gold_in_base and answer_in_base:
        return gold_in_base.groups() == answer_in_base.groups()  # math-verify drops the base
    if wanted:
        answer = _THOUSANDS.sub("", answer)
        working, equals, result = answer.rpartition("=")
        if equals and not re.search(r"[a-zA-Z,;<>!=]", re.sub(r"\\[a-z]+", "", working)):
            return _equal(gold, result.strip())
    left = _parse(gold)
    right = _parse(answer)
    if left is None or right is None:
        return False
    return _same_kind(left, right) and _verify(left, right) and _same_size(left, right)


@functools.lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    """The SymPy object that math-verify reads; None if it reads none."""
    number = read_number(latex)
    if number:
        latex = f"{number.value:f}" + r"\%" * number.percent
    if re.search(r"\d \d", latex):  # the parser would add the two numbers
        return None
    found = math_verify.parse(
        rf"\boxed{{{latex}}}", _LATEX, "no_fallback", "first_match", parsing_timeout=None
    )
    return found[0] if found else None


def _verify(gold: Any, answer: Any) -> bool:
    digits = 15 if _has_decimals(gold, answer) else _EXACT_DIGITS
    return math_verify.verify(gold, answer, numeric_precision=digits, timeout_seconds=None)


def _same_kind(gold: Any, answer: Any) -> bool:
    """Whether an equation may stand for a value: `x = 3` may for 3, but `x + y = 3` may not."""
    equations = [side for side in (gold, answer) if isinstance(side, sympy.Eq)]
    if len(equations) != 1:
        return True
    subject = equations[0].lhs
    return not subject.free_symbols or isinstance(subject, sympy.Symbol | sympy.Function)


def _same_size(gold: Any, answer: Any) -> bool:
    """Whether two numbers agree to a relative tolerance; true for what is not a number.

    math-verify's tolerances are absolute, which makes all tiny numbers equal.
    """
    sides = [side.rhs if isinstance(side, sympy.Eq) else side for side in (gold, answer)]
    if not all(isinstance(side, sympy.Expr) and side.is_number for side in sides):
        return True
    if sides[0] == sides[1] or any(side.has(sympy.UnevaluatedExpr) for side in sides):
        return True  # a percentage is an unevaluated product
    left, right = (side.doit().evalf(_EXACT_DIGITS) for side in sides)
    if not (left.is_finite and right.is_finite and left.is_comparable and right.is_comparable):
        return True
    tolerance = 1e-3 if _has_decimals(*sides) else 1e-50
    return bool(abs(left - right) <= tolerance * abs(left))


def _has_decimals(*expressions: Any) -> bool:
    return any(expression.has(sympy.Float) for expression in expressions)
