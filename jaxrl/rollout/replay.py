"""One episode, on the host that runs its agent.

Every response reaches the agent from the episode's record. So a resume, which starts the agent anew
with responses on record already, takes the same path as a response that has just been sampled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxrl.agents.history import TokenHistory
from jaxrl.agents.requests import ChatRequest, ChatResponse
from jaxrl.agents.runner import EpisodeThread
from jaxrl.errors import InputError, LimitReached
from jaxrl.types import Score, Turn

_MOST_REFUSALS = 100
"""An agent that tries again for ever would hold up its round until the time limit."""


@dataclass(frozen=True, kw_only=True)
class EpisodeLimits:
    """The limits of the `rollout` section that end a turn or an episode."""

    max_turns: int
    max_new_tokens: int
    max_context_tokens: int

    def allowed_tokens(self, turn: Turn) -> int:
        room = self.max_context_tokens - len(turn.prompt_tokens)
        return turn.max_tokens or min(self.max_new_tokens, room)

    def limited(self, turn: Turn, max_tokens: int | None) -> Turn:
        """A new turn with the limit that its agent asks for, if that is the lower one."""
        is_lower = max_tokens is not None and max_tokens < self.allowed_tokens(turn)
        return replace(turn, max_tokens=max_tokens) if is_lower else turn


@dataclass(frozen=True, kw_only=True)
class EpisodeEvent:
    """What an agent did, for all hosts to note."""

    sample_index: int
    kept_turns: int
    """How many of the turns on record still stand."""
    opened: Turn | None = None
    """The turn that the agent asks for, if it is a new one."""
    score: Score | None = None
    """Set if the episode is over."""
    hit_limit: bool = False


class EpisodeReplay:
    """Answers an agent's requests from its episode's record, for as long as the record fits."""

    def __init__(
        self, sample_index: int, thread: EpisodeThread, history: TokenHistory, limits: EpisodeLimits
    ) -> None:
        self._index = sample_index
        self._thread = thread
        self._history = history
        self._limits = limits
        self._answered = 0
        self._refused = 0
        self._hit_limit = False
        self._waiting: tuple[ChatRequest, Turn] | None = None
        self._unread: list[tuple[ChatRequest, ChatResponse]] = []

    def advance(
        self, record: Sequence[Turn], logprobs: np.ndarray, seconds: float
    ) -> EpisodeEvent | None:
        """Answer until the agent needs the sampler or ends; None if it is busy after `seconds`.

        `logprobs` are those of the recorded turns' tokens, end to end.
        """
        while True:
            if self._waiting is None:
                news = self._thread.poll(seconds)
                if news is None:
                    return None
                score = news if isinstance(news, Score) else self._take(news)
                if score:
                    return self._end(score)
                continue
            request, opened = self._waiting
            answered = self._answered
            turn = record[answered] if answered < len(record) else None
            if turn is None or not self._stands(turn, opened):
                return EpisodeEvent(sample_index=self._index, kept_turns=answered, opened=opened)
            if turn.stop_reason is None:
                return EpisodeEvent(sample_index=self._index, kept_turns=answered + 1)
            start = sum(len(earlier.tokens) for earlier in record[:answered])
            own_logprobs = logprobs[start : start + len(turn.tokens)].tolist()
            response = self._history.close_turn(request, turn, answered, own_logprobs)
            self._waiting = None
            self._answered += 1
            self._respond(request, response)

    def _take(self, request: ChatRequest) -> Score | None:
        """Open the request's turn, or refuse it. A score means that the episode must end."""
        for position, (earlier, response) in enumerate(self._unread):
            if earlier == request:  # A client that tired of waiting has sent its request again.
                del self._unread[position]
                self._respond(request, response)
                return None
        try:
            if self._answered >= self._limits.max_turns:
                message = f"The episode has had its rollout.max_turns={self._limits.max_turns}."
                raise LimitReached(message, "max_turns_exceeded")
            opened = self._history.open_turn(request)
            self._waiting = (request, self._limits.limited(opened, request.overrides.max_tokens))
        except (InputError, LimitReached) as error:
            self._hit_limit |= isinstance(error, LimitReached)
            self._refused += 1
            if self._refused > _MOST_REFUSALS:
                return self._thread.score_failure(error, f"the agent keeps asking in vain: {error}")
            self._respond(request, error.with_traceback(None))
        return None

    def _respond(self, request: ChatRequest, response: ChatResponse | Exception) -> None:
        self._thread.respond(request, response)
        if request.response.cancelled() and isinstance(response, ChatResponse):
            self._unread.append((request, response))

    def _stands(self, turn: Turn, opened: Turn) -> bool:
        """Whether the sampler could have given this recorded turn for the request now made."""
        left = self._limits.allowed_tokens(opened) - len(turn.tokens)
        fits = {None: left > 0, "stop": left >= 0, "length": left == 0}[turn.stop_reason]
        ends_alike = turn.stop_strings == opened.stop_strings and (
            turn.stop_reason == "stop" or turn.max_tokens == opened.max_tokens
        )
        return fits and ends_alike and turn.prompt_tokens == opened.prompt_tokens

    def _end(self, score: Score) -> EpisodeEvent:
        self._thread.end()
        if not self._answered and score.reward is not None:
            score = Score(reward=None, failure="the agent returned without a reply from the policy")
        return EpisodeEvent(
            sample_index=self._index,
            kept_turns=self._answered,
            score=score,
            hit_limit=self._hit_limit,
        )
