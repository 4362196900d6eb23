"""A conversation as the assistant's turns: what the model reads, and what it is to write.

Each turn is rendered on its own, since a template may rewrite a message once others follow it.
"""

import functools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl.errors import InputError
from jaxrl.tokenization.limits import Overlong
from jaxrl.tokenization.thinking import ALL_TAGS, opened_by, trailing_tags
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import Messages, Turn

_MARK = "JaxrlReplyMark"
"""Rendered in place of a reply, to find where the template puts one."""
_CUT = "JaxrlCutMark"
"""Rendered within a reply, where its given part ends."""
_CHEAP_CHARACTERS = 2**17
"""A text of up to this length costs little to encode, whether or not it fits."""


def chat_turns(
    tokenizer: Tokenizer,
    messages: Messages,
    arguments: Mapping[str, Any],
    trained: Mapping[int, int] | None = None,
    max_tokens: int | None = None,
    *,
    keep_prompt_tags: bool = False,
) -> tuple[Turn, ...]:
    """A turn for each trained message. The first message must not be one of them.

    `trained` maps a message's position to the number of its characters that are given, and so are
    read and not trained. By default it has all of the assistant's messages, whole. A turn that is
    far over `max_tokens` raises `Overlong`. With `keep_prompt_tags`, a turn reads the thinking tags
    of the generation prompt even where they do not fit its message.
    """
    if trained is None:
        trained = {at: 0 for at, message in enumerate(messages) if message["role"] == "assistant"}
    turns = []
    texts = turn_texts(tokenizer, messages, arguments, trained, keep_prompt_tags=keep_prompt_tags)
    for index, context, reply in texts:
        check_length(tokenizer, context + reply, max_tokens)
        content = messages[index].get("content") or ""
        original = messages[index] | {"content": content[trained[index] :]}
        turns.append(_turn(tokenizer, context, reply, original))
    return tuple(reversed(turns))


def turn_texts(
    tokenizer: Tokenizer,
    messages: Messages,
    arguments: Mapping[str, Any],
    trained: Mapping[int, int],
    *,
    keep_prompt_tags: bool = False,
) -> Iterator[tuple[int, str, str]]:
    """Each trained message's position, what it reads and what it writes.

    The last comes first, as it shows soonest whether the conversation is too long.
    """
    for index, given in sorted(trained.items(), reverse=True):
        earlier = messages[:index]
        message = messages[index]
        if given:
            begun = message | {"content": message["content"][:given]}
            rest = message["content"][given:]
            yield index, *split_reply(tokenizer, earlier, begun, rest, arguments)
        else:
            yield index, *_texts(tokenizer, earlier, message, arguments, keep_prompt_tags)


def plain_turn(
    tokenizer: Tokenizer, prompt: str, reply: str, max_tokens: int | None = None
) -> Turn:
    """The turn of a prompt and its reply, for a model with no chat template."""
    check_length(tokenizer, prompt + reply, max_tokens)
    return _turn(tokenizer, tokenizer.render(prompt), tokenizer.render(reply), original=reply)


def check_length(tokenizer: Tokenizer, text: str, max_tokens: int | None) -> None:
    """Raise `Overlong` in the place of encoding a long text that cannot fit."""
    if max_tokens and len(text) > _CHEAP_CHARACTERS and tokenizer.is_far_over(text, max_tokens):
        raise Overlong


def split_reply(
    tokenizer: Tokenizer,
    earlier: Messages,
    begun: dict[str, Any],
    rest: str,
    arguments: Mapping[str, Any],
) -> tuple[str, str]:
    """The text up to the end of the message `begun`, and from there, if `rest` completes it."""
    message = begun | {"content": begun["content"] + _CUT + rest}
    before, found, after = _finished(tokenizer, earlier, message, arguments).rpartition(_CUT)
    if not found:
        raise InputError("the chat template does not write the assistant's unfinished message")
    return before, after


def _ending_with(
    tokenizer: Tokenizer, earlier: Messages, arguments: Mapping[str, Any], last: dict[str, Any]
) -> str:
    return tokenizer.render([*earlier, last], {**arguments, "add_generation_prompt": False})


def _finished(
    tokenizer: Tokenizer, earlier: Messages, message: dict[str, Any], arguments: Mapping[str, Any]
) -> str:
    """The text of a conversation that ends with the assistant's `message`, thinking and all."""
    ending_with = functools.partial(_ending_with, tokenizer, earlier, arguments)
    whole = ending_with(message)
    content = message.get("content") or ""
    if message.get("tool_calls"):
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        # Some templates refuse a message with neither text nor calls.
        if whole == ending_with({**rest, "content": content or _MARK}).replace(_MARK, ""):
            raise InputError("the chat template leaves out the assistant's tool calls")
    for tags in ALL_TAGS:
        opening = tags.opening if tags.opening in content else ""
        closing = tags.closing if tags.closing in content else ""
        if not (opening or closing):
            continue
        # DeepSeek-R1's template removes the thinking even from the last message.
        keeps_thinking = _MARK in ending_with({**message, "content": opening + _MARK + closing})
        if not keeps_thinking:
            marked = ending_with({**message, "content": _MARK})
            if _MARK in marked:
                return marked.replace(_MARK, content)
    return whole


def _texts(
    tokenizer: Tokenizer,
    earlier: Messages,
    message: dict[str, Any],
    arguments: Mapping[str, Any],
    keep_prompt_tags: bool,
) -> tuple[str, str]:
    """What the model reads before `message`, and the message as the template writes it."""
    context = tokenizer.render(earlier, {**arguments, "add_generation_prompt": True})
    whole = _finished(tokenizer, earlier, message, arguments)
    if whole.startswith(context) and whole != context:
        reply = whole[len(context) :]
    else:
        marked = {"role": "assistant", "content": _MARK}
        head, found, _ = _ending_with(tokenizer, earlier, arguments, marked).rpartition(_MARK)
        if not found:
            raise InputError("the chat template does not write the assistant's messages")
        context, reply = _cut_without_prefix(context, whole, head)
    if keep_prompt_tags:
        return context, reply
    return _without_contrary_tags(context, reply, whole, message.get("content") or "")


def _cut_without_prefix(context: str, whole: str, head: str) -> tuple[str, str]:
    """The text read and the reply, if the conversation `whole` does not begin with `context`.

    `context` ends with the generation prompt. `head` is what the template writes before a reply's
    content.
    """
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


def _without_contrary_tags(context: str, reply: str, whole: str, content: str) -> tuple[str, str]:
    """The text read and the reply, less the generation prompt's thinking tags if they do not fit.

    A prompt that opens the thinking does not fit a message with none, and one that closes it does
    not fit a message with some. `whole` is the conversation, and `content` the message's text.
    """
    ending = trailing_tags(context)
    untagged = context.removesuffix(ending)
    for tags in ALL_TAGS:
        if tags.closing in ending:
            if opened_by(reply) == tags:
                return untagged, reply
            if tags.closing in content and tags.closing in reply:
                return untagged + tags.opening, reply
        elif tags.opening in ending and tags.closing not in reply and opened_by(content) != tags:
            return untagged, whole[len(untagged) :] if whole.startswith(untagged) else reply
    return context, reply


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
        ends = [tokenizer.reply_end_id]
        if isinstance(original, dict) and original.get("tool_calls"):
            ends.insert(0, tokenizer.call_end_id)
        known = (end for end in ends if end is not None and end in tokenizer.stop_ids)
        tokens = [*tokens, next(known, tokenizer.eos_id)]
    return Turn(prompt_tokens=prompt_tokens, tokens=tokens)
