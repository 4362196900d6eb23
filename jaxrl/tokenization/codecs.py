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
    """Converts between text and token ids.

    It adds no token of its own, and reads and writes special tokens as their text.
    """

    size: int
    """One more than the largest id."""
    plain_size: int
    """The same without the added tokens."""
    extra: list[str]
    """Added tokens that `tokenizer.json` lacks and the other files supply."""
    start: list[int]
    """What goes before a plain-text prompt: the BOS token, on a model that has one."""
    eos: int | None
    added: dict[int, str]
    """The tokens that are found in a text before the rest is encoded."""
    special: frozenset[int]
    """Those of them that control the model, and that other trainers leave out of a text."""

    def encode(self, texts: list[str]) -> list[list[int]]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class JsonCodec:
    """The codec of a `tokenizer.json`, through the `tokenizers` library."""

    def __init__(self, path: Path, settings: Mapping[str, Any], special: Mapping[str, str]) -> None:
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises no narrower type
            raise InputError(f"Cannot read {path}: {error}") from error
        self._tokenizer = tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.extra = _add_missing(tokenizer, settings.get("added_tokens_decoder", {}), path)
        self.size = max(tokenizer.get_vocab().values()) + 1
        added = tokenizer.get_added_tokens_decoder()
        self.added = {index: token.content for index, token in added.items()}
        flagged = {index for index, token in added.items() if token.special}
        self.special = _special_ids(self.added, flagged, settings, special)
        self.plain_size = tokenizer.get_vocab_size(with_added_tokens=False)
        self.eos = tokenizer.token_to_id(special.get("eos_token", ""))
        # The special tokens that the tokenizer itself puts before a text.
        probe = tokenizer.encode("a")
        first_plain = [*probe.special_tokens_mask, 0].index(0)
        self.start = probe.ids[:first_plain]
        bos = tokenizer.token_to_id(special.get("bos_token", ""))
        if settings.get("add_bos_token") and not self.start and bos is not None:
            self.start = [bos]

    def encode(self, texts: list[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)


def _add_missing(tokenizer: Any, added: Mapping[Any, Mapping[str, Any]], path: Path) -> list[str]:
    """Give the tokenizer the added tokens that it lacks, and return their texts."""
    missing = [
        (int(index), entry)
        for index, entry in added.items()
        if tokenizer.token_to_id(entry["content"]) is None
    ]
    for index, entry in sorted(missing, key=lambda pair: pair[0]):
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        text = entry["content"]
        options = {flag: entry[flag] for flag in flags if flag in entry}
        tokenizer.add_tokens([tokenizers.AddedToken(text, **options)])
        if tokenizer.token_to_id(text) != index:
            raise InputError(
                f"{path} lacks the added token {text}, and cannot give it the id {index}."
            )
    return [entry["content"] for _, entry in missing]


class SentencePieceCodec:
    """The codec of a SentencePiece `tokenizer.model`."""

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
        self._at_start = model if settings.get("add_prefix_space") is not False else unprefixed
        self._after_special = self._at_start if settings.get("legacy") else unprefixed

        pieces = range(model.vocab_size())
        marked = (i for i in pieces if model.is_control(i) or model.is_unknown(i))
        self.added = {i: model.id_to_piece(i) for i in marked}
        flagged = set(self.added)
        for index, token in settings.get("added_tokens_decoder", {}).items():
            self.added[int(index)] = token["content"]
        self.special = _special_ids(self.added, flagged, settings, special)
        self._added_ids = {text: i for i, text in self.added.items()}
        self._splitter = any_of(self._added_ids)
        self.size = max([len(pieces) - 1, *self.added]) + 1
        self.plain_size = len(pieces)
        self.extra: list[str] = []

        def token_id(name: str, default: int) -> int | None:
            text = special.get(name)
            if text:
                default = self._added_ids.get(text, model.piece_to_id(text))
            return None if default < 0 or default == model.unk_id() else default

        self.eos = token_id("eos_token", model.eos_id())
        bos = token_id("bos_token", model.bos_id())
        self.start = [bos] if bos is not None and settings.get("add_bos_token", True) else []

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self._encode(text) for text in texts]

    def _encode(self, text: str) -> list[int]:
        # Plain text and special tokens alternate.
        first, *rest = self._splitter.split(text)
        ids = self._at_start.encode(first)
        for token, following in zip(rest[::2], rest[1::2], strict=True):
            ids += [self._added_ids[token], *self._after_special.encode(following)]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        parts: list[str] = []
        for is_special, run in itertools.groupby(ids, key=self.added.__contains__):
            if is_special:
                parts += [self.added[i] for i in run]
            else:
                model = self._after_special if parts else self._at_start
                parts.append(model.decode(list(run)))
        return "".join(parts)


def _special_ids(
    added: Mapping[int, str],
    flagged: set[int],
    settings: Mapping[str, Any],
    named: Mapping[str, str],
) -> frozenset[int]:
    """The added tokens that the tokenizer's file flags as special, or that its settings do."""
    listed = [
        *(settings.get("additional_special_tokens") or ()),
        *(settings.get("extra_special_tokens") or ()),
        *(entry for entry in settings["added_tokens_decoder"].values() if entry.get("special")),
    ]
    texts = {entry["content"] if isinstance(entry, dict) else entry for entry in listed}
    texts |= set(named.values())
    return frozenset(flagged | {index for index, text in added.items() if text in texts})


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group, which matches the longest of these texts. It may match nothing."""
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
