"""One episode, on the host that runs its agent.

Every reply reaches the agent from the episode's record. So a resume, which starts the agent anew
with replies on record already, takes the same path as a reply that has just been sampled.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxrl.agents.history import TokenHistory
from jaxrl.agents.requests import ChatRequest, ChatResponse
from jaxrl.agents.runner import EpisodeThread
from jaxrl.config.schema import RolloutConfig
from jaxrl.errors import InputError, LimitReached
from jaxrl.types import Score, Turn

_MOST_REFUSALS = 100
"""An agent that tries again for ever would hold up its round until the time limit."""


class EpisodeEvent(NamedTuple):
    """What an agent did, for all hosts to note."""

    sample_index: int
    kept_turns: int
    """Those on record that still stand."""
    opened: Turn | None = None
    score: Score | None = None
    """Set if the episode is over."""
    hit_limit: bool = False


def allowed_tokens(limits: RolloutConfig, turn: Turn) -> int:
    room = (limits.max_context_tokens or 0) - len(turn.prompt_tokens)
    return min(limits.max_new_tokens, room)


class EpisodeReplay:
    def __init__(
        self,
        sample_index: int,
        running: EpisodeThread,
        dialogue: TokenHistory,
        limits: RolloutConfig,
    ) -> None:
        self._index, self._running = sample_index, running
        self._dialogue, self._limits = dialogue, limits
        self._answered = self._refused = 0
        self._hit_limit = False
        self._waiting: tuple[ChatRequest, Turn] | None = None
        self._unread: list[tuple[ChatRequest, ChatResponse]] = []

    def advance(self, record: Sequence[Turn], seconds: float) -> EpisodeEvent | None:
        """Answer from the record until the agent needs the sampler or ends.

        None if it is still busy after `seconds`.
        """
        while True:
            if self._waiting is None:
                if (event := self._running.poll(seconds)) is None:
                    return None
                if score := event if isinstance(event, Score) else self._take(event):
                    return self._end(score)
                continue
            question, opened = self._waiting
            turn = record[self._answered] if self._answered < len(record) else None
            if turn is None or not self._stands(turn, opened):
                return EpisodeEvent(self._index, self._answered, opened)
            if turn.stop_reason is None:
                return EpisodeEvent(self._index, self._answered + 1)
            reply = self._dialogue.close_turn(question, turn, self._answered)
            self._waiting, self._answered = None, self._answered + 1
            self._reply(question, reply)

    def _take(self, question: ChatRequest) -> Score | None:
        for at, (earlier, _) in enumerate(self._unread):
            if earlier == question:  # a client that tired of waiting has sent its request again
                self._reply(question, self._unread.pop(at)[1])
                return None
        try:
            if self._answered >= (limit := self._limits.max_turns):
                message = f"The episode has had its rollout.max_turns={limit}."
                raise LimitReached(message, "max_turns_exceeded")
            self._waiting = question, self._dialogue.open_turn(question)
        except (InputError, LimitReached) as error:
            self._hit_limit |= isinstance(error, LimitReached)
            self._refused += 1
            if self._refused > _MOST_REFUSALS:
                return Score(None, failure=f"the agent keeps asking in vain: {error}")
            self._reply(question, error.with_traceback(None))
        return None

    def _reply(self, question: ChatRequest, reply: ChatResponse | Exception) -> None:
        self._running.start_clock()
        question.answer(reply)
        if question.reply.cancelled() and isinstance(reply, ChatResponse):
            self._unread.append((question, reply))

    def _stands(self, turn: Turn, opened: Turn) -> bool:
        """Whether the sampler could have given this turn for the question now asked."""
        left = allowed_tokens(self._limits, opened) - len(turn.tokens)
        fits = {None: left > 0, "stop": left >= 0, "length": left == 0}[turn.stop_reason]
        return fits and turn.prompt_tokens == opened.prompt_tokens

    def _end(self, score: Score) -> EpisodeEvent:
        self._running.end()
        if not self._answered and score.reward is not None:
            score = Score(None, failure="the agent returned without a reply from the policy")
        return EpisodeEvent(self._index, self._answered, None, score, self._hit_limit)
