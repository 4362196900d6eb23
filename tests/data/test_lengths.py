"""Sets too large to tokenize whole at the start."""

import random

import numpy as np
import pytest

from jaxrl.data.lengths import settle
from jaxrl.errors import InputError
from jaxrl.tokenization.tokenizer import Tokenizer
from tests.helpers import TODAY

WORDS = ["the", "café", "12,345", "\n", "", "x=\\frac{1}{2}", "数学", "apples.\n\nThen"]


@pytest.fixture(autouse=True)
def _small_sets_count_as_large(monkeypatch):
    monkeypatch.setattr("jaxrl.data.prompts.EXACT_ROWS", 0)
    monkeypatch.setattr("jaxrl.data.lengths._CHECKED_ROWS", 8)


def make_rows(count=200):
    generator, rows = random.Random(0), []
    for i in range(count):
        text = " ".join(["Q", *generator.choices(WORDS, k=generator.randrange(30))])
        chat = [{"role": role, "content": text} for role in ("system", "user")]
        rows.append({"prompt": chat if i % 3 else text, "answer": "0", "tools": [{}] * (i % 2)})
    return rows


def true_lengths(tokenizer, rows):
    texts = [tokenizer.render(row["prompt"], {"tools": row["tools"] or None}) for row in rows]
    return np.array([len(tokens) for tokens in tokenizer.encode(texts)])


@pytest.mark.parametrize("kind", ["bytes", "smollm2", "repeating"])
@pytest.mark.parametrize("share", [0.5, 1])
def test_drops_are_exact_and_the_longest_covers_all(load, make_tokenizer, request, kind, share):
    if kind == "smollm2":
        tokenizer = Tokenizer(request.getfixturevalue("smollm2"), TODAY)
    elif kind == "repeating":
        tokenizer = make_tokenizer("{% for m in messages %}{{ m.content * 3 }}{% endfor %}")
    else:
        tokenizer = make_tokenizer()
    rows = make_rows()
    truth = true_lengths(tokenizer, rows)
    limit = int(np.quantile(truth, share))
    prompts = load(rows, limit=limit, tokenizer=tokenizer, long_prompts="drop")
    kept = np.flatnonzero(truth <= limit)
    assert [prompts.row_index(i) for i in range(len(prompts))] == kept.tolist()
    assert prompts.lengths.max() == truth[kept].max()
    assert prompts.lengths.mean() == pytest.approx(truth[kept].mean(), rel=0.1)


def test_few_rows_are_tokenized_and_the_others_are_covered_with_a_margin():
    measured = []

    def measure(indices):
        measured.extend(indices)
        return [100] * len(indices)

    lengths = settle(np.full(1000, 100), 500, measure)
    assert len(measured) <= 16
    assert (lengths.max(), np.quantile(lengths, 0.99)) == (128, 100)


def test_a_row_that_is_longer_than_every_estimate_is_drawn(load, make_tokenizer):
    tokenizer = make_tokenizer("{{ messages[0].content | replace('x y', 'z' * 100) }}")
    rows = [{"prompt": "a b c", "answer": "0"}] * 100
    rows[37] = {"prompt": "x y", "answer": "0"}
    prompts = load(rows, tokenizer=tokenizer)
    assert len(prompts[37].tokens) == 100 > prompts.lengths.max()


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("a \ud83d", "surrogate"),
        ("a " * 300, "has 604 tokens"),
        ([{"role": "tool", "content": "a"}], "rejects the prompt: no tools"),
    ],
)
def test_one_bad_row_among_many_is_found_at_the_start(load, make_tokenizer, prompt, message):
    tokenizer = make_tokenizer(
        "{% for m in messages %}{{ raise_exception('no tools') if m.role == 'tool' }}"
        "u:{{ m.content }}{% endfor %}.>"
    )
    rows = [{"prompt": "a b c d", "answer": "0"}] * 100
    rows[37] = {"prompt": prompt, "answer": "0"}
    with pytest.raises(InputError, match=rf"\[37\]: .*{message}"):
        load(rows, tokenizer=tokenizer)
