"""Rounds without a model. A row gives its samples' `lengths` and `rewards`."""

import numpy as np

from jaxrl.types import NOT_YET_SCORED, Group, Score, Trajectory, Work


class MadeUpRounds:
    def __init__(self, version, tokens):
        self.version, self.tokens, self.work, self.calls = version, tokens, Work(), []

    def __call__(self, groups):
        self.calls.append([group.draw.index for group in groups])
        return [self._advance(group) for group in groups]

    def _advance(self, group):
        row, responses = group.draw.prompt.row, []
        indices = group.draw.sample_indices(len(row["rewards"]))
        for member, (index, reward) in enumerate(zip(indices, row["rewards"], strict=True)):
            goal = row["lengths"][member] if "lengths" in row else 1
            before = group.trajectories[member].policy_versions if group.trajectories else []
            gain = [self.version] * min(self.tokens, goal - len(before))
            versions = np.array([*before, *gain], np.int32)
            stop, score = None, NOT_YET_SCORED
            if len(versions) == goal:
                stop = "stop"
                score = Score(None, (), "no reward") if reward is None else Score(reward, (reward,))
            noise = (versions + index).astype(np.float32) / 3
            responses.append(
                Trajectory(index, versions + 3, -noise, noise, versions, stop, "", score)
            )
        return Group(group.draw, tuple(responses))


def random_rows(generator, count, size):
    """Long-tailed lengths; some groups are uniform, and some fail."""
    return [
        {
            "prompt": "1=",
            "answer": "1",
            "lengths": [generator.choice([1, 1, 2, 3, 8]) for _ in range(size)],
            "rewards": [generator.choice([0, 0, 0, 1, 1, 1, 0.5, None]) for _ in range(size)],
            "keep": generator.random() < 0.8,
        }
        for _ in range(count)
    ]
