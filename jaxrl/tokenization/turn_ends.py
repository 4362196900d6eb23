"""The tokens with which a chat template ends the assistant's turn."""

from collections.abc import Callable, Mapping

from jaxrl.errors import InputError
from jaxrl.tokenization.codecs import any_of
from jaxrl.types import Messages

_MARK = "JaxrlReplyMark"
_CALL_ENDS = ("<|tool_response>", "<|observation|>")
"""Gemma 4 and GLM end a turn that makes a call with the token that opens the call's result."""


def find_call_end(template_source: str, tokens: Mapping[int, str]) -> int | None:
    """The one of `tokens` that ends a turn with a call, if that ends otherwise than others do."""
    ends = [end for end in _CALL_ENDS if end in template_source]
    return next((index for index, token in tokens.items() if token in ends), None)


def find_reply_end(render: Callable[[Messages], str], tokens: Mapping[int, str]) -> int | None:
    """The one of `tokens` that comes directly after a reply, when a user's message follows."""
    question = {"role": "user", "content": "a"}
    try:
        text = render([question, {"role": "assistant", "content": _MARK}, question])
    except InputError:
        return None
    ids = {token: index for index, token in tokens.items()}
    following = any_of(ids).match(text.partition(_MARK)[2].lstrip())
    return ids[following[0]] if following else None
