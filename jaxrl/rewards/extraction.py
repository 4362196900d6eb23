"""Find the final answers in a completion. More than one may come back: the caller judges them."""

import re

from jaxrl.rewards.notation import WORD
from jaxrl.tokenization.thinking import without_thinking

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<=\s)([^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)####(?!#)\s*(.+)")
_HEADING = re.compile(r"\W*(?:\d+[.):]\W+)?[^\W\d]{3}")
_LETTERS = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2}")
_BOLD = re.compile(r"(?<!\d)\*\*|\*\*(?!\d)")
STATEMENT = re.compile(r"\banswer(?: is\b:?|:) *", re.IGNORECASE)
"""The words that announce an answer."""

_LOOSE_STATEMENT = re.compile(
    r"""
    \banswer (?: (?: [ ](?:to|for)[ ] [^.:\n]{1,40}? )? [ ] (?:is\b:?|\w+[ ]be\b) | : | [ ](?==) )
    (?: [ ]about | [ ]approximately )? (?: \s*(?=\$\$|\\\[) | [ ]* )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Scripts beyond Latin and Greek are not used in formulas.
_WORD = re.compile(rf"{WORD} | [\u0400-\u1fff\u3040-\ud7ff]+", re.VERBOSE)
_GROUP = re.compile(r"\{[^{}]*\}")
_NO_PROSE = r"""
    (?: \\[a-zA-Z]++ | \{[^{}$\n]*+\} | (?! [a-zA-Z]{3} | [ ][a-z]{2}[ ] | \.[ ] ) [^$\n] ){1,999}+
"""
# A dollar sign beside a number may be money, so there a formula must be tight or free of prose.
_DELIMITED = rf"""
    \$\$ (?s:.{{1,999}}?) \$\$ | \\\[ (?s:.{{1,999}}?) \\\] | \\\( .{{1,999}}? \\\)
    | (?<![\\\d]) (?: (?<!\d[ ]) \$ (?!\d) [^$\n]{{1,999}}
                    | \$ (?!\s) [^$\n]{{1,999}} (?<!\s)
                    | \$ {_NO_PROSE} ) \$ (?!\d)
    | \\begin\{{(?:[pb]matrix|align\*?)\}} (?s:.{{1,999}}?) \\end\{{[a-z*]+\}}
    | (?i: (?<=answer:[ ]) | (?<=answer[ ]is[ ]) ) (?=.{{0,99}}[\\<>]) {_NO_PROSE} (?m:$)
"""
_PIECE = r"""
    \d | [.,:](?=\d) | (?<=\d)[ ](?=\d{3}\b|\d+/\d)
    | (?<=\d)[ ](?:hundred|thousand|(?:m|b|tr)illion|percent)\b
    | (?<=:\d\d) [ ]? (?i:[ap]\.?m\b)
    | \\[a-zA-Z]+ (?:[ ](?=[\d\\]))? | \\[$%!,] | sqrt | \{[^{}\n]{0,99}\}
    | [(\[] (?: \\[a-zA-Z]++ | (?![a-zA-Z]{2})[^\n()\[\]\\] ){1,99} [)\]]
    | (?<![a-zA-Z'\u2019]) [a-zA-Z] (?![a-zA-Z'\u2019])
    | (?<![a-zA-Z]{2}|\w:) [ ]? [-+*/^=\u00b1\u00d7\u00f7\u2212] [ ]? | (?<=\d)[ ]x[ ](?=[$\d])
    | [{}_%$€£°π√]
"""
_FORMULA = re.compile(
    rf"(?P<delimited>{_DELIMITED}) (?:[ ]?(?:\\?%|percent\b))? | (?:{_PIECE})++", re.VERBOSE
)
_LOOSE_ENDS = re.compile(r"^(?:[=*/,:_ ]|- )+|[-+*/=_ ]+$")
_WORKING = re.compile(r"(?<!_)\d *=")
_ALTERNATIVE = re.compile(r"(?: [a-z]+)?[ ,.(]+or\b[a-z ,]{0,20}|,? and ", re.IGNORECASE)


def final_answers(completion: str, has_parts: bool = False) -> list[str]:
    """The marked answers; failing those, the announced ones; failing those, the last formula.

    `has_parts` says that a list is expected, so that "x = 1, y = 2" is not working and a result.
    """
    text = visible(completion)
    marked = marked_answers(text)
    parts = marked or [text]
    return [answer for part in parts for answer in _answers_in(part, bool(marked), has_parts)]


def visible(completion: str) -> str:
    """The completion without its reasoning, finished or cut off, and without Markdown's bold."""
    return _BOLD.sub("", without_thinking(completion))


def marked_answers(text: str) -> list[str]:
    """The answers in boxes, in answer tags and after `####`."""
    lines = list(_HASHES.finditer(text))
    marks = (match for mark in (_BOX, _TAGS, _HASHES) for match in mark.finditer(text))
    last_mark = max((match.start() for match in marks), default=0)
    # `####` also starts a Markdown heading: one that opens with a word, or has words and a later
    # mark.
    after_hashes = [
        line[1]
        for line in lines
        if not (_HEADING.match(line[1]) or (line.end() <= last_mark and _LETTERS.search(line[1])))
    ]
    unboxed = [*_TAGS.findall(text), *after_hashes]
    found = _boxes(text) + [part for part in unboxed if not _BOX.search(part)]
    found = [part.strip() for part in found if part.strip(" \n.")]
    if not found and lines and not re.search(r"\d", text[lines[-1].end() :]):
        return [lines[-1][1]]  # it looks like a Markdown heading, but no working follows it
    return found


def count_words(text: str) -> int:
    """The number of words of prose, leaving out LaTeX commands and their arguments."""
    return len(_WORD.findall(_GROUP.sub("", text)))


def _boxes(text: str) -> list[str]:
    """The content of each `\\boxed`, up to the first whose brace is never closed."""
    found = []
    position = 0
    while box := _BOX.search(text, position):
        if box[1]:
            found.append(box[1])
            position = box.end()
            continue
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                break
        else:
            break
        found.append(text[box.end() : brace.start()])
        position = brace.end()
    return found


def _answers_in(text: str, marked: bool, has_parts: bool) -> list[str]:
    """The formulas that `text` offers as its answer. `marked` says that it was in a box or tag."""
    text = text.strip()
    if not count_words(text) and (marked or not re.search(r"\n|\. |\b[A-Za-z]{2} ", text)):
        return [text] if text else []
    formulas = [
        formula
        for formula in _FORMULA.finditer(text)
        if formula["delimited"] or re.search(r"\d", formula[0])
    ]
    if not formulas:
        return [STATEMENT.split(text)[-1]]
    announced = {statement.end() for statement in STATEMENT.finditer(text)}
    if marked:
        announced.add(0)
    results = {
        formula.start(): i for i, formula in enumerate(formulas) if not _WORKING.search(formula[0])
    }
    chosen = [results[start] for start in announced if start in results]
    hinted = [
        results[hint.end()] for hint in _LOOSE_STATEMENT.finditer(text) if hint.end() in results
    ]
    answers = set(chosen or hinted[-1:] or [len(formulas) - 1])
    # A formula that is offered together with an answer is an answer too, in either direction.
    links = [
        i
        for i in range(len(formulas) - 1)
        if _side_by_side(formulas[i], formulas[i + 1], has_parts)
    ]
    for i in [*links, *reversed(links)]:
        if i in answers or i + 1 in answers:
            answers |= {i, i + 1}
    return [_LOOSE_ENDS.sub("", formulas[i][0]) for i in sorted(answers)]


def _side_by_side(first: re.Match[str], second: re.Match[str], has_parts: bool) -> bool:
    """Whether two formulas are offered together, as in "4 or 9" and "4, 9"."""
    if _WORKING.search(second[0]):
        return False
    between = first.string[first.end() : second.start()]
    adjacent = not between.strip(", ;\n") and "\n\n" not in between
    listed = adjacent and (has_parts or "=" not in first[0] + second[0])
    return listed or bool(_ALTERNATIVE.fullmatch(between))
