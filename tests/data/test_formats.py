import codecs
import datetime
import decimal
import gzip
import io
import json
import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxrl.data.formats.record import MAX_ROW_BYTES
from jaxrl.data.source import read_source
from jaxrl.errors import InputError, RunError

ROWS = [
    {"prompt": 'Say "café", twice;\nthen stop', "answer": "007"},
    {"prompt": "1\t=", "answer": "1.50"},
    {"prompt": "NA", "answer": "true"},
]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(delimiter):
    return (
        f'prompt{delimiter}answer\n"Say ""café"", twice;\nthen stop"{delimiter}007\n'
        f'"1\t="{delimiter}1.50\nNA{delimiter}true\n'
    )


def parquet(rows, **options):
    content = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    pq.write_table(content, file := io.BytesIO(), **options)
    return file.getvalue()


TEXTS = {
    "d.jsonl": jsonl(ROWS),
    "d.json": json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n",
    "objects.json": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "d.csv": table(","),
    "semicolons.csv": table(";"),
    "spaced.csv": table(", "),
    "titled.csv": "Sums, set 1\nPrompt\n,,\n" + table(";") + ";\n",
    "d.tsv": table("\t"),
    "no-suffix": table("\t"),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32 without a mark": lambda text: text.encode("utf-32-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n{text}\n  \n".encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", TEXTS)
def test_how_a_file_was_saved_changes_nothing(load, name):
    fingerprint = load(ROWS).fingerprint
    for way, save in SAVED.items():
        prompts = load(save(TEXTS[name]), name)
        assert ([p.row for p in prompts], prompts.fingerprint) == (ROWS, fingerprint), way


@pytest.mark.parametrize("name", ["d.jsonl", "d.json", "d.csv"])
def test_files_joined_with_cat_are_read_as_both(load, name):
    assert [p.row for p in load(TEXTS[name].encode("utf-8-sig") * 2, name)] == ROWS * 2


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_byte_order_mark_adds_no_keys_and_answers_may_mix_types(load, mark):
    rows = [
        {"prompt": "1=", "answer": 4, "metadata": {"a": 1}},
        {"prompt": "2=", "answer": "x", "metadata": {"b": 2}},
    ]
    prompts = load(mark + jsonl(rows).encode())
    assert [(p.row, p.answer) for p in prompts] == list(zip(rows, "4x", strict=True))


def test_column_names_may_have_another_letter_case(load):
    (prompt,) = load(b"ID,QUESTION ,Answer\n1,a,b\n", "d.csv")
    assert (prompt.content, prompt.answer) == ("a", "b")


def test_a_tables_header_is_found_by_the_prompt_key(load):
    (prompt,) = load(b"Sums,2024\ntask,goal\na,b\n", "d.csv", prompt_key="task", answer_key="goal")
    assert prompt.row == {"task": "a", "goal": "b"}


@pytest.mark.parametrize("window", [1, 7])
def test_an_array_is_read_wherever_its_window_ends(load, monkeypatch, window):
    monkeypatch.setattr("jaxrl.data.formats.json._CHUNK", window)
    rows = [row | {"more": [-float("inf"), 1e-7, None, "👩 ]"]} for row in ROWS]
    prompts = load(json.dumps(rows, indent=1).encode(), "d.json")
    assert [p.row for p in prompts] == rows
    assert prompts.where(2).endswith("d.json:22, row 3")


GOOD = b'{"prompt": "1", "answer": "2"}'
BAD_FILES = [
    ("d.jsonl", b"\n\n", "no rows"),
    ("d.jsonl", GOOD + b'\n\n{"prompt": ', "d.jsonl:3: not a JSON object"),
    ("d.jsonl", b"# sums\n" + GOOD, "d.jsonl:1: .*near '# sums'"),
    ("d.jsonl", GOOD + b"\n7", "d.jsonl:2: a row must be a JSON object"),
    ("d.jsonl", GOOD + b'\n{"prompt": "\xe9"}', "d.jsonl:2: the line is not UTF-8"),
    ("d.jsonl.gz", gzip.compress(GOOD + b"\n\n{}"), "d.jsonl.gz:3: no prompt"),
    ("d.jsonl.gz", gzip.compress(GOOD)[:-9], "Cannot read .*d.jsonl.gz: .*ended"),
    ("d.json", b"[\n" + GOOD + b",\n{}]", "d.json:3, row 2: no prompt"),
    ("d.json", b"[\n" + GOOD + b"\n" + GOOD + b"]", "d.json:3: expected , or ]"),
    ("d.json", b"[\n" + GOOD, "d.json:2: .*the end of the file"),
    ("d.json", b'[{\n"a": 1,\n"b": x}]', "d.json:3: not valid JSON"),
    ("d.json", b'[{\n"prompt": "\xe9"}]', "d.json:2: the line is not UTF-8"),
    ("d.csv", b"prompt,answer\n", "no rows"),
    ("d.csv", b'prompt,answer\n"a\nb",1\n\nc,\n', "d.csv:5: no answer"),
    ("d.csv", b"Title\nprompt,answer\na, b,1\n", "d.csv:3: the header has 2 cells and .* 3"),
    ("d.csv", b"prompt,answer\na,1\nb", "d.csv:3: the header has 2 cells and .* 1"),
    ("d.csv", b'prompt,answer\n"a,1\nb,2\n', "d.csv:2: a quoted cell does not end"),
    ("d.csv", b"prompt,answer,answer\na,1,2\n", "d.csv:1: two columns are named answer"),
    ("d.csv", b"prompt,answer\ncaf\xe9,1\n", "d.csv:2: the line is not UTF-8"),
    ("d.csv", b"prompt,answer\n\"[{'role': 'user'}]\",1\n", "d.csv:2: .*messages printed as text"),
    ("d.tsv", b'prompt\tanswer\n"a\t1\nb 5"\t2\n', "d.tsv:2: .*may have swallowed rows"),
    ("d.xlsx", b"PK\x03\x04", "is a zip archive or a spreadsheet"),
    ("d.parquet", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ("d.parquet", parquet(ROWS)[:-9], "Cannot read .*d.parquet as Parquet"),
    ("d.parquet", parquet([*ROWS, {}], row_group_size=2), "d.parquet, row 4: no prompt"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[b[2] for b in BAD_FILES])
def test_a_bad_file_is_reported_with_the_cause_and_place(load, name, content, message):
    with pytest.raises(InputError, match=message):
        load(content, name)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("d.jsonl", GOOD + b'\n{"prompt": "'),
        ("d.jsonl.gz", GOOD + b'\n{"prompt": "'),
        ("d.json", b'[\n{"prompt": "'),
        ("d.csv", b'prompt,answer\n"'),
    ],
)
def test_a_row_over_the_limit_is_refused_without_reading_it(tmp_path, monkeypatch, name, start):
    for module in ("json", "table", "text"):
        monkeypatch.setattr(f"jaxrl.data.formats.{module}.MAX_ROW_BYTES", 1000)
    content = start + (b"1234567\n" if name == "d.csv" else b"12345678") * 2**21
    (tmp_path / name).write_bytes(gzip.compress(content, 1) if name.endswith("gz") else content)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{name}:2: the row is over the limit"):
            read_source([str(tmp_path / name)])
        assert tracemalloc.get_traced_memory()[1] < len(content) / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("row_group_size", [1, 4])
def test_a_parquet_row_over_the_limit_is_refused(load, row_group_size):
    rows = [*ROWS, {"prompt": "x" * (MAX_ROW_BYTES + 1)}]
    with pytest.raises(InputError, match=r"d\.parquet, row 4: the row is over the limit of 16 MiB"):
        load(parquet(rows, row_group_size=row_group_size), "d.parquet")


def test_parquet_rows_are_read_in_any_order(load):
    rows = [{"prompt": f"{i}=", "answer": i} for i in range(50)]
    prompts = load(parquet(rows, row_group_size=7), "d.parquet")
    order = random.Random(0).sample(range(50), 50)
    assert [prompts[i].row for i in order] == [rows[i] for i in order]


def test_arrows_own_types_keep_their_value(load):
    columns = {
        "prompt": pa.array([b"caf\xc3\xa9"]),
        "answer": pa.array([decimal.Decimal("1.50")]),
        "kind": pa.array(["sum"]).dictionary_encode(),
        "at": pa.array([1], pa.timestamp("ns")),
        "inner": pa.array([{"days": [datetime.date(2026, 1, 2)], "p": np.float32(0.1), "n": None}]),
        "pairs": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
        "image": pa.array([b"\xff\x00"]),
    }
    (prompt,) = load(parquet(pa.table(columns)), "d.parquet")
    assert prompt.row.pop("image").encode(errors="surrogateescape") == b"\xff\x00"
    assert prompt.row == {
        "prompt": "café",
        "answer": "1.50",
        "kind": "sum",
        "at": "1970-01-01 00:00:00.000000001",
        "inner": {"days": ["2026-01-02"], "p": 0.1, "n": None},
        "pairs": [["a", 1]],
    }


@pytest.mark.parametrize("source", ["parquet", "dataset"])
def test_chats_with_tools_give_the_same_ids_through_arrow(load, source):
    def chat(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        messages = [
            {"role": "user", "content": "Go"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "3"},
        ]
        return {"prompt": messages, "tools": [{"parameters": arguments}], "answer": "3"}

    rows = [chat({"terms": [1, 2]}), chat({"city": "Oslo"})]
    if source == "parquet":
        through_arrow = load(parquet(rows), "d.parquet")
    else:
        through_arrow = load(pytest.importorskip("datasets").Dataset.from_list(rows))
    assert [p.tokens for p in through_arrow] == [p.tokens for p in load(jsonl(rows).encode())]


def test_rows_are_numbered_across_sources_in_the_order_given(load, tmp_path):
    files = {"z": b'{"prompt": "1"}\n', "a2": b"prompt\n4\n", "a3": b""}
    for name, content in (files | {"a1": parquet([{"prompt": "2"}, {"prompt": "3"}])}).items():
        (tmp_path / name).write_bytes(content)
    prompts = load([tmp_path / "z", f"{tmp_path}/a*", [{"prompt": "5"}]], needs_answers=False)
    assert [p.content for p in prompts] == list("12345")
    assert [prompts.where(i).removeprefix(f"{tmp_path}/") for i in range(5)] == [
        *("z:1", "a1, row 1", "a1, row 2", "a2:2", "<1 rows from Python>[0]")
    ]
    with pytest.raises(InputError, match="No data file matches"):
        load([tmp_path / "z", f"{tmp_path}/b*"])
    with pytest.raises(InputError, match="is a folder"):
        load(tmp_path)


def test_every_format_is_read_from_a_bucket(load, storage):
    storage.put("rows/a.parquet", parquet(ROWS))
    storage.put("rows/b.csv.gz", gzip.compress(table(",").encode()))
    storage.put("rows/c.jsonl", jsonl(ROWS).encode())
    prompts = load("gs://bucket/rows/*")
    assert [p.row for p in prompts] == ROWS * 3
    assert prompts.where(4) == "gs://bucket/rows/b.csv.gz:4"


def test_a_file_that_changes_under_the_run_is_noticed(load, tmp_path):
    prompts = load(jsonl(ROWS).encode())
    (tmp_path / "d.jsonl").write_bytes(jsonl(ROWS).replace("1.50", "2.50").encode())
    with pytest.raises(RunError, match=r"d\.jsonl:2 changed"):
        prompts[1]
