"""The token sequences that training reads for one response."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.types import Trajectory, Turn


class Branch(NamedTuple):
    """What follows a prompt: a response, or turns of it with the messages between them."""

    prompt: Sequence[int]
    tokens: np.ndarray
    own: np.ndarray | slice
    """Where the response's tokens stand; only these have a loss."""
    source: slice
    """Which of the response's tokens they are."""


def branches(prompt: Sequence[int], response: Trajectory) -> list[Branch]:
    """A turn goes on in the branch before it, unless the template rewrote something in that."""
    if not response.turns:
        return [Branch(prompt, response.tokens, slice(None), slice(None))]
    runs: list[list[Turn]] = []
    for turn in response.turns:
        if not runs or not turn.continues(runs[-1][-1]):
            runs.append([])
        runs[-1].append(turn)

    result, done = [], 0
    for run in runs:
        first, last = run[0].prompt_tokens, run[-1]
        own = [len(t.prompt_tokens) - len(first) + i for t in run for i in range(len(t.tokens))]
        tokens = np.array(last.prompt_tokens[len(first) :] + last.tokens)
        result.append(Branch(first, tokens, np.array(own), slice(done, done + len(own))))
        done += len(own)
    return result
