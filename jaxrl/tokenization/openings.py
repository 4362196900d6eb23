"""Where a prompt ends: after the generation prompt, or within the assistant's unfinished reply."""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any

from jaxrl.errors import InputError
from jaxrl.tokenization.thinking import trailing_tags
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.tokenization.turns import split_reply
from jaxrl.types import Messages

_QUESTION = {"role": "user", "content": "JaxrlQuestionMark"}
_REPLY = {"role": "assistant", "content": "JaxrlEarlierReplyMark"}


def _is_continued(prompt: str | Messages) -> bool:
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"


def render_prompt(
    tokenizer: Tokenizer, prompt: str | Messages, arguments: Mapping[str, Any]
) -> str:
    """The text that a response continues. A last message of the assistant's is left open."""
    if isinstance(prompt, str) or not _is_continued(prompt):
        return tokenizer.render(prompt, arguments)
    *earlier, reply = prompt
    if not earlier:
        raise InputError("the prompt has only the assistant's message, which leaves no question")
    if reply.get("tool_calls"):
        raise InputError("the prompt ends with a tool call, which needs its result after it")
    # The space shows whether the template trims a message. Then the prompt's end is trimmed too.
    text, rest = split_reply(tokenizer, earlier, reply, " ", arguments)
    return text if rest.startswith(" ") or not reply["content"] else text.rstrip()


class Openings:
    """Finds the part of the assistant's turn that a rendered prompt already holds."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._usual = functools.lru_cache(256)(self._find_usual)

    def find(self, prompt: str | Messages, arguments: Mapping[str, Any], text: str) -> str:
        """`text` is what `render_prompt` has made of the prompt and the arguments."""
        if not self._tokenizer.has_template:
            return ""
        if isinstance(prompt, str) or not _is_continued(prompt):
            return self._written_by_template(text, arguments)
        blank = {"role": "assistant", "content": ""}
        before_content = render_prompt(self._tokenizer, [*prompt[:-1], blank], arguments)
        header = before_content.removesuffix(self._written_by_template(before_content, arguments))
        return text[len(header) :] if text.startswith(header) else prompt[-1]["content"]

    def _written_by_template(self, text: str, arguments: Mapping[str, Any]) -> str:
        """What `text` has after the assistant's header.

        Some templates write thinking tags before every reply, or choose them by the messages. So
        those count too, and not only what the generation prompt usually adds to the header.
        """
        switches = {name: value for name, value in arguments.items() if name != "tools"}
        usual = self._usual(json.dumps(switches, default=str))
        return max(usual if text.endswith(usual) else "", trailing_tags(text), key=len)

    def _find_usual(self, arguments_as_json: str) -> str:
        """What the generation prompt has beyond the header of an earlier reply."""
        arguments = json.loads(arguments_as_json)

        def after_the_question(*messages: dict[str, str]) -> str:
            text = self._tokenizer.render([_QUESTION, *messages], arguments)
            return text.partition(_QUESTION["content"])[2]

        with contextlib.suppress(InputError):  # a template may take no such conversation
            generation_prompt = after_the_question()
            history = after_the_question(_REPLY, {"role": "user", "content": "a"})
            header, found, _ = history.partition(_REPLY["content"])
            added = generation_prompt[len(header) :]
            if found and generation_prompt.startswith(header) and added.strip():
                return added
        return ""
