"""A conversation as the assistant's turns: what the model reads, and what it is to write.

Each turn is rendered on its own, since a template may rewrite a message once others follow it.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

from jaxrl.errors import InputError
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import Messages, Turn

_MARK = "JaxrlReplyMark"
"""Rendered in place of a reply, to find where the template puts one."""
_THOUGHT_END = "</think>"


def chat_turns(
    tokenizer: Tokenizer, messages: Messages, arguments: Mapping[str, Any]
) -> tuple[Turn, ...]:
    """A turn for each of the assistant's messages. The first message must not be one of them."""
    turns = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            context, reply = _texts(tokenizer, messages[:index], message, arguments)
            turns.append(_turn(tokenizer, context, reply, original=message))
    return tuple(turns)


def plain_turn(tokenizer: Tokenizer, prompt: str, reply: str) -> Turn:
    """The turn of a prompt and its reply, for a model with no chat template."""
    return _turn(tokenizer, tokenizer.render(prompt), tokenizer.render(reply), original=reply)


def _texts(
    tokenizer: Tokenizer, earlier: Messages, message: dict[str, Any], arguments: Mapping[str, Any]
) -> tuple[str, str]:
    """What the model reads before `message`, and the message as the template writes it."""

    def ending_with(last: dict[str, Any]) -> str:
        return tokenizer.render([*earlier, last], {**arguments, "add_generation_prompt": False})

    context = tokenizer.render(earlier, {**arguments, "add_generation_prompt": True})
    whole = ending_with(message)
    content = message.get("content") or ""
    if message.get("tool_calls"):
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if whole == ending_with({**rest, "content": content}):
            raise InputError("the chat template leaves out the assistant's tool calls")
    if _THOUGHT_END in content:
        # DeepSeek-R1's template removes the thinking even from the last message.
        keeps_thinking = _MARK in ending_with({**message, "content": _MARK + _THOUGHT_END})
        if not keeps_thinking:
            marked = ending_with({**message, "content": _MARK})
            if _MARK in marked:
                whole = marked.replace(_MARK, content)
    if whole.startswith(context) and whole != context:
        return context, whole[len(context) :]

    # The generation prompt is no prefix of the finished conversation. `head` is what the template
    # writes before a reply's content.
    head, found, _ = ending_with({"role": "assistant", "content": _MARK}).rpartition(_MARK)
    if not found:
        raise InputError("the chat template does not write the assistant's messages")
    shared = os.path.commonprefix([head, whole])  # noqa: RUF071 (by characters, as meant)
    if head.startswith(context):
        # The message rules out its generation prompt, as thinking does `enable_thinking=False`.
        return shared, whole[len(shared) :]
    if context.startswith(head):  # the generation prompt opens the reply, as with <think>
        return context, whole[len(shared) :].removeprefix(context[len(head) :].strip())
    # Mistral's template puts a space before the reply, and has none in its generation prompt.
    if not context[-1:].isspace():
        shared = shared.rstrip()
    return context, whole[len(shared) :]


def _turn(tokenizer: Tokenizer, context: str, reply: str, original: object) -> Turn:
    """Tokenize a reply up to its stop token, adding one if the template wrote none.

    `original` is the reply as the row has it. A stop token quoted there does not end the turn.
    """
    if tokenizer.eos_id is None:
        raise InputError("the model has no EOS token with which to end the assistant's turn")
    (prompt_tokens,) = tokenizer.encode([context])
    if not prompt_tokens:
        raise InputError("the assistant's message has no tokens before it")
    tokens = tokenizer.encode_after(context, reply)

    stops = [index for index, token in enumerate(tokens) if token in tokenizer.stop_ids]
    text = json.dumps(original, ensure_ascii=False)
    stop_ids = {tokens[index] for index in stops}
    quoted = sum(text.count(tokenizer.decode([stop_id])) for stop_id in stop_ids)
    if quoted < len(stops):
        tokens = tokens[: stops[quoted] + 1]
    elif stops and not tokenizer.decode(tokens[stops[-1] + 1 :]).strip():
        tokens = tokens[: stops[-1] + 1]
    else:
        tokens = [*tokens, tokenizer.eos_id]
    return Turn(prompt_tokens=prompt_tokens, tokens=tokens)
