"""Rows that are too large or too deep are refused before the costly work."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxrl.config.parse import parse
from jaxrl.data.conversations import ConversationSet
from jaxrl.data.prompts import PromptSet
from jaxrl.errors import InputError
from jaxrl.tokenization.limits import MAX_DEPTH, MAX_MESSAGES, json_shape
from tests.helpers import write_rows
from tests.tokenization.chats import CHATML, byte_tokenizer, user

GOOD = {"prompt": "1=", "answer": "1"}


def nested(depth):
    value = 0
    for _ in range(depth):
        value = {"a": value}
    return value


def test_the_shape_of_json_leaves_out_what_is_in_strings():
    data = json.dumps({"a": ['\\"[{,', "\\", [[], 1]], "]": "]]]"}).encode()
    assert json_shape(data) == (4, 8)


@pytest.mark.parametrize("depth", [MAX_DEPTH, 600])
@pytest.mark.parametrize("form", ["python", "jsonl", "json"])
def test_a_row_that_is_nested_too_deeply_is_refused_by_line(load, form, depth):
    rows = [GOOD, GOOD | {"extra": nested(depth)}]
    texts = {"jsonl": "\n".join(map(json.dumps, rows)), "json": json.dumps(rows)}
    with pytest.raises(InputError, match=r"(\[1\]|:2|row 2): the row is nested more than 200"):
        load(texts[form].encode() if form in texts else rows, f"d.{form}")


def test_a_parquet_column_that_is_nested_too_deeply_is_refused(load):
    table = pa.Table.from_pylist([GOOD | {"extra": nested(MAX_DEPTH)}])
    pq.write_table(table, file := io.BytesIO(), store_schema=False)
    with pytest.raises(InputError, match=r"d\.parquet.*nested"):
        load(file.getvalue(), "d.parquet")


def test_json_text_in_a_cell_has_the_same_limit(load):
    with pytest.raises(InputError, match=r"\[0\]: tools .* must be a list"):
        load([GOOD | {"tools": "[" * 5000 + "]" * 5000}])


def test_a_row_at_the_limit_of_nesting_is_trained_on(fake_train, tmp_path):
    rows = [GOOD | {"extra": nested(MAX_DEPTH - 1)}] * 2
    run = fake_train(data__train=write_rows(tmp_path / "d.jsonl", rows), run__max_steps=1)
    assert run.summary["data/trained"] == 2


@pytest.mark.parametrize("exact_rows", [0, 100])
@pytest.mark.parametrize("kind", [PromptSet, ConversationSet])
@pytest.mark.parametrize(
    "huge",
    [
        {"prompt": "a b " * 2**19},
        {"prompt": "a" * 2**19},
        {"prompt": [user("a")] * (MAX_MESSAGES + 1)},
        {"system": "a" * 2**21},
        {"tools": [{"name": "a" * 2**19}]},
    ],
    ids=["by size", "in pieces", "messages", "system", "tools"],
)
def test_a_huge_prompt_is_refused_or_dropped_untokenized(
    tmp_path, monkeypatch, kind, huge, exact_rows
):
    monkeypatch.setattr("jaxrl.data.prompts.EXACT_ROWS", exact_rows)
    tokenizer = byte_tokenizer(tmp_path, "{{ tools | tojson if tools }}" + CHATML)
    encode = tokenizer._codec.encode

    def encode_little(texts):
        assert sum(map(len, texts)) <= 2**15
        return encode(texts)

    def load(**data):
        config = parse({"data": {"train": [GOOD, GOOD | huge, GOOD], **data}}).data
        return kind(config.train, config, tokenizer, 100, None)

    monkeypatch.setattr(tokenizer._codec, "encode", encode_little)
    with pytest.raises(
        InputError, match=r"\[1\]: .* has far too many tokens and may have 1 to 100"
    ):
        load()
    kept = load(long_prompts="drop")
    assert [kept.row_index(index) for index in range(len(kept))] == [0, 2]


def test_a_long_prompt_that_fits_and_a_large_column_beside_it_are_kept(load):
    row = {"prompt": "a" * 140_000, "answer": "1", "tests": ["[1, 2]" * 500_000, [[0]] * 1000]}
    assert load(json.dumps(row).encode(), limit=140_004).lengths.tolist() == [140_004]
