"""An episode's score, from what its agent returns and from the texts that it has had scored."""

import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from jaxrl.config.functions import function_name
from jaxrl.types import NOT_YET_SCORED, Score, StopReason, as_metrics, as_reward

ScoreText = Callable[[str, StopReason, str], Awaitable[Score]]
"""Applies `reward.functions` to a text, as the response to one episode's row.

The last argument is the start of that response that its prompt holds.
"""


class EpisodeReward:
    """Scores texts for one episode, and makes its `Score` when the agent returns."""

    def __init__(self, agent_spec: str, score_text: ScoreText | None) -> None:
        self._agent_spec = agent_spec
        self._score_text = score_text
        self._calls = 0
        self._last = NOT_YET_SCORED
        """The result of the call that started last, so that no call's speed matters."""
        self._replies: list[tuple[str, str]] = []
        """The content of each of the policy's messages, with the tags that ended its prompt."""

    def note_reply(self, content: str | None, opening: str) -> None:
        if content and not content.isspace():
            self._replies.append((content, opening))

    async def score_text(self, text: str, stop_reason: StopReason) -> float | None:
        assert self._score_text is not None
        self._calls += 1
        call = self._calls
        score = await self._score_text(text, stop_reason, self._opening_of(text))
        if call == self._calls:
            self._last = score
        return score.reward

    def score(self, returned: Any) -> Score:
        """The score for what the agent has returned: a number, or a dict that has `reward`."""
        is_dict = isinstance(returned, Mapping)
        reward = as_reward(returned.get("reward") if is_dict else returned)
        metrics = dict(self._last.metrics)
        if is_dict:
            metrics |= as_metrics(function_name(self._agent_spec), returned)
        if math.isfinite(reward):
            return Score(reward=reward, parts=(reward,), metrics=metrics)
        failure = f"{self._agent_spec} returned {returned!r:.200}"
        if is_dict and "reward" not in returned:
            failure += ", which lacks the key 'reward'"
        elif self._last.failure:
            failure += f", after episode.score gave None: {self._last.failure}"
        return Score(reward=None, failure=failure, metrics=metrics)

    def _opening_of(self, text: str) -> str:
        """The tags that came before a text, if it begins with one of the policy's messages."""
        start = text.lstrip()
        for content, opening in reversed(self._replies):
            if start.startswith(content.strip()):
                return opening
        return ""
