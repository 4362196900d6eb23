"""From a request's messages to the text that the policy reads."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxrl.agents.requests import ChatRequest
from jaxrl.errors import InputError
from jaxrl.tokenization import reach
from jaxrl.tokenization.escaping import Escaper
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.tokenization.tool_calls import ToolCall, split_tool_calls
from jaxrl.types import Messages


class SampledReply(NamedTuple):
    """What the policy sampled for one of its messages."""

    text: str
    spelled: set[str]
    """The control tokens that it wrote in ordinary tokens, and that must stay text."""


AsSampled = Callable[[dict[str, Any]], SampledReply | None]
"""Gives what the policy sampled for a message, or None if the message is not its own."""

_PLACEHOLDER = "\ufdd2{}\ufdd2"
_TRIAL_CALL = ToolCall(name="trial_function", arguments={"word": "trial"})


def require_template(tokenizer: Tokenizer) -> None:
    """Raise an InputError if the model has no chat template."""
    if not tokenizer.has_template:
        raise InputError(
            "model.path has no chat template, which agents and `jaxrl serve` need; "
            "put one in its folder as chat_template.jinja."
        )


@dataclass
class ChatFormat:
    """A model's chat template, with its arguments and context limit. All episodes share one."""

    tokenizer: Tokenizer
    arguments: Mapping[str, Any]
    context_tokens: int
    warn: Callable[[str], None]
    _tools_checked: bool = False
    _checked_kinds: set[tuple[str, bool]] = field(default_factory=set)

    def __post_init__(self) -> None:
        require_template(self.tokenizer)
        self.escaper = Escaper(self.tokenizer)

    def render(self, request: ChatRequest, as_sampled: AsSampled = lambda _: None) -> str:
        """The prompt's text, for `escaper.encode`.

        It warns, once, if the template ignores the request's tools or one of its messages.
        """
        tools = self.escaper.escape(request.tools or self.arguments.get("tools"), "system")
        replies = [as_sampled(message) for message in request.messages]
        messages = list(map(self._escaped, request.messages, replies))
        try:
            text = self._render(messages, tools)
        except InputError as error:
            return self._render_around_replies(messages, replies, tools, error)
        if request.tools and not self._tools_checked:
            self._tools_checked = True
            if text == self._render(messages, None):
                self.warn(
                    "the chat template leaves out tools, so the model does not see them; "
                    "describe them in a message, or use another template"
                )
        self._warn_of_lost_messages(messages, tools)
        return text

    def check_tool_format(self) -> None:
        """Warn if the template writes tool calls in a format that jaxrl does not read."""
        question = [{"role": "user", "content": "Call it."}]
        function = {"name": _TRIAL_CALL.name, "arguments": _TRIAL_CALL.arguments}
        call = {"id": "c0000n000", "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            prompt = self._render(question, None)
            whole = self._render([*question, reply], None, add_generation_prompt=False)
        except InputError:
            return  # It knows no tool calls.
        written = whole.removeprefix(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        for stop_id in self.tokenizer.stop_ids:
            written = written.partition(self.tokenizer.decode([stop_id]))[0]
        _, calls = split_tool_calls(written)
        if _TRIAL_CALL.name in written and calls != [_TRIAL_CALL]:
            self.warn(
                f"the chat template writes a tool call as {written.strip()!r:.200}, which is not "
                "parsed: such a call will stay in the message's content, and `run_tools` will "
                "take it for the answer"
            )

    def _escaped(self, message: dict[str, Any], reply: SampledReply | None) -> dict[str, Any]:
        escaped = self.escaper.escape_message(message)
        if reply:
            escaped["content"] = self.escaper.escape_sampled(message["content"], reply.spelled)
        return escaped

    def _render(self, messages: Messages, tools: Any, **more: Any) -> str:
        return self.tokenizer.render(messages, {**self.arguments, "tools": tools, **more})

    def _warn_of_lost_messages(self, messages: Messages, tools: Any) -> None:
        """Check the template on the first request with each role, and on the first with a call."""
        kinds = {(message["role"], "tool_calls" in message) for message in messages}
        if kinds <= self._checked_kinds:
            return
        self._checked_kinds |= kinds
        arguments = {**self.arguments, "tools": tools}
        try:
            reach.left_out(messages, arguments, lambda *given: [self.tokenizer.render(*given)])
        except InputError as error:
            self.warn(str(error))

    def _render_around_replies(
        self,
        messages: Messages,
        replies: list[SampledReply | None],
        tools: Any,
        rejection: InputError,
    ) -> str:
        """Render messages that the template rejects, in case the policy's replies are the cause.

        Llama 3.1's template rejects two calls in a message, say. Left unscored, such a mistake
        would never be corrected. So the replies go in as they were sampled, unseen by the template.
        """
        texts: dict[str, str] = {}
        stand_ins = []
        for message, reply in zip(messages, replies, strict=True):
            if reply is None:
                stand_ins.append(message)
            else:
                placeholder = _PLACEHOLDER.format(len(texts))
                texts[placeholder] = self.escaper.escape_sampled(reply.text, reply.spelled)
                stand_ins.append({"role": "assistant", "content": placeholder})
        if not texts:
            raise rejection
        for attempt in (stand_ins, _results_as_user_messages(stand_ins)):
            try:
                text = self._render(attempt, tools)
            except InputError:
                continue
            for placeholder, sampled in texts.items():
                text = text.replace(placeholder, sampled)
            return text
        raise rejection


def _results_as_user_messages(messages: Messages) -> Messages:
    """For a template that takes a tool's result only after a call that it has seen, or never."""
    changed: Messages = []
    for message in messages:
        if message["role"] != "tool":
            changed.append(message)
        elif changed and changed[-1]["role"] == "user":
            joined = f"{changed[-1]['content']}\n{message['content']}"
            changed[-1] = {"role": "user", "content": joined}
        else:
            changed.append({"role": "user", "content": message["content"]})
    return changed
