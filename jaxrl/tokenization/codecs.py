"""Text to ids and back, from `tokenizer.json` or from a SentencePiece model."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2

from jaxrl.errors import InputError


class Codec(Protocol):
    """Adds no token of its own, and reads and writes special tokens as their text."""

    size: int
    """One more than the largest id."""
    plain_size: int
    """The same without the added tokens."""
    extra: list[str]
    """Added tokens that `tokenizer.json` lacks and the other files supply."""
    start: list[int]
    """What goes before a plain-text prompt: the BOS token, on a model that has one."""
    eos: int | None

    def encode(self, texts: list[str]) -> list[list[int]]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class JsonCodec:
    def __init__(self, path: Path, settings: Mapping[str, Any], special: Mapping[str, str]) -> None:
        try:
            self._tokenizer = tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises no narrower type
            raise InputError(f"Cannot read {path}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.extra = _add_missing(tokenizer, settings.get("added_tokens_decoder", {}), path)
        self.size = max(tokenizer.get_vocab().values()) + 1
        self.plain_size = tokenizer.get_vocab_size(with_added_tokens=False)
        self.eos = tokenizer.token_to_id(special.get("eos_token", ""))
        probe = tokenizer.encode("a")
        self.start = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        bos = tokenizer.token_to_id(special.get("bos_token", ""))
        if settings.get("add_bos_token") and not self.start and bos is not None:
            self.start = [bos]

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [e.ids for e in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)


def _add_missing(tokenizer: Any, added: Mapping[Any, Mapping[str, Any]], path: Path) -> list[str]:
    missing = [
        (int(index), entry)
        for index, entry in added.items()
        if tokenizer.token_to_id(entry["content"]) is None
    ]
    for index, entry in sorted(missing, key=lambda pair: pair[0]):
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        text = entry["content"]
        tokenizer.add_tokens(
            [tokenizers.AddedToken(text, **{f: entry[f] for f in flags if f in entry})]
        )
        if tokenizer.token_to_id(text) != index:
            raise InputError(
                f"{path} lacks the added token {text}, and cannot give it the id {index}."
            )
    return [entry["content"] for _, entry in missing]


class SentencePieceCodec:
    def __init__(self, path: Path, settings: Mapping[str, Any], special: Mapping[str, str]) -> None:
        try:
            model = sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot read {path}: {error}") from error
        # SentencePiece puts a space before what it encodes. Only "legacy" tokenizers want that
        # for the text that follows a special token too.
        proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        proto.ParseFromString(model.serialized_model_proto())
        proto.normalizer_spec.add_dummy_prefix = False
        unprefixed = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        self._first = model if settings.get("add_prefix_space") is not False else unprefixed
        self._later = self._first if settings.get("legacy") else unprefixed

        pieces = range(model.vocab_size())
        marked = (i for i in pieces if model.is_control(i) or model.is_unknown(i))
        self._special_text = {i: model.id_to_piece(i) for i in marked}
        for index, token in settings.get("added_tokens_decoder", {}).items():
            self._special_text[int(index)] = token["content"]
        self._special_ids = {text: i for i, text in self._special_text.items()}
        self._splitter = _any_of(self._special_ids)
        self.size = max([len(pieces) - 1, *self._special_text]) + 1
        self.plain_size = len(pieces)
        self.extra: list[str] = []

        def token_id(name: str, default: int) -> int | None:
            if text := special.get(name):
                default = self._special_ids.get(text, model.piece_to_id(text))
            return None if default < 0 or default == model.unk_id() else default

        self.eos = token_id("eos_token", model.eos_id())
        bos = token_id("bos_token", model.bos_id())
        self.start = [bos] if bos is not None and settings.get("add_bos_token", True) else []

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self._encode(text) for text in texts]

    def _encode(self, text: str) -> list[int]:
        first, *rest = self._splitter.split(text)
        ids = self._first.encode(first)
        for token, following in zip(rest[::2], rest[1::2], strict=True):
            ids += [self._special_ids[token], *self._later.encode(following)]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        parts: list[str] = []
        for is_special, run in itertools.groupby(ids, key=self._special_text.__contains__):
            if is_special:
                parts += [self._special_text[i] for i in run]
            else:
                parts.append((self._later if parts else self._first).decode(list(run)))
        return "".join(parts)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first))})")
