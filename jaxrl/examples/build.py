"""Write the example tasks' files: `python -m jaxrl.examples.build DIR`."""

import io
import json
import random
import sys
from pathlib import Path
from typing import Any

import sentencepiece

_TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.05,
}


def build_reverse(folder: Path) -> None:
    """Write the task of reversing three digits, with a tiny model for it."""
    numbers = [f"{number:03d}" for number in range(1000)]
    random.Random(0).shuffle(numbers)
    _write_splits(folder, [{"prompt": f"{n}=", "answer": n[::-1]} for n in numbers], held_out=200)
    _write_tiny_model(folder, "0123456789=")


def build_lookup(folder: Path) -> None:
    """Write the task of looking up a name's code. No pair of name and code appears twice."""
    rows = [{"prompt": name, "answer": f"{code:02d}"} for name in "abcd" for code in range(100)]
    random.Random(0).shuffle(rows)
    _write_splits(folder, rows, held_out=100)
    _write_tiny_model(folder, "0123456789=?abcd")
    (folder / "chat_template.jinja").write_text(
        "<s>{% for m in messages %}{{ m.content }}"
        "{{ '</s>' if m.role == 'assistant' else '=' }}{% endfor %}\n"
    )


def _write_tiny_model(folder: Path, characters: str) -> None:
    """Write a SentencePiece tokenizer of these characters, and a tiny Llama's config."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([characters]),
        model_writer=model,
        model_type="char",
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    size = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).vocab_size()
    (folder / "config.json").write_text(
        json.dumps(_TINY_LLAMA | {"vocab_size": size}, indent=2) + "\n"
    )


def build_largest(folder: Path) -> None:
    """Write the task of naming the largest of three numbers. No set of three appears twice."""
    generator = random.Random(0)
    triples: dict[frozenset[int], list[int]] = {}
    while len(triples) < 500:
        triple = generator.sample(range(10, 100), 3)
        triples[frozenset(triple)] = triple
    rows = [
        {
            "prompt": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": f"Largest of {a}, {b}, {c}? Number only."},
            ],
            "answer": str(max(a, b, c)),
        }
        for a, b, c in triples.values()
    ]
    _write_splits(folder, rows, held_out=100)


def _write_splits(folder: Path, rows: list[dict[str, Any]], held_out: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("eval", rows[:held_out]), ("train", rows[held_out:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    build_reverse(Path(sys.argv[1]) / "reverse")
    build_lookup(Path(sys.argv[1]) / "lookup")
    build_largest(Path(sys.argv[1]) / "largest")
