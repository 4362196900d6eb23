"""A model's tokenizer and chat template as one object: prompts in, ids out."""

import functools
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from jaxrl.errors import InputError
from jaxrl.storage.paths import read_json
from jaxrl.tokenization.chat import ChatTemplate
from jaxrl.tokenization.codecs import Codec, JsonCodec, SentencePieceCodec
from jaxrl.tokenization.turn_ends import find_call_end, find_reply_end
from jaxrl.types import Messages

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_PIECE_CHARACTERS = 2**15
_TOKENS_PER_CUT = 64
"""More tokens than are ever added by cutting a text in two and encoding each part."""


class Tokenizer:
    """A model's tokenizer, chat template and stop tokens."""

    def __init__(self, folder: Path, today: date, chat_template: str | None = None) -> None:
        """Read a Hugging Face folder. `today` is the date that the chat template sees.

        `chat_template` is the source of a template that replaces all of the folder's.
        """
        settings = read_json(folder / "special_tokens_map.json")
        settings |= read_json(folder / "tokenizer_config.json")
        added = read_json(folder / "added_tokens.json").items()
        settings.setdefault("added_tokens_decoder", {i: {"content": text} for text, i in added})
        special = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }

        self._codec: Codec
        if (folder / "tokenizer.json").is_file():
            file = folder / "tokenizer.json"
            self._codec = JsonCodec(file, settings, special)
        elif (folder / "tokenizer.model").is_file():
            file = folder / "tokenizer.model"
            self._codec = SentencePieceCodec(file, settings, special)
        else:
            raise InputError(f"{folder} has neither tokenizer.json nor tokenizer.model.")
        self.size = self._codec.size
        self.added_tokens = self._codec.added
        """The text of each token that is found in a text before the rest is encoded, by id."""
        self.special_tokens = {index: self.added_tokens[index] for index in self._codec.special}
        """Those of them that control the model."""
        self.without_embedding: list[str] = []

        config = read_json(folder / "config.json")
        text_config = config.get("text_config") or {}
        if text_config and not settings.get("chat_template"):  # Only its processor may have one.
            processor = read_json(folder / "chat_template.json")
            settings["chat_template"] = processor.get("chat_template")
        self.replacement_template = chat_template
        source, tool_source = (
            (chat_template, None) if chat_template else _template_sources(folder, settings)
        )
        self.template_source = (source or "") + (tool_source or "")
        self._template = ChatTemplate(source, special, today) if source else None
        self._tool_template = ChatTemplate(tool_source, special, today) if tool_source else None

        stops = {self._codec.eos}
        for described in (config, text_config, read_json(folder / "generation_config.json")):
            listed = described.get("eos_token_id")
            stops.update(listed if isinstance(listed, list) else [listed])
        self.listed_stop_ids = tuple(sorted(i for i in stops if i is not None))
        """The stop tokens that the model's files name."""
        self.call_end_id = find_call_end(self.template_source, self.added_tokens)
        stops.add(self.call_end_id)
        if chat_template:  # A base model's files do not know how this template ends a turn.
            stops.add(self.reply_end_id)
        self.stop_ids = tuple(sorted(i for i in stops if i is not None))
        ends = (self._codec.eos, *self.listed_stop_ids, *self.stop_ids)
        self.eos_id = next((i for i in ends if i is not None), None)
        # Checkpoints store this fingerprint, so what goes into it must not change.
        identity = json.dumps([source, self.listed_stop_ids, self._codec.start]).encode()
        identity += "".join([tool_source or "", *self._codec.extra]).encode()
        self.fingerprint = hashlib.sha256(file.read_bytes() + identity).hexdigest()

    def limit(self, vocab_size: int) -> None:
        """Restrict the tokenizer to the ids that the model has embeddings for.

        A text model may lack its tokenizer's last added tokens, as Gemma 3 lacks its image token.
        """
        if self._codec.plain_size > vocab_size:
            raise InputError(
                f"The tokenizer has {self.size} ids, but config.json has vocab_size={vocab_size}."
            )
        self.without_embedding = [self.decode([i]) for i in range(vocab_size, self.size)]
        self.size = min(self.size, vocab_size)

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @functools.cached_property
    def reply_end_id(self) -> int | None:
        """The special token that the template writes after a reply. GLM's opens the next turn."""
        return find_reply_end(self.render, self.special_tokens)

    def render(self, prompt: str | Messages, arguments: Mapping[str, Any] | None = None) -> str:
        """The text that the model reads. A string is a user's message if there is a template.

        `arguments` go to the template, as `tools` or `enable_thinking` do.
        """
        if self._template is None:
            if isinstance(prompt, str):
                return self.checked(prompt)
            raise InputError("the prompt is a list of messages, but the model has no chat template")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        _refuse_media(messages)
        arguments = arguments or {}
        template = self._template
        if self._tool_template and arguments.get("tools") is not None:
            template = self._tool_template
        return self.checked(template.render(messages, arguments))

    def checked(self, text: str) -> str:
        """A prompt's text as it is, or an InputError if the model cannot read it."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("the prompt holds half of a UTF-16 surrogate pair") from error
        for token in self.without_embedding:
            if token and token in text:
                raise InputError(f"the prompt holds {token}, for which the model has no embedding")
        return text

    def encode(self, rendered: list[str]) -> list[list[int]]:
        """The ids of texts from `render`. A template writes its own BOS; plain text gets one."""
        encoded = self._codec.encode(rendered)
        return encoded if self._template else list(map(self.with_start, encoded))

    def with_start(self, ids: list[int]) -> list[int]:
        """The ids of plain text, beginning with the BOS token if the model has one."""
        start = self._codec.start
        return ids if ids[: len(start)] == start else start + ids

    def is_far_over(self, text: str, limit: int) -> bool:
        """Whether a long text surely has more than `limit` tokens.

        Encoding takes some 250 bytes of memory for each character. This encodes piece after piece,
        and stops at the limit. If it says no, the text is short enough to encode and count.
        """
        if len(text) <= _PIECE_CHARACTERS:
            return False
        at_least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            (tokens,) = self._codec.encode([text[start : start + _PIECE_CHARACTERS]])
            at_least += len(tokens) - _TOKENS_PER_CUT
            if at_least > limit:
                return True
        return False

    def encode_after(self, context: str, text: str) -> list[int]:
        """The ids of `text` for a model that has read `context` already.

        If a token would span the end of `context`, the text is encoded after a line break or the
        EOS token instead. On its own it might get a BOS or a leading space.
        """
        for before in (context, "\n", self.decode([] if self.eos_id is None else [self.eos_id])):
            prefix, joined = self.encode([before, before + text])
            if joined[: len(prefix)] == prefix:
                break
        return joined[len(prefix) :]

    def decode(self, ids: Sequence[int]) -> str:
        return self._codec.decode(ids)

    def completion(self, tokens: list[int], skipped: Collection[int] = ()) -> str:
        """The text of sampled tokens, without its stop token and without the `skipped` ids."""
        said = tokens[:-1] if tokens[-1] in self.stop_ids else tokens
        return self.decode([token for token in said if token not in skipped] if skipped else said)


def _refuse_media(messages: Messages) -> None:
    """A multimodal model's template would write a token for an image that the model never sees."""
    for message in messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            kind = part.get("type") if isinstance(part, dict) else None
            if isinstance(kind, str) and any(word in kind for word in ("image", "video", "audio")):
                raise InputError(f"the prompt has a part of type {kind!r:.40}; only text is read")


def _template_sources(folder: Path, settings: dict[str, Any]) -> tuple[str | None, str | None]:
    """The chat template, and the one that some models keep for conversations with tools."""
    stored = settings.get("chat_template")
    if isinstance(stored, list):
        named = {entry["name"]: entry["template"] for entry in stored}
    else:
        named = {"default": stored}
    if (folder / "chat_template.jinja").is_file():
        named = {"default": (folder / "chat_template.jinja").read_text(encoding="utf-8")}
    if (folder / TOOL_TEMPLATE).is_file():
        named["tool_use"] = (folder / TOOL_TEMPLATE).read_text(encoding="utf-8")
    if "default" not in named:
        raise InputError(f"{folder} has the chat templates {list(named)} but no 'default'.")
    return named["default"], named.get("tool_use")
