"""Keep the cost of evaluating a formula bounded.

`is_costly` reads only the text, because math-verify's parser already evaluates some of it.
`within_limits` is the last resort, for a small formula that SymPy is slow to simplify or solve.
"""

import contextlib
import functools
import math
import re
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import TypeVar

T = TypeVar("T")

MAX_CHARACTERS = 1000
_MAX_DEPTH = 12
_MAX_DIGITS = 50_000
_CPU_SECONDS = 3.0

_SYNONYMS = [
    (r"(?<=\d)[eE]([-+]?\d+)", r"*10^{\1}"),
    (r"\*\*", "^"),
    (r"\\choose", "}^{"),
    (r"\\left|\\right", ""),
    (r"\\begin\{\w+\}|\\\{|[(\[]", "{"),
    (r"\\end\{\w+\}|\\\}|[)\]]", "}"),
    (r"\\operatorname\{(\w+)\}", r"\\\1"),
]
_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?|\.\d+")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|\\[a-zA-Z]+|\S")
_EXPONENTIAL = re.compile(r"\\(?:exp|[gG]amma|sinh|cosh|eye|ones|zeros)")


class _TooCostly(BaseException):
    """A bound was passed. It is no `Exception`, because math-verify catches all of those."""


@functools.lru_cache(maxsize=4096)
def is_costly(latex: str) -> bool:
    """Whether a formula is too long or too deeply nested, or holds too large a number."""
    if len(latex) > MAX_CHARACTERS:
        return True
    for pattern, replacement in _SYNONYMS:
        latex = re.sub(pattern, replacement, latex)
    estimate = _Estimate(latex)
    try:
        while estimate.tokens:
            estimate.group(depth=0)
    except _TooCostly:
        return True
    return False


class _Estimate:
    """A rough evaluation in base-10 logarithms, in which all terms add up and a letter is 3."""

    def __init__(self, latex: str) -> None:
        self.tokens = deque(_TOKEN.findall(latex))
        self._letter = math.log10(3)
        self._repeats = 1.0

    def group(self, depth: int) -> float:
        """The size of everything up to the next closing bracket."""
        terms: list[list[float]] = [[]]
        while self.tokens and (token := self.tokens.popleft()) != "}":
            factors = terms[-1]
            if token in "+-=<>,;&":
                terms.append([])
            elif token == "^" and factors:
                sign = -1 if list(self.tokens)[:2] == ["{", "-"] else 1
                factors[-1] = sign * self._power(factors[-1], self._next(depth))
            elif token == "!" and factors:
                factors[-1] = self._power(factors[-1], factors[-1])
            elif token == "/":
                factors.append(-self._next(depth))
            elif token == "_":
                self._next(depth)
            else:
                factors.append(self._operand(token, depth))
        sizes = [sum(factors) for factors in terms if factors] or [0.0]
        largest = max(sizes)
        return self._check(largest + math.log10(sum(10 ** (size - largest) for size in sizes)))

    def _next(self, depth: int) -> float:
        """The size of the next operand."""
        if not self.tokens or self.tokens[0] == "}":
            return 0.0
        return self._operand(self.tokens.popleft(), depth)

    def _operand(self, token: str, depth: int) -> float:
        """The size of a number, a letter, a bracket, or a command with its arguments."""
        if depth > _MAX_DEPTH:
            raise _TooCostly
        if token == "{":
            return self.group(depth + 1)
        if _NUMBER.fullmatch(token):
            return float((Decimal(token.replace(",", "")) or Decimal(1)).log10())
        if token.endswith("frac"):
            return self._next(depth) - self._next(depth)
        if token.endswith("binom"):
            return self._power(self._next(depth), self._next(depth))
        if _EXPONENTIAL.fullmatch(token):
            return self._power(1.0, self._next(depth))
        if token in (r"\sum", r"\prod"):
            while self.tokens and self.tokens[0] in ("_", "^"):
                self.tokens.popleft()
                self._letter = max(self._letter, self._next(depth))
            self._repeats *= _value(self._letter)
            return self._check(self._letter)
        return self._letter if token.isalpha() else 0.0

    def _power(self, base: float, exponent: float) -> float:
        # A fraction near 1 has a small logarithm, but its powers still have many digits.
        self._check(max(abs(base), math.log10(2)) * _value(exponent))
        return base * _value(exponent)

    def _check(self, size: float) -> float:
        if abs(size) * self._repeats > _MAX_DIGITS:
            raise _TooCostly
        return size


def _value(size: float) -> float:
    """The number that has this logarithm, capped well above any exponent that is allowed."""
    return 10 ** min(size, 9.0)


def within_limits(function: Callable[[], T], otherwise: T) -> T:
    """The function's result, or `otherwise` if it recurses too deeply or computes for too long."""
    try:
        with _cpu_limit():
            return function()
    except (_TooCostly, RecursionError):
        return otherwise


@contextlib.contextmanager
def _cpu_limit() -> Iterator[None]:
    """Raise `_TooCostly` once the block has used its CPU time, which waiting does not use up.

    It needs a signal, and so holds only on the main thread, where a reward process runs.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    running = True

    def interrupt(*_: object) -> None:
        if running:
            raise _TooCostly

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    # The timer repeats, because a bare `except` in a library may swallow an interruption.
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS, 0.1)
    try:
        yield
    finally:
        running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
