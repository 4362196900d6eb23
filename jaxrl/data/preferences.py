"""A set of preference pairs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxrl.data.chats import Chat, TemplateCheck, as_messages
from jaxrl.data.framing import frame
from jaxrl.data.lengths import FAR_OVER, Estimator
from jaxrl.data.loss_flags import loss_flags
from jaxrl.data.pairs import PairReader
from jaxrl.data.prompts import PromptSet, unless_overlong
from jaxrl.data.rows import Fields
from jaxrl.data.unused import AS_TEXT, OWN_PROMPT, WHOLE_SIDES, Unused, unused_columns
from jaxrl.errors import InputError
from jaxrl.tokenization.messages import is_only_text
from jaxrl.tokenization.pairs import chat_pair, finished_text, text_pair
from jaxrl.types import Messages, Prompt, Turn


class PreferenceSet(PromptSet):
    """The rows of a DPO run, as prompts with a `pair`.

    A row's length is that of its prompt with the longer side. A chat whose sides are texts is read
    as plain text, and one whose sides are messages goes through the chat template.
    """

    _READER = PairReader
    _UNIT = "prompt with its longer side"
    _DEFAULT_LIMIT = "the model's context"

    def _chat(self, fields: Fields) -> Chat:
        for side in fields.sides:
            self._check_size(side)
        if _are_texts(fields.sides):
            return self._transcript(fields)
        chat = super()._chat(fields)
        if self._tokenizer.has_template:
            return chat._replace(sides=fields.sides)
        replies = [_plain_reply(side) for side in fields.sides]
        texts = [reply for reply in replies if reply is not None]
        if not isinstance(chat.prompt, str) or len(texts) < len(replies):
            raise InputError("the row is a conversation, but the model has no chat template")
        return chat._replace(sides=texts)

    def _transcript(self, fields: Fields) -> Chat:
        """Two texts with an implicit prompt. No one can tell where its user's message ends."""
        if self._config.prompt_template:
            raise InputError("data.prompt_template needs the prompt in a column of its own")
        self._check_size(fields.prompt)
        prompt = frame(fields.prompt, self._config, has_template=False)
        return Chat(prompt=prompt, arguments=fields.arguments, applied=(), sides=fields.sides)

    def _check(self, index: int, fields: Fields, chat: Chat, template_check: TemplateCheck) -> None:
        self._note(index, _unused_in(fields))
        if _are_texts(chat.sides):
            self._note(index, unused_columns(fields, chat.applied))
            self._note(index, [Unused(name=name, reason=AS_TEXT) for name in chat.arguments])
            return
        for messages in _conversations(chat):
            whole = chat._replace(prompt=messages, trained={len(messages) - 1: 0})
            super()._check(index, fields, whole, template_check)

    def _texts(self, chat: Chat, messages: Messages, arguments: Mapping[str, Any]) -> list[str]:
        return [finished_text(self._tokenizer, messages, arguments)]

    def _pair(self, chat: Chat) -> tuple[Turn, ...]:
        if _are_texts(chat.sides):
            assert isinstance(chat.prompt, str)
            return text_pair(self._tokenizer, chat.prompt, chat.sides, self._max_tokens)
        arguments = self._arguments | chat.arguments
        prompt = as_messages(chat.prompt)
        return chat_pair(self._tokenizer, prompt, chat.sides, arguments, self._max_tokens)

    def _tokenize(self, fields: Fields) -> tuple[Prompt, int]:
        chat = self._chat(fields)
        pair = self._pair(chat)
        prompt = Prompt(
            content=fields.prompt,
            answer=None,
            row=fields.row,
            tokens=pair[0].prompt_tokens,
            pair=pair,
            framed=chat.prompt,
        )
        return prompt, _longer(pair)

    def _exact_lengths(self, indices: Sequence[int]) -> Iterator[int]:
        for tokenized in self._each(indices, unless_overlong(self._tokenize)):
            yield tokenized[1] if tokenized else FAR_OVER

    def _estimator(self) -> Callable[[Chat], int]:
        arguments = self._arguments | {"add_generation_prompt": False}
        estimator = Estimator(self._tokenizer, self._tokenizer.render, arguments, self._max_tokens)
        checked_roles: set[tuple[str, ...]] = set()

        def estimate(chat: Chat) -> int:
            if not _surely_differ(chat.sides):
                return _longer(self._pair(chat))
            if _are_texts(chat.sides):
                assert isinstance(chat.prompt, str)
                if len(chat.prompt.split(maxsplit=1)) < 2:  # Its only token may join a side's.
                    return _longer(self._pair(chat))
                texts = [chat.prompt + side for side in chat.sides]
                return max(estimator.estimate(text, {}) for text in texts) + 1  # for the EOS token
            # A template may accept a conversation and reject its prompt alone. So the first prompt
            # with each order of roles is tokenized in full.
            roles = tuple([message["role"] for message in as_messages(chat.prompt)])
            if roles not in checked_roles:
                checked_roles.add(roles)
                return _longer(self._pair(chat))
            return max(estimator.estimate(each, chat.arguments) for each in _conversations(chat))

        return estimate


def _are_texts(sides: Sequence[str | Messages]) -> bool:
    return isinstance(sides[0], str)


def _conversations(chat: Chat) -> list[Messages]:
    return [[*as_messages(chat.prompt), *side] for side in chat.sides]


def _plain_reply(side: str | Messages) -> str | None:
    """A side's text, if it has nothing else."""
    if isinstance(side, str):
        return side
    return side[0]["content"] if len(side) == 1 and is_only_text(side[0]) else None


def _surely_differ(sides: Sequence[str | Messages]) -> bool:
    """Whether the sides are plain replies that differ in more than the space around them."""
    chosen, rejected = map(_plain_reply, sides)
    return chosen is not None and rejected is not None and chosen.strip() != rejected.strip()


def _longer(pair: Sequence[Turn]) -> int:
    return max(len(side.prompt_tokens) + len(side.tokens) for side in pair)


def _unused_in(fields: Fields) -> Iterator[Unused]:
    if fields.unused_prompt:
        yield Unused(name=fields.unused_prompt, reason=OWN_PROMPT)
    for side in () if _are_texts(fields.sides) else fields.sides:
        for message in side:
            for key, is_trained in loss_flags(message).items():
                if not is_trained:
                    yield Unused(name=f"a message's {key}", reason=WHOLE_SIDES)
