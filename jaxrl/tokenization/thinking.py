"""The tags between which each family of models writes its thinking."""

import re
from typing import NamedTuple


class ThinkingTags(NamedTuple):
    """The two tokens around a model's thinking."""

    opening: str
    closing: str
    label: str = ""
    """A word that follows the opening token, and that is no part of the thinking."""

    def inside(self, thought: str) -> str:
        """The thinking itself, given the text before the closing tag."""
        thought = thought.lstrip()
        if thought.startswith(self.opening):
            thought = thought.removeprefix(self.opening).removeprefix(self.label)
        return thought.strip("\n")


THINK = ThinkingTags(opening="<think>", closing="</think>")
_MISTRAL = ThinkingTags(opening="[THINK]", closing="[/THINK]")
_GEMMA_4 = ThinkingTags(opening="<|channel>", closing="<channel|>", label="thought")
ALL_TAGS = (THINK, _MISTRAL, _GEMMA_4)
TOKENS = frozenset(token for tags in ALL_TAGS for token in (tags.opening, tags.closing))

_OPENINGS = "|".join(f"{re.escape(tags.opening)}(?:{tags.label})?" for tags in ALL_TAGS)
_CLOSINGS = "|".join(re.escape(tags.closing) for tags in ALL_TAGS)
_AT_THE_END = re.compile(rf"(?:(?:{_OPENINGS})\s*)?(?:(?:{_CLOSINGS})\s*)?\Z")
_TAIL_CHARACTERS = 64


def trailing_tags(prompt: str) -> str:
    """The end of a prompt that opens the thinking, closes it, or does both."""
    found = _AT_THE_END.search(prompt[-_TAIL_CHARACTERS:])
    return found[0] if found else ""


def left_open(text: str) -> ThinkingTags | None:
    """The tags of the thinking that a text opens and does not close."""
    unclosed = (tags for tags in ALL_TAGS if text.count(tags.opening) > text.count(tags.closing))
    return next(unclosed, None)


def opened_by(reply: str) -> ThinkingTags | None:
    """The tags of the thinking with which a reply begins."""
    start = reply.lstrip()
    return next((tags for tags in ALL_TAGS if start.startswith(tags.opening)), None)


def without_thinking(reply: str) -> str:
    """What follows a reply's thinking, up to any further thinking that is cut off."""
    for tags in ALL_TAGS:
        reply = reply.rpartition(tags.closing)[2]
    for tags in ALL_TAGS:
        reply = reply.partition(tags.opening)[0]
    return reply
