"""What other trainers act on in a row and jaxrl does not. A run names it before it starts."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from jaxrl.data.columns import spellings
from jaxrl.data.keys import COMPLETION_KEYS, SIDE_KEYS
from jaxrl.data.rows import Fields
from jaxrl.data.values import as_switch, is_empty
from jaxrl.errors import InputError
from jaxrl.tokenization.limits import parsed
from jaxrl.types import Messages

TEMPLATE = "the chat template leaves that out"
NO_TEMPLATE = "the model has no chat template"
AFTER_THE_END = "a conversation is trained up to the assistant's last message"
ONLY_REPLIES = "only the assistant's messages are trained"
AS_TEXT = "these pairs are read as plain text, without a chat template"
OWN_PROMPT = "chosen and rejected are whole conversations, and hold another prompt"
WHOLE_SIDES = "all that follows the prompt in chosen and rejected is compared"
_AGENT = "these rows are trained as single turns; for episodes with tools, set rollout.agent"
_MEDIA = "the model reads only text"
_PAIR = "only algorithm.name=dpo learns from preference pairs"
_PREFERENCE = "of preferences and labels on responses, only chosen and rejected are read, by dpo"
_KTO_ANSWER = "the answer is the label, true or false; for another, set data.answer_key"
_TOKENS = "rows are tokenized from their text, and the loss is on the assistant's turns"
_WEIGHT = "no row has a weight or a loss of its own"
_PROMPT = "it is not in the prompt; see the layouts in docs/data.md"
_REPLY = "it is not the reply that is trained; to train on it, set data.answer_key"
_SAMPLING = "nothing constrains which tools the model calls"
_REWARD = "reward.functions score every row"
_SPELLING = "only the name in lower case is read"
_AGENT_WRITES = "it reaches the model only if the agent passes it on from episode.row"
_AGENT_TEMPLATE = "an agent's messages are rendered with model.template_arguments alone"

_MEDIA_NAMES = ("image", "images", "video", "videos", "audio", "audios")
_AGENT_NAMES = ("tools_kwargs", "interaction_kwargs", "tool_selection")
_REASONS = {
    **dict.fromkeys([*_AGENT_NAMES, "agent_name", "environment", "env_config"], _AGENT),
    **dict.fromkeys([*_MEDIA_NAMES, "objects"], _MEDIA),
    **dict.fromkeys(SIDE_KEYS, _PAIR),
    **dict.fromkeys(["rejected_response", "rejected_messages"], _PREFERENCE),
    **dict.fromkeys(["preferred_output", "non_preferred_output", "margin", "kto_tag"], _PREFERENCE),
    **dict.fromkeys(["input_ids", "labels", "completion_mask", "assistant_masks"], _TOKENS),
    "loss_mask": _TOKENS,
    **dict.fromkeys(["weight", "loss", "loss_scale", "channel"], _WEIGHT),
    **dict.fromkeys(["system", "system_prompt", "history", "functions"], _PROMPT),
    **dict.fromkeys(["instruction", "teacher_prompt", "conversations", "messages"], _PROMPT),
    **dict.fromkeys(["tool_choice", "parallel_tool_calls"], _SAMPLING),
    **dict.fromkeys(["tools", "chat_template_kwargs"], _SPELLING),
}
_INNER_REASONS = {
    "extra_info": dict.fromkeys(_AGENT_NAMES, _AGENT),
    "metadata": {"rm_type": _REWARD},
}
_WATCHED = frozenset([*_REASONS, *_INNER_REASONS, *COMPLETION_KEYS, "label", "input"])
_AGENT_REASONS = {
    **dict.fromkeys(["system", "system_prompt", "history", "tools", "functions"], _AGENT_WRITES),
    **dict.fromkeys(["chat_template_kwargs", "enable_thinking"], _AGENT_TEMPLATE),
    **dict.fromkeys(_MEDIA_NAMES, _MEDIA),
    **dict.fromkeys(SIDE_KEYS, _PAIR),
    **{name: why for name, why in _REASONS.items() if why in (_PREFERENCE, _TOKENS, _WEIGHT)},
}
_WATCHED_FOR_AGENTS = frozenset(_AGENT_REASONS)


class Unused(NamedTuple):
    """Something in a row that has no effect, and the reason."""

    name: str
    reason: str


class UnusedLog:
    """What is unused in the rows of a set, with the first row that has it."""

    def __init__(self) -> None:
        self._first_places: dict[Unused, str] = {}

    def __contains__(self, unused: Unused) -> bool:
        return unused in self._first_places

    def add(self, unused: Unused, where: str) -> None:
        self._first_places.setdefault(unused, where)

    def refuse_media(self) -> None:
        """Refuse images, videos and sound, which a multimodal model is expected to see."""
        for unused, where in self._first_places.items():
            if unused.reason == _MEDIA and unused.name.casefold() != "objects":
                raise InputError(
                    f"{where} has {unused.name}, but a multimodal model is trained on text alone. "
                    "Remove such rows, or rename the column if the text is enough."
                )

    def warnings(self) -> list[str]:
        """One line for each reason."""
        by_reason: dict[str, list[str]] = {}
        for unused, where in self._first_places.items():
            by_reason.setdefault(unused.reason, []).append(f"{unused.name} (first at {where})")
        return [f"not used: {', '.join(names)}: {reason}" for reason, names in by_reason.items()]


def unused_columns(fields: Fields, applied: Collection[str]) -> Iterator[Unused]:
    """The columns that have no effect. It is an error if the row is wrong without one."""
    for name, column in spellings(_WATCHED, tuple(fields.row)):
        value = fields.row[column]
        if name in _INNER_REASONS:
            yield from _unused_within(column, value, _INNER_REASONS[name])
        elif name == "label" and _is_kto_answer(fields, column, value):
            yield Unused(name="completion", reason=_KTO_ANSWER)
        elif column not in applied and not is_empty(value):
            reason = _reason(fields, name, column, value)
            if reason:
                yield Unused(name=column, reason=reason)


def _unused_within(column: str, value: Any, reasons: dict[str, str]) -> Iterator[Unused]:
    if isinstance(value, str) and any(key in value for key in reasons):
        value = parsed(value)
    if isinstance(value, dict) and not reasons.keys().isdisjoint(value):
        for key, reason in reasons.items():
            if not is_empty(value.get(key)):
                yield Unused(name=f"{column}.{key}", reason=reason)


def _reason(fields: Fields, name: str, column: str, value: Any) -> str | None:
    if name in ("label", "kto_tag"):
        return _reason_for_label(fields, column, value)
    if column in fields.columns or column in ("tools", "chat_template_kwargs"):
        return None
    if name in _MEDIA_NAMES:
        _check_no_placeholder(fields.prompt, name, column)
    if name in COMPLETION_KEYS:
        replies = [reply.get("content") for reply in fields.replies]
        is_repeated = value in replies or value == fields.replies
        return _REPLY if replies and len(fields.columns) == 1 and not is_repeated else None
    if name == "input":  # Alpaca's rows have it beside `instruction`.
        is_lost = fields.columns[0].casefold() == "instruction" and not _holds(fields.prompt, value)
        return _PROMPT if is_lost else None
    if name == "instruction" and _holds(fields.prompt, value):
        return None
    if name in ("messages", "conversations") and _repeats_a_side(fields, value):
        return None
    return None if name == "agent_name" and value == "single_turn_agent" else _REASONS[name]


def _repeats_a_side(fields: Fields, value: Any) -> bool:
    """Whether a column is a copy of `chosen` or `rejected`, as UltraFeedback's `messages` is."""
    return bool(fields.sides) and any(fields.row[column] == value for column in fields.columns)


def _is_boolean(value: Any) -> bool:
    """Whether a value is true or false, and not a number."""
    return as_switch(value) is not None and str(value).strip().isalpha()


def _is_kto_answer(fields: Fields, column: str, value: Any) -> bool:
    has_completion = not is_empty(fields.row.get("completion"))
    return has_completion and not fields.replies and column in fields.columns and _is_boolean(value)


def _reason_for_label(fields: Fields, column: str, value: Any) -> str | None:
    """In KTO's rows, a label says whether the response is a good one."""
    if fields.sides:
        return _PREFERENCE
    if not fields.replies or column in fields.columns or as_switch(value) is not False:
        return None
    if _is_boolean(value):
        raise InputError(
            f"{column} is false, which marks a bad response, and sft would imitate it; remove such "
            "rows, or rename the column"
        )
    return _PREFERENCE


def _check_no_placeholder(prompt: str | Messages, name: str, column: str) -> None:
    placeholder = f"<{name.removesuffix('s')}>"
    if _holds(prompt, placeholder):
        raise InputError(f"the prompt refers to {column} with {placeholder}, but {_MEDIA}")


def _holds(prompt: str | Messages, text: Any) -> bool:
    contents = [prompt] if isinstance(prompt, str) else [m.get("content") for m in prompt]
    return isinstance(text, str) and any(
        isinstance(content, str) and text in content for content in contents
    )


def unused_keys(messages: Iterable[dict[str, Any]]) -> Iterator[Unused]:
    """The media that messages have under keys of their own."""
    for message in messages:
        for key in _MEDIA_NAMES if len(message) > 2 else ():
            if not is_empty(message.get(key)):
                yield Unused(name=f"a message's {key}", reason=_MEDIA)


def unused_by_agents(fields: Fields) -> Iterator[Unused]:
    """The columns that have no effect by themselves, where an agent writes the messages."""
    for name, column in spellings(_WATCHED_FOR_AGENTS, tuple(fields.row)):
        value = fields.row[column]
        names_a_container = name == "image" and isinstance(value, str)
        if column not in fields.columns and not is_empty(value) and not names_a_container:
            yield Unused(name=column, reason=_AGENT_REASONS[name])
