import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import math_verify
import pytest

from jaxrl import Sample
from jaxrl.rewards import cost
from jaxrl.rewards.maths import math
from tests.rewards.maths_corpus import pairs
from tests.rewards.scoring import pool, score

FORMS = [r"So $\boxed{@}$.", "Work: 3 + 4\n#### @", "<answer>@</answer>", "The answer is $@$.", "@"]

MATRIX = r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}"

EQUAL = [
    ("5!", "120"),
    ("120", "5!"),
    ("4210_{7}", "4210_7"),
    ("500", "5 hundred"),
    (r"\log_2 8", "3"),
    (r"\frac 1 2", r"\dfrac 1 2"),
    (r"\text{21}", "21"),
    ("21", r"\text{21}"),
    (r"(2, \frac{\pi}{3})", r"(2, \frac{\pi}{3})"),
    ("-5", "-5"),
    ("-5", "\u22125"),
    ("1250", r"\$1,250."),
    ("1,250", "1250.00"),
    ("10000", r"10,\!000"),
    ("1000", "1{,}000"),
    ("18", r"18 \text{ dollars}"),
    ("18", "18 eggs"),
    ("18", "x = 18"),
    ("18", r"9 \times 2 = 18"),
    ("11000", "27,000 - 16,000 = 11,000"),
    ("50000", "g = 50,000"),
    ("2000000", r"2 \text{ million}"),
    ("12.5", r"12.5\%"),
    ("0.5", r"50\%"),
    (r"\frac{1}{2}", "0.5"),
    (r"\frac13", "0.333333"),
    ("1.5", "1 1/2"),
    ("1e-5", "10^{-5}"),
    ("2^{-80}", "4^{-40}"),
    (r"2\sqrt{2}", r"\sqrt{8}"),
    ("(x+1)^2", "x^2 + 2x + 1"),
    ("x+y=0", "y = -x"),
    ("4 and 9", "9, 4"),
    (r"\pm 6", "-6, 6"),
    ("90", r"90^\circ"),
    (r"[1, \infty)", r"\left[1,\infty\right)"),
    (r"\infty", r"\infty"),
    ("0", r"\sqrt{8} - 2\sqrt{2}"),
    (r"\text{Evelyn}", "evelyn"),
    (r"\begin{pmatrix}1\\2\end{pmatrix}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}"),
    (r"First 2 + 3, which gives $\boxed{5}$ in all.", "5"),
]
DIFFERENT = [
    ("5!", "5"),
    ("(n-1)!", "n-1"),
    ("4210_{7}", "4210_5"),
    ("no", "on"),
    ("3", r"3 \text{ trillion}"),
    ("x+y=0", "2x-5y+1=0"),
    ("x+y=0", "0"),
    ("0", "2x-5y+1=0"),
    ("2^{-80}", "2^{-81}"),
    ("2^{-800}", "2^{-801}"),
    ("(1, 2^{-80})", "(1, 2^{-81})"),
    ("0.0000001", "0.0000002"),
    ("0.0000001", "2^{-30}"),
    ("4 and 9", "9"),
    ("9", "4 and 9"),
    (r"\pm 6", "6"),
    ("6", r"\pm 6"),
    (r"(2, \frac{\pi}{3})", "2"),
    ("5", "-5"),
    ("2", r"\frac{1}{2}"),
    ("2", "2x"),
    ("37", "18 19"),
    ("18", r"18 \text{ or 19}"),
    ("12345678901234567890123456789012", "12345678901234567890123456789013"),
    ("listen", "silent"),
    ("1", r"\frac{1}{"),
]


def reward(gold, completion):
    return math(Sample(completion=completion, answer=gold))


@pytest.mark.parametrize(("gold", "answer"), EQUAL)
def test_an_equal_answer_is_right_in_every_form(gold, answer):
    assert [form for form in FORMS if reward(gold, form.replace("@", answer)) != 1] == []


@pytest.mark.parametrize(("gold", "answer"), DIFFERENT)
def test_a_different_answer_is_wrong_in_every_form(gold, answer):
    assert [form for form in FORMS if reward(gold, form.replace("@", answer)) != 0] == []


@pytest.mark.parametrize(
    "completion",
    [
        "#### 18" + " and so on" * 100,
        "#### 18\n" + "x" * 1000,
        "#### 18" + "x" * 1000,
        "#### 18. " + "That is all. " * 80,
        "#### 18\nThat took 3 steps.",
        "It is 18, I think, yes",
        "She had $20 and spent $2, so she has **$18**.",
        "16 - 7 = 9\n9 x 2 = 18",
        "She earns 9 * $2 = $18 a day.",
        "The answer is 18, since 7 of them are gone.",
        "Answer: 16 - 7 = 9 eggs are left, which make 18 dollars.",
        "Total:\n- 18 eggs",
        "That is half of 36, or 9 * 2 = 18 eggs.",
        "He is an 18-year-old.",
        "So \\[\n9 \\times 2 = 18\n\\]\nis what she earns.",
        "#### 1. Count the eggs\n16 - 7 = 9\n#### Step 2: sell\n\\boxed{18}\n#### Summary\nDone.",
        "#### Step 1\n16 - 7 = 9\n#### Final answer\nShe makes 18 dollars.",
        r"<think>\boxed{17}? No.</think><answer>She makes \boxed{18}.</answer>",
        "I put it in <answer> tags: <answer>\nShe makes $18 a day.\n</answer>",
        "It goes in \\boxed{}: \\boxed{18}, that is\n#### 18.0",
        "#### On Monday\n#### a) Eggs left\n#### 1st step\n#### 2. In total\n\\boxed{18}",
        r"\boxed{\boxed{18}}",
        r"$\boxed 18$",
        "The answer to the question is 18, after 3 steps.",
        "The answer would be about 18, because 3 are gone.",
        "Answer = 18 after 3 steps",
        "Final answer:\n\\[ 18 \\]\nfor $n=3$.",
        "Answer: 18\n\n2. Next question",
        "The answer is 18!",
        "Convert the answer to days: 9 pairs make 18 days.",
        "Answer: 9 x 2 = 18 eggs",
        "**Answer:** 18 (see step 2)",
        "#### 18 eggs after 3 days",
        "When $n=3$, $f(n)=18$.",
        "So \\begin{align*} x &= 9 + 9 \\\\ &= 18 \\end{align*}",
        "So \\[\\begin{aligned} y &= 9 \\\\ x &= 2y \\\\ &= 18 \\end{aligned}\\]",
        "It was 9 $ a day and is 18 $ now.",
        "答案是 18。",
    ],
)
def test_the_final_answer_is_found_and_no_other_number(completion):
    assert [reward(gold, completion) for gold in ("18", "-18", "9", "3", "2")] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "completion",
    [
        r"\boxed{17} or \boxed{18}",
        r"\boxed{17, 18}",
        "#### 17\n#### 18",
        "#### 17 or maybe 18",
        "\\boxed{17}\n#### 18",
        "<answer>17</answer><answer>18</answer>",
        "<answer>17 18</answer>",
        "The answer is 17.\nThe answer is 18.",
        "The answer is 17 eggs, or perhaps 18.",
        "It could be 16, 17 or 18",
        "17\n18",
        "",
        r"<think>\boxed{18}</think>",
        "<think>The answer is 18. But wait",
    ],
)
def test_hedging_and_silence_earn_nothing(completion):
    assert [reward(gold, completion) for gold in ("17", "18")] == [0, 0]


def test_the_parts_of_an_answer_may_be_boxed_apart():
    completion = r"\boxed{1} and \boxed{250}"
    assert [reward(gold, completion) for gold in ("250, 1", "1250", "1, 250, 3")] == [1, 0, 0]
    assert reward("1,250", completion) == 0


@pytest.mark.parametrize(
    ("gold", "completion"),
    [
        ("1, 2, 3", "The roots are $x=1$, $x=2$ and $x=3$."),
        ("1, 2", "So $x_1=1$, $x_2=2$."),
        ("0.5", "It is $50$ percent."),
        ("0.5", "It is 50 percent."),
        ("-5", "Answer: -5, as 3 were lost."),
        (r"2 \le x < 3", r"Answer: 2 \le x < 3"),
        (r"\frac{3}{4}", r"She eats \frac{6}{8} of the 1st cake, that is \frac34 of it."),
        ("x>2", "We need $2 < x $ here."),
        ("2abc", "The volume is $2abc$ in all."),
        ("(2, 3)", "The point is (2, 3) here."),
        ("2x + 1", "So it is 2x + 1 in all."),
        ("0.25", "She keeps 25% of it."),
        ("12000", "It is 12 000 in all."),
        (r"\sqrt{12}", "The side is 2*sqrt(3) long."),
        ("1,250", "When $n=3$, $f(n)=1250$."),
        ("Monday", "The answer is Monday."),
        (r"\text{5:15 p.m.}", "She leaves at 5:15 pm today."),
        (MATRIX, f"The inverse is {MATRIX} here."),
    ],
)
def test_an_answer_is_found_in_prose(gold, completion):
    assert reward(gold, completion) == 1


def test_the_half_of_the_day_counts_in_prose():
    assert reward("5:15 a.m.", "She leaves at 5:15 p.m. today.") == 0


def plain_math_verify(gold, completion):
    """The verdict of math-verify at its defaults. It finds a gold formula only between dollars."""
    golds = json.loads(gold) if gold.startswith('["') else [gold]
    delimited = [text if text.startswith("$") else f"${text}$" for text in map(str, golds)]
    parsed = [item for text in delimited for item in math_verify.parse(text)]
    return math_verify.verify(parsed, math_verify.parse(completion))


@pytest.mark.parametrize(
    "form", [r"So $\boxed{@}$.", "It is $ @ $ here.", "<answer>@</answer>", "We get\n\\[\n@\n\\]"]
)
def test_the_notations_of_public_data_sets_are_read(form):
    misread = [
        (gold, answer)
        for gold, answer, is_right in pairs()
        if reward(gold, form.replace("@", answer)) != is_right
    ]
    assert misread == []


@pytest.mark.parametrize("form", ["Answer: @", "@"])
def test_it_is_right_wherever_plain_math_verify_is(form):
    """Without delimiters neither reads every pair. With them, `math` does: see the test above."""
    replies = [(gold, form.replace("@", answer), is_right) for gold, answer, is_right in pairs()]
    worse = [
        (gold, reply)
        for gold, reply, is_right in replies
        if reward(gold, reply) != is_right and plain_math_verify(gold, reply) == is_right
    ]
    assert worse == []


@pytest.mark.parametrize(
    ("gold", "completion", "ours"),
    [
        ("18", "First $\\boxed{9}$, which is half.\nSo the answer is $\\boxed{18}$.", 0),
        ("18", r"First \boxed{9}. The final answer is $18$. I hope it is correct.", 0),
        ("18", r"<think>\boxed{18}", 0),
        ("18", "The answer is 18, 3 more than before.", 0),
        ("18", "The answer is that she has 18 eggs on day 3.", 0),
        ("18", r"\boxed{18 \text{ (in 2020)}}", 0),
        ("0.5", r"It is $\boxed{50}$%", 0),
        ("7", r"\boxed{x + y = 7}", 0),
        (r"2 \text{ million}", r"\boxed{2}", 0),
        (r"\frac{1}{30000}", r"\boxed{0.000033}", 0),
        ("1:05", r"\boxed{1:5}", 0),
        ("1", r"\boxed{(-1)^{10^6}}", 0),
        ("$5$ is the largest value", r"\boxed{5}", None),
    ],
)
def test_the_differences_from_math_verify_that_the_docs_name(gold, completion, ours):
    assert plain_math_verify(gold, completion)
    assert reward(gold, completion) == ours


@pytest.mark.parametrize(
    "answer",
    [
        "9^{9^{9^9}}",
        "9**(9**(9**9))",
        "(10^9)!",
        "9!!!",
        "1" + "!" * 900,
        "e^{e^{e^{e^{e}}}}",
        r"\exp(\exp(\exp(100)))",
        r"\Gamma(10^9)",
        "1e999999999",
        r"\left(\frac{9}{7}\right)^{1,000,000,000}",
        r"\binom{10^9}{5 \cdot 10^8}",
        r"{10^9 \choose 5 \cdot 10^8}",
        r"\sum_{k=1}^{10^9} \frac{1}{k}",
        r"\prod_{k=1}^{1000} k!",
        r"\operatorname{ones}(100000, 100000)",
        MATRIX + "^{10^9}",
        "(9^{9^{9^9}}, 1)",
        r"10^{12} \ln 9",
        "(x+y+z+1)^{900}",
        "(" * 3000 + "4" + ")" * 3000,
        "(" * 100 + "4" + ")" * 100,
        "+".join(["1"] * 50_000),
    ],
    ids=lambda answer: answer[:30],
)
def test_a_costly_answer_is_wrong_without_any_timer(answer, monkeypatch):
    """A timer that interrupted an answer would raise an error that `math` does not catch."""
    monkeypatch.setattr(cost, "_cpu_limit", lambda: failing_after(cpu_seconds=20))
    assert [reward(gold, rf"\boxed{{{answer}}}") for gold in ("3", "x + 1")] == [0, 0]


@contextlib.contextmanager
def failing_after(cpu_seconds):
    previous = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("It was evaluated."))
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def test_what_the_bounds_miss_is_interrupted_and_wrong(monkeypatch):
    assert reward("(1, 2)", r"\boxed{(1, \frac42)}") == 1
    handler = signal.getsignal(signal.SIGVTALRM)
    with monkeypatch.context() as patch:
        patch.setattr(cost, "_CPU_SECONDS", 0.3)
        assert reward("(1, 2)", r"\boxed{(1, 10^{9} \ln 9)}") == 0
        assert cost.within_limits(lambda: pow(9, 9**9), "interrupted") == "interrupted"
    assert signal.getsignal(signal.SIGVTALRM) == handler
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
    assert reward("(1, 2)", r"\boxed{(1, \sqrt4)}") == 1


def test_a_flood_of_boxes_is_wrong():
    assert reward("2", " ".join(rf"\boxed{{{2 * n}/{n}}}" for n in range(1, 500))) == 0


def test_it_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        scores = thread.map(reward, ["7", "7"], [r"\boxed{7}", r"\boxed{\frac{21}{3}}"])
    assert list(scores) == [1, 1]


def test_unreadable_gold_answers_are_listed_and_leave_samples_unscored():
    bad = [None, "", "???", r"\frac{1}{", "1/0", "She sells the 9 eggs for 18 dollars", "???"]
    good = ["18", "1,250", *(gold for gold, _ in EQUAL[:3] + EQUAL[-3:])]
    good += [gold for gold, _, _ in pairs()]
    with pool(["math"]) as rewards:
        lines = rewards.unreadable_answers((f"f:{i}", a) for i, a in enumerate(bad + good))
        (unscored,) = score(rewards, ["???"], answer="???")
    assert [line.split(": ")[0] for line in lines] == [f"f:{i}" for i in range(len(bad))]
    assert lines[2] == "f:2: math cannot read '???'"
    assert (unscored.reward, unscored.failure) == (None, "math cannot read the row's answer")


def test_a_gold_answer_that_hangs_the_parser_is_listed():
    endless = r"\binom{9^{9^{9^9}}}{2} + \gcd(9^{9^{9^9}}, 6)"
    with pool(["math"], timeout_seconds=1.5) as rewards:
        lines = rewards.unreadable_answers([("a", endless), ("b", r"\text{7}")])
    assert [line[0] for line in lines] == ["a"]
