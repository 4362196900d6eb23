"""A conversation as the assistant's turns: what the model reads, and what it is to write.

Each turn is rendered on its own, since a template may rewrite a message once others follow it.
"""

import json
from collections.abc import Mapping
from typing import Any

from jaxrl.errors import InputError
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import Messages, Turn

_MARK = "JaxrlReplyMark"
_THOUGHT_END = "</think>"


def chat_turns(
    tokenizer: Tokenizer, messages: Messages, arguments: Mapping[str, Any]
) -> tuple[Turn, ...]:
    """One for each of the assistant's messages, which the first message must not be."""
    return tuple(
        _turn(tokenizer, *_texts(tokenizer, messages[:at], message, arguments), message)
        for at, message in enumerate(messages)
        if message["role"] == "assistant"
    )


def plain_turn(tokenizer: Tokenizer, prompt: str, reply: str) -> Turn:
    """For a model with no chat template."""
    return _turn(tokenizer, tokenizer.render(prompt), tokenizer.render(reply), reply)


def _texts(
    tokenizer: Tokenizer, earlier: Messages, message: dict[str, Any], arguments: Mapping[str, Any]
) -> tuple[str, str]:
    """What the model reads before `message`, and the message as the template writes it."""

    def closed_by(last: dict[str, Any]) -> str:
        return tokenizer.render([*earlier, last], {**arguments, "add_generation_prompt": False})

    context = tokenizer.render(earlier, {**arguments, "add_generation_prompt": True})
    whole, content = closed_by(message), message.get("content") or ""
    if message.get("tool_calls"):
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if whole == closed_by({**rest, "content": content}):
            raise InputError("the chat template leaves out the assistant's tool calls")
    if _THOUGHT_END in content:
        # DeepSeek-R1's template removes the thinking even from the last message.
        marked = closed_by({**message, "content": _MARK + _THOUGHT_END})
        if _MARK not in marked and _MARK in (marked := closed_by({**message, "content": _MARK})):
            whole = marked.replace(_MARK, content)
    if whole.startswith(context) and whole != context:
        return context, whole[len(context) :]

    head, found, _ = closed_by({"role": "assistant", "content": _MARK}).rpartition(_MARK)
    if not found:
        raise InputError("the chat template does not write the assistant's messages")
    shared = head[: next((at for at, c in enumerate(head) if c != whole[at : at + 1]), None)]
    if head.startswith(context):
        # The message rules out its generation prompt, as thinking does `enable_thinking=False`.
        return shared, whole[len(shared) :]
    if context.startswith(head):  # the generation prompt opens the reply, as with <think>
        return context, whole[len(shared) :].removeprefix(context[len(head) :].strip())
    # Mistral's template puts a space before the reply, and has none in its generation prompt.
    return context, whole[len(shared if context[-1:].isspace() else shared.rstrip()) :]


def _turn(tokenizer: Tokenizer, context: str, reply: str, said: object) -> Turn:
    """`said` is the reply as the row has it. A stop token in there does not end the turn."""
    if tokenizer.eos_id is None:
        raise InputError("the model has no EOS token with which to end the assistant's turn")
    (prompt_tokens,) = tokenizer.encode([context])
    if not prompt_tokens:
        raise InputError("the assistant's message has no tokens before it")
    tokens = tokenizer.encode_after(context, reply)

    stops = [at for at, token in enumerate(tokens) if token in tokenizer.stop_ids]
    text = json.dumps(said, ensure_ascii=False)
    quoted = sum(text.count(tokenizer.decode([i])) for i in {tokens[at] for at in stops})
    if quoted < len(stops):
        return Turn(prompt_tokens, tokens[: stops[quoted] + 1])
    if stops and not tokenizer.decode(tokens[stops[-1] + 1 :]).strip():
        return Turn(prompt_tokens, tokens[: stops[-1] + 1])
    return Turn(prompt_tokens, [*tokens, tokenizer.eos_id])
