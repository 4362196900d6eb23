"""A set of conversations for supervised training."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxrl.config.schema import DataConfig
from jaxrl.data.chats import Chat, as_messages
from jaxrl.data.lengths import FAR_OVER, Estimator
from jaxrl.data.loss_flags import is_trained, loss_flags
from jaxrl.data.prompts import PromptSet, unless_overlong
from jaxrl.data.replies import ConversationReader
from jaxrl.data.rows import Fields
from jaxrl.data.unused import AFTER_THE_END, ONLY_REPLIES, Unused
from jaxrl.errors import InputError
from jaxrl.tokenization.messages import is_only_text, normalize
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.tokenization.turns import chat_turns, plain_turn, turn_texts
from jaxrl.types import Messages, Prompt, Turn

_MOST_TAG_TOKENS = 32
"""The thinking tags at the end of a generation prompt are no longer."""


class ConversationSet(PromptSet):
    """The rows of a supervised run, as prompts with `turns`.

    A row's length is that of its longest turn: the tokens that it reads plus those it trains.
    """

    _READER = ConversationReader
    _UNIT = "conversation"
    _DEFAULT_LIMIT = "the model's context"

    def __init__(
        self,
        patterns: Sequence[str],
        config: DataConfig,
        tokenizer: Tokenizer,
        max_tokens: int,
        template_arguments: Mapping[str, Any] | None = None,
        length_advice: str = "",
    ) -> None:
        super().__init__(
            patterns,
            config,
            tokenizer,
            max_tokens,
            needs_answers=True,
            template_arguments=template_arguments,
            length_advice=length_advice,
        )

    def _chat(self, fields: Fields) -> Chat:
        """The conversation up to its last trained message."""
        chat = super()._chat(fields)
        self._check_size([*as_messages(chat.prompt), *fields.replies])
        replies = normalize(list(fields.replies))
        has_plain_reply = len(replies) == 1 and not replies[0].get("tool_calls")
        is_plain = isinstance(chat.prompt, str) and has_plain_reply
        if not self._tokenizer.has_template and not is_plain:
            raise InputError("the row is a conversation, but the model has no chat template")
        prompt = as_messages(chat.prompt)
        messages = [*prompt, *replies]
        unused = tuple(_unused_in(messages))
        is_continued = not fields.trains_prompt and _continues(replies[0], prompt[-1])
        if is_continued:
            *prompt, begun = prompt
            replies[0] = _completed(begun, replies[0])
            messages = [*prompt, *replies]
        trained = {
            index: 0
            for index, message in enumerate(messages)
            if index and is_trained(message, fields.trains_prompt or index >= len(prompt))
        }
        if not trained:
            raise InputError("every message of the assistant's is marked as not to be trained")
        if is_continued and len(prompt) in trained:
            trained[len(prompt)] = len(begun["content"])
        return chat._replace(prompt=messages[: max(trained) + 1], trained=trained, unused=unused)

    def _texts(self, chat: Chat, messages: Messages, arguments: Mapping[str, Any]) -> Iterator[str]:
        for _, context, reply in turn_texts(self._tokenizer, messages, arguments, chat.trained):
            yield context + reply

    def _turns(self, chat: Chat, *, keep_prompt_tags: bool = False) -> tuple[Turn, ...]:
        messages = as_messages(chat.prompt)
        if not self._tokenizer.has_template:
            prompt, reply = (message["content"] for message in messages)
            return (plain_turn(self._tokenizer, prompt, reply, self._max_tokens),)
        arguments = self._arguments | chat.arguments
        return chat_turns(
            self._tokenizer,
            messages,
            arguments,
            chat.trained,
            self._max_tokens,
            keep_prompt_tags=keep_prompt_tags,
        )

    def _tokenize(self, fields: Fields) -> tuple[Prompt, int]:
        chat = self._chat(fields)
        turns = self._turns(chat)
        *framed, reply = as_messages(chat.prompt)
        prompt = Prompt(
            content=fields.prompt,
            answer=reply["content"][chat.trained[len(framed)] :] or None,
            row=fields.row,
            tokens=turns[0].prompt_tokens,
            turns=turns,
            framed=framed if self._tokenizer.has_template else framed[0]["content"],
        )
        length = _longest(turns)
        if self._config.long_prompts == "drop" and length > self._max_tokens - _MOST_TAG_TOKENS:
            # Stored runs counted the tags that are not read, and must drop the same rows to resume.
            with_tags = _longest(self._turns(chat, keep_prompt_tags=True))
            if with_tags > self._max_tokens:
                return prompt, with_tags
        return prompt, length

    def _exact_lengths(self, indices: Sequence[int]) -> Iterator[int]:
        for tokenized in self._each(indices, unless_overlong(self._tokenize)):
            yield tokenized[1] if tokenized else FAR_OVER

    def _estimator(self) -> Callable[[Chat], int]:
        arguments = self._arguments | {"add_generation_prompt": False}
        estimator = Estimator(self._tokenizer, self._tokenizer.render, arguments, self._max_tokens)
        checked_roles: set[tuple[str, ...]] = set()

        def estimate(chat: Chat) -> int:
            messages = as_messages(chat.prompt)
            if not self._tokenizer.has_template:
                text = "".join(message["content"] for message in messages)
                return estimator.estimate(text, {}) + 1  # for the EOS token
            roles = tuple([message["role"] for message in messages])
            # A template may accept a conversation and reject the part before one of its turns.
            # So the first conversation with each order of roles is tokenized in full.
            if roles in checked_roles and all(map(is_only_text, messages)):
                return estimator.estimate(messages, chat.arguments)
            checked_roles.add(roles)
            return _longest(self._turns(chat))

        return estimate


def _longest(turns: Sequence[Turn]) -> int:
    return max(len(turn.prompt_tokens) + len(turn.tokens) for turn in turns)


def _continues(reply: dict[str, Any], before: dict[str, Any]) -> bool:
    """Whether the first reply finishes the prompt's last message."""
    return reply["role"] == before["role"] == "assistant" and not before.get("tool_calls")


def _completed(begun: dict[str, Any], rest: dict[str, Any]) -> dict[str, Any]:
    """One message of the two. Whether it is trained is for `rest` to say."""
    flags = loss_flags(begun)
    kept = {key: value for key, value in begun.items() if key not in flags}
    return kept | rest | {"content": begun["content"] + rest["content"]}


def _unused_in(messages: Messages) -> Iterator[Unused]:
    if messages[-1]["role"] != "assistant":
        yield Unused(name=f"a closing {messages[-1]['role']!r} message", reason=AFTER_THE_END)
    for message in messages:
        if message["role"] != "assistant":
            for key, is_set in loss_flags(message).items():
                if is_set:
                    name = f"{key} on a {message['role']!r} message"
                    yield Unused(name=name, reason=ONLY_REPLIES)
