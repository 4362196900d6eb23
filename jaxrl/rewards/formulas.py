"""Compare two formulas with math-verify, and overrule it where it would accept a wrong answer.

math-verify's own time limits are off: they follow the wall clock, and fail off the main thread.
"""

import functools
import logging
import re
from typing import Any

import math_verify
import sympy  # type: ignore[import-untyped]

from jaxrl.rewards.cost import is_costly

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its limits are off

_LATEX = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
# The parser adds "18 19" up. In `\log_2 8` and `\frac 1 2` the first number is an argument.
_TWO_NUMBERS = re.compile(r"(?<![\w^])(?<![a-z]{2} )\d+ \d")
_EXACT_DIGITS = 60
_RELATIVE_TOLERANCE = 1e-3
_NOT_SAMPLED = (
    sympy.UnevaluatedExpr,  # a percentage, which also equals the number without the sign
    sympy.MatrixBase,
    sympy.Sum,
    sympy.Product,
    sympy.Integral,
    sympy.Limit,
)


@functools.lru_cache(maxsize=4096)
def equal(gold: str, answer: str) -> bool:
    """Whether two LaTeX formulas are the same mathematically."""
    gold_is_costly = is_costly(gold)
    if is_costly(answer) and not gold_is_costly:
        return False
    wanted = _parse(gold)
    given = None if wanted is None else _parse(answer)
    if given is None or _is_unsolved(wanted, given) or _is_unsolved(given, wanted):
        return False
    if gold_is_costly:
        return wanted in (given, _right_side(given))
    if _values_differ(wanted, given):
        return False
    has_decimals = wanted.has(sympy.Float) or given.has(sympy.Float)
    digits = 15 if has_decimals else _EXACT_DIGITS
    return math_verify.verify(wanted, given, numeric_precision=digits, timeout_seconds=None)


def is_undefined(latex: str) -> bool:
    """Whether a formula has no value, like 1/0."""
    return _parse(latex) in (sympy.nan, sympy.zoo)


@functools.lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    """The SymPy object that math-verify reads; None if it reads none."""
    if _TWO_NUMBERS.search(latex):
        return None
    found = math_verify.parse(
        rf"\boxed{{{latex}}}", _LATEX, "no_fallback", "first_match", parsing_timeout=None
    )
    return found[0] if found and isinstance(found[0], sympy.Basic | sympy.MatrixBase) else None


def _right_side(formula: Any) -> Any:
    return formula.rhs if isinstance(formula, sympy.Eq) else formula


def _is_unsolved(equation: Any, value: Any) -> bool:
    """Whether an equation such as `x + y = 3` or `2x = 3` is set beside a plain value.

    math-verify takes any equation for its right side, which is right for `x = 3` and `m + n = 3`.
    """
    if not isinstance(equation, sympy.Eq) or isinstance(value, sympy.Eq | sympy.And):
        return False
    left = equation.lhs
    if not {"x", "y", "z"} & {symbol.name for symbol in left.free_symbols}:
        return False
    return bool(left.is_Add or ((left.is_Mul or left.is_Pow) and left.atoms(sympy.Number) - {-1}))


def _values_differ(gold: Any, answer: Any) -> bool:
    """Whether two expressions clearly differ, in floating point and at one value of each letter.

    math-verify's tolerances are absolute, which makes all tiny numbers equal. This also spares it
    most wrong answers, which are the ones that it is slow to simplify.
    """
    sides = [gold, answer]
    if not (isinstance(gold, sympy.Eq) and isinstance(answer, sympy.Eq) and gold.lhs != answer.lhs):
        sides = [_right_side(side) for side in sides]
    for side in sides:
        if not isinstance(side, sympy.Expr) or side.has(*_NOT_SAMPLED):
            return False
    letters = sorted(sides[0].free_symbols | sides[1].free_symbols, key=sympy.default_sort_key)
    point = {letter: sympy.Rational(i + 8, i + 5) for i, letter in enumerate(letters)}
    try:
        left, right = (side.evalf(_EXACT_DIGITS, subs=point) for side in sides)
        if not (left.is_number and right.is_number):
            return False
        parts = [*left.as_real_imag(), *right.as_real_imag()]
    except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError):
        return False  # a pole, or a function of something that is not a number
    if not all(part.is_finite and part.is_comparable for part in parts):
        return False
    return bool(abs(left - right) > _RELATIVE_TOLERANCE * abs(left))
