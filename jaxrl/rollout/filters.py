"""A user's own group filter."""

from collections.abc import Sequence

import numpy as np

from jaxrl.config.functions import find_function
from jaxrl.distributed.processes import ask_user_code
from jaxrl.rollout.collector import Filter
from jaxrl.types import Group


def load_filter(spec: str | None) -> Filter | None:
    if spec is None:
        return None
    keep = find_function("rollout.group_filter", spec, "rewards", "samples")

    def verdict(group: Group) -> bool:
        result = keep(np.array(group.rewards, np.float64), group.scored_samples)
        if not isinstance(result, bool | np.bool_):
            raise TypeError(f"It must return True or False, not {result!r:.100}.")
        return bool(result)

    def verdicts(groups: Sequence[Group]) -> list[bool]:
        return ask_user_code("rollout.group_filter", lambda: list(map(verdict, groups)))

    return verdicts
