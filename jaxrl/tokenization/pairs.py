"""The two sides of a preference pair as tokens: a shared prompt, and all that follows it in each.

Each side is tokenized together with the prompt, and the prompt ends where the first side leaves its
tokens. That is TRL's way, so both trainers compare the same sequences.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxrl.errors import InputError
from jaxrl.tokenization.messages import is_only_text
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.tokenization.turns import check_length, turn_texts
from jaxrl.types import Messages, Turn, shared_length


def chat_pair(
    tokenizer: Tokenizer,
    prompt: Messages,
    sides: Sequence[Messages],
    arguments: Mapping[str, Any],
    max_tokens: int,
) -> tuple[Turn, ...]:
    """The pair of two ways to go on from `prompt`. Each ends with the assistant's message."""
    texts = [finished_text(tokenizer, [*prompt, *side], arguments) for side in sides]
    for text in texts:
        check_length(tokenizer, text, max_tokens)
    context = tokenizer.render(prompt, {**arguments, "add_generation_prompt": True})
    prompt_tokens, *sequences = tokenizer.encode([context, *texts])
    return tuple(
        replace(turn, completion=_completion(tokenizer, side, turn))
        for side, turn in zip(sides, _split(prompt_tokens, sequences), strict=True)
    )


def text_pair(
    tokenizer: Tokenizer, prompt: str, sides: Sequence[str], max_tokens: int
) -> tuple[Turn, ...]:
    """The pair of two texts that continue `prompt`, each up to EOS, with no chat template."""
    eos = tokenizer.eos_id
    if eos is None:
        raise InputError("the model has no EOS token with which to end a response")
    texts = [tokenizer.checked(prompt + side) for side in sides]
    for text in texts:
        check_length(tokenizer, text, max_tokens)
    prompt_tokens, *encoded = map(tokenizer.with_start, tokenizer.encode([prompt, *texts]))
    sequences = [tokens if tokens[-1:] == [eos] else [*tokens, eos] for tokens in encoded]
    return tuple(
        replace(turn, completion=side)
        for side, turn in zip(sides, _split(prompt_tokens, sequences), strict=True)
    )


def finished_text(tokenizer: Tokenizer, messages: Messages, arguments: Mapping[str, Any]) -> str:
    """A conversation that ends with the assistant's message, as supervised training reads it."""
    ((_, context, reply),) = turn_texts(tokenizer, messages, arguments, {len(messages) - 1: 0})
    return context + reply


def _split(prompt_tokens: list[int], sequences: Sequence[list[int]]) -> list[Turn]:
    """Cut both sequences at one place: the prompt's end, or before a token that spans that."""
    chosen, rejected = sequences
    if chosen == rejected:
        raise InputError(
            "chosen and rejected come out as the same tokens, as the chat template or the "
            "tokenizer removes their difference"
        )
    cut = min(shared_length(prompt_tokens, sequence[:-1]) for sequence in sequences)
    if not cut:
        raise InputError("chosen and rejected share no token of a prompt")
    shared = prompt_tokens[:cut]
    return [Turn(prompt_tokens=shared, tokens=sequence[cut:]) for sequence in sequences]


def _completion(tokenizer: Tokenizer, side: Messages, turn: Turn) -> str:
    """A side as the records show it: a plain reply's text, or else as the template wrote it."""
    is_plain = len(side) == 1 and is_only_text(side[0])
    return side[0]["content"] if is_plain else tokenizer.decode(turn.tokens)
