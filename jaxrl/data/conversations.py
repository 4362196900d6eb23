"""A set of conversations for supervised training."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxrl.config.schema import DataConfig
from jaxrl.data.lengths import Estimator
from jaxrl.data.prompts import PromptSet
from jaxrl.data.rows import ConversationReader, Fields, is_only_text
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.tokenization.turns import chat_turns, plain_turn
from jaxrl.types import Messages, Prompt, Turn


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
    ) -> None:
        super().__init__(
            patterns,
            config,
            tokenizer,
            max_tokens,
            needs_answers=True,
            template_arguments=template_arguments,
        )

    def _messages(self, fields: Fields) -> Messages:
        prompt = self._frame(fields)
        opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return [*opening, *fields.replies]

    def _plain_texts(self, fields: Fields) -> tuple[str, str] | None:
        """The prompt's and the answer's text, if no chat template goes around them."""
        if self._tokenizer.has_template or len(fields.replies) > 1 or not fields.answer:
            return None
        prompt = self._frame(fields)
        return (prompt, fields.answer) if isinstance(prompt, str) else None

    def _turns(self, fields: Fields) -> tuple[Turn, ...]:
        texts = self._plain_texts(fields)
        if texts:
            return (plain_turn(self._tokenizer, *texts),)
        arguments = self._arguments | fields.arguments
        return chat_turns(self._tokenizer, self._messages(fields), arguments)

    def _tokenize(self, fields: Fields) -> tuple[Prompt, int]:
        turns = self._turns(fields)
        prompt = Prompt(
            content=fields.prompt,
            answer=fields.answer,
            row=fields.row,
            tokens=turns[0].prompt_tokens,
            turns=turns,
        )
        return prompt, max(len(turn.prompt_tokens) + len(turn.tokens) for turn in turns)

    def _exact_lengths(self, indices: Sequence[int]) -> Iterator[int]:
        return (length for _, length in self._each(indices, self._tokenize))

    def _estimator(self) -> Callable[[Fields], int]:
        estimator = Estimator(self._tokenizer, self._arguments | {"add_generation_prompt": False})
        checked_roles: set[tuple[str, ...]] = set()

        def estimate(fields: Fields) -> int:
            texts = self._plain_texts(fields)
            if texts:
                return estimator.estimate("".join(texts), {}) + 1  # for the EOS token
            messages = self._messages(fields)
            roles = tuple([message["role"] for message in messages])
            # A template may accept a conversation and reject the part before one of its turns.
            # So the first conversation with each order of roles is tokenized in full.
            if roles in checked_roles and all(map(is_only_text, messages)):
                return estimator.estimate(messages, fields.arguments)
            checked_roles.add(roles)
            return self._tokenize(fields)[1]

        return estimate
