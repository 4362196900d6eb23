"""A rollout without a model. A row gives its samples' `lengths` and `rewards`."""

import numpy as np

from jaxrl.types import NOT_YET_SCORED, Group, Score, Trajectory


class MadeUpRollout:
    """It notes in `calls` the draws of each round."""

    def __init__(self, version):
        self.version = version
        self.calls = []

    def advance(self, groups, tokens):
        self.calls.append([group.draw.index for group in groups])
        return [self._advance(group, tokens) for group in groups]

    def catch_up(self, groups):
        return list(groups)

    def _advance(self, group, tokens):
        row = group.draw.prompt.row
        trajectories = []
        indices = group.draw.sample_indices(len(row["rewards"]))
        for member, (index, reward) in enumerate(zip(indices, row["rewards"], strict=True)):
            goal = row["lengths"][member] if "lengths" in row else 1
            before = []
            if group.trajectories:
                before = group.trajectories[member].fields["policy_versions"]
            gain = [self.version] * min(tokens, goal - len(before))
            versions = np.array([*before, *gain], np.int32)
            is_finished = len(versions) == goal
            score = Score(None, (), "no reward") if reward is None else Score(reward, (reward,))
            noise = (versions + index).astype(np.float32) / 3
            fields = {"sampled_logprobs": -noise, "entropies": noise, "policy_versions": versions}
            trajectory = Trajectory(
                sample_index=index,
                tokens=versions + 3,
                fields=fields,
                stop_reason="stop" if is_finished else None,
                score=score if is_finished else NOT_YET_SCORED,
            )
            trajectories.append(trajectory)
        return Group(group.draw, tuple(trajectories))


class Rows(list):
    """Prompts for a prompt source, of which no row was dropped."""

    def row_index(self, index):
        return index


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
