"""From a request's messages to the text that the policy reads."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxrl.agents.ignored import IgnoredFields
from jaxrl.agents.requests import ChatRequest, SamplingOverrides
from jaxrl.agents.tool_format import choose_tool_format, reads_trial_call, write_trial_call
from jaxrl.errors import InputError
from jaxrl.tokenization import reach
from jaxrl.tokenization.escaping import Escaper
from jaxrl.tokenization.thinking import THINK, trailing_tags
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import Messages


class SampledReply(NamedTuple):
    """What the policy sampled for one of its messages."""

    text: str
    spelled: set[str]
    """The control tokens that it wrote in ordinary tokens, and that must stay text."""
    opening: str = ""
    """The tag with which its prompt opened the thinking that it continues."""


AsSampled = Callable[[dict[str, Any]], SampledReply | None]
"""Gives what the policy sampled for a message, or None if the message is not its own."""

_PLACEHOLDER = "\ufdd2{}\ufdd2"
_MARK = "JaxrlTrialMark"


def require_template(tokenizer: Tokenizer) -> None:
    """Raise an InputError if the model has no chat template."""
    if not tokenizer.has_template:
        raise InputError(
            "model.path has no chat template, which agents and `jaxrl serve` need; "
            "name a file that holds one in model.chat_template."
        )


@dataclass
class ChatFormat:
    """A model's chat template, with its arguments and context limit. All episodes share one."""

    tokenizer: Tokenizer
    arguments: Mapping[str, Any]
    context_tokens: int
    warn: Callable[[str], None]
    tool_format_setting: str | None = None
    fixed_sampling: SamplingOverrides | None = None
    """How a run samples, whatever a request asks for. None for `jaxrl serve`."""
    _tools_checked: bool = False
    _checked_kinds: set[tuple[str, bool]] = field(default_factory=set)

    def __post_init__(self) -> None:
        require_template(self.tokenizer)
        self.escaper = Escaper(self.tokenizer)
        self.ignored = IgnoredFields(self.warn, self.fixed_sampling, self.tokenizer.stop_ids)
        self._trial_call = write_trial_call(self.tokenizer, self.arguments)
        self.tool_format = choose_tool_format(
            self.tool_format_setting, self.tokenizer, self._trial_call, self.warn
        )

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
        """Warn if the template writes tool calls in a format that is not read."""
        written = self._trial_call
        if written and not reads_trial_call(self.tool_format, written):
            self.warn(
                f"the chat template writes a tool call as {written.strip()!r:.200}, which is not "
                "parsed: such a call will stay in the message's content, and `run_tools` may take "
                "it for the answer; set rollout.tool_format to a format or function that reads it"
            )

    def _escaped(self, message: dict[str, Any], reply: SampledReply | None) -> dict[str, Any]:
        escaped = self.escaper.escape_message(message)
        if reply:
            text = message["content"]
            if self._trial_call == "" and escaped.pop("tool_calls", None):
                text = reply.text  # SmolLM3's template leaves calls out, unless they are text.
            opening = reply.opening if reply.opening and self._writes_no_opening else ""
            escaped["content"] = opening + self.escaper.escape_sampled(text, reply.spelled)
        return escaped

    def _render(self, messages: Messages, tools: Any) -> str:
        arguments = {**self.arguments, "tools": tools}
        return self.tokenizer.render(self._with_all_results(messages), arguments)

    def _with_all_results(self, messages: Messages) -> Messages:
        """Results that the template would leave out or reject, as a user's messages.

        Gemma 4's writes a result only after a call. The policy would not hear of a malformed one.
        """
        if not self._loses_results_after_text:
            return messages
        return _results_as_user_messages(messages, only_after_text=True)

    @functools.cached_property
    def _loses_results_after_text(self) -> bool:
        as_result = self._after_question("b", {"role": "tool", "content": _MARK})
        as_question = self._after_question("b", {"role": "user", "content": _MARK})
        return _MARK in as_question and _MARK not in as_result

    @functools.cached_property
    def _writes_no_opening(self) -> bool:
        """Whether earlier thinking is written without its opening tag, as OLMo 3's is."""
        text = self._after_question(_MARK + THINK.closing, {"role": "user", "content": "b"})
        before, found, _ = text.partition(_MARK)
        return bool(found) and not trailing_tags(before)

    def _after_question(self, reply: str, message: dict[str, Any]) -> str:
        """A question, a reply and a message, as text; nothing if the template rejects them."""
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": reply}]
        try:
            return self.tokenizer.render([*messages, message], self.arguments)
        except InputError:
            return ""

    def _warn_of_lost_messages(self, messages: Messages, tools: Any) -> None:
        """Check the template on the first request with each role, and on the first with a call."""
        kinds = {(message["role"], "tool_calls" in message) for message in messages}
        if kinds <= self._checked_kinds:
            return
        self._checked_kinds |= kinds
        try:
            reach.left_out(messages, {}, lambda marked, _: [self._render(marked, tools)])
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


def _results_as_user_messages(messages: Messages, *, only_after_text: bool = False) -> Messages:
    """For a template that takes a tool's result only after a call that it has seen, or never.

    `only_after_text` limits the change to the results that answer a reply with no calls.
    """
    changed: Messages = []
    follows_text = False
    for message in messages:
        if message["role"] != "tool":
            follows_text = message["role"] == "assistant" and "tool_calls" not in message
        if message["role"] != "tool" or (only_after_text and not follows_text):
            changed.append(message)
        elif changed and changed[-1]["role"] == "user":
            joined = f"{changed[-1]['content']}\n{message['content']}"
            changed[-1] = {"role": "user", "content": joined}
        else:
            changed.append({"role": "user", "content": message["content"]})
    return changed
