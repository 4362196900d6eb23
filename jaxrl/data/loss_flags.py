"""The keys with which OpenAI's, ms-swift's and slime's files keep a message out of the loss."""

from typing import Any

from jaxrl.data.values import as_switch, is_gap
from jaxrl.errors import InputError
from jaxrl.tokenization.messages import LOSS_KEYS


def loss_flags(message: dict[str, Any]) -> dict[str, bool]:
    """The message's flags by key, each of which says whether to train it."""
    flags = {}
    for key in LOSS_KEYS if len(message) > 2 else ():
        value = message.get(key)
        if is_gap(value):
            continue
        flag = as_switch(value)
        if flag is None and message["role"] == "assistant":
            raise InputError(
                f"a message has {key}={value!r:.40}, but it can only be trained whole (1 or true) "
                "or not at all (0 or false)"
            )
        flags[key] = flag is not False
    return flags


def is_trained(message: dict[str, Any], by_default: bool) -> bool:
    if message["role"] != "assistant":
        return False
    flags = loss_flags(message)
    return all(flags.values()) if flags else by_default
