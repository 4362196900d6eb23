"""Encoding only what is new gives the ids of encoding all."""

import json
import random

import pytest

from jaxrl.tokenization.escaping import BREAK, Escaper
from jaxrl.tokenization.incremental import IncrementalEncoder
from jaxrl.tokenization.tokenizer import Tokenizer
from tests.helpers import TODAY
from tests.tokenization.chats import CHATML, byte_tokenizer
from tests.tokenization.test_tokenizer import make

PIECES = ["a", "b", " ", "\n", "1", "<s>", "</s>", "</s>", "<end>", f"<{BREAK}/s>", "</", "s>"]


def bytes_with(folder, flag=None):
    """`flag` is set on the added tokens. A longer one begins like the EOS, and one ends like it."""
    added = ["</s>ab", "b</s>"]
    byte_tokenizer(folder, CHATML, merges=[("a", "b")], stops=["<end>"], added=added)
    file = folder / "tokenizer.json"
    stored = json.loads(file.read_text())
    for token in stored["added_tokens"] if flag else ():
        token[flag] = True
    file.write_text(json.dumps(stored))
    return Tokenizer(folder, TODAY)


@pytest.mark.parametrize("context", [None, "a"])
@pytest.mark.parametrize("kind", [None, "lstrip", "rstrip", "single_word", "sentencepiece"])
def test_texts_that_begin_alike_get_the_ids_that_each_has_alone(tmp_path, kind, context):
    if kind == "sentencepiece":
        tokenizer = make(tmp_path, kind, chat_template=CHATML)
    else:
        tokenizer = bytes_with(tmp_path, kind)
    escaper = Escaper(tokenizer)
    encoder = IncrementalEncoder(tokenizer, escaper)
    generator = random.Random(0)
    pieces = []
    for _ in range(1000):
        kept = max(0, min(30, len(pieces)) - generator.randrange(12))
        pieces = pieces[:kept] + generator.choices(PIECES, k=generator.randrange(1, 10))
        text = "".join(pieces)
        assert encoder.encode(text, context) == escaper.encode(text, context), text
